// Chats with the exported model, in a browser or Node. shohin.d.ts describes it.

/** @import {ChatOptions, Delta, LoadOptions, Message, Model} from "./shohin.js" */
import { checkSupport, spawn } from "./engine/host.js";

/** @param {LoadOptions} options @returns {Promise<Model>} */
export async function load({ threads, onProgress } = {}) {
  checkSupport();
  if (threads !== undefined && !(Number.isInteger(threads) && threads > 0)) {
    throw new RangeError("threads must be a whole number above 0");
  }
  const { call, close } = await spawn(new URL("./engine/worker.js", import.meta.url), onProgress);
  /** @type {Promise<unknown>} */
  let lastChat = Promise.resolve();

  /** Each step is asked for, so a chat stops when its reader does. @param {Message[]} messages @param {ChatOptions} options */
  async function* chat(messages, { signal, ...options } = {}) {
    let release = () => {};
    const before = lastChat;
    lastChat = Promise.all([before, new Promise((resolve) => (release = () => resolve(null)))]).then(
      () => {},
    );
    try {
      await unlessAborted(before, signal);
      await call("begin", messages, options);
      for (let step = call("step"), isOver = false; !isOver;) {
        /** @type {Delta | null} */
        const delta = await unlessAborted(step, signal);
        isOver = Boolean(delta?.end);
        if (!isOver) (step = call("step")).catch(() => {}); // it runs while the reader takes this one
        if (delta) yield delta;
      }
    } finally {
      release();
    }
  }

  try {
    return { ...(await call("load", threads)), chat, close };
  } catch (error) {
    close();
    throw error;
  }
}

/** @template Value @param {Promise<Value>} promise @param {AbortSignal} [signal] @returns {Promise<Value>} */
function unlessAborted(promise, signal) {
  return new Promise((resolve, reject) => {
    const abort = () => reject(signal?.reason);
    if (signal?.aborted) abort();
    signal?.addEventListener("abort", abort);
    promise.then(resolve, reject).finally(() => signal?.removeEventListener("abort", abort));
  });
}
