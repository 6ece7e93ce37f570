// Runs the page: which chat is open, and what each button and key does to it.

import { contextNotice, fetchReply } from "./asking.js";
import { Chat, hasReply } from "./chat.js";
import { showChatList } from "./chat_list.js";
import { draft, focusComposer, setDraft, showReplying, startComposer } from "./composer.js";
import { chosenAdapter, connect, connection } from "./connection.js";
import { find } from "./dom.js";
import { chats, library, readLibrary, readTurns, remove, save } from "./library.js";
import { setNotice } from "./notices.js";
import { isInPanel, openPanel } from "./panels.js";
import { holdStill, scrollToEnd } from "./scrolling.js";
import { checkSettings, samplingFields, systemPrompt } from "./settings.js";
import { Transcript } from "./transcript.js";

/** @typedef {import("./chat.js").Turn} Turn */

const transcript = new Transcript({ askAgain, goOn, switchVersion });
let open = new Chat();

function show() {
  // It has been deleted, here or in another tab.
  if (open.turns.size > 0 && !chats.has(open.header.id)) open = new Chat();
  transcript.show(open);
  showChatList(open);
  showReplying(Boolean(open.reply));
  setNotice("chat", open.problem);
}

function showNews() {
  transcript.showReplySoon();
  setNotice("chat", open.problem);
}

/**
 * @param {Chat} chat
 * @param {Turn} turn
 */
function offerToForget(chat, turn, goOnForgetting = () => goOn(turn, true)) {
  chat.problem = contextNotice(chat.remembered(turn).length > 0 ? goOnForgetting : undefined);
}

/**
 * Resolves to whether the turn cannot go on for want of context.
 * @param {Turn} turn
 * @param {boolean} forgets
 */
async function reply(turn, forgets) {
  const chat = open;
  if (!hasReply(turn)) Object.assign(turn, { system: systemPrompt(), adapter: chosenAdapter() });
  const fetched = fetchReply(chat, turn, { settings: samplingFields(), forgets, onNews: showNews });
  history.replaceState(null, "", `#${chat.header.id}`);
  scrollToEnd();
  focusComposer();
  const isTooLong = await fetched;
  if (isTooLong && forgets) chat.problem = contextNotice();
  else if (isTooLong || (turn.ending === "context" && !chat.problem)) offerToForget(chat, turn);
  show();
  return isTooLong;
}

/** @param {string} message */
function canAsk(message) {
  return !open.reply && message.trim() !== "" && checkSettings();
}

async function send(forgets = false) {
  const message = draft();
  if (!canAsk(message)) return;
  const chat = open;
  const turn = chat.add(chat.header.leaf, message);
  setDraft("");
  const isTooLong = await reply(turn, forgets);
  if (hasReply(turn) || chat !== open) return;

  // The message goes back in the box, before what has been typed since.
  if (isTooLong && !forgets) offerToForget(chat, turn, () => send(true));
  setDraft([message, draft()].filter(Boolean).join("\n"));
  chat.turns.delete(turn.id);
  chat.show(turn.parent);
  if (chat.turns.size > 0) return save(chat, [], [turn]);
  chat.header.title = "";
  return remove(chat);
}

/**
 * As a new version of the turn.
 * @param {Turn} turn
 * @param {string} message
 */
function askAgain(turn, message) {
  if (!canAsk(message)) return false;
  const isUnanswered = !hasReply(turn) && message === turn.message;
  const version = isUnanswered ? turn : open.add(turn.parent, message);
  version.forgotten = turn.forgotten;
  void reply(version, false);
  return true;
}

/** @param {Turn} turn */
function goOn(turn, forgets = false) {
  if (canAsk(turn.message)) void reply(turn, forgets);
}

/**
 * @param {Turn} turn
 * @param {number} step
 */
function switchVersion(turn, step) {
  const versions = open.children(turn.parent);
  const version = versions[(versions.indexOf(turn) + step + versions.length) % versions.length];
  open.show(version.id);
  open.problem = undefined;
  noticeFullContext();
  void save(open);
  holdStill();
  transcript.views.get(version)?.[step < 0 ? "previous" : "next"].focus();
}

function noticeFullContext() {
  const last = open.path().at(-1);
  if (last?.ending === "context" && !open.reply && !open.problem) offerToForget(open, last);
}

/** The address names the chat, so that a reload and the Back button find it. */
async function openNamedChat() {
  const { hash } = location;
  const chat = chats.get(hash.slice(1));
  if (chat) await readTurns(chat);
  if (hash !== location.hash) return;
  open = chat ?? new Chat();
  noticeFullContext();
  show();
  scrollToEnd();
}

function leavePanel() {
  openPanel();
  focusComposer();
}

find("new-chat", HTMLElement).addEventListener("click", () => {
  if (location.hash) history.pushState(null, "", "#");
  void openNamedChat();
  leavePanel();
});
find("chat-list", HTMLElement).addEventListener("click", ({ target }) => {
  if (target instanceof HTMLAnchorElement) leavePanel();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || event.repeat || event.defaultPrevented) return;
  if (isInPanel()) leavePanel();
  else open.reply?.stop();
});
window.addEventListener("hashchange", openNamedChat);
library.addEventListener("change", show);
connection.addEventListener("connect", show);

startComposer({ send, sendOrStop: () => (open.reply ? open.reply.stop() : send()) });
void readLibrary().then(openNamedChat);
void connect();
