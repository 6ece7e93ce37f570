// Finds, makes and changes elements. Strings only ever become text nodes, never markup.

/**
 * @template {HTMLElement} Kind
 * @param {string} id
 * @param {new () => Kind} kind
 */
export function find(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no ${kind.name} #${id}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 */
export function make(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * Such as "1 token" or "8,192 tokens".
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * @param {string} label
 * @param {() => unknown} act
 * @param {Record<string, string>} attributes
 */
export function makeButton(label, act, attributes = {}) {
  const button = make("button", { type: "button", ...attributes }, label);
  button.addEventListener("click", (event) => {
    // By a double click's second half, the button may mean something else.
    if (event.detail < 2) act();
  });
  return button;
}

/**
 * A screen reader would repeat it on every write.
 * @param {Node} node
 * @param {string} text
 */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Gives `parent` these children, and leaves those that it has in their places, with any focus.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    const present = parent.children[index] ?? null;
    if (present !== child) parent.insertBefore(child, present);
  });
}

/**
 * Makes the children of `parent`, from `first` on, equal to `wanted`. It changes only what differs,
 * so that a selection, the focus and a block's sideways scroll survive while a reply grows.
 * @param {Node} parent
 * @param {Node[]} wanted
 */
export function patch(parent, wanted, first = 0) {
  const present = [...parent.childNodes].slice(first);
  for (const extra of present.slice(wanted.length)) extra.remove();
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) {
      parent.appendChild(node);
    } else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      if (node.length > old.length) old.appendData(node.data.slice(old.length));
    } else if (!old.isEqualNode(node)) {
      if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, [...node.childNodes]);
      else old.replaceWith(node);
    }
  });
}

export function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/**
 * A touch keyboard has no Shift-Enter, so there Enter starts a line.
 * @param {KeyboardEvent} event
 */
export function isSendKey(event) {
  return event.key === "Enter" && !event.isComposing && !event.shiftKey && !isTouchScreen();
}

/** @param {HTMLTextAreaElement} box */
export function fitToText(box) {
  box.style.height = "auto";
  // A hidden box measures 0.
  if (box.scrollHeight > 0) box.style.height = `${box.scrollHeight + 2 * box.clientTop}px`;
}
