// What every page shares: building elements, asking the server, and putting numbers into words.
// Text only ever becomes a text node or an attribute's value, so none can become markup.

/** @typedef {Node | string | false | null | undefined} Child */
/** @typedef {Record<string, string | number | false | ((event: Event) => unknown)>} Attributes */
/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */

/**
 * @template {Element} T
 * @param {T} element
 * @param {Attributes} attributes A function listens for the event of that name.
 * @param {Child[]} children
 * @returns {T}
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, String(value));
  }
  for (const child of children) if (child) element.append(child);
  return element;
}

/** @type {(tag: string, attributes: Attributes, ...children: Child[]) => HTMLElement} */
export const h = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(id: string) => HTMLElement} */
export function byId(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no #${id}`);
  return element;
}

/**
 * Makes `children` the content of `parent`. A node whose attributes are unchanged stays, with its
 * focus, its selection and its old listeners: give it a `data-key` if those depend on the data.
 * @type {(parent: Node, ...children: Child[]) => void}
 */
export function show(parent, ...children) {
  const wanted = [...h("div", {}, ...children).childNodes];
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.appendChild(node);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) show(old, ...node.childNodes);
    else old.replaceWith(node);
  });
}

/** @type {(tone: Tone, text: string) => HTMLElement} */
export const pill = (tone, text) => h("span", { class: `pill ${tone}` }, text);

/**
 * One of the server's messages, with its `commands` set as code.
 * @type {(text: string) => Child[]}
 */
export const prose = (text) =>
  text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));

/** @type {(tone: Tone, text: string) => HTMLElement} */
export const notice = (tone, text) => h("p", { class: `notice ${tone}` }, ...prose(text));

/** @type {(heading: string, text: string) => HTMLElement} */
export const empty = (heading, text) =>
  h("div", { class: "card empty" }, h("h2", {}, heading), h("p", {}, ...prose(text)));

/** @type {(headings: string[], rows: Child[][]) => HTMLElement} */
export function table(headings, rows) {
  const head = h("tr", {}, ...headings.map((heading) => h("th", {}, heading)));
  const body = rows.map((cells) =>
    h("tr", {}, ...cells.map((cell, i) => h("td", { "data-label": headings[i] ?? "" }, cell))),
  );
  const whole = h("table", {}, h("thead", {}, head), h("tbody", {}, ...body));
  return h("div", { class: "card table" }, whole);
}

/** The server wants a token, or another one. */
export class Unauthorized extends Error {}

/**
 * Gets JSON or, given a body, posts it. Any refusal is thrown, with the server's words.
 * @template T
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function ask(path, body) {
  const headers = new Headers({ "content-type": "application/json" });
  const token = sessionStorage.getItem("token");
  if (token) headers.set("authorization", `Bearer ${token}`);
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...request, headers, signal: AbortSignal.timeout(60_000) });
  if (response.status === 401) throw new Unauthorized();
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @type {(error: unknown) => string} */
export const explain = (error) => (error instanceof Error ? error.message : String(error));

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(value: number) => string} */
export const number = (value) => (value < 10_000 ? whole : compact).format(value);

/** @type {(count: number, noun: string) => string} */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @type {(value: number, units: [number, string][]) => string} */
function inUnits(value, units) {
  const [size, name] = units.findLast(([size]) => value >= size) ?? units[0] ?? [1, ""];
  return `${Number((value / size).toFixed(value < 10 * size ? 1 : 0))} ${name}`;
}

/** @type {(seconds: number) => string} */
export const duration = (seconds) =>
  inUnits(seconds, [[0.001, "ms"], [1, "s"], [60, "min"], [3600, "h"], [86_400, "d"]]);

/** @type {(count: number) => string} */
export const bytes = (count) =>
  inUnits(count, [[1, "B"], [1e3, "kB"], [1e6, "MB"], [1e9, "GB"], [1e12, "TB"]]);

/**
 * A time in RFC 3339, as its age. The exact time shows on hover.
 * @type {(time: string) => HTMLElement}
 */
export function ago(time) {
  const seconds = Math.max(1, Math.round((Date.now() - Date.parse(time)) / 1000));
  return h("time", { datetime: time, title: time }, `${duration(seconds)} ago`);
}
