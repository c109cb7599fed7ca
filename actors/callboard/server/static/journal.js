// A run's events as they arrive, with what the diagrams need to look up: plans, calls, and how long each took.

const SETTLES = new Set(["tool_result", "tool_resolved", "tool_retry", "tool_deferred", "decision"]);

export class Journal {
  events = [];
  plans = [];
  /** Model calls, tool calls and waits for a person: {kind, name, start, end}, where both ends are events. */
  spans = [];
  /** Text of the replies in progress, by step. */
  live = new Map();
  #names = new Map();
  #open = new Map();
  #spanAt = new Map();

  add(event) {
    const { type, step, payload } = event;
    if (type === "token") this.live.set(step, (this.live.get(step) ?? "") + payload.text);
    else if (type === "reset" || type.startsWith("llm_")) this.live.delete(step);
    else if (type === "run_end") this.live.clear();
    if (event.seq == null) return;
    this.events.push(event);
    if (type === "plan") this.plans.push(event);
    for (const call of payload.reply?.calls ?? []) this.#names.set(call.id, call.name);
    if (payload.name) this.#names.set(payload.call_id, payload.name);
    const key = payload.call_id ? `call ${payload.call_id}` : `step ${step}`;
    if (type === "llm_request") this.#begin(key, "model", step, event);
    else if (type === "tool_call") this.#begin(key, "tool", payload.name, event);
    else if (type === "tool_held") this.#begin(key, "held", payload.name, event);
    else if (type === "llm_response" || type === "llm_error" || SETTLES.has(type)) this.#end(key, event);
    else if (type === "run_end") for (const open of [...this.#open.keys()]) this.#end(open, event);
  }

  #begin(key, kind, name, start) {
    this.#end(key, start);
    const span = { kind, name, start, end: null };
    this.spans.push(span);
    this.#open.set(key, span);
    this.#spanAt.set(start.seq, span);
  }

  #end(key, end) {
    const span = this.#open.get(key);
    if (!span) return;
    span.end = end;
    this.#open.delete(key);
    this.#spanAt.set(end.seq, span);
  }

  /** The span that an event begins or ends. */
  spanOf = (event) => this.#spanAt.get(event.seq);
  toolOf = (event) => this.#names.get(event.payload.call_id) ?? event.payload.call_id;
  sinceStart = (event) => event.timestamp - this.events[0].timestamp;
}
