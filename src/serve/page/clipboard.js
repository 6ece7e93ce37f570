// Copies text for a button, which then says whether it did.

import { make } from "./dom.js";

const shownMs = 1500;

/** @param {string} text */
async function write(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Only HTTPS and localhost have that, and a phone reaches the server by neither.
  const box = make("textarea", { class: "unseen", readonly: "" }, text);
  document.body.append(box);
  box.select();
  const isCopied = document.execCommand("copy");
  box.remove();
  if (!isCopied) throw new Error("the browser refused to copy");
}

/**
 * The outcome floats above the button, whose own text a growing reply would put back.
 * @param {HTMLElement} button
 * @param {string} text
 */
export async function copy(button, text) {
  const outcome = await write(text).then(
    () => "Copied",
    () => "Not copied",
  );
  button.focus({ preventScroll: true });
  const note = make("span", { class: "outcome", role: "status" }, outcome);
  const { top, right } = button.getBoundingClientRect();
  Object.assign(note.style, { top: `${top}px`, left: `${right}px` });
  document.body.append(note);
  setTimeout(() => note.remove(), shownMs);
}
