// Event search, and one event's way to its sinks.

import { ago, ask, bytes, empty, h, notice, pill, prose, table } from "./ui.js";

/** @typedef {import("./ui.js").Child} Child */

/**
 * @typedef {object} Summary
 * @property {string} id
 * @property {string} type
 * @property {string | null} aggregate_type
 * @property {string | null} key
 * @property {string | null} version
 * @property {string | null} time
 */

/**
 * @typedef {object} Content
 * @property {[string, string][]} attributes
 * @property {string} payload Its start, as text or in hexadecimal.
 * @property {boolean} binary
 * @property {boolean} clipped
 * @property {number} size
 */

/** @typedef {{place: string, state: string, mood: "done" | "waiting" | "stuck" | "unknown", detail: string}} Step */

/** @type {Record<Step["mood"], import("./ui.js").Tone>} */
const TONES = { done: "good", waiting: "warn", stuck: "bad", unknown: "plain" };

/** @type {(pairs: [string, Child][]) => HTMLElement} */
export const facts = (pairs) =>
  h("dl", { class: "facts" }, ...pairs.map(([label, value]) =>
    h("div", {}, h("dt", { class: "label" }, label), h("dd", {}, value || "–"))));

/** @type {(id: string) => HTMLElement} */
export const eventLink = (id) =>
  h("a", { class: "mono", href: `#event?${new URLSearchParams({ q: id })}` }, id);

/** @type {(type: string | null, key: string | null) => string} */
export const aggregate = (type, key) => [type, key].filter(Boolean).join(" / ");

/**
 * The payload is never parsed, which could round its numbers.
 * @type {(content: Content) => HTMLElement}
 */
export function payload({ payload, binary, clipped, size }) {
  const notes = [bytes(size), binary && "in hexadecimal", clipped && "the start only"];
  return h("div", {},
    h("p", { class: "label" }, `Payload (${notes.filter(Boolean).join(", ")})`),
    h("pre", { class: "payload" }, payload));
}

/** @type {(query: string) => Promise<Child[]>} */
export async function searchView(query) {
  /** @type {{events: Summary[], faults: string[]}} */
  const { events, faults } = await ask(`api/events?${new URLSearchParams({ q: query })}`);
  const rows = events.map((event) => [
    eventLink(event.id),
    event.type,
    aggregate(event.aggregate_type, event.key),
    event.version,
    event.time && ago(event.time),
  ]);
  return [
    ...faults.map((fault) => notice("bad", fault)),
    rows.length > 0
      ? table(["Event", "Type", "Key", "Version", "Written"], rows)
      : empty("No events found", "The search covers the outbox's archive and parked events. It matches a whole id, key or type."),
  ];
}

/** @type {(id: string) => Promise<Child[]>} */
export async function traceView(id) {
  /** @type {{traces: {event: Summary, steps: Step[], content: Content}[], faults: string[]}} */
  const { traces, faults } = await ask(`api/trace?${new URLSearchParams({ q: id })}`);
  const cards = traces.flatMap(({ event, steps, content }) => [
    h("section", { class: "card stack event" },
      h("h2", {}, event.type || "Event"),
      facts([
        ["Event", h("span", { class: "mono" }, event.id)],
        ["Key", aggregate(event.aggregate_type, event.key)],
        ["Version", event.version],
        ["Written", event.time],
      ]),
      payload(content),
      h("details", {},
        h("summary", {}, "All attributes"),
        h("pre", {}, content.attributes.map((pair) => pair.join(": ")).join("\n")))),
    h("section", { class: "card" },
      h("ol", { class: "way" }, ...steps.map(({ place, state, mood, detail }) =>
        h("li", { class: TONES[mood] },
          h("div", { class: "row" }, h("h3", {}, place), pill(TONES[mood], state)),
          h("p", { class: "muted" }, ...prose(detail)))))),
  ]);
  return [
    ...faults.map((fault) => notice("bad", fault)),
    ...cards,
    cards.length === 0 && empty("No such event", "It is neither in the archive nor parked. It may have been pruned."),
  ];
}
