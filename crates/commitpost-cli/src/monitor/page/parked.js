// Dead letters and gaps.

import { aggregate, eventLink, facts, payload } from "./events.js";
import { ago, ask, byId, counted, duration, empty, explain, h, notice, number, pill, table } from "./ui.js";

/** @typedef {import("./ui.js").Child} Child */
/** @typedef {import("./events.js").Content} Content */

/**
 * @typedef {object} Letter
 * @property {string} shelf With `number`, it names the letter.
 * @property {number} number
 * @property {string} place
 * @property {"dead" | "skipped" | "retry" | "discard"} state
 * @property {string} event_id
 * @property {string} event_type
 * @property {string | null} aggregate_type
 * @property {string | null} key
 * @property {string} error
 * @property {number} attempts
 * @property {number} held
 * @property {string} parked_at
 */

/**
 * @typedef {object} Gap
 * @property {string} consumer
 * @property {string} aggregate_type
 * @property {string} key
 * @property {string} version
 * @property {string} missing_through
 * @property {number} parked
 * @property {number} age_seconds
 */

/** The payloads of this many letters show without being asked for. */
const OPEN = 10;

/** @type {Map<string, Content | "wanted">} */
const contents = new Map();

/** @type {Map<string, string>} Why the last action on a letter failed. */
const failures = new Map();

/** @type {(letter: Letter) => string} */
const keyOf = ({ shelf, number, event_id }) => JSON.stringify([shelf, number, event_id]);

/** @type {() => Promise<boolean>} */
function confirmDiscard() {
  const dialog = /** @type {HTMLDialogElement} */ (byId("confirm"));
  byId("keep").onclick = () => dialog.close();
  byId("discard").onclick = () => dialog.close("discard");
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "discard");
  });
}

/** @type {(letter: Letter, action: "retry" | "discard") => Promise<void>} */
async function decide(letter, action) {
  if (action === "discard" && !(await confirmDiscard())) return;
  failures.delete(keyOf(letter));
  try {
    await ask("api/dead", { shelf: letter.shelf, number: letter.number, action });
  } catch (error) {
    failures.set(keyOf(letter), explain(error));
  }
}

/** @type {(letter: Letter, refresh: () => void) => HTMLElement} */
function letterCard(letter, refresh) {
  const [key, { state }] = [keyOf(letter), letter];
  const [content, failure] = [contents.get(key), failures.get(key)];
  const pills = {
    dead: pill("bad", "Dead letter"),
    skipped: pill("warn", "Skipped"),
    retry: pill("plain", "Retrying"),
    discard: pill("plain", "Discarding"),
  };
  const disabled = state === "discard" && "";
  const open = () => {
    contents.set(key, "wanted");
    refresh();
  };
  return h("section", { class: "card stack letter", "data-key": key },
    h("header", { class: "row" },
      h("h2", {}, letter.event_type),
      pills[state],
      h("div", { class: "row end" },
        h("button", { class: "primary retry", disabled, click: () => decide(letter, "retry").then(refresh) }, "Retry"),
        h("button", { class: "danger discard", disabled, click: () => decide(letter, "discard").then(refresh) }, "Discard"))),
    failure && notice("warn", failure),
    facts([
      ["Event", eventLink(letter.event_id)],
      ["Key", aggregate(letter.aggregate_type, letter.key)],
      ["Refused by", letter.place],
      ["Attempts", number(letter.attempts)],
      ["Held behind it", counted(letter.held, "event")],
      ["Parked", ago(letter.parked_at)],
    ]),
    h("p", { class: "notice bad mono" }, letter.error),
    typeof content === "object"
      ? payload(content)
      : h("p", { class: "row" }, h("button", { click: open }, "Show payload")));
}

/** @type {(refresh: () => void) => Promise<Child[]>} */
export async function deadView(refresh) {
  /** @type {{letters: Letter[], more: boolean, faults: string[]}} */
  const { letters, more, faults } = await ask("api/dead");
  for (const [index, letter] of letters.entries()) {
    const [key, known] = [keyOf(letter), contents.get(keyOf(letter))];
    if (known === "wanted" || (!known && index < OPEN)) {
      const query = new URLSearchParams({ shelf: letter.shelf, number: String(letter.number) });
      /** @type {Content | null} */
      const content = await ask(`api/dead/event?${query}`);
      if (content) contents.set(key, content);
    }
  }
  return [
    ...faults.map((fault) => notice("bad", fault)),
    ...letters.map((letter) => letterCard(letter, refresh)),
    more && notice("plain", "These are the oldest. `commitpost dead list` shows them all, and `commitpost dead retry --all` retries them."),
    letters.length + faults.length === 0 &&
      empty("No dead letters", "An event that a sink keeps refusing waits here, with its error, while other keys flow."),
  ];
}

/** @type {() => Promise<Child[]>} */
export async function gapsView() {
  /** @type {{gaps: Gap[], more: boolean, faults: string[]}} */
  const { gaps, more, faults } = await ask("api/gaps");
  const rows = gaps.map((gap) => {
    const [first, last] = [String(BigInt(gap.version) + 1n), gap.missing_through];
    return [
      gap.consumer,
      h("a", { href: `#events?${new URLSearchParams({ q: gap.key })}` }, aggregate(gap.aggregate_type, gap.key)),
      gap.version,
      first === last ? last : `${first} to ${last}`,
      counted(gap.parked, "event"),
      duration(Math.max(1, gap.age_seconds)),
    ];
  });
  return [
    ...faults.map((fault) => notice("bad", fault)),
    rows.length > 0 && table(["Consumer", "Key", "At version", "Missing", "Parked", "Open for"], rows),
    more && notice("plain", "These are the oldest. `commitpost inbox gaps` shows more."),
    rows.length > 0 && notice("plain", "Send what is missing with `commitpost replay --key KEY`, or give up on it with `commitpost inbox skip --key KEY`."),
    rows.length + faults.length === 0 &&
      empty("No gaps", "When an `ordered` inbox gets an event before the one that it follows, its key waits here."),
  ];
}
