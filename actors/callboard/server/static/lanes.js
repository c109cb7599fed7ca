// The swimlane diagram: one row an event, with an arrow through the parts of the system that it passed.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { LANES, narrate, STORE } from "./narrate.js";
import { rows, tense } from "./rows.js";

export function lanesView(journal, select) {
  const heads = LANES.map((lane) => h("span", lane));
  const list = rows(34, h(".lane-heads", heads), row);
  list.node.classList.add("lanes");
  let cursor;

  function row(index) {
    const event = journal.events[index];
    const { path, label, what, tone } = narrate(event, journal);
    const [from, to] = [path[0], path.at(-1)];
    const style = { "--from": Math.min(from, to), "--to": Math.max(from, to) };
    return h(
      ".row",
      { "data-tense": tense(event.seq, cursor), "data-tone": tone, title: what, onmousedown: () => select(event.seq) },
      h("span.moment", duration(journal.sinceStart(event))),
      h(
        ".track",
        { style },
        from !== to && h(from < to ? ".arrow.right" : ".arrow.left"),
        (from === to ? path : path.slice(0, -1)).map((lane) => h("i.stop", { style: { "--lane": lane } })),
        h(from === to ? ".label.beside" : ".label", h("span", label)),
        h("span.stored", { style: { "--lane": STORE } }, event.seq),
      ),
    );
  }

  function update(seq) {
    const moved = seq !== cursor;
    cursor = seq;
    const { path } = narrate(journal.events[seq - 1], journal);
    for (const [lane, head] of heads.entries()) head.classList.toggle("busy", path.includes(lane));
    list.update(journal.events.length, moved ? seq - 1 : null);
  }

  return { node: list.node, update };
}
