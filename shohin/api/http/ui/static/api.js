// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

const PATIENCE_MS = 10_000; // for a GET; no timer ends an answer

let authorization = {};

/** `code` and `param` are those of the server's error object. */
export class ApiError extends Error {
  constructor({ message, code = null, param = null }) {
    super(message);
    Object.assign(this, { code, param });
  }
}

export function useKey(key) {
  // A header holds bytes, and the server reads each as one character.
  authorization = /^[ -~\xa0-\xff]+$/.test(key) ? { Authorization: `Bearer ${key}` } : {};
}

export const get = (path) => call(path, { signal: AbortSignal.timeout(PATIENCE_MS) });

/** Yields the chunks of a chat completion. Aborting closes the connection, which cancels the request. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body, signal });
  for await (const line of lines(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ApiError(chunk.error);
    yield chunk;
  }
  throw new ApiError({ message: "The connection was lost before the answer ended." });
}

async function call(path, { headers, ...init }) {
  const request = { ...init, headers: { ...headers, ...authorization }, cache: "no-store" };
  const response = await fetch(path, request).catch(() => {
    throw new ApiError({ message: "The server cannot be reached." });
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => null); // a proxy's refusal may be anything
  throw new ApiError(reply?.error?.message ? reply.error : { message: `HTTP status ${response.status}` });
}

/** Whole lines, until the body ends or breaks off. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const whole = (partial + value).split("\n");
    partial = whole.pop();
    yield* whole;
  }
}
