// A line over the last few minutes, with one value a second.

import { duration, h, svg } from "./ui.js";

/** The seconds that a chart can span. It takes the first that holds its values. */
const SPANS = [60, 120, 300];

/** The line breaks where this many seconds in a row have no value. */
const BRIDGE = 5;

/** @type {(values: (number | null)[]) => boolean} */
const isHole = (values) => values.every((value) => value === null);

/**
 * The next 1, 2 or 5 times a power of ten.
 * @type {(value: number) => number}
 */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 5].find((step) => step * power >= value) ?? 10);
}

/**
 * @param {string} title
 * @param {(number | null)[]} values The last is now. Null is no value.
 * @param {(value: number) => string} format
 * @param {number} least The lowest top that the scale may have.
 * @returns {HTMLElement}
 */
export function chart(title, values, format, least) {
  const span = SPANS.find((span) => span >= values.length) ?? values.length;
  const top = roundUp(Math.max(least, ...values.map((value) => (value ?? 0) * 1.15)));
  let [line, area] = ["", ""];
  values.forEach((value, index) => {
    if (value === null) return;
    const [x, y] = [span - values.length + index, (100 - (100 * value) / top).toFixed(1)];
    const starts = isHole(values.slice(Math.max(0, index - BRIDGE), index));
    line += starts ? `M${x - 0.4} ${y}h0.4` : `L${x} ${y}`;
    area += starts ? `M${x} 100V${y}` : `L${x} ${y}`;
    if (isHole(values.slice(index + 1, index + 1 + BRIDGE))) area += "V100Z";
  });
  const now = values.at(-1) ?? null;
  return h("figure", { class: "chart" },
    h("figcaption", { class: "row" },
      h("span", { class: "label" }, title),
      h("span", { class: "figure end" }, now === null ? "–" : format(now))),
    h("div", { class: "plot" },
      svg("svg", { viewBox: `0 0 ${span - 1} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
        svg("path", { class: "grid", d: [0, 50, 100].map((y) => `M0 ${y}H${span - 1}`).join("") }),
        svg("path", { class: "area", d: area }),
        svg("path", { class: "line", d: line })),
      h("span", { class: "tick" }, format(top))),
    h("div", { class: "axis tick" }, h("span", {}, `${duration(span)} ago`), h("span", {}, "now")));
}
