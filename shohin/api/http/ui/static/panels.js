// The two side panels. Where there is no room beside the chat, an open one takes its place.

import { byId } from "./chat/dom.js";
import { preferences } from "./chat/notes.js";

const roomy = matchMedia("(min-width: 68rem)");
const NAMES = ["chats", "settings"];

const toggleOf = (/** @type {string} */ name) => byId(`show-${name}`, HTMLButtonElement);
const isOpen = (/** @type {string} */ name) => !byId(name, HTMLElement).hidden;

/** @param {string} name @param {boolean} open */
function set(name, open) {
  byId(name, HTMLElement).hidden = !open;
  toggleOf(name).ariaExpanded = String(open);
}

/** Uncovers the chat, if a panel is in its place. */
export function uncover() {
  if (!roomy.matches) for (const name of NAMES) set(name, false);
}

/** @param {string} name @param {boolean} open */
export function showPanel(name, open) {
  uncover();
  set(name, open);
  if (roomy.matches) preferences.write(name, String(open));
}

export function startPanels() {
  const fit = () => NAMES.forEach((name) => set(name, roomy.matches && preferences.read(name) !== "false"));
  roomy.addEventListener("change", fit);
  fit();
  for (const name of NAMES) toggleOf(name).addEventListener("click", () => showPanel(name, !isOpen(name)));
  document.addEventListener("keydown", (event) => {
    const covering = !roomy.matches && event.key === "Escape" && NAMES.find(isOpen);
    if (!covering) return;
    event.stopPropagation(); // or it would stop the answer too
    uncover();
    toggleOf(covering).focus();
  });
}
