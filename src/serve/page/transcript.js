// Shows the open chat's turns, and redraws a growing reply no more often than it needs.

import { find, make, makeButton, setChildren } from "./dom.js";
import { keepingPlace } from "./scrolling.js";
import { TurnView } from "./turn.js";

// The browser often shares its cores with the model.
const leastPauseMs = 50;
const pausePerWork = 5;

const turnList = find("turns", HTMLElement);

export class Transcript {
  /** @type {WeakMap<import("./chat.js").Turn, TurnView>} With any edit that is under way. */
  views = new WeakMap();
  #actions;
  #divider;
  #isDue = false;
  #nextMs = 0;
  /** @type {import("./reply.js").Reply | undefined} */
  #reply;

  /** @param {import("./turn.js").Actions} actions */
  constructor(actions) {
    this.#actions = actions;
    const note = make("span", { class: "note" }, "The model no longer sees the turns above.");
    const button = makeButton("Show them again", actions.rememberAll);
    this.#divider = make("p", { class: "divider actions" }, note, button);
  }

  /** @param {import("./chat.js").Chat} chat */
  show(chat) {
    const path = chat.path();
    this.#reply = chat.reply;
    const views = path.map((turn) => {
      const view = this.views.get(turn) ?? new TurnView(turn, this.#actions);
      this.views.set(turn, view);
      return view;
    });
    const elements = views.map(({ element }) => element);
    const forgotten = path.at(-1)?.forgotten;
    if (forgotten) elements.splice(forgotten, 0, this.#divider);
    keepingPlace(() => {
      for (const view of views) view.show(chat);
      setChildren(turnList, elements);
    });
  }

  showReplySoon() {
    if (this.#isDue) return;
    this.#isDue = true;
    setTimeout(() => {
      const startMs = performance.now();
      const reply = this.#reply;
      if (reply) keepingPlace(() => this.views.get(reply.turn)?.showReply(reply));
      const endMs = performance.now();
      this.#nextMs = endMs + Math.max(leastPauseMs, pausePerWork * (endMs - startMs));
      this.#isDue = false;
    }, this.#nextMs - performance.now());
  }
}
