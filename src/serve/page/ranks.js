// Draws which layers a rank holds, and which part of each: a row for each rank, and a bar for each cut.
// For a server that recovers it adds the hosts, the missing ranks and what has happened.

import { counted, find, make } from "./dom.js";

const cuts = /** @type {const} */ ([
  "layers",
  "query_heads",
  "kv_heads",
  "mlp_rows",
  "vocabulary_rows",
]);

/**
 * @typedef {[first: number, pastLast: number]} Range
 * @typedef {Record<typeof cuts[number], Range> & {weights_bytes: number}} Rank
 * @typedef {object} Job
 * @property {string} model
 * @property {number} layers
 * @property {number} context
 * @property {string} weights
 * @property {string} device
 * @property {Rank[]} ranks
 * @property {Recovery} [recovery]
 * @typedef {import("./recovery.js").Recovery} Recovery
 */

let drawn = "";

/**
 * @param {Range} range
 * @param {number} total
 */
function drawRange([first, end], total) {
  const part = make("div", { class: "part" });
  part.style.marginLeft = `${(100 * first) / total}%`;
  part.style.width = `${(100 * (end - first)) / total}%`;
  const held = end - first === 1 ? `${first}` : `${first} to ${end - 1}`;
  const title = `${end > first ? held : "none"} of ${total}`;
  return make("td", {}, make("div", { class: "bar", role: "img", title }, part));
}

/** @param {number} bytes */
function formatBytes(bytes) {
  const mib = bytes / 2 ** 20;
  return mib >= 1000 ? `${(mib / 1024).toFixed(1)} GiB` : `${mib.toFixed(mib < 10 ? 1 : 0)} MiB`;
}

/**
 * A heading, if this is its host's first rank.
 * @param {string[]} hosts
 * @param {number} rank
 */
function drawHost(hosts, rank) {
  if (!hosts[rank] || hosts[rank] === hosts[rank - 1]) return [];
  return [
    make("tr", { class: "host" }, make("td", { colspan: `${cuts.length + 2}` }, hosts[rank])),
  ];
}

/** @param {Recovery["missing"][number]} missing */
function drawMissing({ rank, host, left_out }) {
  const name = `Rank ${rank} of the full job${host && `, on ${host},`}`;
  return make("li", {}, `${name} ${left_out ? "keeps failing, and is left out" : "is missing"}.`);
}

/** @param {Recovery["events"][number]} event */
function drawEvent({ time, text }) {
  const date = new Date(1000 * time);
  const attributes = { datetime: date.toISOString(), title: date.toLocaleString() };
  const clock = date.toLocaleTimeString([], { hourCycle: "h23" });
  return make("li", {}, make("time", attributes, clock), make("span", {}, text));
}

/** @param {Job} job */
export function drawRanks(job) {
  // Drawing the same again would lose a selection.
  if (drawn === JSON.stringify(job)) return;
  drawn = JSON.stringify(job);
  const { model, ranks, layers, context, weights, device, recovery } = job;
  // During a recovery the ranks are still the old job's, and the hosts the new one's.
  const hosts = recovery?.state === "ready" ? recovery.hosts : [];
  const totals = cuts.map((cut) => Math.max(...ranks.map((rank) => rank[cut][1])));
  const rows = ranks.flatMap((rank, number) => [
    ...drawHost(hosts, number),
    make(
      "tr",
      {},
      make("th", { scope: "row" }, `${number}`),
      ...cuts.map((cut, column) => drawRange(rank[cut], totals[column])),
      make("td", {}, formatBytes(rank.weights_bytes)),
    ),
  ]);
  find("rank-rows", HTMLElement).replaceChildren(...rows);
  find("job", HTMLElement).textContent =
    `${model}: ${counted(layers, "layer")} in ${weights} on ${device}, ` +
    `with a context of ${counted(context, "token")}.`;
  find("missing", HTMLElement).replaceChildren(...(recovery?.missing ?? []).map(drawMissing));
  find("events", HTMLElement).replaceChildren(...(recovery?.events ?? []).map(drawEvent).reverse());
  find("ranks", HTMLElement).hidden = false;
}
