// Building elements. Strings become text nodes, and nothing here parses HTML.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style")
      for (const [property, setting] of Object.entries(value)) node.style.setProperty(property, setting);
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  return put(node, children);
}

function make(create, selector, rest) {
  const [tag, ...classes] = selector.split(".");
  const node = create(tag || "div");
  if (classes.length) node.setAttribute("class", classes.join(" "));
  return fill(node, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

/** `h("a.quiet", {href}, "text")`. The attributes are optional, and absent children are skipped. */
export const h = (selector, ...rest) => make((tag) => document.createElement(tag), selector, rest);
export const svg = (selector, ...rest) =>
  make((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, rest);

/** Replace a node's children. */
export function put(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

export const pill = (status, label = status) => h("span.pill", { "data-status": status }, label);
export const runLink = (id, label = id) => h("a.mono", { href: `#/runs/${encodeURIComponent(id)}` }, label);
export const empty = (text) => h("p.empty", text);
export const fact = (label, value) => h(".fact", { "data-fact": label }, h("span", label), h("b", value));

/** `columns` maps a heading to a function of the row. A heading that ends in a space is for figures. */
export function table(columns, rows) {
  const cells = (tag, content) =>
    Object.entries(columns).map(([heading, show]) =>
      h(heading.endsWith(" ") ? `${tag}.figure` : tag, content(heading, show)),
    );
  const head = h(
    "tr",
    cells("th", (heading) => heading),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      cells("td", (_, show) => show(row)),
    ),
  );
  return h(".card.scroll", h("table", h("thead", head), h("tbody", body)));
}

export function notify(error) {
  if (error?.name === "AbortError") return;
  const notice = document.getElementById("notice");
  notice.textContent = error?.message ?? "";
  notice.hidden = !error;
}

/** A button that is disabled while its work is under way, and reports a failure. */
export function action(label, work, kind = "") {
  const onclick = async () => {
    button.disabled = true;
    notify(null);
    await work().catch(notify);
    button.disabled = false;
  };
  const button = h(`button${kind}`, { type: "button", onclick }, label);
  return button;
}

/** Runs `work` one at a time. Calls that come meanwhile make it run once more. */
export function serial(work) {
  let wanted = false;
  let running = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      await work().catch(notify);
    }
    running = false;
  };
}

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

/** Repeat `work` while the page is in view, until the signal says that it was left. */
export async function poll(signal, seconds, work) {
  for (await sleep(seconds); !signal.aborted; await sleep(seconds)) if (!document.hidden) await work().catch(notify);
}
