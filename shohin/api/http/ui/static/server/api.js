// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

/**
 * @typedef {object} Card What /v1/models says of a model.
 * @property {string} id
 * @property {string | null} kind
 * @property {string[]} abilities
 * @property {number | null} max_model_len
 * @property {number | null} max_tokens
 * @property {Record<string, number> | null} sampling
 * @property {Record<string, number> | null} thinking_sampling
 */

const PATIENCE_MS = 10_000; // for a GET; no timer ends an answer

/** @type {Record<string, string>} */
let authorization = {};

/** `code` and `param` are those of the server's error object. */
export class ApiError extends Error {
  /** @param {{message: string, code?: string | null, param?: string | null}} detail */
  constructor({ message, code = null, param = null }) {
    super(code === "invalid_api_key" ? "The server wanted its API key." : message);
    this.code = code;
    this.param = param;
  }
}

/** @param {string} key */
export function useKey(key) {
  // A header holds bytes, and the server reads each as one character.
  authorization = /^[ -~\xa0-\xff]+$/.test(key) ? { Authorization: `Bearer ${key}` } : {};
}

/** @param {string} path */
export const get = (path) => call(path, { signal: AbortSignal.timeout(PATIENCE_MS) });

/**
 * Yields the data of each event. Aborting closes the connection, which cancels the request.
 * @param {string} path @param {object} fields @param {AbortSignal} signal @returns {AsyncGenerator<any>}
 */
export async function* stream(path, fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true });
  const response = await call(path, { method: "POST", body, signal }, { "Content-Type": "application/json" });
  for await (const line of lines(response)) {
    if (!line.startsWith("data: {")) continue;
    const data = JSON.parse(line.slice("data: ".length));
    if (data.error) throw new ApiError(data.error);
    yield data;
  }
}

export const connectionLost = () => new ApiError({ message: "The connection was lost before the end." });

/** @param {string} path @param {RequestInit} init */
async function call(path, init, headers = {}) {
  const response = await fetch(path, {
    ...init,
    headers: { ...headers, ...authorization },
    cache: "no-store",
  }).catch(() => {
    throw new ApiError({ message: "Not sent: the server was offline at the time." });
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // a proxy's refusal may be anything
  throw new ApiError(reply?.error?.message ? reply.error : { message: `HTTP status ${response.status}` });
}

/** Whole lines, until the body ends or breaks off. @param {Response} response */
async function* lines(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let read; (read = await reader?.read().catch(() => null)) && !read.done;) {
    const whole = (partial + read.value).split("\n");
    partial = whole.pop() ?? "";
    yield* whole;
  }
}
