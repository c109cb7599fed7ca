// One run: its diagrams, a cursor that steps through its events, and how it stood at the cursor.

import { follow, get, post, runPath } from "./api.js";
import { action, fact, h, pill, put, runLink, serial, sleep } from "./dom.js";
import { count, dollars, duration } from "./format.js";
import { showCalls } from "./inbox.js";
import { PANELS, standing } from "./inspect.js";
import { Journal } from "./journal.js";
import { lanesView } from "./lanes.js";
import { narrate } from "./narrate.js";
import { planView } from "./plan.js";
import { waterfallView } from "./waterfall.js";

const VIEWS = { Swimlanes: lanesView, Plan: planView, Waterfall: waterfallView };
const COMMANDS = {
  queued: { Pause: "pause", Cancel: "cancel" },
  running: { Pause: "pause", Cancel: "cancel" },
  paused: { Resume: "resume", Cancel: "cancel" },
  failed: { Retry: "resume" },
};
const KEYS = {
  ArrowLeft: -1,
  ArrowUp: -1,
  ArrowRight: 1,
  ArrowDown: 1,
  PageUp: -10,
  PageDown: 10,
  Home: -Infinity,
  End: Infinity,
};

export async function runPage(page, id, query, signal) {
  const screen = new RunScreen(id, Number.parseInt(query.get("at"), 10) || null, signal);
  const following = follow(id, (events) => screen.take(events), signal);
  screen.readAhead();
  put(page, screen.layout());
  addEventListener("keydown", (event) => screen.press(event), { signal });
  await following;
}

function tabs(names, choose) {
  const pick = (chosen) => {
    for (const button of buttons) button.ariaSelected = String(button.textContent === chosen);
    choose(chosen);
  };
  const buttons = names.map((name, i) =>
    h("button", { type: "button", role: "tab", "aria-selected": String(!i), onclick: () => pick(name) }, name),
  );
  return h(".tabs", { role: "tablist" }, buttons);
}

class RunScreen {
  journal = new Journal();
  panel = "State";
  parts = {
    header: h(".heading"),
    calls: h(".stack.calls"),
    diagram: h(".diagram"),
    caption: h(".caption", { "aria-live": "polite" }),
    position: h("span.position"),
    slider: h("input", {
      type: "range",
      min: 1,
      "aria-label": "Event",
      oninput: (event) => this.select(event.target.valueAsNumber),
    }),
    standing: h(".standing"),
    panel: h(".scroll.grow.panel"),
  };
  #states = new Map();
  #frame = 0;
  #ahead;

  /** `pinned` is the chosen event, or null to stay with the latest. */
  constructor(id, pinned, signal) {
    Object.assign(this, { id, pinned, signal });
    this.#open("Swimlanes");
  }

  get cursor() {
    return Math.max(1, Math.min(this.pinned ?? Infinity, this.journal.events.length));
  }

  layout() {
    const { header, calls, diagram, caption, position, slider, standing, panel } = this.parts;
    const step = (label, sign, by) =>
      h(
        "button",
        { type: "button", "aria-label": label, title: label, onclick: () => this.select(this.cursor + by) },
        sign,
      );
    const steps = h(
      ".segments",
      step("First", "«", -Infinity),
      step("Back", "‹", -1),
      step("Forward", "›", 1),
      step("Latest", "»", Infinity),
    );
    const views = tabs(Object.keys(VIEWS), (name) => this.#open(name));
    const panels = tabs(Object.keys(PANELS), (name) => {
      this.panel = name;
      this.#inspect();
    });
    const stage = h("section.card.stage", h(".toolbar", views, slider, position, steps), diagram, caption);
    return [header, calls, h(".split", stage, h("aside.card.side", standing, panels, panel))];
  }

  /** Keep the server busy while the events are being parsed. If this fails, so will the requests that it spares. */
  readAhead() {
    this.#ahead = get(`${runPath(this.id)}/state`, {}, this.signal)
      .then((state) => {
        // The present is the state at the last event only if no child can have moved since.
        if (!state.children.length) this.#states.set(state.seq, state);
        if (state.seq > 1 && !this.pinned) this.#stateAt(state.seq - 1);
        const metrics = this.#metrics();
        metrics.catch(() => {});
        return { seq: state.seq, metrics };
      })
      .catch(() => null);
  }

  #metrics = () => get(`${runPath(this.id)}/metrics`, {}, this.signal);

  take(events) {
    for (const event of events) this.journal.add(event);
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#draw();
      this.#refresh();
    });
  }

  select(seq) {
    this.pinned = seq >= this.journal.events.length ? null : Math.max(1, seq);
    this.#draw();
  }

  press(event) {
    if (
      !Object.hasOwn(KEYS, event.key) ||
      event.target.matches("input") ||
      event.altKey ||
      event.metaKey ||
      event.ctrlKey
    )
      return;
    event.preventDefault();
    this.select(this.cursor + KEYS[event.key]);
  }

  #open(name) {
    this.view = VIEWS[name](this.journal, (seq) => this.select(seq));
    put(this.parts.diagram, this.view.node);
    this.#draw();
  }

  #draw() {
    const { journal, cursor, parts } = this;
    const event = journal.events[cursor - 1];
    if (!event) return;
    const { what, why, tone } = narrate(event, journal);
    const typing = this.pinned === null && [...journal.live.values()].join(" · ").slice(-300);
    parts.caption.dataset.tone = tone;
    put(parts.caption, h("p", h("code", event.type), h("b", what)), typing ? h("p.typing", typing) : h("p.muted", why));
    Object.assign(parts.slider, { max: journal.events.length, value: cursor });
    put(parts.position, `${count(cursor)} / ${count(journal.events.length)}`);
    this.view.update(cursor, this.state);
    if (this.state?.seq !== cursor) this.#inspect();
  }

  /** The states of the last few events are kept, since stepping needs each twice. */
  #stateAt(seq) {
    if (!this.#states.has(seq)) {
      const state = get(`${runPath(this.id)}/state`, { at: seq }, this.signal);
      state.catch(() => this.#states.delete(seq));
      this.#states.set(seq, state);
      if (this.#states.size > 20) this.#states.delete(this.#states.keys().next().value);
    }
    return this.#states.get(seq);
  }

  #inspect = serial(async () => {
    const { journal, cursor, parts, signal } = this;
    const shown = `${this.panel} ${cursor}`;
    if (shown === this.shown || !journal.events.length) return;
    await this.#ahead;
    const [state, before] = await Promise.all([
      this.#stateAt(cursor),
      cursor > 1 ? this.#stateAt(cursor - 1) : undefined,
    ]);
    const content = await PANELS[this.panel]({ state, before, event: journal.events[cursor - 1], journal, signal });
    Object.assign(this, { state, shown });
    put(parts.standing, standing(state));
    put(parts.panel, content).scrollTop = 0;
    this.view.update(this.cursor, state);
    // The first change is always `seq`.
    const change = parts.panel.querySelectorAll(".changed")[1];
    if (change) parts.panel.scrollTop = change.offsetTop - parts.panel.clientHeight / 3;
    if (!signal.aborted)
      history.replaceState(null, "", `#/${runPath(this.id)}${this.pinned ? `?at=${this.pinned}` : ""}`);
  });

  /** The heading and the open calls are about the present, wherever the cursor is. */
  #refresh = serial(async () => {
    const { id, journal, parts, signal } = this;
    if (this.refreshed === journal.events.length) return;
    this.refreshed = journal.events.length;
    const ahead = await this.#ahead;
    const [latest, metrics] = await Promise.all([
      this.#stateAt(this.refreshed),
      ahead?.seq === this.refreshed ? ahead.metrics : this.#metrics(),
    ]);
    // A child's calls can move on after the last event here.
    const run = latest.children.length ? await get(runPath(id), {}, signal) : { ...latest, agent: null, run_id: id };
    // The stream of a run that has ended is over, so what comes of a command needs a new one.
    const changed = async () => metrics.ended && dispatchEvent(new HashChangeEvent("hashchange"));
    const decidable = run.status === "paused" && run.pending.length > 0 && !run.error;
    const offered = Object.entries(COMMANDS[run.status] ?? {}).filter(([label]) => !decidable || label === "Cancel");
    const command = ([label, verb]) => action(label, () => post(`${runPath(id)}/${verb}`).then(changed));
    put(parts.header, heading(run, journal.events[0].payload, metrics), h(".controls", offered.map(command)));
    showCalls(parts.calls, [run], changed);
    await sleep(0.3);
  });
}

function heading(run, start, metrics) {
  const session = h("a.quiet", { href: `#/runs?${new URLSearchParams({ session_id: run.session_id })}` }, "session");
  const links = [
    run.run_id,
    " · ",
    session,
    start.user_id && ` · ${start.user_id}`,
    start.parent_id && [" · ", runLink(start.parent_id, "parent")],
  ];
  const { input_tokens: sent, output_tokens: written, cost } = metrics.usage;
  const verdict = run.check && (run.check.passed ? pill("completed", "check passed") : pill("failed", "check failed"));
  return [
    h(
      ".grow",
      h(".controls", h("h1", start.agent), pill(run.status), verdict, run.error && h("code", run.error.code)),
      h("p.mono.muted", links),
    ),
    h(
      ".facts",
      fact("Duration", duration(metrics.seconds)),
      fact("Model calls", count(metrics.model_calls)),
      fact("Tool calls", count(metrics.tool_calls)),
      fact("Tokens", count(sent + written)),
      fact("Cost", dollars(cost)),
    ),
  ];
}
