// The plan as a graph, with each step's status and what changed from the version before.

import { empty, h, pill, put, svg } from "./dom.js";
import { clip } from "./format.js";

const [WIDTH, HEIGHT, ACROSS, DOWN] = [250, 86, 24, 44];
const MAX_STEPS = 500;

export function planView(journal, select) {
  const node = h(".scroll.grow.plan");

  function update(seq, state) {
    const index = journal.plans.findLastIndex((event) => event.seq <= seq);
    // A version is shown at its last moment, when all that became of it is known.
    const versions = journal.plans.map((event, i) => {
      const onclick = () => select((journal.plans[i + 1]?.seq ?? journal.events.length + 1) - 1);
      return h("button", { type: "button", "aria-pressed": String(i === index), onclick }, `v${event.payload.version}`);
    });
    const made = journal.plans[index]?.payload;
    put(
      node,
      h(".controls", h(".segments", versions), h("b", made?.plan.goal)),
      made?.reason && h("p.muted", `Replanned because ${clip(made.reason.message, 400)}.`),
      made ? graph(made, journal.plans[index - 1]?.payload, state) : empty("There is no plan yet at this point."),
    );
  }

  return { node, update };
}

function graph(made, before, state) {
  const changes = new Map(Object.entries(made.changes ?? {}).flatMap(([change, ids]) => ids.map((id) => [id, change])));
  const earlier = new Map(before?.plan.steps.map((step) => [step.id, step]));
  const now = new Map(state?.plan?.version === made.version ? state.plan.steps.map((step) => [step.id, step]) : []);
  const all = [...made.plan.steps, ...[...earlier.values()].filter((step) => changes.get(step.id) === "dropped")];
  const steps = all.slice(0, MAX_STEPS);
  const { places, width, height } = layOut(steps);
  const edges = steps.flatMap((step) =>
    step.dependencies.filter((id) => places.has(id)).map((id) => edge(places.get(id), places.get(step.id))),
  );
  const boxes = steps.map((step) =>
    box(step, places.get(step.id), now.get(step.id), changes.get(step.id), earlier.get(step.id)),
  );
  return [
    all.length > MAX_STEPS && h("p.muted", `These are the first ${MAX_STEPS} of ${all.length} steps.`),
    h(".graph", { style: { width: `${width}px`, height: `${height}px` } }, svg("svg", { width, height }, edges), boxes),
  ];
}

/** A step sits one level below its deepest dependency, and each level is centred. */
function layOut(steps) {
  const byId = new Map(steps.map((step) => [step.id, step]));
  const depths = new Map();
  const depth = (id) => {
    if (!depths.has(id) && byId.has(id)) {
      depths.set(id, 0); // a dropped step and a new one may form a cycle
      depths.set(id, 1 + Math.max(-1, ...byId.get(id).dependencies.map(depth)));
    }
    return depths.get(id) ?? -1;
  };
  const levels = Map.groupBy(steps, (step) => depth(step.id));
  const widest = Math.max(...[...levels.values()].map((level) => level.length));
  const places = new Map();
  for (const [level, members] of levels) {
    for (const [i, step] of members.entries()) {
      places.set(step.id, { x: (i + (widest - members.length) / 2) * (WIDTH + ACROSS), y: level * (HEIGHT + DOWN) });
    }
  }
  return {
    places,
    width: widest * (WIDTH + ACROSS) - ACROSS,
    height: (Math.max(...levels.keys()) + 1) * (HEIGHT + DOWN) - DOWN,
  };
}

function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH / 2, from.y + HEIGHT, to.x + WIDTH / 2, to.y];
  // One that skips a level goes round the side of the steps between.
  if (y2 - y1 > DOWN) {
    const [side, start, end] = [Math.max(from.x, to.x) + WIDTH + 64, from.x + WIDTH, to.x + WIDTH];
    return svg("path", {
      d: `M${start} ${y1 - HEIGHT / 2}C${side} ${y1 - HEIGHT / 2} ${side} ${y2 + HEIGHT / 2} ${end + 2} ${y2 + HEIGHT / 2}m6 -5l-6 5l6 5`,
    });
  }
  return svg("path", { d: `M${x1} ${y1}C${x1} ${y2 - 14} ${x2} ${y1 + 6} ${x2} ${y2 - 2}m-5 -6l5 6l5 -6` });
}

function box(step, { x, y }, now, change, old) {
  const work = (one) => `${one.type}: ${clip(one.tool ?? one.agent ?? one.input ?? "the run's task", 300)}`;
  const differences =
    change === "replaced" && old
      ? Object.keys(step).filter((key) => JSON.stringify(step[key]) !== JSON.stringify(old[key]))
      : [];
  const was = differences.map((key) => `${key} was ${clip(old[key])}`).join(", ");
  const status = now?.check?.passed === false ? pill("failed", "failed its check") : now && pill(now.status);
  return h(
    ".step",
    {
      "data-change": change,
      title: [work(step), was].join("\n"),
      style: { left: `${x}px`, top: `${y}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` },
    },
    h(".controls", h("b.grow", step.id), status),
    h("p.muted", work(step)),
    change && h("p.change", change, was && `: ${was}`),
  );
}
