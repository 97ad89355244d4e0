// Joins the server page's chat view to the model that runs in this browser.

/** @import {Answerer} from "./chat/types.js" */
/** @import {End, Message, Model} from "./shohin.js" */
import { Chat } from "./chat/chat.js";
import { byId, messageOf, rounded } from "./chat/dom.js";
import { Shelf } from "./chat/shelf.js";
import { Store } from "./chat/store.js";
import { startPanels, uncover } from "./panels.js";
import { load } from "./shohin.js";

const element = (/** @type {string} */ id) => byId(id, HTMLElement);

/** @type {Answerer} */
async function* answer(history, signal) {
  const { system, thinking, ...fields } = Object.fromEntries(new FormData(byId("options", HTMLFormElement)));
  const numbers = Object.entries(fields).flatMap(([name, value]) => (value ? [[name, Number(value)]] : []));
  const messages = /** @type {Message[]} */ (
    system ? [{ role: "system", content: system }, ...history] : history
  );
  const variables = thinking ? { enable_thinking: thinking === "on" } : {};
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  await Promise.race([loading, stopped]);
  signal.throwIfAborted();
  const deltas = (await loading).chat(messages, { ...Object.fromEntries(numbers), variables, signal });
  try {
    for await (const { text, reasoning, end } of deltas)
      yield { answer: text, reasoning, ...(end && summary(end)) };
  } catch (error) {
    if (!(error instanceof Error && error.name === "ContextError")) throw error;
    yield { ending: "refused" };
  }
}

/** @param {End} end */
function summary({ reason, promptTokens, cachedTokens, completionTokens, reasoningTokens, ...times }) {
  const facts = [
    times.answerSeconds ? `${rounded((completionTokens - 1) / times.answerSeconds)} tokens/s` : "",
    `first token in ${rounded(1000 * times.promptSeconds)} ms`,
    `${promptTokens} tokens in${cachedTokens ? ` (${cachedTokens} cached)` : ""}, ${completionTokens} out`,
  ];
  const ending = reason === "stop" ? /** @type {const} */ ("done") : reason;
  return { ending, used: promptTokens + completionTokens - reasoningTokens, facts: facts.filter(Boolean) };
}

/** @param {"loading" | "ok" | "failed"} state @param {string} text */
function showStatus(state, text) {
  [document.body.dataset.status, element("status").textContent] = [state, text];
  [element("download").hidden, element("trouble").hidden] = [state !== "loading", state !== "failed"];
}

/** @param {number} done @param {number} total */
function onProgress(done, total) {
  byId("progress", HTMLProgressElement).value = done / total;
  element("amount").textContent = `${rounded(done / 1e6)} of ${rounded(total / 1e6)} MB`;
}

/** @param {Model} model */
async function showModel({ name, contextLength, threads, simd, isStored }) {
  document.title = element("model").textContent = name;
  chat.setModel({ contextLength, sees: false });
  showStatus("ok", "Ready");
  const runs = `The model runs on this device, on ${threads} thread${threads > 1 ? "s" : ""} with ${simd} SIMD.`;
  element("facts").textContent = runs;
  if (isStored && (await kept)) element("facts").textContent = `${runs} It works offline.`;
}

function start() {
  showStatus("loading", "Loading");
  element("cause").textContent = "";
  const model = load({ onProgress });
  model.then(showModel, (error) => {
    element("cause").textContent = messageOf(error);
    showStatus("failed", "Failed");
  });
  return model;
}

if (!Promise.withResolvers) throw new Error("This browser is too old for the chat view.");
element("unstarted").remove();
const store = new Store();
const chat = new Chat(store, answer);
const kept = navigator.serviceWorker
  ?.register("offline.js")
  .then(() => navigator.serviceWorker.ready)
  .catch(() => null);
let loading = start();

element("main").append(chat.element);
element("chats").append(new Shelf(store, chat).element);
element("chats").addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLAnchorElement)) return;
  uncover();
  chat.focus();
});
element("again").addEventListener("click", () => (loading = start()));
document.addEventListener("submit", (event) => event.preventDefault());
startPanels();
chat.focus();
