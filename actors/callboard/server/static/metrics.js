// Charts and tables of the metrics, and the live gauges.

import { get } from "./api.js";
import { empty, fact, h, notify, poll, put, table } from "./dom.js";
import { compact, count, dollars, duration, percent } from "./format.js";

const PERIODS = [7, 30, 90];
const DAY = 86_400_000;

const named = (heading, unit) => ({ [heading]: (row) => row.name, [`${unit} `]: (row) => count(row.count) });
const SUCCESS = { "Success ": (row) => percent(row.success_rate) };
const LATENCY = { "p50 ": (row) => duration(row.p50), "p99 ": (row) => duration(row.p99) };
const TOOL_FAILURE = { "Tool failure ": (row) => percent(row.tool_failure_rate) };
const SPENDING = {
  "Tokens in ": (row) => count(row.input_tokens),
  "Tokens out ": (row) => count(row.output_tokens),
  "Cost ": (row) => dollars(row.cost),
};
const CAUSES = {
  Failures: (row) => {
    const causes = Object.entries(row.outcomes).filter(([code]) => code !== "ok");
    return h("span.muted.wrap", causes.map(([code, n]) => `${count(n)} ${code}`).join(", "));
  },
};
const TABLES = {
  agents: { ...named("Agent", "Runs"), ...SUCCESS, ...LATENCY, ...SPENDING, ...TOOL_FAILURE, ...CAUSES },
  models: { ...named("Model", "Calls"), ...SUCCESS, ...LATENCY, ...SPENDING, ...CAUSES },
  tools: { ...named("Tool", "Calls"), ...TOOL_FAILURE, ...LATENCY, ...CAUSES },
};

// Each series is [label, colour, height], drawn from the tallest at the back to the shortest in front.
const CHARTS = [
  [
    "Runs",
    compact,
    [
      ["all", "good", (day) => day.count],
      ["not completed", "bad", (day) => day.failures],
    ],
  ],
  [
    "Duration",
    duration,
    [
      ["p99", "pale", (day) => day.p99],
      ["p50", "accent", (day) => day.p50],
    ],
  ],
  [
    "Tokens",
    compact,
    [
      ["all", "pale", (day) => day.input_tokens + day.output_tokens],
      ["output", "accent", (day) => day.output_tokens],
    ],
  ],
  ["Cost", dollars, [["US dollars", "accent", (day) => day.cost]]],
];

export const meter = (value, max) => h("span.meter", { style: { "--share": max ? value / max : 0 } });

export async function metricsPage(page, query, signal) {
  const days = PERIODS.find((period) => period === Number(query.get("days"))) ?? 30;
  const [report, live] = [h(".stack"), h(".stack")];
  const loadGauges = async () => put(live, gauges(await get("gauges", {}, signal)));
  const loadReport = async () => {
    for (let found; !found || found.progress < 1; ) {
      found = await get("stats", { days }, signal);
      put(report, figures(found, days));
    }
  };
  await loadGauges();
  const periods = PERIODS.map((n) =>
    h("a", { href: `#/metrics?days=${n}`, "aria-current": n === days && "page" }, `${n} days`),
  );
  put(page, h(".heading", h("h1", "Metrics"), h("nav", periods)), report, h("h2", "This process, now"), live);
  poll(signal, 1, loadGauges);
  await loadReport().catch(notify);
  poll(signal, 5, loadReport);
}

function figures(report, days) {
  const { total } = report;
  const reading = report.progress < 1 && h("p.controls.muted", meter(report.progress, 1), "Reading the journal…");
  if (!report.days.length) return reading || empty("Nothing has ended in this period.");
  const dates = Array.from({ length: days }, (_, i) =>
    new Date(Date.now() - (days - 1 - i) * DAY).toISOString().slice(0, 10),
  );
  const byDate = new Map(report.days.map((day) => [day.name, day]));
  return [
    reading,
    h(
      ".card.facts.large",
      fact("Runs", count(total.count)),
      fact("Success", percent(total.success_rate)),
      fact("Failed checks", count(total.failed_checks)),
      fact("Tool failure", percent(total.tool_failure_rate)),
      fact("p50", duration(total.p50)),
      fact("p99", duration(total.p99)),
      fact("Cost", dollars(total.cost)),
    ),
    h(
      ".charts",
      CHARTS.map((spec) => chart(dates, byDate, ...spec)),
    ),
    Object.entries(TABLES).map(([name, columns]) => report[name].length > 0 && table(columns, report[name])),
  ];
}

function chart(dates, byDate, title, show, series) {
  const heights = dates.map((date) =>
    series.map(([, , height]) => (byDate.has(date) && height(byDate.get(date))) || 0),
  );
  const top = Math.max(...heights.flat());
  const columns = heights.map((values, i) =>
    h(
      ".column",
      { title: [dates[i], ...values.map((value, k) => `${series[k][0]}: ${show(value)}`)].join("\n") },
      values.map((value, k) => h(`i.${series[k][1]}`, { style: { height: `${top && (value / top) * 100}%` } })),
    ),
  );
  const legend = series.map(([label, colour]) => h("span.key", h(`i.${colour}`), label));
  return h(
    "figure.card.chart",
    h("figcaption.controls", h("b.grow", title), legend),
    h(".axis", show(top || null)),
    h(".plot", columns),
    h(".axis", h("span", dates[0]), h("span", dates.at(-1))),
  );
}

function gauges(now) {
  const mailboxes = {
    Mailbox: (box) => box.actor,
    "In hand ": (box) => count(box.in_hand),
    "Waiting ": (box) => count(box.waiting),
  };
  const permits = {
    Permits: (pool) => pool.name,
    "In use ": (pool) => [meter(pool.in_use, pool.size), ` ${count(pool.in_use)} / ${count(pool.size)}`],
    "Waiting ": (pool) => count(pool.waiting),
  };
  return [
    h(".card.facts.large", fact("Active runs", count(now.active_runs)), fact("Queued runs", count(now.queued_runs))),
    h(".pair", table(mailboxes, now.mailboxes), now.permits.length > 0 && table(permits, now.permits)),
  ];
}
