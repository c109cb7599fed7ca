// What each event means: the lanes that it passes through, what happened, and why.

import { clip, count, dollars } from "./format.js";
import { WAITING_FOR } from "./inbox.js";

export const LANES = [
  "User",
  "API",
  "Planner",
  "Runtime",
  "Executor",
  "Tool registry",
  "External tool",
  "State store",
  "LLM",
];
const [USER, API, PLANNER, RUNTIME, EXECUTOR, REGISTRY, TOOL, STORE, LLM] = LANES.keys();

export { STORE };

const FROM_OUTSIDE = [USER, API, RUNTIME];
const by = (payload) => (payload.by ? ` by ${payload.by}` : "");
const told = (path, label, what, why, tone) => ({ path, label, what, why, tone });
const failedCheck = ({ check }) => check && !check.passed && `It failed its check: ${clip(check.reason)}.`;

const MOVES = {
  "run running": "The runtime has a free place and owns the run, so an executor takes it up.",
  "run queued": "What it was waiting for has come, so any worker may take it up.",
  "run completed": "Every step of the plan has completed.",
  "step running": "All the steps that it depends on have completed.",
  "step completed": "Its output is stored, so it will never run again.",
  "step pending": "It gets another attempt.",
  "step skipped": "The run ended before it could start.",
  "loop reasoning": "It is the model's turn.",
  "loop executing_tools": "The model proposed calls, and the runtime decides whether they run.",
  "loop observing": "The turn is over, and its results join the conversation in call order.",
  "loop done": "The model's answer has been accepted.",
};

function transition({ scope, previous, status, reason }, { step }) {
  const subject = { run: "The run", step: `Step ${step}`, loop: `The loop of ${step}` }[scope];
  const why = reason ? `${clip(reason.message, 400)}.` : (MOVES[`${scope} ${status}`] ?? "");
  const path = {
    run: [RUNTIME, STORE],
    step: status === "running" ? [RUNTIME, EXECUTOR] : [EXECUTOR, RUNTIME],
    loop: [EXECUTOR],
  };
  const tone = status === "failed" ? "bad" : status === "paused" ? "wait" : "minor";
  return told(
    path[scope],
    `${scope === "step" ? step : scope} ${status.replace("_", " ")}`,
    `${subject} goes from ${previous} to ${status}.`,
    why,
    tone,
  );
}

function plan({ version, plan: { goal, steps }, plain, reason }) {
  const size = steps.length === 1 ? "1 step" : `${steps.length} steps`;
  const why = plain
    ? "An agent with no planner runs a plan of one step, at no cost."
    : "A plan is checked and stored before any of it runs.";
  const what = `The planner gives version ${version}, with ${size}${goal && `: ${clip(goal)}`}.`;
  return told(
    [PLANNER, RUNTIME],
    `plan v${version}, ${size}`,
    what,
    reason ? `Because ${clip(reason.message, 400)}.` : why,
    "plan",
  );
}

function reply({ reply: { text, calls, usage, model, finish } }, event) {
  const names = calls.map((call) => call.name).join(", ");
  const what = calls.length ? `The model proposes ${clip(names)}.` : `The model answers: ${clip(text)}`;
  const price = usage.cost == null ? "" : `, ${dollars(usage.cost)}`;
  const spent = `${model} read ${count(usage.input_tokens)} tokens and wrote ${count(usage.output_tokens)}${price}.`;
  const broken = finish === "length" || finish === "refusal";
  const why = `${spent} ${broken ? `It stopped for ${finish}.` : "A stored reply is never fetched again."}`;
  return told(
    [LLM, asker(event)],
    calls.length ? `proposes ${names}` : text || "empty reply",
    what,
    why,
    broken ? "bad" : "model",
  );
}

function result(payload, event, journal) {
  const { status, code, output } = payload;
  const span = journal.spanOf(event);
  const ran = span?.kind === "tool";
  const path = span?.start.payload.child
    ? [RUNTIME, EXECUTOR]
    : ran
      ? [TOOL, REGISTRY, EXECUTOR]
      : [REGISTRY, EXECUTOR];
  const tool = journal.toolOf(event);
  if (status === "unknown") {
    return told(
      path,
      "outcome unknown",
      `${tool} gave no answer.`,
      "It may have taken effect, so it is not repeated without approval.",
      "wait",
    );
  }
  if (status === "error") {
    const what = `${tool} ${ran ? "fails" : "is not run"}: ${clip(output)}`;
    return told(
      path,
      code ?? "error",
      what,
      "A tool's fault becomes a result to act on, and does not crash the run.",
      "bad",
    );
  }
  const doubt = failedCheck(payload);
  return told(
    path,
    doubt ? `failed its check: ${clip(output)}` : clip(output),
    `${tool} returns ${clip(output)}`,
    doubt || "The result is stored before anything reads it.",
    doubt ? "bad" : "tool",
  );
}

function call({ name, arguments: given, child, idempotent }) {
  const what = `${name} is called with ${clip(given)}`;
  if (child)
    return told(
      [EXECUTOR, RUNTIME],
      `starts ${name}`,
      what,
      "It is an agent, so it runs as a child with a journal of its own.",
      "tool",
    );
  const repeat = idempotent
    ? "It is idempotent, so it may be retried."
    : "Its start is stored first, so that a crash cannot repeat it.";
  return told(
    [EXECUTOR, REGISTRY, TOOL],
    name,
    what,
    `The registry found the tool, validated the arguments and authorised it. ${repeat}`,
    "tool",
  );
}

function end(payload) {
  const { status, output, error } = payload;
  const what = error ? `The run is ${status}: ${clip(error.message, 400)}` : `The run answers: ${clip(output, 400)}`;
  const why =
    failedCheck(payload) ||
    (error ? `The cause is ${error.code}.` : "The result is stored before anyone is told of it.");
  return told([RUNTIME, API, USER], error ? status : clip(output), what, why, error ? "bad" : "good");
}

function observation(payload, { step }) {
  const doubt = failedCheck(payload);
  const why = doubt ? `${doubt} Finished is not the same as correct.` : "Steps that depend on it can now read it.";
  return told(
    [EXECUTOR, STORE],
    doubt ? "failed its check" : `observation of ${step}`,
    `The output of ${step} is recorded.`,
    why,
    doubt ? "bad" : "user",
  );
}

// A step that drafts a plan has an id that starts with "$".
const asker = (event) => (event.step.startsWith("$") ? PLANNER : EXECUTOR);

export const STORIES = {
  state_transition: transition,
  plan,
  llm_response: reply,
  tool_call: call,
  tool_result: result,
  run_end: end,
  observation,
  run_start: (p) =>
    told(
      p.parent_id ? [EXECUTOR, RUNTIME] : FROM_OUTSIDE,
      clip(p.input),
      `${p.agent} is asked: ${clip(p.input, 400)}`,
      "The start is stored before it is acknowledged, so the run outlives this process.",
      "user",
    ),
  history: (p) =>
    told(
      FROM_OUTSIDE,
      "imported history",
      `${p.messages.length} messages join the session.`,
      "They were brought in from elsewhere.",
      "user",
    ),
  briefing: (p) =>
    told(
      [EXECUTOR, STORE],
      "briefing",
      `${p.agent} gets its instructions and memories.`,
      "They are stored so that recovery need not ask for them again.",
      "minor",
    ),
  plan_prompt: () =>
    told(
      [RUNTIME, PLANNER],
      "draft a plan",
      "The planner is to ask the model for a plan.",
      "The model proposes the plan, and the runtime checks it.",
      "plan",
    ),
  setback: (p) =>
    told(
      [RUNTIME, PLANNER],
      p.reason.code,
      `${clip(p.reason.message, 400)}.`,
      p.final ? "There will be no further plan." : "The planner is asked for a new version.",
      "bad",
    ),
  context_edit: (p) =>
    told(
      [EXECUTOR],
      "context edited",
      `The context changes: ${Object.keys(p.edits).length} messages edited, ${p.dropped} dropped.`,
      "Only what the model sees changes. The journal keeps everything.",
      "wait",
    ),
  llm_request: (p, event) =>
    told(
      [asker(event), LLM],
      p.summary ? "summarise" : `prompt, about ${count(p.tokens)} tokens`,
      `The model is sent ${p.messages === 1 ? "1 message" : `${p.messages} messages`} for ${event.step}.`,
      p.summary
        ? "Earlier turns no longer fit, so it is asked to summarise them."
        : "The model proposes what comes next, and cannot act by itself.",
      "model",
    ),
  llm_error: (p, event) =>
    told(
      [LLM, asker(event)],
      p.error.code,
      `The model call fails: ${clip(p.error.message, 400)}`,
      "Its retries and fallbacks are spent.",
      "bad",
    ),
  step_error: (p, event) =>
    told([EXECUTOR], p.error.code, `Step ${event.step} cannot go on.`, `${clip(p.error.message, 400)}.`, "bad"),
  feedback: (p) =>
    told(
      [EXECUTOR],
      "answer sent back",
      "The answer goes back to the model to be corrected.",
      clip(p.problem.message, 400),
      "wait",
    ),
  tool_held: (p) =>
    told(
      [REGISTRY, EXECUTOR, RUNTIME, API, USER],
      `${p.name} needs a decision`,
      `${p.name} is held with ${clip(p.arguments)}`,
      WAITING_FOR[p.reason],
      "wait",
    ),
  decision: (p, event, journal) => {
    const verdict = `${p.approved ? "approved" : "rejected"}${by(p)}`;
    return told(
      [...FROM_OUTSIDE, EXECUTOR],
      verdict,
      `${journal.toolOf(event)} is ${verdict}.`,
      "The first decision on a call is the one that counts.",
      p.approved ? "good" : "bad",
    );
  },
  tool_progress: (p, event, journal) =>
    told(
      [TOOL, REGISTRY, EXECUTOR],
      clip(p.progress),
      `${journal.toolOf(event)} reports ${clip(p.progress)}`,
      "Progress is for readers. The model does not see it.",
      "minor",
    ),
  tool_retry: (p, event, journal) =>
    told(
      [REGISTRY, EXECUTOR],
      `retry after ${p.code}`,
      `${journal.toolOf(event)} will be tried again.`,
      "It is idempotent, and keeps the same key.",
      "wait",
    ),
  tool_deferred: (_, event, journal) =>
    told(
      [TOOL, REGISTRY, EXECUTOR],
      "deferred",
      `${journal.toolOf(event)} will answer later.`,
      "The run holds no resources while it waits.",
      "wait",
    ),
  tool_resolved: (p, event, journal) =>
    p.late
      ? told(
          [TOOL, REGISTRY, EXECUTOR],
          "late result",
          `${journal.toolOf(event)} answers after all: ${clip(p.output)}`,
          "It had been given up on, and its own answer settles the unknown outcome.",
          p.status === "ok" ? "tool" : "bad",
        )
      : told(
          [...FROM_OUTSIDE, EXECUTOR],
          `resolved${by(p)}`,
          `${journal.toolOf(event)} is resolved${by(p)}: ${clip(p.output)}`,
          "The result comes from outside, and the tool is not run for it.",
          "user",
        ),
  halt: (p) =>
    told(
      p.reason.code === "paused" ? FROM_OUTSIDE : [RUNTIME],
      `halt${by(p)}`,
      "No new call will start.",
      `${clip(p.reason.message, 400)}.`,
      "wait",
    ),
  stop: (p) =>
    told(
      p.reason.code === "cancelled" ? FROM_OUTSIDE : [RUNTIME],
      `${p.reason.code}${by(p)}`,
      "The run is to end now.",
      `${clip(p.reason.message, 400)}.`,
      "bad",
    ),
  resumed: (p) =>
    told(FROM_OUTSIDE, `resumed${by(p)}`, `The run is resumed${by(p)}.`, "It goes on from its journal.", "user"),
  retried: (p) =>
    told(
      FROM_OUTSIDE,
      `retried${by(p)}`,
      `The run is retried${by(p)}.`,
      "Nothing that completed is done again.",
      "user",
    ),
  recovered: () =>
    told(
      [STORE, RUNTIME],
      "recovered",
      "Another owner takes the run up.",
      "The last one went away, so the state is rebuilt from the journal.",
      "wait",
    ),
};

/** {path, label, what, why, tone} */
export const narrate = (event, journal) =>
  STORIES[event.type]?.(event.payload, event, journal) ?? told([RUNTIME], event.type, event.type, "", "minor");
