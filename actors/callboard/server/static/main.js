// Choosing the page from the address, and asking for the token when the server wants one.

import { useToken } from "./api.js";
import { empty, h, notify, put } from "./dom.js";
import { evalsPage } from "./evals.js";
import { inboxPage } from "./inbox.js";
import { metricsPage } from "./metrics.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

const PAGES = { runs: runsPage, inbox: inboxPage, metrics: metricsPage, evals: evalsPage };
const main = document.querySelector("main");
let visit = new AbortController();

async function route() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [path, search] = location.hash.slice(2).split("?");
  const query = new URLSearchParams(search);
  if (query.has("token")) {
    useToken(query.get("token"));
    query.delete("token");
    history.replaceState(null, "", `#/${path}${query.size ? `?${query}` : ""}`);
  }
  const [first, id] = path.split("/");
  const name = Object.hasOwn(PAGES, first) ? first : "runs";
  for (const link of document.querySelectorAll(".top nav a"))
    link.ariaCurrent = link.hash === `#/${name}` ? "page" : null;
  notify(null);
  const page = h(id ? ".page.run" : ".page");
  put(main, page);
  try {
    await (id ? runPage(page, decodeURIComponent(id), query, signal) : PAGES[name](page, query, signal));
  } catch (error) {
    if (!signal.aborted) put(main, error.status === 401 ? signIn() : empty(error.message));
  }
}

function signIn() {
  const token = h("input", {
    type: "password",
    required: true,
    pattern: "[!-~]+",
    autocomplete: "off",
    "aria-label": "Token",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    useToken(token.value);
    route();
  };
  const hint = "Open the link that the server printed, or enter the value of CALLBOARD_TOKEN.";
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", "Sign in"),
    h("p.muted", hint),
    token,
    h("button.primary", "Continue"),
  );
}

addEventListener("hashchange", route);
route();
