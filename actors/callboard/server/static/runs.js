// The list of runs.

import { get } from "./api.js";
import { empty, h, pill, poll, put, runLink, table } from "./dom.js";
import { duration, when } from "./format.js";

const STATUSES = ["queued", "running", "paused", "completed", "failed", "cancelled"];
const FILTERS = { agent: "Agent", user_id: "User", session_id: "Session" };

const narrow = (name, value) =>
  value && h("a.quiet", { href: `#/runs?${new URLSearchParams({ [name]: value })}` }, value);

const COLUMNS = {
  Status: (run) => pill(run.status),
  Run: (run) => runLink(run.run_id),
  Agent: (run) => narrow("agent", run.agent),
  User: (run) => narrow("user_id", run.user_id),
  Session: (run) => h("span.mono.muted", narrow("session_id", run.session_id)),
  Started: (run) => when(run.created_at),
  "Took ": (run) => duration(STATUSES.indexOf(run.status) > 2 ? run.updated_at - run.created_at : null),
};

/** A link to the next page of a list, if there is one. */
export function older(path, query, next) {
  const search = new URLSearchParams({ ...Object.fromEntries(query), before: next });
  return next && h("p", h("a.button", { href: `#/${path}?${search}` }, "Older"));
}

export async function runsPage(page, query, signal) {
  const list = h(".list");
  let shown;
  const load = async () => {
    const found = await get("runs", Object.fromEntries(query), signal);
    if (JSON.stringify(found) === shown) return;
    shown = JSON.stringify(found);
    const nothing = query.size ? "No run matches these filters." : "This store has no runs yet.";
    put(list, found.runs.length ? table(COLUMNS, found.runs) : empty(nothing), older("runs", query, found.next));
  };
  await load();
  put(page, h(".heading", h("h1", "Runs"), filters(query)), list);
  poll(signal, 2, load);
}

function filters(query) {
  const apply = (event) => {
    event.preventDefault();
    location.hash = `#/runs?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value))}`;
  };
  const options = STATUSES.map((status) => h("option", { selected: query.get("status") === status }, status));
  const form = h(
    "form.controls",
    { onsubmit: apply },
    h(
      "select",
      { name: "status", "aria-label": "Status", onchange: apply },
      h("option", { value: "" }, "Any status"),
      options,
    ),
    Object.entries(FILTERS).map(([name, label]) =>
      h("input", { name, type: "search", placeholder: label, "aria-label": label, value: query.get(name) }),
    ),
    h("button", "Filter"),
  );
  return form;
}
