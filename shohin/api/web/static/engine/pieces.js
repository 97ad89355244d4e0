// The model's files. Each is named by its hash, checked against it, and stored, so a download resumes.

/** @import {Piece} from "./types.js" */
import { read } from "./host.js";

const FOLDER = new URL("../pieces/", import.meta.url);
const PAUSES_MS = [500, 2000]; // before each further try

const urlOf = (/** @type {Piece} */ { sha256 }) => new URL(`${sha256}.bin`, FOLDER);

export class Pieces {
  /** Node has no such storage, and a browser's may be blocked or full. */
  #cache = Promise.resolve(globalThis.caches?.open(FOLDER.href)).catch(() => undefined);
  isStored = true;

  /** @param {Piece} piece */
  async get(piece) {
    const [cache, url] = [await this.#cache, urlOf(piece)];
    const stored = await cache
      ?.match(url)
      .then((response) => response?.arrayBuffer())
      .catch(() => undefined);
    if (stored && (await isIntact(piece, stored))) return new Uint8Array(stored);
    const bytes = await download(piece);
    const isStored = await cache?.put(url, new Response(bytes)).then(
      () => true,
      () => false,
    );
    if (!isStored) this.isStored = false;
    return bytes;
  }

  /** Drops what an earlier export at this address left. @param {Piece[]} pieces */
  async keepOnly(pieces) {
    const [cache, wanted] = [await this.#cache, new Set(pieces.map((piece) => urlOf(piece).href))];
    for (const request of (await cache?.keys()) ?? []) {
      if (!wanted.has(request.url)) await cache?.delete(request);
    }
  }
}

/** @param {Piece} piece */
async function download(piece) {
  for (let tries = 0; ; tries++) {
    try {
      const bytes = await read(urlOf(piece), "no-store");
      if (await isIntact(piece, bytes)) return bytes;
      throw new Error("it is corrupt, since it does not match its hash");
    } catch (error) {
      const cause = /** @type {Error} */ (error).message;
      if (tries === PAUSES_MS.length) throw new Error(`Cannot load ${urlOf(piece)}: ${cause}`);
      await new Promise((resolve) => setTimeout(resolve, PAUSES_MS[tries]));
    }
  }
}

/** @param {Piece} piece @param {BufferSource} bytes */
async function isIntact({ sha256 }, bytes) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("") === sha256;
}
