// Learns what the server runs, asks for its key, and keeps trying while it is away or loading.

import { fetchServed, ServerError, useKey } from "./api.js";
import { find, make, setText } from "./dom.js";
import { sentenceOf, setNotice } from "./notices.js";
import { drawRanks } from "./ranks.js";
import { Kept } from "./store.js";

const retryMs = 1000;

const statusLine = find("model", HTMLElement);
const adapterMenu = find("adapter", HTMLSelectElement);
const unlock = find("unlock", HTMLFormElement);
const keyBox = find("key", HTMLInputElement);
const composer = find("composer", HTMLFormElement);

// The key goes with the tab, as another program may get this address later.
const keptKey = new Kept("sessionStorage", "key");
const keptAdapter = new Kept("localStorage", "adapter");

/** Gets "connect" whenever the server has answered. */
export const connection = new EventTarget();
/** The most tokens of a prompt and its reply. */
export let context = Infinity;
let retryTimer = 0;

/** Empty for the base. */
export function chosenAdapter() {
  return adapterMenu.value;
}

/** @param {string[]} adapters */
function offer(adapters) {
  const values = ["", ...adapters];
  const offered = [...adapterMenu.options].map(({ value }) => value);
  if (JSON.stringify(offered) === JSON.stringify(values)) return;
  const options = values.map((value) => make("option", { value }, value || "No adapter"));
  adapterMenu.replaceChildren(...options);
  adapterMenu.value = adapters.includes(keptAdapter.get()) ? keptAdapter.get() : "";
  adapterMenu.hidden = adapters.length === 0;
}

/** @param {boolean} isLocked */
function setLocked(isLocked) {
  if (unlock.hidden !== isLocked) return;
  unlock.hidden = !isLocked;
  composer.hidden = isLocked;
  (isLocked ? keyBox : find("message", HTMLElement)).focus();
}

export async function connect() {
  clearTimeout(retryTimer);
  try {
    const { job, adapters } = await fetchServed();
    setLocked(false);
    // An owner's name or a long path would crowd out the part that matters.
    const name = job.model.split("/").filter(Boolean).at(-1) ?? job.model;
    setText(statusLine, name);
    document.title = `${name} · shardlm`;
    context = job.context;
    drawRanks(job);
    offer(adapters);
    setNotice("connection");
    connection.dispatchEvent(new Event("connect"));
  } catch (error) {
    const status = error instanceof ServerError ? error.status : 0;
    setLocked(status === 401);
    setText(statusLine, status === 503 ? "Loading the model…" : "The server does not answer");
    if (status === 401) {
      setText(statusLine, "Not connected");
      if (keyBox.value) setNotice("connection", { text: "The server does not accept this key." });
      keyBox.select();
    } else if (status === 403) {
      setText(statusLine, "Not connected");
      setNotice("connection", { text: sentenceOf(error) });
    } else {
      clearTimeout(retryTimer);
      retryTimer = setTimeout(connect, retryMs);
    }
  }
}

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  setNotice("connection");
  useKey(keyBox.value.trim());
  keptKey.set(keyBox.value.trim());
  void connect();
});
adapterMenu.addEventListener("change", () => keptAdapter.set(adapterMenu.value));
if (keptKey.get()) useKey(keptKey.get());
