// A conversation is a tree of turns, of which one branch is shown and sent.

/** @import {Draft, Heading, Message, Saved, Turn} from "./types.js" */

const TITLE_LENGTH = 60;

/** Not `randomUUID`, which a page lacks over plain HTTP. */
const newId = () => [...crypto.getRandomValues(new Uint32Array(3))].map((part) => part.toString(36)).join("");

export class Conversation {
  /** @type {Heading} */
  heading = { id: newId(), title: "", updated: 0, chosen: null, leftOut: 0 };
  /** @type {Map<string, Turn>} */
  turns = new Map();
  /** The answer that is on its way. @type {{turn: Turn, controller: AbortController, ended: Promise<unknown>} | null} */
  running = null;

  /** Takes in what is stored, which another tab may have added to. @param {Saved} saved */
  merge({ turns, ...heading }) {
    this.heading = { ...heading, chosen: this.branch.at(-1)?.id ?? heading.chosen };
    for (const turn of turns) {
      const own = this.turns.get(turn.id);
      const isOwnLater = own && (own.ending || own === this.running?.turn) && own.created >= turn.created;
      if (!isOwnLater) this.turns.set(turn.id, turn);
    }
    return this;
  }

  /** The turns that lead to the chosen one, and the newest that follow it. */
  get branch() {
    const branch = [];
    for (
      let turn = this.turns.get(this.heading.chosen ?? "");
      turn;
      turn = this.turns.get(turn.parent ?? "")
    ) {
      branch.unshift(turn);
    }
    for (let turn; (turn = this.versionsAfter(branch.at(-1)?.id ?? null).at(-1));) branch.push(turn);
    return branch;
  }

  /** @param {string | null} parent @returns {Turn[]} */
  versionsAfter(parent) {
    return [...this.turns.values()]
      .filter((turn) => turn.parent === parent)
      .sort((a, b) => a.created - b.created);
  }

  /** Adds a turn and chooses it. @param {Draft} question @param {string | null} parent @returns {Turn} */
  add(question, parent, id = newId()) {
    const { heading } = this;
    const said = { answer: "", reasoning: "", tokens: [], error: "", isVerbatim: false, used: 0, facts: [] };
    /** @type {Turn} */
    const turn = { id, parent, created: Date.now(), question, leftOut: 0, ending: null, ...said };
    this.turns.set(id, turn);
    heading.title ||= titleOf(question);
    heading.updated = turn.created;
    heading.chosen = id;
    turn.leftOut = heading.leftOut = Math.min(heading.leftOut, this.branch.indexOf(turn));
    return turn;
  }

  /**
   * What the model is shown in order to answer `turn`. One that cannot see can still take over a chat with pictures.
   * @param {Turn} turn @param {boolean} sees @returns {Message[]}
   */
  messagesFor(turn, sees) {
    const { branch } = this;
    const earlier = branch.slice(turn.leftOut, branch.indexOf(turn)).filter(({ answer }) => answer);
    /** @type {Message[]} */
    const history = earlier.flatMap(({ question, answer }) => [
      asked(sees ? question : withPicturesInWords(question)),
      { role: "assistant", content: answer },
    ]);
    return [...history, asked(turn.question)];
  }

  /** The tokens that the next message will follow. It is an estimate if the turns are not those last counted. */
  get context() {
    const { branch } = this;
    const last = branch.findLastIndex(({ used }) => used);
    if (last < 0) return { used: 0, isExact: true };
    const [counted, sent] = [
      lengthOf(branch.slice(branch[last].leftOut, last + 1)),
      lengthOf(branch.slice(this.heading.leftOut)),
    ];
    return { used: Math.round((branch[last].used * sent) / (counted || 1)), isExact: sent === counted };
  }
}

/** @param {Draft} question @returns {Message} */
function asked(question) {
  const text = textOf(question);
  const pictures = question.attachments.flatMap((each) =>
    "url" in each ? [{ type: /** @type {const} */ ("image_url"), image_url: { url: each.url } }] : [],
  );
  return { role: "user", content: pictures.length ? [...pictures, { type: "text", text }] : text };
}

/** @param {Draft} question @returns {Draft} */
function withPicturesInWords({ text, attachments }) {
  const notes = attachments.filter((each) => "url" in each).map(({ name }) => `(picture left out: ${name})`);
  return { text: [...notes, text].join("\n"), attachments: attachments.filter((each) => "text" in each) };
}

/** Each file goes before the question, in a fence that nothing in it can close. @param {Draft} question */
function textOf({ text, attachments }) {
  const files = attachments.flatMap((each) => {
    if (!("text" in each)) return [];
    const longest = (each.text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
    const fence = "`".repeat(longest + 1);
    return [`${each.name}:\n${fence}\n${each.text.replace(/\n$/, "")}\n${fence}`];
  });
  return [...files, text].filter(Boolean).join("\n\n");
}

/** In characters, of the turns that would be sent. @param {Turn[]} turns */
const lengthOf = (turns) =>
  turns.reduce(
    (sum, { question, answer }) => sum + (answer ? textOf(question).length + answer.length : 0),
    0,
  );

/** @param {Draft} question */
function titleOf({ text, attachments }) {
  const letters = [
    ...(text.trim() || attachments[0]?.name || "Untitled").slice(0, 4 * TITLE_LENGTH).replace(/\s+/g, " "),
  ];
  return letters.slice(0, TITLE_LENGTH).join("") + (letters.length > TITLE_LENGTH ? "…" : "");
}
