// The sampling settings, which outlast a reload, and the fields of a request that they make.

import { find, make, setText } from "./dom.js";
import { openPanel } from "./panels.js";
import { Kept } from "./store.js";

const form = find("settings", HTMLFormElement);
const numberBoxes = [...form.querySelectorAll("input")];
const thinkingMenu = find("thinking", HTMLSelectElement);

/**
 * The boxes take text, since one for numbers drops the comma of "0,2" as it is typed.
 * @param {HTMLInputElement} box
 * @returns {{value?: number, fault?: string}}
 */
function read(box) {
  const text = box.value.normalize("NFKC").trim();
  if (text === "") return {};
  const isWhole = box.inputMode === "numeric";
  const isNumber = (isWhole ? /^\d+$/ : /^(\d+[.,]?\d*|[.,]\d+)$/).test(text);
  const value = Number(text.replace(",", "."));
  const { min, max } = box.dataset;
  if (isNumber && value >= Number(min) && value <= Number(max)) return { value };
  if (isWhole && !isNumber) return { fault: "Enter a whole number, in digits alone." };
  return { fault: `Enter a number from ${min} to ${max}.` };
}

/** @param {HTMLInputElement} box */
function showFault(box) {
  const { fault = "" } = read(box);
  box.setAttribute("aria-invalid", `${fault !== ""}`);
  setText(find(`${box.name}-fault`, HTMLElement), fault);
}

/** Takes the user to a box that holds a bad value, if there is one. */
export function checkSettings() {
  const bad = numberBoxes.find((box) => read(box).fault);
  if (!bad) return true;
  openPanel("panel");
  bad.focus();
  return false;
}

export function samplingFields() {
  const thinking = thinkingMenu.value;
  return {
    ...Object.fromEntries(numberBoxes.map((box) => [box.name, read(box).value])),
    ...(thinking && { chat_template_kwargs: { enable_thinking: thinking === "on" } }),
  };
}

for (const control of [thinkingMenu, ...numberBoxes]) {
  const kept = new Kept("localStorage", control.name);
  control.value = kept.get();
  control.addEventListener("input", () => kept.set(control.value));
  control.addEventListener("change", () => kept.set(control.value));
}
for (const box of numberBoxes) {
  const id = `${box.name}-fault`;
  box.after(make("span", { id, class: "fault" }));
  box.setAttribute("aria-errormessage", id);
  box.addEventListener("input", () => showFault(box));
  showFault(box);
}
