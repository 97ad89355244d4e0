// The file that conversations are exported to. It holds the records that the browser stores.

/** @import {Saved} from "./types.js" */

export const VERSION = 1;
const FORMAT = "shohin-chats";
const ENDINGS = [null, "done", "stopped", "failed", "refused", "context", "max_tokens", "ceiling"];

/** @typedef {(value: any) => boolean} Check */
/** @type {Check} */
const text = (value) => typeof value === "string";
/** @type {Check} */
const id = (value) => text(value) && /^[\w-]+$/.test(value);
/** @type {Check} */
const idOrNull = (value) => value === null || id(value);
/** @type {Check} */
const amount = (value) => Number.isFinite(value) && value >= 0;
/** @type {Check} */
const count = (value) => amount(value) && Number.isInteger(value);
/** @type {(check: Check) => Check} */
const listOf = (check) => (value) => Array.isArray(value) && value.every(check);
/** @type {(checks: Record<string, Check>) => Check} */
const shaped = (checks) => (value) => Object.entries(checks).every(([name, check]) => check(value?.[name]));

const picture = shaped({ name: text, url: (url) => text(url) && url.startsWith("data:image/") });
const file = shaped({ name: text, text, url: (url) => url === undefined });
const turn = shaped({
  id,
  parent: idOrNull,
  created: amount,
  question: shaped({
    text,
    attachments: listOf((each) => file(each) || (picture(each) && !("text" in each))),
  }),
  leftOut: count,
  answer: text,
  reasoning: text,
  tokens: listOf(
    shaped({
      text,
      probability: amount,
      rivals: listOf((each) => Array.isArray(each) && text(each[0]) && amount(each[1])),
    }),
  ),
  ending: (value) => ENDINGS.includes(value),
  error: text,
  isVerbatim: (value) => typeof value === "boolean",
  used: amount,
  facts: listOf(text),
});
const conversation = shaped({
  id,
  title: text,
  updated: amount,
  chosen: idOrNull,
  leftOut: count,
  turns: listOf(turn),
});

/** @param {Saved[]} conversations */
export const pack = (conversations) =>
  JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 1);

/** Throws unless the whole file is sound. @param {string} content @returns {Saved[]} */
export function unpack(content) {
  const archive = JSON.parse(content);
  if (archive?.format !== FORMAT || !Array.isArray(archive.conversations))
    throw new Error("it is not an export of this page");
  if (archive.version !== VERSION)
    throw new Error(`it has version ${archive.version}, and this page reads ${VERSION}`);
  const damaged = archive.conversations.findIndex(
    (/** @type {Saved} */ each) => !conversation(each) || !isTree(each),
  );
  if (damaged >= 0) throw new Error(`its conversation ${damaged + 1} is damaged`);
  return archive.conversations;
}

/** Whether every turn has an id of its own, and can be reached from the start. @param {Saved} saved */
function isTree({ turns }) {
  /** @type {Set<string | null>} */
  const reached = new Set([null]);
  for (const parent of reached) for (const each of turns) if (each.parent === parent) reached.add(each.id);
  return reached.size === turns.length + 1;
}
