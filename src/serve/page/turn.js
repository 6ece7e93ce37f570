// Shows one message and its reply, with the buttons that copy, edit and retry them.

import { hasReply } from "./chat.js";
import { copy } from "./clipboard.js";
import { fitToText, isSendKey, make, makeButton, patch, setText } from "./dom.js";
import { describe } from "./figures.js";
import { MarkdownView } from "./markdown.js";
import { isFollowing, keepingPlace } from "./scrolling.js";

/**
 * @typedef {import("./chat.js").Turn} Turn
 * @typedef {object} Actions
 * @property {(turn: Turn, message: string) => boolean} askAgain Returns whether it did.
 * @property {(turn: Turn) => unknown} goOn
 * @property {() => unknown} rememberAll
 * @property {(turn: Turn, step: number) => unknown} switchVersion
 */

export class TurnView {
  #turn;
  #actions;
  #markdown = new MarkdownView();
  #shown = { content: "", isWhole: true };

  #reasoning = make("p", { dir: "auto" });
  #thought = make(
    "details",
    { class: "reasoning" },
    make("summary", {}, "Reasoning"),
    this.#reasoning,
  );
  #progress = make("progress", { "aria-label": "Reading the prompt" });
  #figures = make("p", { class: "figures note" });
  #version = make("span", { class: "note" });
  #sendEdit = make("button", {});

  /**
   * @param {Turn} turn
   * @param {Actions} actions
   */
  constructor(turn, actions) {
    this.#turn = turn;
    this.#actions = actions;
    this.message = make("p", { class: "message", dir: "auto" }, turn.message);
    this.edit = makeButton("Edit", () => this.#openEditor(), { class: "edit" });
    this.retry = makeButton("Retry", () => actions.askAgain(turn, turn.message), {
      class: "retry",
    });
    this.goOn = makeButton("Continue", () => actions.goOn(turn), { class: "continue" });
    /** @type {HTMLButtonElement} */
    this.copy = makeButton("Copy", () => copy(this.copy, turn.content), {
      class: "copy",
      "aria-label": "Copy reply",
    });
    this.previous = this.#makeStep("‹", "Previous version", -1);
    this.next = this.#makeStep("›", "Next version", 1);
    this.versions = make("span", { class: "versions" }, this.previous, this.#version, this.next);
    this.asking = make("div", { class: "asking" }, this.edit, this.message);
    const buttons = [this.versions, this.copy, this.retry, this.goOn];
    this.element = make(
      "article",
      {},
      make("h2", { class: "unseen" }, "You"),
      this.asking,
      make("h2", { class: "unseen" }, "Model"),
      this.#thought,
      this.#markdown.element,
      this.#progress,
      make("div", { class: "actions" }, ...buttons, this.#figures),
    );
    // One listener serves the blocks, which come and go while the reply grows.
    this.#markdown.element.addEventListener("click", ({ target }) => {
      if (!(target instanceof HTMLButtonElement)) return;
      void copy(target, target.closest(".code")?.querySelector("code")?.textContent ?? "");
    });
  }

  /**
   * @param {string} sign
   * @param {string} label
   * @param {number} step
   */
  #makeStep(sign, label, step) {
    const button = make("button", { type: "button", "aria-label": label }, sign);
    button.addEventListener("click", () => this.#actions.switchVersion(this.#turn, step));
    return button;
  }

  /** @param {import("./chat.js").Chat} chat */
  show(chat) {
    const turn = this.#turn;
    const reply = chat.reply?.turn === turn ? chat.reply : undefined;
    const versions = chat.children(turn.parent);
    setText(this.#version, `${versions.indexOf(turn) + 1} / ${versions.length}`);
    this.versions.hidden = versions.length < 2;
    const isCut = hasReply(turn) && turn.ending !== "stop";
    this.goOn.hidden = !isCut || Boolean(reply) || chat.header.leaf !== turn.id;
    for (const button of [this.edit, this.#sendEdit, this.retry, this.previous, this.next]) {
      button.disabled = Boolean(chat.reply);
    }
    // Once a reply has been shown growing, its redraws are paced.
    if (!reply || !this.element.ariaBusy) this.showReply(reply);
    this.element.ariaBusy = reply ? "true" : null;
  }

  /** @param {import("./reply.js").Reply} [reply] If it is under way. */
  showReply(reply) {
    const { reasoning, content } = this.#turn;
    const shown = { content, isWhole: !reply };
    if (reply && reasoning && !content && this.#thought.hidden) this.#thought.open = true;
    // Not from under someone who has scrolled up to read it.
    if (content && !this.#shown.content && isFollowing) this.#thought.open = false;
    this.#thought.hidden = reasoning === "";
    patch(this.#reasoning, [new Text(reasoning)]);

    if (content !== this.#shown.content || shown.isWhole !== this.#shown.isWhole) {
      if (reply) this.#markdown.showGrowing(content);
      else this.#markdown.showWhole(content);
    }
    this.#shown = shown;
    this.copy.hidden = content === "";

    this.#progress.hidden = !reply?.progress;
    if (reply?.progress) this.#progress.value = reply.progress.processed / reply.progress.total;
    setText(this.#figures, describe(this.#turn, reply));
  }

  #openEditor() {
    const box = make("textarea", { dir: "auto", "aria-label": "Edit the message" });
    const close = () => {
      keepingPlace(() => editor.replaceWith(this.asking));
      this.edit.focus();
    };
    const send = () => {
      if (this.#actions.askAgain(this.#turn, box.value)) editor.replaceWith(this.asking);
    };
    this.#sendEdit = makeButton("Send", send, { class: "primary" });
    const editor = make(
      "div",
      { class: "editor" },
      box,
      makeButton("Cancel", close),
      this.#sendEdit,
    );
    box.value = this.#turn.message;
    box.addEventListener("input", () => keepingPlace(() => fitToText(box)));
    editor.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) close();
      else if (event.target === box && isSendKey(event)) send();
      else return;
      event.preventDefault();
    });
    this.asking.replaceWith(editor);
    fitToText(box);
    box.focus();
  }
}
