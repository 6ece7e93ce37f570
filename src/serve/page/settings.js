// The side panel, and the request that its settings make.

import { find } from "./dom.js";

const form = find("settings", HTMLFormElement);
const toggle = find("panel-toggle", HTMLButtonElement);

/**
 * On a narrow screen the panel takes the chat's place. On a wide one it is always there.
 * @param {boolean} isOpen
 */
export function setPanel(isOpen) {
  toggle.setAttribute("aria-expanded", `${isOpen}`);
  document.body.classList.toggle("panel-open", isOpen);
}

export function isPanelOpen() {
  return document.body.classList.contains("panel-open");
}

/** Takes the user to a box that holds a bad value, if there is one. */
export function checkSettings() {
  if (form.checkValidity()) return true;
  setPanel(true);
  return form.reportValidity();
}

/** @param {object[]} messages */
export function requestFor(messages) {
  const { system, thinking, ...numbers } = Object.fromEntries(new FormData(form));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    messages: system ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    ...(thinking && { chat_template_kwargs: { enable_thinking: thinking === "on" } }),
  };
}

toggle.addEventListener("click", () => setPanel(!isPanelOpen()));
