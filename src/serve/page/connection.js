// Learns what the server runs, asks for its key, and keeps trying while it is away or loading.

import { fetchServed, ServerError, useKey } from "./api.js";
import { find, setText } from "./dom.js";
import { sentenceOf, setNotice } from "./notices.js";
import { offerAdapters } from "./persona.js";
import { showJob } from "./recovery.js";
import { Kept } from "./store.js";

const retryMs = 1000;
/** @type {Record<number, string>} */
const statusTexts = { 0: "The server does not answer", 503: "Loading the model…" };

const statusLine = find("model", HTMLElement);
const unlock = find("unlock", HTMLFormElement);
const keyBox = find("key", HTMLInputElement);
const composer = find("composer", HTMLFormElement);

// The key goes with the tab, as another program may get this address later.
const keptKey = new Kept("sessionStorage", "key");

/** Gets "connect" whenever the server has answered. */
export const connection = new EventTarget();
/** The most tokens of a prompt and its reply. */
export let context = Infinity;
let retryTimer = 0;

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
    showJob(job);
    offerAdapters(adapters);
    setNotice("connection");
    connection.dispatchEvent(new Event("connect"));
  } catch (error) {
    const status = error instanceof ServerError ? error.status : 0;
    setLocked(status === 401);
    setText(statusLine, statusTexts[status] ?? "Not connected");
    if (status === 401) {
      if (keyBox.value) setNotice("connection", { text: "The server does not accept this key." });
      keyBox.select();
    } else if (status === 403) {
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
if (keptKey.get()) useKey(keptKey.get());
