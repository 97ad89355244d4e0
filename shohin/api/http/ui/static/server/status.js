// Watches the server for as long as the tab is in view, and asks for its key if it has one.

import { byId, setText } from "../chat/dom.js";
import { ApiError, useKey } from "./api.js";
import { interrupt, sample } from "./dashboard.js";
import { refreshModels } from "./models.js";

const POLL_MS = 1000;
const POLLS_FOR_A_LIST = 10;
/** @type {Record<string, string>} */
const NAMES = {
  ok: "Ready",
  loading: "Loading",
  draining: "Stopping",
  failed: "Failed",
  invalid_api_key: "Needs a key",
  offline: "Offline",
};

const [badge, unlock, key] = [
  byId("status", HTMLElement),
  byId("unlock", HTMLFormElement),
  byId("key", HTMLInputElement),
];
let keysGiven = 0;

/** @param {() => void} onUnlocked Takes the focus, when the form that has it goes. */
export async function watchServer(onUnlocked) {
  unlock.addEventListener("submit", () => {
    useKey(key.value.trim()); // which keeps it in memory only
    keysGiven += 1;
    unlock.reset();
  });
  for (let readyPolls = 0; ;) {
    while (document.hidden) {
      interrupt();
      await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
    }
    const hadKey = keysGiven > 0;
    const status = await poll(readyPolls % POLLS_FOR_A_LIST === 0);
    readyPolls = status === "ok" ? readyPolls + 1 : 0;
    document.body.dataset.status = status;
    setText(badge, NAMES[status]);
    if (status !== "invalid_api_key" && unlock.contains(document.activeElement)) onUnlocked();
    unlock.hidden = status !== "invalid_api_key";
    setText(
      byId("key-hint", HTMLElement),
      hadKey ? "The server refused that key." : "This server needs its API key.",
    );
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

/** Gives the server's status, or the reason why it would not say. @param {boolean} withModels */
async function poll(withModels) {
  try {
    if (withModels) await refreshModels();
    return await sample();
  } catch (error) {
    interrupt();
    return error instanceof ApiError && error.code && error.code in NAMES ? error.code : "offline";
  }
}
