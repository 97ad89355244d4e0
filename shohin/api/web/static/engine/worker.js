// The thread that owns the model. It takes one step of a chat each time that it is asked.

/** @import {ChatOptions, Delta, End, Facts, Message} from "../shohin.js" */
/** @import {Manifest} from "./types.js" */
import { Answer, speller } from "./answer.js";
import { request, serve } from "./host.js";
import { startMachine } from "./machine.js";
import { Pieces } from "./pieces.js";
import { promptWriter } from "./prompt.js";
import { checkNumbers, drawAfter } from "./sampling.js";

const VERSION = 1; // of model.json and the pieces

serve((report) => {
  /** @type {Awaited<ReturnType<typeof open>>} */
  let model;
  /** @type {ReturnType<typeof answer>} */
  let steps;
  return {
    load: async (/** @type {number | undefined} */ threads) => (model = await open(threads, report)).facts,
    /** @param {Message[]} messages @param {ChatOptions} options */
    begin: (messages, options) => void (steps = answer(model, messages, options)),
    step: () => steps.next().value,
  };
});

/** @param {number | undefined} wanted @param {(done: number, total: number) => void} report */
async function open(wanted, report) {
  const url = new URL("../model.json", import.meta.url);
  /** @type {Manifest} */
  const manifest = await request(url, "no-cache")
    .then((response) => response.json())
    .catch((error) => Promise.reject(new Error(`Cannot load ${url}: ${error.message}`)));
  if (manifest.version !== VERSION)
    throw new Error(`${url} is from another version of Shohin than its scripts.`);
  const { name, map, code, image, vocabulary, spellings } = manifest;
  const pieces = new Pieces();
  await pieces.keepOnly([...code, ...image, ...vocabulary, spellings]);
  const parts = await Promise.all(vocabulary.map((piece) => pieces.get(piece)));
  const writePrompt = promptWriter(manifest, await new Blob(parts).text());
  const spell = speller(await pieces.get(spellings), map.vocabSize);
  const { machine, simd, threads } = await startMachine(manifest, pieces, wanted, report);
  /** @type {Facts} */
  const facts = { name, contextLength: map.context, threads, simd, isStored: pieces.isStored };
  return { manifest, writePrompt, spell, machine, facts };
}

/** Yields after each step: null while it reads the prompt. @param {Awaited<ReturnType<typeof open>>} model @param {Message[]} messages @param {ChatOptions} options @returns {Generator<Delta | null>} */
function* answer(
  { manifest, writePrompt, spell, machine },
  messages,
  { stop = [], variables = {}, ...rest },
) {
  const { language, map, profiles, ranges } = manifest;
  const numbers = Object.fromEntries(Object.entries(rest).filter(([, value]) => value != null));
  checkNumbers(numbers, ranges);
  if (!Array.isArray(stop) || !stop.every((text) => text && typeof text === "string")) {
    throw new TypeError("stop must be a list of texts that are not empty");
  }
  const began = performance.now();
  const tokens = promptOf(manifest, writePrompt, messages, variables);
  const [promptTokens, cachedTokens, text] = [
    tokens.length,
    machine.rewind(tokens),
    new Answer(language, tokens, stop),
  ];
  const chance = { seed: Math.floor(Math.random() * 2 ** 53), max_tokens: Infinity };
  const { seed, max_tokens, ...sampling } = {
    ...chance,
    ...profiles[text.isThinking ? "thinking" : "otherwise"],
    ...numbers,
  };
  while (!machine.read(tokens)) yield null;

  for (let completionTokens = 1, first = 0; ; completionTokens++) {
    const token = machine.draw(tokens, drawAfter(sampling, seed, tokens, promptTokens));
    const [now, isEnding, isFull] = [
      performance.now(),
      language.stopTokens.includes(token),
      tokens.push(token) === map.context,
    ];
    const isLast = isEnding || isFull || completionTokens === max_tokens;
    const delta = text.add(token, isEnding ? new Uint8Array() : spell(token), isLast);
    first ||= now;
    if (!isLast && !text.isStopped) {
      yield delta;
      continue;
    }
    /** @type {End["reason"]} */
    const reason =
      isEnding || text.isStopped ? "stop" : completionTokens === max_tokens ? "max_tokens" : "context";
    const counts = { promptTokens, cachedTokens, completionTokens, reasoningTokens: text.reasoningTokens };
    const times = { promptSeconds: (first - began) / 1000, answerSeconds: (now - first) / 1000 };
    return yield { ...delta, end: { reason, ...counts, ...times } };
  }
}

/** @param {Manifest} manifest @param {ReturnType<typeof promptWriter>} write @param {Message[]} messages @param {Record<string, unknown>} variables */
function promptOf({ language, map }, write, messages, variables) {
  const mayFit = (JSON.stringify(messages)?.length ?? 0) < map.context * language.longestToken;
  const tokens = mayFit ? write(messages, variables) : null;
  if (tokens?.length === 0) throw new Error("the chat template gave an empty prompt");
  if (tokens && tokens.length < map.context) return tokens;
  const message = `the messages leave no room for an answer in the context of ${map.context} tokens`;
  throw Object.assign(new Error(message), { name: "ContextError" });
}
