// The chat view. It knows no server: an `Answerer` streams its answers. The address's fragment names what it shows.

/** @import {Store} from "./store.js" */
/** @import {Answerer, Draft, Heading, Model, Turn} from "./types.js" */
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { announce, h, messageOf } from "./dom.js";
import { notifyUnsaved } from "./notices.js";
import { Transcript } from "./transcript.js";
import { noteOn } from "./turn.js";

const SAVE_MS = 1000; // the most of an answer that a reload loses

export class Chat {
  #composer = new Composer(
    (draft) => this.#ask(this.#shown, draft, this.#shown.branch.at(-1)?.id ?? null),
    () => this.#shown.running?.controller.abort(),
  );
  #transcript = new Transcript(
    {
      retry: (turn, question) => this.#retry(this.#shown, turn, question),
      switchVersion: (turn, step) => this.#switchVersion(turn, step),
      leaveOutBefore: (turn) => this.#change({ leftOut: this.#shown.branch.indexOf(turn) }),
      makeRoom: (turn) => this.#makeRoom(this.#shown, turn),
    },
    () => this.#change({ leftOut: 0 }),
  );
  element = h("div", { class: "chat" }, this.#transcript.element, this.#composer.element);
  /** A place in the message box for the page's own controls. */
  tools = this.#composer.tools;

  #shown = new Conversation();
  /** An answer goes on while another conversation is shown. @type {Map<string, Conversation>} */
  #answering = new Map();
  /** @type {Model} */
  #model = { contextLength: null, sees: false };
  #store;
  #answerer;

  /** @param {Store} store @param {Answerer} answerer */
  constructor(store, answerer) {
    this.#store = store;
    this.#answerer = answerer;
    store.watch((id, isOwn) => this.#refresh(id, isOwn));
    addEventListener("hashchange", () => this.#open());
    addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing) this.#shown.running?.controller.abort();
    });
    addEventListener(
      "dragover",
      (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault(),
    );
    addEventListener("drop", (event) => {
      if (!event.dataTransfer?.files.length) return;
      event.preventDefault();
      this.#composer.attach([...event.dataTransfer.files]);
    });
    this.#composer.open(location.hash.slice(1));
    this.#open();
  }

  /** @param {Model} model */
  setModel(model) {
    this.#model = model;
    this.#draw();
  }

  focus() {
    this.#composer.focus();
  }

  /** Stops a conversation's answer, and waits until it has ended. @param {string} id */
  async stop(id) {
    const running = this.#answering.get(id)?.running;
    running?.controller.abort();
    await running?.ended;
  }

  async #open() {
    const id = location.hash.slice(1);
    const saved = id ? await this.#store.load(id).catch(notifyUnsaved) : null;
    if (id !== location.hash.slice(1)) return; // the reader has moved on
    this.#shown = this.#answering.get(id) ?? new Conversation();
    if (saved) this.#shown.merge(saved);
    this.#composer.open(id);
    this.#draw();
    this.#transcript.follow(true);
  }

  /** @param {string} id @param {boolean} isOwn */
  async #refresh(id, isOwn) {
    const shown = this.#shown;
    if (isOwn || id !== shown.heading.id) return;
    const saved = await this.#store.load(id).catch(notifyUnsaved);
    if (saved) shown.merge(saved);
    this.#draw();
  }

  #draw() {
    this.#transcript.show(this.#shown);
    this.#composer.update({
      ...this.#model,
      ...this.#shown.context,
      isRunning: this.#shown.running !== null,
    });
  }

  /** @param {Partial<Heading>} changes */
  #change(changes) {
    Object.assign(this.#shown.heading, changes);
    this.#store.save(this.#shown, changes).catch(notifyUnsaved);
    this.#transcript.follow(false);
    this.#draw();
  }

  /** @param {Turn} turn @param {number} step */
  #switchVersion(turn, step) {
    const versions = this.#shown.versionsAfter(turn.parent);
    const other = versions[versions.indexOf(turn) + step];
    if (!other) return;
    this.#change({ chosen: other.id });
    this.#transcript.viewOf(other).focusVersion(step);
  }

  /**
   * Stops any other answer first. A try that gave nothing is replaced, and any other stays as a version.
   * @param {Conversation} conversation @param {Turn} turn
   */
  async #retry(conversation, turn, question = turn.question) {
    while (conversation.running) await this.stop(conversation.heading.id);
    const isEmpty =
      turn.ending && !turn.answer && !turn.reasoning && !conversation.versionsAfter(turn.id).length;
    if (conversation === this.#shown) this.focus();
    return this.#ask(
      conversation,
      question,
      turn.parent,
      isEmpty && question === turn.question ? turn.id : undefined,
    );
  }

  /** Leaves out the older half of the turns, as often as it takes. @param {Conversation} conversation @param {Turn} turn */
  async #makeRoom(conversation, turn) {
    const index = conversation.branch.indexOf(turn);
    do {
      conversation.heading.leftOut += Math.ceil((index - conversation.heading.leftOut) / 2);
      turn = await this.#retry(conversation, turn);
    } while (turn.ending === "refused" && turn.leftOut < index);
  }

  /** @param {Conversation} conversation @param {Draft} question @param {string | null} parent @param {string} [replaced] */
  async #ask(conversation, question, parent, replaced) {
    const turn = conversation.add(question, parent, replaced);
    const { id, updated, chosen, leftOut } = conversation.heading;
    const controller = new AbortController();
    const save = (changes = {}) => this.#store.save(conversation, changes, turn).catch(notifyUnsaved);
    const { promise: ended, resolve: end } = Promise.withResolvers();
    conversation.running = { turn, controller, ended };
    this.#answering.set(id, conversation);
    if (conversation === this.#shown && location.hash !== `#${id}`) {
      history.replaceState(null, "", `#${id}`);
      this.#composer.open(id);
    }
    save({ updated, chosen, leftOut });
    this.#draw();
    this.#transcript.follow(true);

    const saving = setInterval(save, SAVE_MS);
    await this.#receive(conversation.messagesFor(turn, this.#model.sees), turn, controller.signal);
    clearInterval(saving);
    conversation.running = null;
    this.#answering.delete(id);
    save();
    this.#draw();
    if (conversation === this.#shown) announce(`${turn.answer} ${noteOn(turn)}`);
    end(null);
    return turn;
  }

  /** @param {Parameters<Answerer>[0]} messages @param {Turn} turn @param {AbortSignal} signal */
  async #receive(messages, turn, signal) {
    try {
      for await (const { answer = "", reasoning = "", tokens = [], ...rest } of this.#answerer(
        messages,
        signal,
      )) {
        Object.assign(turn, rest, { answer: turn.answer + answer, reasoning: turn.reasoning + reasoning });
        turn.tokens.push(...tokens);
        this.#transcript.grow(turn);
      }
    } catch (error) {
      if (!signal.aborted) Object.assign(turn, { ending: "failed", error: messageOf(error) });
    }
    turn.ending ??= signal.aborted ? "stopped" : "done";
  }
}
