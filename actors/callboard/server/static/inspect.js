// Beside the diagrams: the run as it stood at the chosen event, that event, and what the model was sent.

import { get, runPath } from "./api.js";
import { empty, fact, h, pill, runLink } from "./dom.js";
import { asText, count, dollars, duration } from "./format.js";
import { jsonTree, shortened } from "./json.js";

const MAX_STEPS = 12;
const MAX_CHARS = 4000;

export function standing(state) {
  const steps = state.plan?.steps ?? [];
  const active = steps.filter((step) => state.current_steps.includes(step.id));
  const shown = (steps.length > MAX_STEPS ? active : steps).slice(0, MAX_STEPS);
  return [
    h(
      ".facts",
      fact("Run status", pill(state.status)),
      fact("Plan version", state.plan ? `v${state.plan.version}` : "–"),
      fact("Events", count(state.seq)),
      fact("Current step", state.current_steps.join(", ") || "–"),
      fact("Step status", active.length ? (active[0].phase?.replace("_", " ") ?? active[0].status) : "–"),
      fact("Observations", count(Object.keys(state.observations).length)),
    ),
    h(
      ".controls.steps",
      shown.map((step) => pill(step.status, `${step.id} ${step.status}`)),
    ),
  ];
}

/** Each gives the content of its tab. */
export const PANELS = {
  State: async ({ state, before }) => jsonTree(state, before),
  Event: async ({ event }) => [
    event.payload.child && h("p", "Child run: ", runLink(event.payload.child)),
    jsonTree(event),
  ],
  Request: request,
};

async function request({ event, journal, signal }) {
  const own = journal.spanOf(event);
  const span =
    own?.kind === "model" ? own : journal.spans.findLast((one) => one.kind === "model" && one.start.seq <= event.seq);
  if (!span) return empty("The model has not been called yet at this point.");
  const sent = await get(`${runPath(event.run_id)}/request`, { seq: span.start.seq }, signal);
  const reply = span.end?.payload.reply;
  return [
    h(
      ".facts",
      fact("Model", reply?.model ?? "–"),
      fact("Took", duration(span.end && span.end.timestamp - span.start.timestamp)),
      fact("Cost", dollars(reply?.usage.cost)),
      fact("Tokens in", count(reply?.usage.input_tokens)),
      fact("Cached", count(reply?.usage.cached_tokens)),
      fact("Tokens out", count(reply?.usage.output_tokens)),
    ),
    h("p.muted", `Sent at event ${span.start.seq}, for ${span.name}.`),
    sent.instructions && message({ role: "system", content: sent.instructions }),
    sent.messages.map(message),
    sent.tools.length > 0 && h("details", h("summary", `Tools (${sent.tools.length})`), jsonTree(sent.tools)),
    sent.output_schema && h("details", h("summary", "Output schema"), jsonTree(sent.output_schema)),
    reply && message({ role: "reply", content: reply.text, calls: reply.calls }),
  ];
}

function message({ role, name, content, calls = [], files = [] }) {
  const parts = [
    content,
    ...calls.map((call) => `${call.name}(${call.arguments})`),
    ...files.map((file) => `[${file.name ?? "file"}: ${file.media_type}, ${count(file.size)} bytes]`),
  ];
  const text = asText(parts.filter(Boolean).join("\n"));
  return h(".message", { "data-role": role }, h("b", role, name && ` ${name}`), h("pre", shortened(text, MAX_CHARS)));
}
