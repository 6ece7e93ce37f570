// The message box and its button, which sends or stops.

import { find, fitToText, isSendKey, isTouchScreen, setText } from "./dom.js";
import { keepingPlace } from "./scrolling.js";
import { Kept } from "./store.js";

// A double tap, unlike a double click, may come as two single ones.
const doubleTapMs = 500;

const box = find("message", HTMLTextAreaElement);
const button = find("send", HTMLButtonElement);
const keptDraft = new Kept("sessionStorage", "draft");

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
  setText(button, isReplying ? "Stop" : "Send");
}

/** @param {{send: () => unknown, sendOrStop: () => unknown}} actions */
export function startComposer({ send, sendOrStop }) {
  let tappedMs = -Infinity;
  button.addEventListener("click", (event) => {
    const isSecond = event.detail > 1 || event.timeStamp - tappedMs < doubleTapMs;
    if (isTouchScreen()) tappedMs = event.timeStamp;
    focusComposer();
    if (!isSecond) sendOrStop();
  });
  box.addEventListener("keydown", (event) => {
    if (!isSendKey(event)) return;
    event.preventDefault();
    send();
  });
  box.addEventListener("input", () => {
    keptDraft.set(box.value);
    fit();
  });
  window.addEventListener("resize", fit);
  setDraft(box.value || keptDraft.get());
  focusComposer();
}
