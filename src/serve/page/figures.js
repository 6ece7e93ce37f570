// The line under a reply: what it waits for, how it ended, and how fast it came.

import { hasReply } from "./chat.js";
import { counted } from "./dom.js";
import { isRecovering } from "./recovery.js";

// A shorter wait needs no explaining.
const noticeableWaitS = 3;

/** @type {Record<import("./chat.js").Ending, string>} */
const endings = {
  stop: "",
  length: "Reached the length limit",
  context: "The context is full",
  stopped: "Stopped",
  broken: "Broken off",
  open: "Unfinished",
};

/**
 * @param {number} part
 * @param {number} whole
 */
function tokensOf(part, whole) {
  return `${part.toLocaleString("en")} of ${counted(whole, "token")}`;
}

/** @param {import("./api.js").Progress} progress */
function describeReading({ total, cache, processed, time_ms }) {
  const rate = (1000 * (processed - cache)) / Math.max(time_ms, 1);
  const left = rate > 0 ? `about ${Math.ceil((total - processed) / rate)} s to go` : "";
  return [`Reading the prompt: ${tokensOf(processed, total)}`, `${rate.toFixed(0)} tokens/s`, left];
}

/** @param {import("./chat.js").Figures} figures */
function describeSpeed({ tokens, isEstimate, tokensPerS, firstS, context }) {
  return [
    `${isEstimate ? "about " : ""}${counted(tokens, "token")}`,
    tokensPerS ? `${tokensPerS.toFixed(1)} tokens/s` : "",
    firstS ? `first after ${firstS.toFixed(2)} s` : "",
    context ? `context ${Math.ceil((100 * context[0]) / context[1])}% full` : "",
  ];
}

/** @param {import("./reply.js").Reply} reply */
function describeReply(reply) {
  const waitedS = Math.floor((performance.now() - reply.advancedMs) / 1000);
  if (isRecovering() && waitedS > 0) return [`Waiting while the server recovers, ${waitedS} s`];
  if (reply.progress) return describeReading(reply.progress);
  const wait = waitedS >= noticeableWaitS ? `Waiting for the model, ${waitedS} s` : "";
  return [wait, ...(reply.hasBegun ? describeSpeed(reply.turn.figures) : [])];
}

/**
 * @param {import("./chat.js").Turn} turn
 * @param {import("./reply.js").Reply} [reply] If it is under way.
 */
export function describe(turn, reply) {
  if (!reply && !hasReply(turn)) return "No reply, so later ones do not see this message";
  const parts = reply
    ? describeReply(reply)
    : [endings[turn.ending], ...describeSpeed(turn.figures), turn.persona.adapter];
  return parts.filter(Boolean).join(" · ");
}
