// From drawn tokens to text: whole characters, the thinking apart, and no part of a stop string.

/** @import {Language} from "./types.js" */

/** @param {Uint8Array<ArrayBuffer>} table Each token's length in 16 bits, and then all their bytes. @param {number} count */
export function speller(table, count) {
  const [lengths, starts] = [new DataView(table.buffer, table.byteOffset), new Uint32Array(count + 1)];
  starts[0] = 2 * count;
  for (let token = 0; token < count; token++)
    starts[token + 1] = starts[token] + lengths.getUint16(2 * token, true);
  return (/** @type {number} */ token) => table.subarray(starts[token], starts[token + 1]);
}

export class Answer {
  isStopped = false;
  reasoningTokens = 0;
  /** @type {"beginning" | "thinking" | "gap" | "answer"} */
  #phase = "beginning";
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #held = ""; // newlines that may end the thinking, or what may begin a stop string
  #hasThought = false;
  #dropsSpace;
  #language;
  #stops;

  /** A template may open the thinking, close it at once, or leave it to the model. @param {Language} language @param {number[]} prompt @param {string[]} stops */
  constructor(language, prompt, stops) {
    const { thinkOpen, thinkClose, stopTokens } = language;
    const last = prompt.findLast(
      (token) => [thinkOpen, thinkClose].includes(token) || stopTokens.includes(token),
    );
    if (last === thinkOpen) this.#phase = "thinking";
    if (last === thinkClose) this.#phase = "answer";
    this.#dropsSpace = language.padsText;
    this.#language = language;
    this.#stops = stops;
  }

  get isThinking() {
    return this.#phase === "thinking";
  }

  /** @param {number} token @param {Uint8Array} bytes @param {boolean} isLast */
  add(token, bytes, isLast) {
    const opens = this.#phase === "beginning" && token === this.#language.thinkOpen;
    const closes = this.isThinking && token === this.#language.thinkClose;
    if (this.#phase === "beginning") this.#phase = opens ? "thinking" : "answer";
    const text = this.#decoder.decode(opens || closes ? undefined : bytes, { stream: !isLast && !closes });
    if (!this.isThinking) return { text: this.#say(text, isLast), reasoning: "" };
    this.reasoningTokens++;
    const thought = this.#hasThought ? this.#held + text : text.replace(/^\n+/, "");
    const reasoning = thought.replace(/\n+$/, "");
    this.#held = closes ? "" : thought.slice(reasoning.length);
    this.#hasThought ||= Boolean(reasoning);
    if (closes) this.#phase = "gap";
    return { text: "", reasoning };
  }

  /** @param {string} text @param {boolean} isLast */
  #say(text, isLast) {
    if (this.#phase === "gap") text = text.replace(/^\n+/, "");
    if (text)
      [this.#phase, this.#dropsSpace, text] = [
        "answer",
        false,
        this.#dropsSpace ? text.replace(/^ /, "") : text,
      ];
    text = this.#held + text;
    const found = this.#stops.map((stop) => text.indexOf(stop)).filter((index) => index >= 0);
    this.isStopped = found.length > 0;
    let end = this.isStopped || isLast ? Math.min(text.length, ...found) : 0;
    const mayStop = () => this.#stops.some((stop) => stop.startsWith(text.slice(end)));
    while (!this.isStopped && end < text.length && !mayStop()) end++;
    this.#held = text.slice(end);
    return text.slice(0, end);
  }
}
