// A chat is a tree of turns, so that editing or retrying loses nothing. One path of it is shown.

/**
 * @typedef {"stop" | "length" | "context" | "stopped" | "broken" | "open"} Ending
 *
 * @typedef {object} Turn A message and its reply.
 * @property {string} chat
 * @property {string} id
 * @property {string} parent The turn before it, or empty.
 * @property {number} createdMs
 * @property {string} message
 * @property {Persona} persona
 * @property {number} forgotten How many of the turns before it the model was not shown.
 * @property {string} reasoning
 * @property {string} content
 * @property {Ending} ending "open" while it is under way, and after a reload has cut it.
 * @property {Figures} figures
 *
 * @typedef {object} Figures
 * @property {number} tokens
 * @property {boolean} [isEstimate]
 * @property {number} [tokensPerS]
 * @property {number} [firstS]
 * @property {[used: number, most: number]} [context]
 *
 * @typedef {object} Header
 * @property {string} id
 * @property {string} title
 * @property {number} updatedMs
 * @property {string} leaf The last turn of the path that is shown.
 * @property {Persona} [persona] For its next reply.
 *
 * @typedef {{system: string, adapter: string}} Persona An empty adapter is the base.
 */

const titleLength = 60;

// randomUUID() needs HTTPS.
function newId() {
  return [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");
}

/** @param {Turn} turn */
export function hasText({ content, reasoning }) {
  return content !== "" || reasoning !== "";
}

/** @param {Turn} turn */
export function hasReply(turn) {
  return hasText(turn) || ["stop", "length", "context"].includes(turn.ending);
}

/**
 * The model's template decides what reasoning stays.
 * @param {Turn} turn
 * @returns {object[]}
 */
function messagesOf(turn) {
  const { message, content, reasoning } = turn;
  const reply = { role: "assistant", content, reasoning_content: reasoning || undefined };
  return [{ role: "user", content: message }, reply];
}

/** @param {Turn} turn */
function systemOf({ persona: { system } }) {
  return system ? [{ role: "system", content: system }] : [];
}

export class Chat {
  /** @type {Map<string, Turn>} */
  turns = new Map();
  /** @type {import("./reply.js").Reply | undefined} */
  reply;
  /** @type {import("./notices.js").Notice | undefined} What went wrong with the last request. */
  problem;

  /** @param {Header} header */
  constructor(header = { id: newId(), title: "", updatedMs: 0, leaf: "" }) {
    this.header = header;
  }

  /** From the first turn to this one. */
  path(id = this.header.leaf) {
    const turns = [];
    for (let turn = this.turns.get(id); turn; turn = this.turns.get(turn.parent)) turns.push(turn);
    return turns.reverse();
  }

  /**
   * The versions of the turn after this one, oldest first.
   * @param {string} id
   */
  children(id) {
    const found = [...this.turns.values()].filter(({ parent }) => parent === id);
    return found.sort((one, other) => one.createdMs - other.createdMs);
  }

  /**
   * Shows this turn, and the newest way on from it.
   * @param {string} id
   */
  show(id) {
    this.header.leaf = id;
    const next = this.children(id).at(-1);
    if (next) this.show(next.id);
  }

  /**
   * @param {string} parent
   * @param {string} message
   */
  add(parent, message) {
    /** @type {Turn} */
    const turn = {
      chat: this.header.id,
      id: newId(),
      parent,
      createdMs: Date.now(),
      message,
      persona: { system: "", adapter: "" },
      forgotten: this.turns.get(parent)?.forgotten ?? 0,
      reasoning: "",
      content: "",
      ending: "stopped",
      figures: { tokens: 0 },
    };
    this.turns.set(turn.id, turn);
    this.header.leaf = turn.id;
    const words = message.trim().slice(0, 1000).replace(/\s+/g, " ");
    this.header.title ||= [...words].slice(0, titleLength).join("");
    return turn;
  }

  /**
   * Returns whether it did, which it does not if another tab has gone on from the turn.
   * @param {Turn} turn
   * @param {string} shown The turn to show in its place.
   */
  remove(turn, shown) {
    if (this.children(turn.id).length > 0) return false;
    this.turns.delete(turn.id);
    this.show(shown);
    if (this.turns.size === 0) this.header.title = "";
    return true;
  }

  /**
   * The earlier turns that the model is shown with this one.
   * @param {Turn} turn
   */
  remembered(turn) {
    return this.path(turn.parent).slice(turn.forgotten).filter(hasReply);
  }

  /**
   * Leaves out the older half of those. Half, as every change means reading the rest again.
   * @param {Turn} turn
   */
  forgetOldest(turn) {
    const remembered = this.remembered(turn);
    const kept = remembered[Math.ceil(remembered.length / 2)] ?? turn;
    turn.forgotten = this.path(kept.parent).length;
  }

  /**
   * What is sent to get this turn's reply, or the rest of it.
   * @param {Turn} turn
   */
  prompt(turn) {
    const own = messagesOf(turn).slice(0, hasText(turn) ? 2 : 1);
    return [...systemOf(turn), ...this.remembered(turn).flatMap(messagesOf), ...own];
  }

  /** The path as a line that `train` reads, or nothing if it has no reply. */
  trainingRow() {
    const turns = this.path().filter(hasReply);
    const last = turns.at(-1);
    if (!last) return "";
    const messages = turns.flatMap((turn) => {
      const [message, reply] = messagesOf(turn);
      // Learning an unfinished reply would teach the model to break off.
      return [message, turn.ending === "stop" ? reply : { ...reply, weight: 0 }];
    });
    return `${JSON.stringify({ messages: [...systemOf(last), ...messages] })}\n`;
  }
}
