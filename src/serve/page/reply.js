// Shows a reply as plain text, with what lies between ``` fences set as code.

import { make } from "./dom.js";

const fence = /\n?^ *```[^`\n]*$\n*/m;

/**
 * Changes only what is new, so that a selection survives while the reply grows.
 * @param {HTMLElement} element
 * @param {string} reply
 */
export function drawReply(element, reply) {
  const parts = reply.split(fence);
  // What looked like a fence may turn out not to be one when its line goes on.
  while (element.children.length > parts.length) element.lastChild?.remove();
  parts.forEach((part, index) => {
    const block =
      element.children[index] ??
      element.appendChild(make(index % 2 === 0 ? "p" : "pre", { dir: "auto" }, new Text()));
    const text = /** @type {Text} */ (block.firstChild);
    if (!part.startsWith(text.data)) {
      text.data = part;
    } else if (part.length > text.length) {
      text.appendData(part.slice(text.length));
    }
  });
}
