// Messages to tokens. As in models/template.py, only the template's own markup gives control tokens.

/** @import {Message} from "../shohin.js" */
/** @import {Manifest} from "./types.js" */
import { Template } from "../libraries/jinja.js";
import { Tokenizer } from "../libraries/tokenizers.js";

// After a token's first character, this makes it plain text. Digits pass through a template unchanged.
const MARK = crypto.getRandomValues(new Uint32Array(4)).join("");
const ROLES = ["system", "user", "assistant"];

/** A pattern for the longest of `texts` that matches. @param {string[]} texts */
function anyOf(texts) {
  const longestFirst = texts.toSorted((a, b) => b.length - a.length);
  return longestFirst.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|") || "(?!)";
}

/** Marks each of some tokens as plain text, and the first half of one at a text's end. @param {string[]} texts */
function quoter(texts) {
  const beginnings = texts.flatMap((text) =>
    [...text].slice(1).map((_, end) => [...text].slice(0, end + 1).join("")),
  );
  const pattern = new RegExp(`(?=${anyOf(texts)}|(?:${anyOf([...new Set(beginnings)])})\\s*$).`, "gsu");
  return (/** @type {string} */ text) => text.replace(pattern, (first) => first + MARK);
}

/** The number on the line that begins with `key`. @param {string} lines Sorted. @param {string} key */
function lookUp(lines, key) {
  for (let [low, high] = [0, lines.length]; low < high;) {
    const start = lines.lastIndexOf("\n", ((low + high) >> 1) - 1) + 1;
    const line = lines.slice(start, lines.indexOf("\n", start));
    if (line.startsWith(key)) return Number(line.slice(key.length));
    [low, high] = line < key ? [start + line.length + 1, high] : [low, start];
  }
}

/** The library's own two maps would take 70 MB for Qwen's vocabulary. @param {object} pipeline @param {string} lines */
function openTokenizer(pipeline, lines) {
  const tokenizer = new Tokenizer({ ...pipeline, decoder: null, post_processor: null }, {});
  const idOf = (/** @type {string} */ token) => lookUp(lines, JSON.stringify(token));
  Object.assign(/** @type {object} */ (tokenizer.model), {
    tokens_to_ids: { get: idOf, has: (/** @type {string} */ token) => idOf(token) !== undefined },
    bpe_ranks: { get: (/** @type {string} */ pair) => lookUp(lines, pair) },
  });
  return tokenizer;
}

/** @param {Manifest} manifest @param {string} vocabulary */
export function promptWriter({ language, pipeline }, vocabulary) {
  const [template, tokenizer] = [new Template(language.template), openTokenizer(pipeline, vocabulary)];
  const added = new Map(language.added.map((token) => [token.content, token]));
  const atAdded = new RegExp(`(${anyOf([...added.keys()])})(?!${MARK})`, "u");
  const [quote, quoteReply] = [quoter(language.quoted), quoter(language.quotedInReplies)];

  /** @param {Message[]} messages @param {Record<string, unknown>} variables */
  function render(messages, variables) {
    const isValid = (/** @type {Message} */ each) =>
      ROLES.includes(each?.role) && typeof each.content === "string";
    if (!Array.isArray(messages) || !messages.length || !messages.every(isValid)) {
      throw new TypeError(
        `messages must be a list, each with a role (${ROLES.join(", ")}) and text as its content`,
      );
    }
    const quoted = messages.map(({ role, content }) => ({
      role,
      content: (role === "assistant" ? quoteReply : quote)(content.toWellFormed()),
    }));
    const given = JSON.parse(JSON.stringify(variables), (_, value) =>
      typeof value === "string" ? quote(value) : value,
    );
    try {
      const defaults = { add_generation_prompt: true, documents: null };
      return template.render({
        ...defaults,
        ...given,
        messages: quoted,
        tools: null,
        ...language.namedTokens,
      });
    } catch (error) {
      const cause = /** @type {Error} */ (error).message.replaceAll(MARK, "");
      throw new Error(`the chat template refused the messages: ${cause}`);
    }
  }

  /** @param {string} text */
  function encode(text) {
    const parts = text.split(atAdded); // every second one is an added token
    const ids = parts.flatMap((part, index) => {
      if (index % 2) return [added.get(part)?.id ?? 0];
      part = part.replaceAll(MARK, "");
      if (added.get(parts[index - 1])?.rstrip) part = part.trimStart();
      if (added.get(parts[index + 1])?.lstrip) part = part.trimEnd();
      if (part && !index && language.padsFirstWord && !part.startsWith(" ")) part = ` ${part}`;
      return tokenizer.encode(part).ids;
    });
    return language.bos === null || ids[0] === language.bos ? ids : [language.bos, ...ids];
  }

  return (/** @type {Message[]} */ messages, /** @type {Record<string, unknown>} */ variables) =>
    encode(render(messages, variables));
}
