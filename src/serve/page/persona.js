// The system prompt and the adapter. Each chat has its own, and a new one starts with the last chosen.

import { find, make } from "./dom.js";
import { Kept } from "./store.js";

/** @typedef {import("./chat.js").Persona} Persona */

const systemBox = find("system", HTMLTextAreaElement);
const adapterMenu = find("adapter", HTMLSelectElement);
const keptSystem = new Kept("localStorage", "system");
const keptAdapter = new Kept("localStorage", "adapter");

/** @type {string[]} */
let served = [];
/** @type {string | undefined} The open chat's. */
let ownAdapter;

function drawMenu() {
  const chosen = ownAdapter ?? (served.includes(keptAdapter.get()) ? keptAdapter.get() : "");
  // A chat's own stays when it is no longer served, so that no other answers unnoticed.
  const values = [...new Set(["", ...served, chosen])];
  const offered = [...adapterMenu.options].map(({ value }) => value);
  if (JSON.stringify(offered) !== JSON.stringify(values)) {
    const options = values.map((value) => make("option", { value }, value || "No adapter"));
    adapterMenu.replaceChildren(...options);
  }
  adapterMenu.value = chosen;
  adapterMenu.hidden = values.length === 1;
}

/** @param {string[]} adapters */
export function offerAdapters(adapters) {
  served = adapters;
  drawMenu();
}

/** @param {Persona} [persona] None for a new chat. */
export function showPersona(persona) {
  systemBox.value = persona?.system ?? keptSystem.get();
  ownAdapter = persona?.adapter;
  drawMenu();
}

/** @returns {Persona} */
export function chosenPersona() {
  return { system: systemBox.value, adapter: adapterMenu.value };
}

/** @param {() => unknown} listener */
export function onPersonaChange(listener) {
  systemBox.addEventListener("input", () => {
    keptSystem.set(systemBox.value);
    listener();
  });
  adapterMenu.addEventListener("change", () => {
    ownAdapter = adapterMenu.value;
    keptAdapter.set(ownAdapter);
    listener();
  });
}

showPersona();
