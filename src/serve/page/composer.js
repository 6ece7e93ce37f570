// The message box and its button, which sends or stops.

import { find, fitToText, isSendKey, isTouchScreen, setText } from "./dom.js";
import { keepingPlace } from "./scrolling.js";
import { Kept } from "./store.js";

// A double tap, unlike a double click, may come as two single ones.
const doubleTapMs = 500;
// A hand that is on its way to Stop takes this long to heed a change.
const reactionMs = 700;

const box = find("message", HTMLTextAreaElement);
const button = find("send", HTMLButtonElement);
const keptDraft = new Kept("sessionStorage", "draft");
/** A press that began before this was meant for Stop. */
let sendsFromMs = -Infinity;

function fit() {
  keepingPlace(() => fitToText(box));
}

export function draft() {
  return box.value;
}

/** @param {string} text */
export function setDraft(text) {
  box.value = text;
  keptDraft.set(text);
  fit();
}

/** Not on a touch screen, where a keyboard would come up and cover the reply. */
export function focusComposer() {
  if (!isTouchScreen()) box.focus();
}

/** @param {boolean} isReplying */
export function showReplying(isReplying) {
  if (isReplying) sendsFromMs = Infinity;
  else if (sendsFromMs === Infinity) sendsFromMs = performance.now() + reactionMs;
  setText(button, isReplying ? "Stop" : "Send");
}

/** @param {{send: () => unknown, stop: () => unknown}} actions */
export function startComposer({ send, stop }) {
  let tappedMs = -Infinity;
  let pressedMs = -Infinity;
  button.addEventListener("pointerdown", (event) => {
    pressedMs = event.timeStamp;
  });
  button.addEventListener("click", (event) => {
    const isSecond = event.detail > 1 || event.timeStamp - tappedMs < doubleTapMs;
    if (isTouchScreen()) tappedMs = event.timeStamp;
    focusComposer();
    if (isSecond) return;
    // A key's click has no count, and no pointer.
    if ((event.detail > 0 ? pressedMs : event.timeStamp) < sendsFromMs) stop();
    else send();
  });
  box.addEventListener("keydown", (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    send();
  });
  box.addEventListener("input", () => {
    // Whoever types is not reaching for Stop.
    if (sendsFromMs < Infinity) sendsFromMs = -Infinity;
    keptDraft.set(box.value);
    fit();
  });
  window.addEventListener("resize", fit);
  setDraft(box.value || keptDraft.get());
  focusComposer();
}
