// A scrolling list of rows of one height that builds only those in view, so that its length costs nothing.

import { h, put } from "./dom.js";

export function rows(height, head, build) {
  const body = h(".rows");
  const node = h(".scroll.grow", { onscroll: () => draw() }, head, body);
  let length = 0;
  let drawn;
  let revealed = 0;
  new ResizeObserver(() => update(length, revealed)).observe(node);

  function draw() {
    const first = Math.max(0, Math.floor(node.scrollTop / height) - 4);
    const last = Math.min(length, first + Math.ceil(screen.height / height) + 8);
    if (drawn === `${first} ${last}`) return;
    drawn = `${first} ${last}`;
    const place = (index) => {
      const row = build(index);
      Object.assign(row.style, { top: `${index * height}px`, height: `${height}px` });
      return row;
    };
    put(
      body,
      Array.from({ length: last - first }, (_, i) => place(first + i)),
    );
  }

  /** Redraw with `total` rows, scrolling to the row `reveal` if it is given and out of view. */
  function update(total, reveal) {
    length = total;
    body.style.height = `${total * height}px`;
    if (reveal != null) {
      revealed = reveal;
      const lowest = (reveal + 2) * height + head.offsetHeight - node.clientHeight;
      node.scrollTop = Math.max(lowest, Math.min(node.scrollTop, (reveal - 1) * height));
    }
    drawn = null;
    draw();
  }

  return { node, update };
}

/** A row's place in time, for the style sheet. */
export const tense = (seq, cursor) => (seq === cursor ? "now" : seq < cursor ? "past" : "future");
