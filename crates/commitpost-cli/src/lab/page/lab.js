// Shows what the server last read from the shop's files, and sends it the visitor's actions.

import { ask, byId, counted, explain, h, notice, pill, show } from "./ui.js";

/** @typedef {import("./ui.js").Tone} Tone */
/** @typedef {{ outbox: boolean, inbox: boolean }} Design */
/** @typedef {"after-commit" | "before-commit" | "publisher" | "consumer"} Crash */
/**
 * @typedef {object} Order
 * @property {number} number
 * @property {Crash | null} crash
 * @property {boolean} moving
 * @property {boolean} committed
 * @property {boolean | null} marked Null while the outbox has no event for it.
 * @property {number} deliveries
 * @property {number} charges
 */
/** @typedef {Record<"committed" | "lost" | "phantom" | "duplicates" | "charges" | "mischarged", number>} Tally */
/** @typedef {{ design: Design, orders: Order[], tally: Tally }} Shop */

/** @type {Shop | null} */
let shop = null;
let acting = false;
let asked = 0;
let shown = 0;

/**
 * Who is killed, and when.
 * @type {(design: Design) => Record<Crash, [string, string]>}
 */
const crashes = ({ outbox }) => ({
  "after-commit": ["app", "right after its commit"],
  "before-commit": ["app", `after ${outbox ? "writing the event" : "publishing"}, before its commit`],
  publisher: outbox
    ? ["relay", "between publish and mark"]
    : ["publisher", "after sending, so that it retries"],
  consumer: ["consumer", "after charging, before its commit"],
});

/** @type {(action: object) => Promise<void>} */
async function act(action) {
  if (acting) return;
  acting = true;
  const problem = byId("problem");
  problem.hidden = true;
  draw();
  const following = setInterval(refresh, 60);
  try {
    await ask("api/shop", action);
  } catch (error) {
    show(problem, notice("bad", explain(error)));
    problem.hidden = false;
  }
  clearInterval(following);
  acting = false;
  await refresh();
}

/** @type {(change: Partial<Design>) => Promise<void>} */
const rebuild = (change) => act({ build: { ...shop?.design, ...change } });

/** @type {(design: Design, part: keyof Design, label: string, names: string[]) => HTMLElement} */
function toggle(design, part, label, names) {
  const buttons = [false, true].map((on, index) => {
    const chosen = design[part] === on;
    const attributes = {
      id: `${part}-${on ? "on" : "off"}`,
      "aria-pressed": String(chosen),
      click: () => chosen || rebuild({ [part]: on }),
    };
    return h("button", attributes, names[index]);
  });
  const group = h("div", { role: "group", "aria-label": label }, ...buttons);
  return h("div", { class: "switch" }, h("span", { class: "label" }, label), group);
}

/** @type {(design: Design) => HTMLElement[]} */
function actions(design) {
  /** @type {(crash: string | null, title: string, detail: string) => HTMLElement} */
  const button = (crash, title, detail) =>
    h(
      "button",
      { id: crash ?? "place", class: crash ? "danger" : "primary", click: () => act({ order: crash }) },
      title,
      h("small", {}, detail),
    );
  return [
    button(null, "Place an order", "and let nothing go wrong"),
    ...Object.entries(crashes(design)).map(([crash, [who, when]]) =>
      button(crash, `Kill the ${who}`, when),
    ),
  ];
}

/** @type {(tally: Tally) => HTMLElement[]} */
function figures({ committed, lost, phantom, duplicates, charges, mischarged }) {
  /** @type {[string, number, string, Tone | false][]} */
  const all = [
    ["Committed", committed, "orders in the database", false],
    ["Lost", lost, "committed, never queued", lost > 0 && "bad"],
    ["Phantom", phantom, "queued, never committed", phantom > 0 && "bad"],
    ["Duplicated", duplicates, "extra copies in the queue", duplicates > 0 && "warn"],
    ["Applied", charges, mischarged ? `${counted(mischarged, "order")} charged wrongly` : "charges, none wrong", charges + mischarged > 0 && (mischarged ? "bad" : "good")],
  ];
  return all.map(([name, count, meaning, tone]) =>
    h(
      "div",
      { class: "card" },
      h("dt", {}, h("h3", {}, name)),
      h("dd", { id: name.toLowerCase(), class: `figure ${tone || ""}` }, String(count)),
      h("dd", { class: "label" }, meaning),
    ),
  );
}

/** @type {(design: Design) => HTMLElement[]} */
const stages = ({ outbox, inbox }) =>
  [
    ["App", outbox ? "one transaction" : "two separate writes"],
    ["Database", outbox ? "orders and outbox" : "orders"],
    ["Relay", outbox ? "publishes, then marks" : "none: the app publishes"],
    ["Queue", "keeps what it is sent"],
    ["Consumer", inbox ? "charges through the inbox" : "charges for every message"],
  ].map(([name, detail]) =>
    h(
      "li",
      { class: name === "Relay" && !outbox && "unused" },
      h("h3", {}, name),
      h("p", { class: "label" }, detail),
    ),
  );

/** @type {(order: Order) => [Tone, string]} */
function fate({ moving, committed, deliveries, charges }) {
  if (moving) return ["plain", "On its way"];
  if (!committed) return charges ? ["bad", "Phantom: charged for no order"] : ["good", "No order, no charge"];
  if (!deliveries) return ["bad", "Lost: never charged"];
  if (charges > 1) return ["bad", "Charged twice"];
  if (!charges) return ["warn", "Not charged yet"];
  return ["good", deliveries > 1 ? "Sent twice, charged once" : "Charged once"];
}

/** @type {(design: Design, order: Order) => HTMLElement} */
function lane(design, order) {
  const { number, crash, moving, committed, marked, deliveries, charges } = order;
  /** @type {(tone: Tone, text: string) => HTMLElement} */
  const step = (tone, text) => h("span", { class: `step ${tone}`, "data-key": text }, text);
  /** @type {(tone: Tone, text: string) => HTMLElement} */
  const absent = (tone, text) => step(tone, moving ? "" : text);
  /** @type {(count: number, word: string, repeated: Tone) => HTMLElement} */
  const reached = (count, word, repeated) => {
    if (!count) return committed ? absent("bad", "missing") : absent("plain", "nothing");
    return count > 1 ? step(repeated, `${word} ×${count}`) : step(committed ? "good" : "bad", word);
  };
  const [who, when] = crash ? crashes(design)[crash] : [];
  return h(
    "li",
    { "data-key": number },
    h(
      "div",
      { class: "row" },
      h("h3", {}, `Order ${number}`),
      h("span", { class: "label" }, who ? `${who} killed ${when}` : "no crash"),
      h("span", { class: "fate end" }, pill(...fate(order))),
    ),
    h(
      "div",
      { class: "lane" },
      step("good", "placed"),
      committed ? step("good", "committed") : absent("plain", "rolled back"),
      marked === null ? step("plain", "") : step(marked ? "good" : "warn", marked ? "marked" : "pending"),
      reached(deliveries, "queued", "warn"),
      reached(charges, "charged", "bad"),
    ),
  );
}

function draw() {
  if (!shop) return;
  const { design, orders, tally } = shop;
  show(byId("health"), acting ? pill("plain", "Working") : pill("good", "Ready"));
  show(
    byId("switches"),
    toggle(design, "outbox", "Publishing", ["Dual write", "Outbox"]),
    toggle(design, "inbox", "Inbox", ["Off", "On"]),
    h("span", { class: "label" }, "A switch starts a new shop, with no orders."),
    h("button", { id: "reset", class: "end", click: () => rebuild({}) }, "Start over"),
  );
  show(byId("actions"), ...actions(design));
  show(byId("tally"), ...figures(tally));
  show(byId("stages"), ...stages(design));
  const hint = "No orders yet. Try each crash, then switch to the outbox and the inbox and try again.";
  const lanes = orders.toReversed().map((order) => lane(design, order));
  show(byId("orders"), ...lanes, !orders.length && h("li", { class: "hint muted" }, hint));
}

async function refresh() {
  const turn = ++asked;
  try {
    /** @type {Shop | null} */
    const read = await ask("api/shop");
    // An answer that a later one has overtaken would move an order backwards.
    if (turn < shown) return;
    shown = turn;
    shop = read;
    draw();
  } catch {
    show(byId("health"), pill("bad", "The lab is not answering"));
  }
}

refresh();
setInterval(refresh, 1000);
