// Follows a server that outlives the loss of a rank, and tells of each loss and return.

import { fetchJob } from "./api.js";
import { setNotice } from "./notices.js";
import { drawRanks } from "./ranks.js";

/**
 * @typedef {object} Recovery
 * @property {"ready" | "recovering"} state
 * @property {number} ranks
 * @property {number} full_ranks
 * @property {number} recoveries
 * @property {number} returns
 * @property {string[]} hosts One for each rank, and empty if the job has only this host.
 * @property {{rank: number, host: string, left_out: boolean}[]} missing
 * @property {{time: number, text: string}[]} events Oldest first.
 */

// Each question is a line in the server's log, so they are frequent only when news is near.
const pausesMs = { recovering: 1000, missing: 5000, whole: 30_000 };
const noticeMs = 8000;

/** @type {Recovery | undefined} */
let latest;
/** @type {Recovery | undefined} */
let latestReady;
let isAsking = false;
let askTimer = 0;
let noticeTimer = 0;

export function isRecovering() {
  return latest?.state === "recovering";
}

/** @param {string} [text] */
function tell(text) {
  clearTimeout(noticeTimer);
  setNotice("recovery", text ? { text, isNews: true } : undefined);
}

/**
 * @param {Recovery} before
 * @param {Recovery} now
 */
function describeChange(before, now) {
  const ranks = `The model runs on ${now.ranks} of ${now.full_ranks} ranks.`;
  if (now.returns > before.returns && now.ranks >= before.ranks) return `A rank is back. ${ranks}`;
  return now.recoveries > before.recoveries ? `A rank was lost. ${ranks}` : undefined;
}

/** @param {Recovery} [recovery] */
function follow(recovery) {
  const wasRecovering = isRecovering();
  latest = recovery;
  if (isRecovering()) {
    tell("The ranks have changed, and are loading the model. Replies wait, and then go on.");
    return;
  }
  const change = latestReady && recovery && describeChange(latestReady, recovery);
  latestReady = recovery;
  if (change || wasRecovering) tell(change);
  if (change) noticeTimer = setTimeout(tell, noticeMs);
}

/** @param {import("./ranks.js").Job} job */
export function showJob(job) {
  drawRanks(job);
  follow(job.recovery);
  askLater();
}

function askLater() {
  clearTimeout(askTimer);
  const mayReturn = latest?.missing.some(({ left_out }) => !left_out);
  const state = isRecovering() ? "recovering" : mayReturn ? "missing" : "whole";
  askTimer = setTimeout(askAboutRanks, pausesMs[state]);
}

/** Does nothing unless the server can recover. */
export async function askAboutRanks() {
  if (!latest || isAsking || document.hidden) return;
  isAsking = true;
  try {
    showJob(await fetchJob());
  } catch {
    // A server that has gone is not recovering. The next request reports it.
    latest &&= { ...latest, state: "ready" };
    tell();
    askLater();
  } finally {
    isAsking = false;
  }
}

document.addEventListener("visibilitychange", askAboutRanks);
