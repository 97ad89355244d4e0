// The conversation: sending, streaming and stopping.

import { streamChat } from "./api.js";
import { byId } from "./dom.js";
import { Exchange } from "./exchange.js";
import { markInvalid, requestFor } from "./options.js";

const [composer, message, scroller, transcript] = ["composer", "message", "scroller", "exchanges"].map(byId);

let history = [];
let running = null; // the AbortController of the answer on its way

export function startChat() {
  composer.addEventListener("submit", () => {
    if (!running && message.value.trim()) ask(message.value);
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) running?.abort();
  });
  byId("stop").addEventListener("click", () => running?.abort());
  byId("clear").addEventListener("click", clear);
  followTheEnd();
}

async function ask(question) {
  const exchange = new Exchange(question);
  const { signal } = setRunning(new AbortController());
  let failed = false;
  message.value = "";
  showError("");
  transcript.append(exchange.element);
  scroller.scrollTop = scroller.scrollHeight;
  try {
    const request = requestFor([...history, { role: "user", content: question }]);
    for await (const chunk of streamChat(request, signal)) exchange.add(chunk);
  } catch (error) {
    failed = true;
    exchange.warn(signal.aborted ? "Stopped" : "Failed");
    if (!signal.aborted) {
      showError(error.message);
      markInvalid(error.param);
    }
  }
  exchange.end();
  setRunning(null);
  if (!exchange.element.isConnected) return; // a new chat has begun
  if (failed && !exchange.answered) {
    exchange.element.remove();
    message.value = message.value ? `${question}\n${message.value}` : question;
  } else {
    history.push(...exchange.messages);
  }
}

function clear() {
  running?.abort();
  history = [];
  transcript.replaceChildren();
  showError("");
  message.focus();
}

function setRunning(controller) {
  // The button that was pressed is about to be hidden, which would drop the focus.
  if (composer.contains(document.activeElement)) message.focus();
  byId("send").hidden = controller !== null;
  byId("stop").hidden = controller === null;
  running = controller;
  return controller;
}

function showError(text) {
  Object.assign(byId("error"), { textContent: text, hidden: !text });
}

/** Keeps the newest text in view, unless the reader has scrolled up. */
function followTheEnd() {
  let [following, lastTop] = [true, 0];
  scroller.addEventListener("scroll", () => {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    following = scrollHeight - scrollTop - clientHeight < 8 || (following && scrollTop >= lastTop);
    lastTop = scrollTop;
  });
  const observer = new ResizeObserver(() => {
    if (following) scroller.scrollTop = scroller.scrollHeight;
  });
  observer.observe(transcript);
  observer.observe(scroller);
}
