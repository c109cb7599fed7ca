// Talking to the server. The token lives in this tab's storage and travels only in a header.

import { sleep } from "./dom.js";

const KEY = `callboard-token:${location.pathname}`;

export const useToken = (token) => sessionStorage.setItem(KEY, token);
export const runPath = (id) => `runs/${encodeURIComponent(id)}`;

async function send(path, options) {
  const token = sessionStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(path, { ...options, headers, redirect: "error" });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  const message = problem?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

// An approver must see the very number that the tool will get, which a double may not hold.
const exact = (_key, value, context) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && JSON.rawJSON ? JSON.rawJSON(context.source) : value;
export const parse = (text) => JSON.parse(text, /\d{16}/.test(text) ? exact : undefined);

export async function get(path, query = {}, signal = undefined) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return parse(await (await send(`${path}?${new URLSearchParams(given)}`, { signal })).text());
}

export const post = (path, body = {}) => send(path, { method: "POST", body: JSON.stringify(body) });

/** Pass a run's events to `take` in batches, reconnecting until it has ended. EventSource cannot send a header. */
export async function follow(id, take, signal) {
  let after = 0;
  let ended = false;
  for (let wait = false; !ended; wait = true) {
    // What is already stored goes in one batch, so that the page does not chase it.
    const stored = [];
    try {
      for await (const events of frames(await send(`${runPath(id)}/events?after=${after}&wait=${wait}`, { signal }))) {
        for (const event of events) {
          after = event.seq ?? after;
          if (event.type === "run_end" || event.type === "retried") ended = event.type === "run_end";
        }
        if (wait) take(events);
        else stored.push(events);
      }
    } catch (error) {
      if (signal.aborted || error.status < 429) throw error;
    }
    if (!wait) take(stored.flat());
    else if (!ended) await sleep(1);
  }
}

async function* frames(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    rest += chunk.value;
    if (!chunk.value.includes("\n")) continue;
    const whole = rest.split("\n\n");
    rest = whole.pop();
    yield whole
      .filter((frame) => !frame.startsWith(":"))
      .map((frame) => parse(frame.slice(frame.indexOf("\ndata: ") + 7)));
  }
}
