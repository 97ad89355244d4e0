// Starts the chat, and watches the server for as long as the tab is in view.

import { get, useKey } from "./api.js";
import { startChat } from "./chat.js";
import { interrupt, sample } from "./dashboard.js";
import { byId, setText } from "./dom.js";

const POLL_MS = 1000;
const STATUS_NAMES = {
  ok: "Ready",
  loading: "Loading",
  draining: "Stopping",
  failed: "Failed",
  invalid_api_key: "Needs a key",
  offline: "Offline",
};

const nextEvent = (target, type) =>
  new Promise((resolve) => target.addEventListener(type, resolve, { once: true }));

/** Offers the language models, and keeps the one that was chosen if it is still there. */
async function listModels() {
  const [picker, { data }] = [byId("model"), await (await get("v1/models")).json()];
  const options = data
    .filter(({ kind }) => kind === "language")
    .map(({ id }) => new Option(id, id, false, id === picker.value));
  picker.replaceChildren(...options);
  picker.disabled = options.length < 2;
}

/** Gives the server's status, or the reason why it would not say. */
async function poll(wasReady) {
  try {
    if (!wasReady) await listModels();
    return await sample();
  } catch (error) {
    interrupt();
    return error.code in STATUS_NAMES ? error.code : "offline";
  }
}

/** The key is kept in memory only. */
async function askForKey(afterRefusal) {
  const [form, field] = [byId("unlock"), byId("key")];
  setText(byId("key-hint"), afterRefusal ? "The server refused that key." : "This server needs its API key.");
  form.hidden = false;
  field.focus();
  await nextEvent(form, "submit");
  useKey(field.value.trim());
  form.reset();
  form.hidden = true;
  byId("message").focus();
}

async function watch() {
  let [status, keyGiven] = [null, false];
  while (true) {
    while (document.hidden) {
      interrupt();
      await nextEvent(document, "visibilitychange");
    }
    status = await poll(status === "ok");
    byId("status").dataset.status = status;
    setText(byId("status"), STATUS_NAMES[status]);
    if (status === "invalid_api_key") {
      await askForKey(keyGiven);
      keyGiven = true;
    } else {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }
}

document.addEventListener("submit", (event) => event.preventDefault()); // no form here leaves the page
startChat();
watch();
