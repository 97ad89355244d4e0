// An answer's tokens, coloured by how likely the model found each.

/** @import {Token} from "./types.js" */
import { fill, h } from "./dom.js";

const BANDS = [
  { least: 0.9, name: "sure", label: "over 90%" },
  { least: 0.5, name: "likely", label: "50–90%" },
  { least: 0.1, name: "unsure", label: "10–50%" },
  { least: 0, name: "unlikely", label: "under 10%" },
];
/** @type {Record<string, number>} */
const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

/** @param {string} text @param {number} probability */
const described = (text, probability) => `${JSON.stringify(text)} ${(100 * probability).toFixed(1)}%`;

export class Odds {
  #text = h("p", {
    class: "tokens",
    tabindex: 0,
    role: "group",
    "aria-label": "Tokens. The arrow keys choose one.",
  });
  #detail = h("p", { class: "hint", "aria-live": "polite" }, "Point at a token to see its rivals.");
  #legend = h(
    "p",
    { class: "legend hint" },
    ...BANDS.map(({ name, label }) => h("span", { class: name }, label)),
  );
  element = h("div", { class: "odds" }, this.#text, this.#legend, this.#detail);
  /** @type {Token[]} */
  #tokens = [];
  #chosen = -1;

  constructor() {
    this.#text.addEventListener("pointerover", ({ target }) => {
      this.#choose([...this.#text.children].findIndex((span) => span === target));
    });
    this.#text.addEventListener(
      "keydown",
      ({ key }) => key in STEPS && this.#choose(this.#chosen + STEPS[key]),
    );
  }

  /** @param {Token[]} tokens */
  show(tokens) {
    this.#tokens = tokens;
    for (const { text, probability } of tokens.slice(this.#text.childElementCount)) {
      this.#text.append(
        h("span", { class: BANDS.find(({ least }) => probability >= least)?.name ?? "" }, text),
      );
    }
  }

  /** @param {number} index */
  #choose(index) {
    if (!this.#tokens[index]) return;
    this.#text.children[this.#chosen]?.classList.remove("chosen");
    this.#text.children[index].classList.add("chosen");
    this.#chosen = index;
    const { text, probability, rivals } = this.#tokens[index];
    const others = rivals.map((rival) => described(...rival)).join(", ");
    fill(this.#detail, h("strong", {}, described(text, probability)), others && ` against ${others}`);
  }
}
