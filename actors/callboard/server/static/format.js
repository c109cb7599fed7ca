// Values as text.

const orDash = (show) => (value) => (value == null ? "–" : show(value));

export const count = orDash((n) => n.toLocaleString("en"));
export const compact = orDash((n) => n.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 }));
export const percent = orDash((share) => `${(share * 100).toFixed(1)}%`);
export const dollars = orDash((cost) => `$${cost >= 1 || cost === 0 ? cost.toFixed(2) : Number(cost.toPrecision(2))}`);
export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const duration = orDash((seconds) => {
  if (seconds < 1) return `${(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
});

/** Characters that would reorder what an approver reads are spelt out. */
export const literal = (text) =>
  text.replace(/[\u202a-\u202e\u2066-\u2069]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);

export const asText = (value, indent) =>
  literal(typeof value === "string" ? value : JSON.stringify(value, null, indent));

export function clip(value, length = 160) {
  const text = asText(value);
  return text.length > length ? `${text.slice(0, length)}…` : text;
}
