// Runs the page: which chat is open, and what each button and key does to it.

import { fetchReply } from "./asking.js";
import { Chat, hasReply, hasText } from "./chat.js";
import { showChatList } from "./chat_list.js";
import { draft, focusComposer, setDraft, showReplying, startComposer } from "./composer.js";
import { connect, connection, context } from "./connection.js";
import { find } from "./dom.js";
import { chats, library, readLibrary, readTurns, remove, save } from "./library.js";
import { setNotice } from "./notices.js";
import { isInPanel, openPanel } from "./panels.js";
import { chosenPersona, onPersonaChange, showPersona } from "./persona.js";
import { holdStill, scrollToEnd } from "./scrolling.js";
import { checkSettings, samplingFields } from "./settings.js";
import { Transcript } from "./transcript.js";

/** @typedef {import("./chat.js").Turn} Turn */

const transcript = new Transcript({ askAgain, goOn, switchVersion, rememberAll });
let open = new Chat();

/**
 * @param {boolean} canForget
 * @param {() => unknown} forgetAndGoOn
 * @returns {import("./notices.js").Notice}
 */
function contextNotice(canForget, forgetAndGoOn) {
  const limit = `context of ${context.toLocaleString("en")} tokens`;
  if (!canForget) {
    const text = `This turn alone, with any system prompt, fills the model's ${limit}. Ask for less at a time.`;
    return { text, ways: { "New chat": newChat } };
  }
  return {
    text: `The model's ${limit} is full. It can go on without the oldest turns, which stay on this page.`,
    ways: { "Forget the oldest turns and go on": forgetAndGoOn, "New chat": newChat },
  };
}

/** Unless the server has a longer context by now. */
function noticeOfFullReply() {
  const last = open.turns.get(open.header.leaf);
  if (last?.ending !== "context" || (last.figures.context?.[0] ?? 0) < context) return undefined;
  return contextNotice(open.remembered(last).length > 0, () => goOn(last, true));
}

function showNews() {
  transcript.showReplySoon();
  setNotice("chat", open.problem ?? noticeOfFullReply());
}

function show() {
  // It has been deleted, here or in another tab.
  if (open.turns.size > 0 && !chats.has(open.header.id)) {
    history.replaceState(null, "", "#");
    open = new Chat();
    showPersona();
  }
  transcript.show(open);
  showChatList(open);
  showReplying(Boolean(open.reply));
  showNews();
}

/**
 * @param {Turn} turn
 * @param {boolean} forgets
 * @param {() => unknown} againForgetting Is offered if the prompt is too long.
 */
async function reply(turn, forgets, againForgetting = () => goOn(turn, true)) {
  const chat = open;
  chat.header.persona = chosenPersona();
  showPersona(chat.header.persona);
  if (!hasText(turn)) turn.persona = chat.header.persona;
  const fetched = fetchReply(chat, turn, { settings: samplingFields(), forgets, onNews: showNews });
  history.replaceState(null, "", `#${chat.header.id}`);
  scrollToEnd();
  focusComposer();
  if (await fetched) {
    chat.problem = contextNotice(!forgets && chat.remembered(turn).length > 0, againForgetting);
  }
  show();
}

/**
 * Returns whether it did, which is only for a turn that got no reply.
 * @param {Chat} chat
 * @param {Turn} turn
 * @param {string} shown The turn to show in its place.
 */
function takeBack(chat, turn, shown) {
  if (hasReply(turn) || !chats.has(chat.header.id) || !chat.remove(turn, shown)) return false;
  void (chat.turns.size > 0 ? save(chat, [], [turn]) : remove(chat));
  return true;
}

/** @param {string} message */
function canAsk(message) {
  return !open.reply && message.trim() !== "" && checkSettings();
}

async function send(message = draft(), forgets = false) {
  if (!canAsk(message)) return;
  const chat = open;
  const turn = chat.add(chat.header.leaf, message);
  setDraft("");
  await reply(turn, forgets, () =>
    chat.turns.has(turn.id) ? goOn(turn, true) : send(draft() || message, true),
  );
  if (chat !== open || !takeBack(chat, turn, turn.parent)) return;
  setDraft([message, draft()].filter(Boolean).join("\n"));
}

/**
 * As a new version of the turn.
 * @param {Turn} turn
 * @param {string} message
 */
function askAgain(turn, message, forgets = false) {
  if (!canAsk(message)) return false;
  const chat = open;
  const { leaf } = chat.header;
  const version = chat.add(turn.parent, message);
  version.forgotten = turn.forgotten;
  if (message === turn.message) {
    const asked = reply(version, forgets, () => askAgain(turn, message, true));
    void asked.then(() => takeBack(chat, version, leaf));
  } else {
    void reply(version, forgets);
  }
  return true;
}

/** @param {Turn} turn */
function goOn(turn, forgets = false) {
  if (!canAsk(turn.message)) return;
  if (turn.ending !== "open") return reply(turn, forgets);
  // Another tab may still be writing it.
  const version = open.add(turn.parent, turn.message);
  const { id, createdMs } = version;
  return reply(Object.assign(version, turn, { id, createdMs, ending: "broken" }), forgets);
}

function rememberAll() {
  const last = open.turns.get(open.header.leaf);
  if (!last || open.reply) return;
  last.forgotten = 0;
  void save(open, [last]);
  focusComposer();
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
  void save(open);
  holdStill();
  transcript.views.get(version)?.[step < 0 ? "previous" : "next"].focus();
}

/** The address names the chat, so that a reload and the Back button find it. */
async function openNamedChat() {
  const { hash } = location;
  const chat = chats.get(hash.slice(1));
  if (chat) await readTurns(chat);
  if (hash !== location.hash) return;
  open = chat ?? new Chat();
  showPersona(open.header.persona);
  show();
  scrollToEnd();
}

function leavePanel() {
  openPanel();
  focusComposer();
}

function newChat() {
  if (location.hash) history.pushState(null, "", "#");
  void openNamedChat();
  leavePanel();
}

find("new-chat", HTMLElement).addEventListener("click", newChat);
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
connection.addEventListener("connect", () => {
  for (const chat of [open, ...chats.values()]) {
    if (chat.problem?.isOutage) chat.problem = undefined;
  }
  show();
});
onPersonaChange(() => {
  open.header.persona = chosenPersona();
  if (chats.has(open.header.id)) void save(open);
});

startComposer({ send, stop: () => open.reply?.stop() });
void readLibrary().then(openNamedChat);
void connect();
