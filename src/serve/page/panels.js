// The two side panels. A wide screen always shows both, and a narrow one opens one at a time.

import { find } from "./dom.js";

const names = /** @type {const} */ (["chats", "panel"]);
const wide = matchMedia("(width >= 72rem)");

/** @param {typeof names[number]} [name] None closes the one that is open. */
export function openPanel(name) {
  const open = wide.matches ? undefined : name;
  document.body.dataset.open = open ?? "";
  for (const each of names) {
    find(`${each}-toggle`, HTMLElement).setAttribute("aria-expanded", `${each === open}`);
  }
  if (open) find(open, HTMLElement).focus();
}

/** Whether one is open or has the focus. */
export function isInPanel() {
  return Boolean(document.body.dataset.open || document.activeElement?.closest("#chats, #panel"));
}

for (const name of names) {
  find(`${name}-toggle`, HTMLElement).addEventListener("click", () =>
    openPanel(document.body.dataset.open === name ? undefined : name),
  );
}
wide.addEventListener("change", () => openPanel());
