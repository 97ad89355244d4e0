// A question and its answer on the page.

/** @import {Attachment, Draft, Ending, Turn} from "./types.js" */
import { attachmentView } from "./attachments.js";
import { sendOnEnter } from "./composer.js";
import { arrange, button, copyButton, fill, h, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { Odds } from "./odds.js";

/**
 * @typedef {object} Actions
 * @property {(turn: Turn, question?: Draft) => void} retry
 * @property {(turn: Turn, step: number) => void} switchVersion
 * @property {(turn: Turn) => void} leaveOutBefore
 * @property {(turn: Turn) => void} makeRoom
 *
 * @typedef {object} Place
 * @property {number} index
 * @property {number} leftOut
 * @property {number} version
 * @property {number} versions
 * @property {boolean} isRunning This turn's answer is on its way.
 */

/** @type {Record<Ending, string>} */
const ENDINGS = {
  done: "",
  stopped: "Stopped.",
  failed: "",
  refused: "This does not fit in the model's context.",
  context: "Cut off: the model's context is full.",
  max_tokens: "Cut off at Max tokens.",
  ceiling: "Cut off at the server's own limit on an answer's length.",
};

/** @param {Turn} turn */
export const noteOn = ({ ending, error }) => error || (ending ? ENDINGS[ending] : "Unfinished.");

export class TurnView {
  element = h("article");
  #turn;
  #asked = h("div", { class: "asked" });
  #thought = new Markdown();
  #summary = h("summary");
  #thinking = h("details", { class: "thinking" }, this.#summary, this.#thought.element);
  #markdown = new Markdown();
  #verbatim = h("pre", { class: "verbatim" });
  #odds = new Odds();
  #answer = h("div", { class: "answer" });
  #note = h("span");
  #ending = h("p", { class: "ending" });
  #version = h("span", { class: "hint" });
  #facts = h("ul", { class: "facts hint" });
  #footer = h("div", { class: "actions" });
  #buttons;
  #showsOdds;
  #wasThinking = false;
  #drawn = "";

  /** @param {Turn} turn @param {Actions} actions */
  constructor(turn, actions) {
    this.#turn = turn;
    this.#showsOdds = !turn.ending; // they were asked for just now
    this.#buttons = {
      edit: button("Edit", () => this.#edit(actions), "edit"),
      leaveOut: button("Leave out the turns before this", () => actions.leaveOutBefore(this.#turn), "cut"),
      previous: button("Earlier version", () => actions.switchVersion(this.#turn, -1), "previous"),
      next: button("Later version", () => actions.switchVersion(this.#turn, 1), "next"),
      copy: copyButton("Copy answer", () => this.#turn.answer),
      retry: button("Retry", () => actions.retry(this.#turn), "retry"),
      odds: button("Token probabilities", () => this.#toggleOdds(), "odds"),
      makeRoom: button("Leave out old turns and retry", () => actions.makeRoom(this.#turn)),
    };
    const { previous, next, copy, retry, odds, makeRoom } = this.#buttons;
    this.#showQuestion();
    fill(this.#ending, this.#note, makeRoom);
    fill(this.#footer, previous, this.#version, next, copy, retry, odds, this.#facts);
    const [you, model] = ["You", "Model"].map((name) => h("h2", { class: "unseen" }, name));
    fill(this.element, you, this.#asked, model, this.#thinking, this.#answer, this.#ending, this.#footer);
  }

  /** @param {Turn} turn @param {Place} place */
  update(turn, place) {
    this.#turn = turn;
    const { index, leftOut, version, versions, isRunning } = place;
    const { leaveOut, previous, next, copy, odds, makeRoom } = this.#buttons;
    const drawn = JSON.stringify([place, turn.ending, turn.answer.length, turn.reasoning.length]);
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    this.element.ariaBusy = String(isRunning);
    this.element.classList.toggle("left-out", index < leftOut);
    this.grow();

    setText(this.#note, isRunning ? "" : noteOn(turn));
    this.#ending.hidden = !this.#note.textContent;
    this.#ending.classList.toggle("failed", turn.ending === "failed");
    makeRoom.hidden = !(turn.ending === "refused" || turn.ending === "context") || index <= leftOut;
    leaveOut.hidden = index === 0 || index === leftOut;
    copy.hidden = !turn.answer;
    odds.hidden = !turn.tokens.length;
    previous.hidden = next.hidden = this.#version.hidden = versions < 2;
    previous.ariaDisabled = String(version === 0);
    next.ariaDisabled = String(version === versions - 1);
    setText(this.#version, `${version + 1} / ${versions}`);
    fill(this.#facts, ...turn.facts.map((fact) => h("li", {}, fact)));
  }

  /** Draws the text that has arrived. */
  grow() {
    const { answer, reasoning, tokens, isVerbatim } = this.#turn;
    const isThinking = Boolean(reasoning) && !answer && this.element.ariaBusy === "true";
    if (isThinking !== this.#wasThinking) this.#thinking.open = this.#wasThinking = isThinking;
    this.#thinking.hidden = !reasoning.trim();
    setText(this.#summary, isThinking ? "Thinking…" : "Thinking");
    this.#thought.show(reasoning);

    this.#buttons.odds.ariaPressed = String(this.#showsOdds);
    if (this.#showsOdds && tokens.length) {
      this.#odds.show(tokens);
      arrange(this.#answer, [this.#odds.element]);
    } else if (isVerbatim && answer) {
      setText(this.#verbatim, answer);
      arrange(this.#answer, [this.#verbatim]);
    } else {
      this.#markdown.show(answer);
      arrange(this.#answer, [this.#markdown.element]);
    }
  }

  /** @param {number} step */
  focusVersion(step) {
    this.#buttons[step < 0 ? "previous" : "next"].focus();
  }

  #toggleOdds() {
    this.#showsOdds = !this.#showsOdds;
    this.grow();
  }

  #showQuestion() {
    const { text, attachments } = this.#turn.question;
    const { edit, leaveOut } = this.#buttons;
    fill(
      this.#asked,
      h("ul", { class: "attachments" }, ...attachments.map((each) => attachmentView(each))),
      text && h("p", { class: "question", dir: "auto" }, text),
      h(
        "div",
        { class: "actions" },
        leaveOut,
        copyButton("Copy question", () => text),
        edit,
      ),
    );
  }

  /** @param {Actions} actions */
  #edit(actions) {
    let { text, attachments } = this.#turn.question;
    const files = h("ul", { class: "attachments" });
    const showFiles = () =>
      fill(files, ...attachments.map((each) => attachmentView(each, () => remove(each))));
    const remove = (/** @type {Attachment} */ gone) => {
      attachments = attachments.filter((each) => each !== gone);
      showFiles();
      box.focus();
    };
    const box = h("textarea", { dir: "auto", "aria-label": "Question" }, text);
    const close = () => {
      this.#showQuestion();
      this.#buttons.edit.focus();
    };
    const send = () => {
      if (!box.value.trim() && !attachments.length) return;
      close();
      actions.retry(this.#turn, { text: box.value, attachments });
    };
    sendOnEnter(box, send);
    box.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      close();
    });
    const sending = Object.assign(button("Ask again", send), { className: "primary" });
    fill(this.#asked, h("div", { class: "editor" }, files, box, button("Cancel", close), sending));
    showFiles();
    box.focus();
    box.setSelectionRange(text.length, text.length);
  }
}
