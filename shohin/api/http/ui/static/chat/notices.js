// Short messages at the top of the page.

import { button, fill, h, messageOf } from "./dom.js";

const MOST_SHOWN = 3;
const SHOWN_MS = 15_000; // one that can be undone stays until it is dismissed

const board = document.body.appendChild(h("div", { class: "notices", role: "status" }));

/** @param {string} text @param {() => unknown} [undo] */
export function notify(text, undo) {
  const notice = h("div", { class: "notice" });
  const dismiss = () => notice.remove();
  const undoing = undo && button("Undo", undo);
  undoing?.addEventListener("click", dismiss);
  fill(notice, h("span", {}, text), undoing, button("Dismiss", dismiss, "close"));
  for (const other of [...board.children]) {
    if (other.textContent === text || board.childElementCount >= MOST_SHOWN) other.remove();
  }
  board.append(notice);
  if (undoing) undoing.focus();
  else setTimeout(dismiss, SHOWN_MS);
}

/** @param {unknown} error */
export const notifyUnsaved = (error) => notify(`This browser's storage failed: ${messageOf(error)}`);
