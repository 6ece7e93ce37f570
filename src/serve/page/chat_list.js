// The list of chats, where they are opened, renamed, exported and deleted.

import { find, make, makeButton, setChildren, setText } from "./dom.js";
import { chats, readTurns, remove, save } from "./library.js";

/** @typedef {import("./chat.js").Chat} Chat */

const list = find("chat-list", HTMLElement);
const undoLine = find("undo", HTMLElement);
const exportButton = find("export-all", HTMLButtonElement);

function newestFirst() {
  return [...chats.values()].sort((one, other) => other.header.updatedMs - one.header.updatedMs);
}

/**
 * @param {Chat[]} chosen
 * @param {string} name
 */
async function exportChats(chosen, name) {
  await Promise.all(chosen.map(readTurns));
  const rows = chosen.map((chat) => chat.trainingRow());
  const href = URL.createObjectURL(new Blob(rows, { type: "application/jsonl" }));
  const stem = name.replace(/[^\p{L}\p{M}\p{N}]+/gu, "-").replace(/^-|-$/g, "") || "chat";
  make("a", { href, download: `${stem}.jsonl` }).click();
  // Some browsers read it only once the user has chosen a folder.
  setTimeout(() => URL.revokeObjectURL(href), 600_000);
}

/** @param {Chat} chat */
async function deleteChat(chat) {
  await remove(chat);
  const undo = makeButton("Undo", () => {
    line.remove();
    void save(chat, [...chat.turns.values()]);
    rows.get(chat)?.link.focus();
  });
  const line = make("p", {}, make("span", {}, `Deleted “${chat.header.title}”`), undo);
  undoLine.append(line);
  undo.focus();
}

class Row {
  /** @param {Chat} chat */
  constructor(chat) {
    this.chat = chat;
    this.link = make("a", { href: `#${chat.header.id}`, dir: "auto" });
    const menu = make(
      "div",
      { class: "actions" },
      makeButton("Rename", () => this.#rename(), { class: "rename" }),
      makeButton("Export", () => exportChats([chat], chat.header.title), { class: "export" }),
      makeButton("Delete", () => deleteChat(chat), { class: "delete" }),
    );
    this.more = make("summary", {}, "⋯");
    this.element = make("li", {}, this.link, make("details", { name: "more" }, this.more, menu));
  }

  /** @param {boolean} isOpen */
  show(isOpen) {
    setText(this.link, this.chat.header.title);
    this.link.ariaCurrent = isOpen ? "page" : null;
    this.link.classList.toggle("replying", Boolean(this.chat.reply));
    this.more.ariaLabel = `More for ${this.chat.header.title}`;
  }

  #rename() {
    const { chat, link } = this;
    const box = make("input", { dir: "auto", maxlength: "200", "aria-label": "The chat's name" });
    box.value = chat.header.title;
    box.addEventListener("blur", () => {
      chat.header.title = box.value.trim() || chat.header.title;
      link.hidden = false;
      box.remove();
      if (chats.has(chat.header.id)) void save(chat);
    });
    box.addEventListener("keydown", (event) => {
      if (event.isComposing || (event.key !== "Enter" && event.key !== "Escape")) return;
      event.preventDefault();
      if (event.key === "Escape") box.value = "";
      box.blur();
      link.focus();
    });
    link.hidden = true;
    link.after(box);
    box.focus();
    box.select();
  }
}

/** @type {Map<Chat, Row>} */
let rows = new Map();

/** @param {Chat} open */
export function showChatList(open) {
  rows = new Map(newestFirst().map((chat) => [chat, rows.get(chat) ?? new Row(chat)]));
  for (const [chat, row] of rows) row.show(chat === open);
  const elements = [...rows.values()].map(({ element }) => element);
  setChildren(list, elements);
  exportButton.hidden = rows.size === 0;
}

exportButton.addEventListener("click", () => exportChats(newestFirst().reverse(), "chats"));
