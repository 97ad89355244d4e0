// Short texts that outlast a reload. The page goes on without them if the browser's storage is blocked or full.

const PREFIX = "shohin.1."; // with the version of their format

/** @param {() => Storage} storage */
const notes = (storage) => ({
  /** @param {string} name */
  read(name) {
    try {
      return storage().getItem(PREFIX + name);
    } catch {
      return null;
    }
  },

  /** @param {string} name @param {string | null} text */
  write(name, text) {
    try {
      storage().removeItem(PREFIX + name);
      if (text !== null) storage().setItem(PREFIX + name, text);
    } catch {
      // It is still on the page.
    }
  },
});

/** This tab's own. */
export const drafts = notes(() => sessionStorage);
/** Each has a key of its own, so that two tabs can change different ones. */
export const preferences = notes(() => localStorage);
