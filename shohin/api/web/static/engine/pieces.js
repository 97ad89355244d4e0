// The model's files. Each is named by its hash, checked against it, and stored, so a download resumes.

/** @import {Piece} from "./types.js" */
import { request } from "./host.js";

/** @typedef {Uint8Array<ArrayBuffer>} Bytes */

const FOLDER = new URL("../pieces/", import.meta.url);
const PAUSES_MS = [500, 2000]; // before each further try

const urlOf = (/** @type {Piece} */ { sha256 }) => new URL(`${sha256}.bin`, FOLDER);

export class Pieces {
  /** Node has no such storage, and a browser's may be blocked or full. */
  #cache = Promise.resolve(globalThis.caches?.open(FOLDER.href)).catch(() => undefined);
  isStored = true;

  /** @param {Piece} piece @param {ArrayBuffer} [spare] An earlier result's, which is used up. */
  async get(piece, spare) {
    const url = urlOf(piece);
    for (let tries = 0; ; tries++, spare = undefined) {
      try {
        const room = spare && spare.byteLength > piece.bytes ? spare : new ArrayBuffer(piece.bytes + 1);
        const bytes = await readInto(room, await this.#open(url));
        if ((await hashOf(bytes)) === piece.sha256) return bytes;
        throw new Error("it is corrupt, since it does not match its hash");
      } catch (error) {
        await (await this.#cache)?.delete(url);
        if (tries === PAUSES_MS.length) throw new Error(`Cannot load ${url}: ${Object(error).message}`);
        await new Promise((resolve) => setTimeout(resolve, PAUSES_MS[tries]));
      }
    }
  }

  /** Drops what an earlier export at this address left. @param {Piece[]} pieces */
  async keepOnly(pieces) {
    const [cache, wanted] = [await this.#cache, new Set(pieces.map((piece) => urlOf(piece).href))];
    for (const stored of (await cache?.keys()) ?? []) {
      if (!wanted.has(stored.url)) await cache?.delete(stored);
    }
  }

  /** @param {URL} url */
  async #open(url) {
    const cache = await this.#cache;
    let stored = await cache?.match(url);
    if (cache && !stored && this.isStored) {
      await cache.put(url, await request(url, "no-store")).catch((error) => {
        if (error.name !== "QuotaExceededError") throw error;
      });
      stored = await cache.match(url);
    }
    this.isStored &&= Boolean(stored);
    return stored ?? request(url, "no-store");
  }
}

/**
 * Browsers free a response's own buffers so late that they would double the model's memory.
 * @param {ArrayBuffer} buffer @param {Response} response @returns {Promise<Bytes>}
 */
async function readInto(buffer, response) {
  let reader;
  try {
    reader = /** @type {ReadableStream} */ (response.body).getReader({ mode: "byob" });
  } catch {
    return new Uint8Array(await response.arrayBuffer()); // as in Safari
  }
  for (let size = 0; ;) {
    const { value, done } = await reader.read(new Uint8Array(buffer, size));
    [buffer, size] = [/** @type {Bytes} */ (value).buffer, size + (value?.length ?? 0)];
    if (done || size === buffer.byteLength) return new Uint8Array(buffer, 0, size);
  }
}

/** @param {Bytes} bytes */
async function hashOf(bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}
