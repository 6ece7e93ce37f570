// The notices above the message box. Each source has at most one, and takes it away itself.

import { find, make, makeButton } from "./dom.js";

/**
 * @typedef {object} Notice
 * @property {string} text
 * @property {Record<string, () => unknown>} [ways] Buttons, by their labels.
 * @property {boolean} [isOutage] It is untrue once the server answers again.
 * @property {boolean} [isNews] Nothing is wrong.
 */

const area = find("notices", HTMLElement);
/** @type {Map<string, {notice: Notice, element: HTMLElement}>} */
const shown = new Map();

/**
 * @param {"connection" | "storage" | "chat" | "recovery"} source
 * @param {Notice} [notice]
 */
export function setNotice(source, notice) {
  const old = shown.get(source);
  // A screen reader would repeat it, and a button would lose the focus.
  if (old && notice?.text === old.notice.text) {
    old.notice = notice;
    return;
  }
  old?.element.remove();
  shown.delete(source);
  if (!notice) return;
  const buttons = Object.keys(notice.ways ?? {}).map((label) =>
    makeButton(label, () => shown.get(source)?.notice.ways?.[label]()),
  );
  const element = make("div", {}, make("p", {}, notice.text), ...buttons);
  if (notice.isNews) element.className = "news";
  shown.set(source, { notice, element });
  area.append(element);
}

/** @param {unknown} error */
export function sentenceOf(error) {
  const text = error instanceof Error ? error.message || error.name : `${error}`;
  return `${text.charAt(0).toUpperCase()}${text.slice(1).replace(/\.$/, "")}.`;
}
