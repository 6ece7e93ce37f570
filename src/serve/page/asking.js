// Gets a turn its reply: saves it as it grows, and says what went wrong and how to go on.

import { ServerError, silenceMs } from "./api.js";
import { connect, context } from "./connection.js";
import { chats, save, saveQuietly } from "./library.js";
import { sentenceOf } from "./notices.js";
import { askAboutRanks } from "./recovery.js";
import { isTooLong, Reply } from "./reply.js";

/**
 * @typedef {import("./chat.js").Chat} Chat
 * @typedef {import("./notices.js").Notice} Notice
 */

const tickMs = 1000;

/** @type {Notice} */
const silence = {
  text: "The server has stopped answering. It may be frozen, or cut off. If it wakes, the reply goes on.",
};

/**
 * @param {unknown} error
 * @returns {Notice | undefined}
 */
function noticeOf(error) {
  const status = error instanceof ServerError ? error.status : -1;
  // The form for the key says it.
  if (status === 401) return undefined;
  return { text: sentenceOf(error), isOutage: status === 0 || status >= 502 };
}

/**
 * Resolves to whether the prompt was too long. Any other failure becomes the chat's problem.
 * @param {Chat} chat
 * @param {import("./chat.js").Turn} turn
 * @param {{settings: object, forgets: boolean, onNews: () => void}} options
 */
export async function fetchReply(chat, turn, { settings, forgets, onNews }) {
  const reply = new Reply(chat, turn, context);
  const saveUnlessDeleted = () => chats.has(chat.header.id) && save(chat, [turn]);
  const notice = () => {
    chat.problem = performance.now() - reply.heardMs > silenceMs ? silence : undefined;
    onNews();
  };
  let savedFigures = turn.figures;
  const ticks = setInterval(() => {
    notice();
    if (performance.now() - reply.advancedMs > tickMs) void askAboutRanks();
    if (savedFigures !== turn.figures && chats.has(chat.header.id)) void saveQuietly(chat, [turn]);
    savedFigures = turn.figures;
  }, tickMs);
  window.addEventListener("pagehide", saveUnlessDeleted);

  chat.reply = reply;
  chat.problem = undefined;
  chat.header.updatedMs = Date.now();
  const running = reply.run(settings, forgets, notice);
  void save(chat, [turn]);
  const error = await running.catch((thrown) => thrown);

  clearInterval(ticks);
  window.removeEventListener("pagehide", saveUnlessDeleted);
  chat.reply = undefined;
  chat.problem = error && !isTooLong(error) ? noticeOf(error) : undefined;
  void saveUnlessDeleted();
  // The server may have gone, or come back with another model or key.
  void connect();
  return isTooLong(error);
}
