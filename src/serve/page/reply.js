// One reply on its way from the server into its turn.

import { ServerError, streamChat } from "./api.js";
import { hasText } from "./chat.js";

/** @param {unknown} error */
export function isTooLong(error) {
  return error instanceof ServerError && error.code === "context_length_exceeded";
}

export class Reply {
  /** @type {import("./api.js").Progress | undefined} While the prompt is read. */
  progress;
  /** When anything last came, be it only a keep-alive. */
  heardMs = performance.now();
  /** When the model last did something for this reply. */
  advancedMs = performance.now();

  #controller = new AbortController();
  #sentMs = performance.now();
  #firstMs = 0;
  // Until the server's own count comes at the end, a piece of text stands for a token.
  #tokens = 0;
  #earlier;

  /**
   * @param {import("./chat.js").Chat} chat
   * @param {import("./chat.js").Turn} turn If it has some of a reply, that is continued.
   * @param {number} context The most tokens that the server takes.
   */
  constructor(chat, turn, context) {
    this.chat = chat;
    this.turn = turn;
    this.context = context;
    this.#earlier = turn.figures;
  }

  get hasBegun() {
    return this.#tokens > 0;
  }

  stop() {
    this.#controller.abort();
  }

  /**
   * Throws for any failure but a stop. If no text came, the turn is as it was.
   * @param {object} settings
   * @param {boolean} forgets Leaves out the oldest turns, and then as many more as it must.
   * @param {() => void} onNews
   */
  async run(settings, forgets, onNews) {
    const { chat, turn } = this;
    const { forgotten, ending } = turn;
    turn.ending = "open";
    // Some templates trim a message, and the model would then write its last spaces again.
    turn.content = turn.content.trimEnd();
    turn.reasoning = turn.reasoning.trimEnd();
    try {
      for (;;) {
        if (forgets) chat.forgetOldest(turn);
        try {
          return await this.#stream(settings, onNews);
        } catch (error) {
          if (!forgets || !isTooLong(error) || chat.remembered(turn).length === 0) throw error;
        }
      }
    } catch (error) {
      const isStopped = this.#controller.signal.aborted;
      if (this.hasBegun) turn.ending = isStopped ? "stopped" : "broken";
      else Object.assign(turn, { forgotten, ending });
      if (!isStopped) throw error;
    }
  }

  /**
   * @param {object} settings
   * @param {() => void} onNews
   */
  async #stream(settings, onNews) {
    const { chat, turn } = this;
    const continued = turn.content ? "content" : "reasoning_content";
    const request = {
      model: turn.persona.adapter || undefined,
      messages: chat.prompt(turn),
      continue_final_message: hasText(turn) ? continued : undefined,
      ...settings,
    };
    for await (const chunks of streamChat(request, this.#controller.signal)) {
      this.heardMs = performance.now();
      for (const chunk of chunks) this.#add(chunk);
      onNews();
    }
  }

  /** @param {import("./api.js").Chunk} chunk */
  #add({ choices: [choice], usage, prompt_progress }) {
    const { turn } = this;
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    this.progress = prompt_progress;
    this.advancedMs = performance.now();
    if (reasoning || content) {
      turn.reasoning += reasoning;
      turn.content += content;
      if (this.#tokens++ === 0) this.#firstMs = this.advancedMs;
    }
    if (choice?.finish_reason) turn.ending = choice.finish_reason === "length" ? "length" : "stop";
    if (usage) this.#tokens = usage.completion_tokens;
    if (turn.ending === "length" && usage && usage.total_tokens >= this.context) {
      turn.ending = "context";
    }
    if (!this.hasBegun) return;

    const seconds = (this.advancedMs - this.#firstMs) / 1000;
    turn.figures = {
      tokens: this.#earlier.tokens + this.#tokens,
      isEstimate: !usage || this.#earlier.isEstimate,
      // Over less, it would tell how the network bunched the tokens.
      tokensPerS: this.#firstMs && seconds > 0.05 ? (this.#tokens - 1) / seconds : undefined,
      firstS: this.#firstMs ? (this.#firstMs - this.#sentMs) / 1000 : undefined,
      context: usage && [usage.total_tokens, this.context],
    };
  }
}
