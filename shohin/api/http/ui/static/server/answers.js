// The chat's answers, from /v1/chat/completions.

/** @import {Ending, Message, Piece, Token} from "../chat/types.js" */
/** @import {Card} from "./api.js" */
import { rounded } from "../chat/dom.js";
import { ApiError, connectionLost, stream } from "./api.js";
import { chosenCard, refreshModels } from "./models.js";
import { explained, requestFor } from "./options.js";

/** @param {Message[]} messages @param {AbortSignal} signal @returns {AsyncGenerator<Piece>} */
export async function* answer(messages, signal) {
  try {
    yield* pieces(requestFor(messages), signal);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    if (error.code === "context_length_exceeded") yield { ending: "refused" };
    else if (error.code !== "request_too_large") throw explained(error);
    else yield { ending: "refused", error: "This is more than the server takes in one request." };
  }
}

/** @param {ReturnType<typeof requestFor>} request @param {AbortSignal} signal @returns {AsyncGenerator<Piece>} */
async function* pieces(request, signal) {
  const decoder = new TextDecoder(); // a token may end inside a character
  let [card, isCut] = [chosenCard(), false];
  yield { isVerbatim: request.regex !== null || request.json_schema !== null };
  for await (const chunk of stream(
    "v1/chat/completions",
    { ...request, stream_options: { include_usage: true } },
    signal,
  )) {
    for (const { delta, logprobs, finish_reason } of chunk.choices) {
      isCut ||= finish_reason === "length";
      const tokens = logprobs?.content.map((/** @type {Scored} */ each) => tokenOf(each, decoder));
      yield { answer: delta.content ?? "", reasoning: delta.reasoning_content ?? "", tokens };
    }
    if (!chunk.usage) continue;
    const { prompt_tokens, total_tokens, completion_tokens_details } = chunk.usage;
    // A model's context is settled only as it loads, which this request may have made it do.
    if (isCut) card = (await refreshModels().catch(() => [])).find(({ id }) => id === chunk.model) ?? card;
    yield {
      ending: isCut ? tightestLimit(card, prompt_tokens, request.max_tokens) : "done",
      used: total_tokens - completion_tokens_details.reasoning_tokens,
      facts: factsOf(chunk),
    };
    return;
  }
  throw connectionLost();
}

/** @param {Card | undefined} card @param {number} promptTokens @param {number | null} asked @returns {Ending} */
function tightestLimit(card, promptTokens, asked) {
  const [room, ceiling] = [(card?.max_model_len ?? Infinity) - promptTokens, card?.max_tokens ?? Infinity];
  if (asked !== null && asked <= Math.min(room, ceiling)) return "max_tokens";
  return ceiling < room ? "ceiling" : "context";
}

/** @typedef {{token: string, logprob: number, bytes: number[], top_logprobs: Scored[]}} Scored */

/** @param {Scored} scored @param {TextDecoder} decoder @returns {Token} */
function tokenOf({ logprob, bytes, top_logprobs }, decoder) {
  const probability = (/** @type {number} */ log) => Number(Math.exp(log).toPrecision(3));
  const rivals = top_logprobs.filter((rival) => String(rival.bytes) !== String(bytes));
  return {
    text: decoder.decode(Uint8Array.from(bytes), { stream: true }),
    probability: probability(logprob),
    rivals: rivals.map((rival) => [rival.token, probability(rival.logprob)]),
  };
}

/** @param {any} chunk The last of a stream. */
function factsOf({ model, shohin_metrics: metrics, usage, kv_precision }) {
  const [drafts, cached] = [metrics.speculative_iterations, usage.prompt_tokens_details.cached_tokens];
  return [
    model,
    `${rounded(metrics.tokens_per_second)} tokens/s`,
    `first token in ${rounded(metrics.ttft_ms)} ms`,
    `${usage.prompt_tokens} tokens in${cached ? ` (${cached} cached)` : ""}, ${usage.completion_tokens} out`,
    drafts && `${drafts} draft${drafts > 1 ? "s" : ""}, ${rounded(metrics.acceptance_rate)}% accepted`,
    `KV ${kv_precision.toUpperCase()}`,
    metrics.grammar_constrained && "constrained",
  ].filter(Boolean);
}
