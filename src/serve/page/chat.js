// Runs the page: connects, sends messages, and tells of errors.

import { fetchJob, ServerError, streamChat, useKey } from "./api.js";
import { find } from "./dom.js";
import { drawRanks } from "./ranks.js";
import { checkSettings, isPanelOpen, requestFor, setPanel } from "./settings.js";
import { Turn } from "./turn.js";

const retryMs = 1000;

const modelLine = find("model", HTMLElement);
const scroller = find("scroller", HTMLElement);
const turnList = find("turns", HTMLElement);
const errorLine = find("error", HTMLElement);
const unlock = find("unlock", HTMLFormElement);
const keyBox = find("key", HTMLInputElement);
const composer = find("composer", HTMLFormElement);
const messageBox = find("message", HTMLTextAreaElement);
const sendButton = find("send", HTMLButtonElement);

/** @type {Turn[]} */
const turns = [];
/** @type {AbortController | undefined} */
let replying;
let retryTimer = 0;
let followsReply = true;
let lastTop = 0;

/** @param {string} text */
function showStatus(text) {
  // A screen reader would repeat it on every write.
  if (modelLine.textContent !== text) modelLine.textContent = text;
}

/** @param {unknown} error */
function showError(error) {
  let text = error instanceof Error ? error.message : `${error}`;
  if (error instanceof ServerError && error.code === "context_length_exceeded") {
    text += ", or start a new chat";
  }
  errorLine.textContent = `${text.charAt(0).toUpperCase()}${text.slice(1)}.`;
}

/** @param {unknown} error */
function statusOf(error) {
  return error instanceof ServerError ? error.status : 0;
}

/** @param {boolean} isLocked */
function setLocked(isLocked) {
  if (unlock.hidden !== isLocked) return;
  unlock.hidden = !isLocked;
  composer.hidden = isLocked;
  (isLocked ? keyBox : messageBox).focus();
}

/** Learns what the server runs, and keeps trying while it is away or loading. */
async function connect() {
  clearTimeout(retryTimer);
  try {
    const job = await fetchJob();
    setLocked(false);
    // An owner's name or a long path would crowd out the part that matters.
    const name = job.model.split("/").filter(Boolean).at(-1) ?? job.model;
    showStatus(name);
    document.title = `${name} · shardlm`;
    drawRanks(job);
  } catch (error) {
    const status = statusOf(error);
    setLocked(status === 401);
    showStatus(status === 503 ? "Loading the model…" : "Not connected");
    if (status === 401) {
      if (keyBox.value) showError("the server does not accept this key");
      keyBox.select();
    } else if (status === 403) {
      showError(error);
    } else {
      clearTimeout(retryTimer);
      retryTimer = setTimeout(connect, retryMs);
    }
  }
}

function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

/**
 * Keeps a growing reply's end in view, unless the user has scrolled up from it. Whatever shortens
 * the scroll range calls it at once: the browser then scrolls up too, and by the next frame that
 * cannot be told from the user's doing.
 */
function follow() {
  if (!followsReply) return;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function fitMessageBox() {
  messageBox.style.height = "auto";
  // A hidden box measures 0.
  if (messageBox.scrollHeight > 0) messageBox.style.height = `${messageBox.scrollHeight}px`;
  follow();
}

/** @param {string} text */
function setMessage(text) {
  messageBox.value = text;
  fitMessageBox();
}

/**
 * Puts a message that got no reply back in the box, before what has been typed since.
 * @param {Turn} turn
 */
function takeBack(turn) {
  if (turns.at(-1) !== turn) return;
  turns.pop();
  turn.element.remove();
  setMessage([turn.message, messageBox.value].filter(Boolean).join("\n"));
}

async function send() {
  const message = messageBox.value;
  if (replying || message.trim() === "" || !checkSettings()) return;
  const earlier = turns.flatMap((turn) => turn.messages);
  const request = requestFor([...earlier, { role: "user", content: message }]);
  const turn = new Turn(message);
  turns.push(turn);
  turnList.append(turn.element);
  followsReply = true;
  errorLine.textContent = "";
  setMessage("");

  replying = new AbortController();
  sendButton.textContent = "Stop";
  try {
    for await (const chunk of streamChat(request, replying.signal)) turn.add(chunk);
    turn.end();
  } catch (error) {
    const isStopped = replying.signal.aborted;
    turn.end(isStopped ? "Stopped" : "Broken off");
    if (!turn.hasReply) takeBack(turn);
    if (!isStopped && statusOf(error) !== 401) showError(error);
  }
  replying = undefined;
  sendButton.textContent = "Send";
  // The server may have gone, or come back with another model or key.
  await connect();
}

function startOver() {
  replying?.abort();
  turns.length = 0;
  turnList.replaceChildren();
  errorLine.textContent = "";
  setPanel(false);
  messageBox.focus();
}

function followReplies() {
  scroller.addEventListener("scroll", () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4;
    if (isAtEnd || scroller.scrollTop < lastTop) followsReply = isAtEnd;
    lastTop = scroller.scrollTop;
  });
  const observer = new ResizeObserver(follow);
  observer.observe(turnList);
  observer.observe(scroller);
  new MutationObserver(follow).observe(turnList, { subtree: true, attributeFilter: ["open"] });
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  // There a keyboard would come up and cover the reply.
  if (!isTouchScreen()) messageBox.focus();
  if (replying) {
    replying.abort();
  } else {
    void send();
  }
});

window.addEventListener("resize", fitMessageBox);
messageBox.addEventListener("input", fitMessageBox);
messageBox.addEventListener("keydown", (event) => {
  // A touch keyboard has no Shift-Enter, so there Enter starts a line.
  const startsLine = event.shiftKey || isTouchScreen();
  if (event.key !== "Enter" || event.isComposing || startsLine) return;
  event.preventDefault();
  void send();
});

unlock.addEventListener("submit", (event) => {
  event.preventDefault();
  errorLine.textContent = "";
  useKey(keyBox.value.trim());
  void connect();
});

document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  replying?.abort();
  if (!isPanelOpen()) return;
  setPanel(false);
  messageBox.focus();
});

find("new-chat", HTMLButtonElement).addEventListener("click", startOver);
followReplies();
messageBox.focus();
void connect();
