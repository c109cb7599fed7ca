// JSON as a tree, with what differs from an earlier value marked.

import { action, h } from "./dom.js";
import { literal } from "./format.js";

const MAX_ITEMS = 100;
const MAX_CHARS = 600;

const isBranch = (value) => value !== null && typeof value === "object" && !JSON.isRawJSON?.(value);

export function jsonTree(value, before = value) {
  return h(".json", branch(null, value, before));
}

function branch(key, value, before) {
  const name = key !== null && h("span.key", `${literal(key)}: `);
  const changed = value !== before && JSON.stringify(value) !== JSON.stringify(before);
  const entries = isBranch(value) ? Object.entries(value) : [];
  if (!entries.length) {
    const text = literal(JSON.stringify(value));
    return h(changed ? ".changed" : "div", name, h(`span.${value === null ? "null" : typeof value}`, shortened(text)));
  }
  const isList = Array.isArray(value);
  const child = ([at, item]) => branch(isList ? null : at, item, changed ? before?.[at] : item);
  const rest =
    entries.length > MAX_ITEMS && more(`${entries.length - MAX_ITEMS} more`, () => entries.slice(MAX_ITEMS).map(child));
  return h(
    "div",
    name,
    isList ? "[" : "{",
    h(".indent", entries.slice(0, MAX_ITEMS).map(child), rest),
    isList ? "]" : "}",
  );
}

/** Text, with all but its start behind a button. */
export function shortened(text, length = MAX_CHARS) {
  if (text.length <= length) return text;
  return [
    text.slice(0, length),
    more(`${(text.length - length).toLocaleString("en")} more characters`, () => text.slice(length)),
  ];
}

function more(label, content) {
  const button = action(label, async () => button.replaceWith(h("span", content())), ".more");
  return button;
}
