// Conversations in IndexedDB. Each turn is a record, and a heading changes a field at a time,
// so that no tab writes over what another has added.

/** @import {Conversation} from "./conversation.js" */
/** @import {Heading, Saved, Turn} from "./types.js" */
import { VERSION } from "./archive.js";

const NAME = "shohin";

/** @template Result @param {IDBRequest<Result>} request @returns {Promise<Result>} */
const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

/** The keys of a conversation's turns. @param {string} id */
const within = (id) => IDBKeyRange.bound([id], [id, []]);

export class Store {
  #database = open();
  #tabs = new BroadcastChannel(NAME);
  /** @type {((id: string, isOwn: boolean) => unknown)[]} */
  #watchers = [];

  constructor() {
    this.#tabs.onmessage = ({ data }) => this.#watchers.forEach((watcher) => watcher(data, false));
  }

  /** @param {(id: string, isOwn: boolean) => unknown} watcher Called when any tab changes a conversation. */
  watch(watcher) {
    this.#watchers.push(watcher);
  }

  /** The latest first. @param {string} query Words that each must hold, in its title or its turns. */
  list(query = "") {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    return this.#transact("readonly", async (headings, turns) => {
      const found = [];
      for (const heading of /** @type {Heading[]} */ (await result(headings.getAll()))) {
        /** @type {Turn[]} */
        const all = words.length ? await result(turns.getAll(within(heading.id))) : [];
        const text = [heading.title, ...all.flatMap((turn) => [turn.question.text, turn.answer])]
          .join("\n")
          .toLowerCase();
        if (words.every((word) => text.includes(word))) found.push(heading);
      }
      return found.sort((a, b) => b.updated - a.updated);
    });
  }

  /** @param {string} id */
  load(id) {
    return this.#transact("readonly", (headings, turns) => read(id, headings, turns));
  }

  /**
   * Writes some of its heading's fields and a turn, or all of it if it is new or another tab has deleted it.
   * @param {Conversation} conversation @param {Partial<Heading>} changes @param {Turn} [turn]
   */
  save(conversation, changes, turn) {
    const { id } = conversation.heading;
    return this.#change(id, async (headings, turns) => {
      const stored = await result(headings.get(id));
      headings.put({ ...(stored ?? conversation.heading), ...changes });
      const changed = stored ? [turn] : conversation.turns.values();
      for (const each of changed) if (each) turns.put(each, [id, each.id]);
    });
  }

  /** @param {string} id @param {string} title */
  rename(id, title) {
    return this.#change(id, async (headings) => {
      const stored = await result(headings.get(id));
      if (stored) headings.put({ ...stored, title });
    });
  }

  /** Gives what it removed. @param {string} id */
  remove(id) {
    return this.#change(id, async (headings, turns) => {
      const saved = await read(id, headings, turns);
      headings.delete(id);
      turns.delete(within(id));
      return saved;
    });
  }

  /** Adds whatever of it is missing, and replaces nothing. @param {Saved} saved */
  restore({ turns: given, ...heading }) {
    return this.#change(heading.id, async (headings, turns) => {
      const stored = await read(heading.id, headings, turns);
      const known = new Set(stored?.turns.map(({ id }) => id));
      if (!stored) headings.put(heading);
      for (const turn of given) if (!known.has(turn.id)) turns.put(turn, [heading.id, turn.id]);
    });
  }

  /** @template Result @param {string} id @param {Work<Result>} work */
  async #change(id, work) {
    const outcome = await this.#transact("readwrite", work);
    this.#tabs.postMessage(id);
    for (const watcher of this.#watchers) watcher(id, true);
    return outcome;
  }

  /** @template Result @param {IDBTransactionMode} mode @param {Work<Result>} work */
  async #transact(mode, work) {
    const transaction = (await this.#database).transaction(["headings", "turns"], mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const working = work(transaction.objectStore("headings"), transaction.objectStore("turns"));
    return (await Promise.all([working, ended]))[0];
  }
}

/** @template Result @typedef {(headings: IDBObjectStore, turns: IDBObjectStore) => Promise<Result>} Work */

async function open() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("headings", { keyPath: "id" });
    request.result.createObjectStore("turns");
  };
  const database = await result(request);
  database.onversionchange = () => database.close(); // or a later page, in another tab, could not upgrade it
  return database;
}

/** @param {string} id @param {IDBObjectStore} headings @param {IDBObjectStore} turns @returns {Promise<Saved | null>} */
async function read(id, headings, turns) {
  const heading = await result(headings.get(id));
  return heading ? { ...heading, turns: await result(turns.getAll(within(id))) } : null;
}
