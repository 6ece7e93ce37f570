// One message and its reply, shown as it arrives.

import { counted, make } from "./dom.js";
import { drawReply } from "./reply.js";

export class Turn {
  #reasoning = new Text();
  #content = "";
  #thought = make(
    "details",
    { class: "reasoning", open: "", hidden: "" },
    make("summary", {}, "Reasoning"),
    make("p", { dir: "auto" }, this.#reasoning),
  );
  #reply = make("div", { class: "reply" });
  #figures = make("p", { class: "figures note" });

  #sentMs = performance.now();
  #firstMs = 0;
  #lastMs = 0;
  // Until the server's own count comes at the end, a piece of text stands for a token.
  #tokens = 0;
  #isCountExact = false;
  #isCutShort = false;

  /** @param {string} message */
  constructor(message) {
    this.message = message;
    this.element = make(
      "article",
      { "aria-busy": "true" },
      make("h2", { class: "unseen" }, "You"),
      make("p", { class: "message", dir: "auto" }, message),
      make("h2", { class: "unseen" }, "Model"),
      this.#thought,
      this.#reply,
      this.#figures,
    );
  }

  get hasReply() {
    return this.#tokens > 0;
  }

  /** As later requests tell of this turn. The model's template decides what reasoning stays. */
  get messages() {
    const reasoning_content = this.#reasoning.data || undefined;
    return [
      { role: "user", content: this.message },
      { role: "assistant", content: this.#content, reasoning_content },
    ];
  }

  /** @param {import("./api.js").Chunk} chunk */
  add({ choices: [choice], usage }) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (reasoning) {
      this.#thought.hidden = false;
      this.#reasoning.appendData(reasoning);
    }
    if (content) {
      if (this.#content === "") this.#thought.open = false;
      this.#content += content;
      drawReply(this.#reply, this.#content);
    }
    if (reasoning || content) {
      this.#lastMs = performance.now();
      if (this.#tokens++ === 0) this.#firstMs = this.#lastMs;
    }
    if (choice?.finish_reason === "length") this.#isCutShort = true;
    if (usage) {
      this.#tokens = usage.completion_tokens;
      this.#isCountExact = true;
    }
    this.#showFigures();
  }

  /** @param {string} [interruption] What ended the reply, if the model did not. */
  end(interruption) {
    this.#showFigures(interruption ?? (this.#isCutShort ? "Reached the length limit" : ""));
    this.element.removeAttribute("aria-busy");
  }

  #showFigures(ending = "") {
    if (!this.hasReply) return;
    const figures = [`${this.#isCountExact ? "" : "about "}${counted(this.#tokens, "token")}`];
    const seconds = (this.#lastMs - this.#firstMs) / 1000;
    if (seconds > 0) figures.push(`${((this.#tokens - 1) / seconds).toFixed(1)} tokens/s`);
    if (this.#firstMs > 0) {
      figures.push(`first after ${((this.#firstMs - this.#sentMs) / 1000).toFixed(2)} s`);
    }
    this.#figures.textContent = [ending, ...figures].filter(Boolean).join(" · ");
  }
}
