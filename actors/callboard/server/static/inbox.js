// Calls that wait for a person.

import { get, parse, post, runPath } from "./api.js";
import { action, empty, h, pill, poll, put, runLink } from "./dom.js";
import { asText, when } from "./format.js";
import { older } from "./runs.js";

export const WAITING_FOR = {
  approval: "This tool needs approval before it runs.",
  unknown_outcome: "An earlier call to this tool may or may not have taken effect, so this one needs approval.",
  tool_changed: "The tool's parameters changed after the call was proposed, so it needs approval again.",
  tool_missing: "The agent no longer has this tool.",
  deferred: "The tool has handed its work off, and waits for the result.",
  unknown: "This call started and gave no answer. Find out what happened and record it.",
};

export async function inboxPage(page, query, signal) {
  const list = h(".stack");
  const more = h("div");
  const load = async () => {
    const { runs, next } = await get("approvals", Object.fromEntries(query), signal);
    showCalls(list, runs, load);
    put(more, !runs.length && empty("Nothing is waiting for a decision."), older("inbox", query, next));
  };
  await load();
  put(page, h(".heading", h("h1", "Inbox")), list, more);
  poll(signal, 2, load);
}

/** Cards that are still wanted stay as they are, and new ones go last, so that none moves under the pointer. */
export function showCalls(list, runs, changed) {
  const wanted = new Map(
    runs.flatMap((run) =>
      [...run.pending, ...run.unknown].map((call) => [JSON.stringify([run.run_id, call]), [run, call]]),
    ),
  );
  for (const card of [...list.children]) if (!wanted.delete(card.dataset.key)) card.remove();
  for (const [key, [run, call]] of wanted) list.append(callCard(key, run, call, changed));
}

function callCard(key, run, call, changed) {
  const held = call.reason !== "deferred" && call.reason !== "unknown";
  const label = held ? "Reason, if you reject it" : "The result, as text or JSON";
  const note = h("input", { placeholder: label, "aria-label": label });
  const send = (verb, body) => async () => {
    await post(`${runPath(run.run_id)}/${verb}`, { call_id: call.id, ...body() });
    await changed();
  };
  const resolve = (failed) => send("resolve", () => ({ result: jsonOrText(note.value), failed }));
  const buttons = held
    ? [
        action(
          "Reject",
          send("reject", () => ({ reason: note.value || undefined })),
        ),
        action("Approve", send("approve", Object), ".primary"),
      ]
    : [action("It failed", resolve(true)), action("It succeeded", resolve(false), ".primary")];
  const origin = run.agent && [
    run.agent,
    run.user_id && ` for ${run.user_id}`,
    ` · ${when(run.updated_at)} · `,
    runLink(run.run_id),
  ];
  return h(
    ".card.call",
    { "data-key": key },
    h(
      ".controls",
      h("b.mono", asText(call.name)),
      pill("paused", call.reason.replace("_", " ")),
      h("span.muted", origin),
    ),
    h("p.muted", WAITING_FOR[call.reason], call.expires_at && ` It expires ${when(call.expires_at)}.`),
    h("pre", asText(call.arguments, 2)),
    h(".controls", note, buttons),
  );
}

function jsonOrText(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}
