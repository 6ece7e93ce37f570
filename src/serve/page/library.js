// The chats that this tab knows of, kept in step with the browser's store and its other tabs.

import { Chat } from "./chat.js";
import { sentenceOf, setNotice } from "./notices.js";
import { deleteChat, onChangeInOtherTab, readChat, readHeaders, writeChat } from "./store.js";

/** @typedef {import("./chat.js").Turn} Turn */

/** @type {Map<string, Chat>} Their turns are read when they are first needed. */
export const chats = new Map();
/** Gets "change" when a chat has come, gone or changed. */
export const library = new EventTarget();

/** @type {Map<Turn, number>} Counts each turn's writes, until its latest has worked. */
const unsaved = new Map();

function announce() {
  library.dispatchEvent(new Event("change"));
}

/** @param {unknown} error */
function complain(error) {
  const advice = "Export the chats that you want to keep.";
  setNotice("storage", { text: `This browser cannot store chats. ${sentenceOf(error)} ${advice}` });
}

export async function readLibrary() {
  for (const header of (await readHeaders().catch(complain)) ?? []) {
    if (!chats.has(header.id)) chats.set(header.id, new Chat(header));
  }
  announce();
}

/**
 * @param {Chat} chat
 * @param {Turn[]} turns
 */
function merge(chat, turns) {
  for (const turn of turns) {
    const own = chat.turns.get(turn.id);
    if (!own) chat.turns.set(turn.id, turn);
    else if (own !== chat.reply?.turn && !unsaved.has(own)) Object.assign(own, turn);
  }
  if (!chat.reply) chat.show(chat.turns.has(chat.header.leaf) ? chat.header.leaf : "");
}

/** @param {Chat} chat */
export async function readTurns(chat) {
  if (chat.turns.size > 0) return;
  merge(chat, (await readChat(chat.header.id).catch(complain))?.turns ?? []);
}

/**
 * @param {Chat} chat
 * @param {Turn[]} changed
 * @param {Turn[]} removed
 */
export function save(chat, changed = [], removed = []) {
  chats.set(chat.header.id, chat);
  const saved = saveQuietly(chat, changed, removed);
  announce();
  return saved;
}

/**
 * For a change that is on the screen already, such as a reply's growth.
 * @param {Chat} chat
 * @param {Turn[]} changed
 * @param {Turn[]} removed
 */
export async function saveQuietly(chat, changed, removed = []) {
  for (const turn of changed) unsaved.set(turn, (unsaved.get(turn) ?? 0) + 1);
  for (const turn of removed) unsaved.delete(turn);
  const writes = [...unsaved].filter(([turn]) => turn.chat === chat.header.id);
  const turns = writes.map(([turn]) => turn);
  try {
    await writeChat(chat.header, turns, removed);
  } catch (error) {
    return complain(error);
  }
  for (const [turn, count] of writes) if (unsaved.get(turn) === count) unsaved.delete(turn);
  if (unsaved.size === 0) setNotice("storage");
}

/** @param {Chat} chat */
function drop(chat) {
  chats.delete(chat.header.id);
  chat.reply?.stop();
  for (const turn of chat.turns.values()) unsaved.delete(turn);
}

/**
 * The chat itself stays whole, so that saving all its turns undoes this.
 * @param {Chat} chat
 */
export async function remove(chat) {
  if (chat.header.leaf) await readTurns(chat);
  drop(chat);
  announce();
  await deleteChat(chat.header.id).catch(complain);
}

onChangeInOtherTab(async (id) => {
  const { header, turns } = await readChat(id);
  const chat = chats.get(id);
  if (!header) {
    if (chat) drop(chat);
  } else if (!chat) {
    chats.set(id, new Chat(header));
  } else if (chat.turns.size === 0) {
    chat.header = header;
  } else {
    // Each tab stays on its own path.
    chat.header = { ...header, leaf: chat.header.leaf };
    const stored = new Set(turns.map((turn) => turn.id));
    for (const turn of chat.turns.values()) {
      if (!stored.has(turn.id) && !unsaved.has(turn)) chat.turns.delete(turn.id);
    }
    merge(chat, turns);
  }
  announce();
});
