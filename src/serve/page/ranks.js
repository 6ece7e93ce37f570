// Draws which layers a rank holds, and which part of each: a row for each rank, and a bar for each cut.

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
 */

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

/** @param {Job} job */
export function drawRanks({ model, ranks, layers, context, weights, device }) {
  const totals = cuts.map((cut) => Math.max(...ranks.map((rank) => rank[cut][1])));
  const rows = ranks.map((rank, number) =>
    make(
      "tr",
      {},
      make("th", { scope: "row" }, `${number}`),
      ...cuts.map((cut, column) => drawRange(rank[cut], totals[column])),
      make("td", {}, formatBytes(rank.weights_bytes)),
    ),
  );
  find("rank-rows", HTMLElement).replaceChildren(...rows);
  find("job", HTMLElement).textContent =
    `${model}: ${counted(layers, "layer")} in ${weights} on ${device}, ` +
    `with a context of ${counted(context, "token")}.`;
  find("ranks", HTMLElement).hidden = false;
}
