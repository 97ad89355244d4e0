// The turns of the branch that is shown.

/** @import {Conversation} from "./conversation.js" */
/** @import {Actions} from "./turn.js" */
/** @import {Turn} from "./types.js" */
import { arrange, button, h, setText } from "./dom.js";
import { TurnView } from "./turn.js";

export class Transcript {
  #turns = h("div", { class: "turns" });
  #welcome = h(
    "div",
    { class: "welcome" },
    h("img", { src: new URL("../icon.svg", import.meta.url).href, alt: "", width: 64, height: 64 }),
    h("h2", {}, "What shall we work on?"),
    h("p", {}, "Your chats are kept in this browser."),
  );
  element = h(
    "div",
    { class: "transcript", tabindex: 0, role: "region", "aria-label": "Conversation" },
    this.#turns,
    this.#welcome,
  );
  /** @type {WeakMap<Turn, TurnView>} */
  #views = new WeakMap();
  #leftOut = h("span");
  #divider;
  #actions;
  #isFollowing = true;
  #isDrawing = false;

  /** @param {Actions} actions @param {() => void} includeAll */
  constructor(actions, includeAll) {
    this.#actions = actions;
    this.#divider = h("p", { class: "divider hint" }, this.#leftOut, button("Include again", includeAll));
    this.#followTheEnd();
  }

  /** @param {Conversation} conversation */
  show(conversation) {
    const { branch, running } = conversation;
    const leftOut = Math.min(conversation.heading.leftOut, branch.length);
    const elements = branch.map((turn, index) => {
      const versions = conversation.versionsAfter(turn.parent);
      const view = this.viewOf(turn);
      view.update(turn, {
        index,
        leftOut,
        version: versions.indexOf(turn),
        versions: versions.length,
        isRunning: running?.turn === turn,
      });
      return view.element;
    });
    if (leftOut) elements.splice(leftOut, 0, this.#divider);
    setText(this.#leftOut, `The model is not shown the ${leftOut > 1 ? `${leftOut} turns` : "turn"} above.`);
    arrange(this.#turns, elements);
  }

  /** @param {Turn} turn */
  viewOf(turn) {
    const view = this.#views.get(turn) ?? new TurnView(turn, this.#actions);
    this.#views.set(turn, view);
    return view;
  }

  /** Draws a growing answer soon. It rests twice as long as it worked, so that typing stays smooth. @param {Turn} turn */
  async grow(turn) {
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    const view = this.viewOf(turn);
    for (let drawn = -1; drawn !== sizeOf(turn) && view.element.isConnected;) {
      await new Promise(requestAnimationFrame);
      const start = performance.now();
      drawn = sizeOf(turn);
      view.grow();
      await pause(0);
      await pause(Math.min(2 * (performance.now() - start), 500));
    }
    this.#isDrawing = false;
  }

  /** Whether to keep the newest text in view, until the reader scrolls. @param {boolean} isFollowing */
  follow(isFollowing) {
    this.#isFollowing = isFollowing;
    if (isFollowing) this.element.scrollTop = this.element.scrollHeight;
  }

  #followTheEnd() {
    let [lastTop, lastHeight] = [0, 0];
    this.element.addEventListener("scroll", () => {
      const { scrollTop, scrollHeight, clientHeight } = this.element;
      const wentUp = scrollTop < lastTop - Math.max(0, lastHeight - scrollHeight); // and not because the text shrank
      this.#isFollowing = scrollHeight - scrollTop - clientHeight < 8 || (this.#isFollowing && !wentUp);
      [lastTop, lastHeight] = [scrollTop, scrollHeight];
    });
    const observer = new ResizeObserver(() => this.follow(this.#isFollowing));
    observer.observe(this.#turns);
    observer.observe(this.element);
  }
}

/** @param {Turn} turn */
const sizeOf = ({ answer, reasoning, tokens }) => answer.length + reasoning.length + tokens.length;

/** @param {number} milliseconds */
const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
