// Results of evals, which are stored as completed runs of the agent "(eval)".

import { get, runPath } from "./api.js";
import { empty, h, pill, put, runLink, table } from "./dom.js";
import { when } from "./format.js";
import { meter } from "./metrics.js";
import { older } from "./runs.js";

const CASES = {
  Result: (one) => (one.passed ? pill("completed", "passed") : pill("failed")),
  Case: (one) => one.name,
  Tags: (one) => one.tags.join(", "),
  Why: (one) => h("span.wrap", one.failures.join("\n")),
  Run: (one) => one.run_id && runLink(one.run_id),
};

export async function evalsPage(page, query, signal) {
  const wanted = { agent: "(eval)", status: "completed", limit: 20, before: query.get("before") };
  const { runs, next } = await get("runs", wanted, signal);
  const cards = await Promise.all(
    runs.map(async (run) => card(run, (await get(runPath(run.run_id), {}, signal)).output)),
  );
  const nothing = !runs.length && empty("No eval has been stored here yet.");
  put(page, h(".heading", h("h1", "Evals")), h(".stack", cards), nothing, older("evals", query, next));
}

function card(run, result) {
  const score = ({ passed, total }) => `${passed} / ${total}`;
  const cases = h("div");
  const ontoggle = () =>
    put(
      cases,
      table(
        CASES,
        result.cases.toSorted((a, b) => a.passed - b.passed),
      ),
    );
  const tags = Object.entries(result.by_tag).map(([tag, tally]) =>
    pill(tally.passed === tally.total ? "completed" : "failed", `${tag} ${score(tally)}`),
  );
  const about = [result.model, result.definition?.slice(0, 8), when(run.created_at)].filter(Boolean).join(" · ");
  const summary = h(
    "summary.controls",
    h("b", result.name),
    h("span.muted.grow", about),
    tags,
    meter(result.passed, result.total),
    h("b", score(result)),
  );
  return h("details.card.eval", { ontoggle }, summary, cases);
}
