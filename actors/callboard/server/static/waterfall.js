// Where the time went: a bar for each model call, tool call and wait for a person.

import { h, put } from "./dom.js";
import { duration } from "./format.js";
import { rows } from "./rows.js";

const TONES = { model: "model", tool: "tool", held: "wait" };

export function waterfallView(journal, select) {
  const head = h(".fall-head");
  const list = rows(28, head, row);
  let cursor;
  let total;

  const seconds = ({ start, end }) => (end ?? journal.events.at(-1)).timestamp - start.timestamp;

  function row(index) {
    const span = journal.spans[index];
    const { kind, name, start, end } = span;
    const failed = end && (end.type === "llm_error" || end.payload.status === "error");
    const tense = cursor < start.seq ? "future" : end && cursor > end.seq ? "past" : "now";
    const style = { left: `${(journal.sinceStart(start) / total) * 100}%`, width: `${(seconds(span) / total) * 100}%` };
    return h(
      ".row.fall",
      { "data-tense": tense, "data-tone": failed ? "bad" : TONES[kind], onmousedown: () => select(start.seq) },
      h("span.name", h("b", kind), " ", name, h("span.muted", " ", end?.payload.reply?.model)),
      h(".track", h("i.bar", { style })),
      h("span.figure", end ? duration(seconds(span)) : "open"),
    );
  }

  function update(seq) {
    const moved = seq !== cursor;
    cursor = seq;
    total = journal.sinceStart(journal.events.at(-1)) || 1;
    const ticks = [1, 2, 3, 4].map((quarter) => h("span", duration((total * quarter) / 4)));
    put(head, h("span", journal.spans.length ? "Call" : "No calls yet"), h(".axis", ticks), h("span.figure", "Took"));
    list.update(journal.spans.length, moved ? journal.spans.findLastIndex((span) => span.start.seq <= seq) : null);
  }

  return { node: list.node, update };
}
