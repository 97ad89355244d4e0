// The server's models, and the one that is chosen for the chat.

/** @import {Card} from "./api.js" */
import { byId } from "../chat/dom.js";
import { preferences } from "../chat/notes.js";
import { get } from "./api.js";

const picker = byId("model", HTMLSelectElement);

/** @type {Card[]} */
let cards = [];
/** @type {(() => void)[]} */
const watchers = [];
const tell = () => watchers.forEach((watcher) => watcher());

picker.addEventListener("change", () => {
  preferences.write("model", picker.value);
  tell();
});

export const chosenCard = () => cards.find(({ id }) => id === picker.value);
export const imageCard = () => cards.find(({ kind }) => kind === "image");

/** @param {() => void} watcher Called when the list or the choice changes. */
export const watchModels = (watcher) => watchers.push(watcher);

export async function refreshModels() {
  const { data } = await (await get("v1/models")).json();
  if (JSON.stringify(data) === JSON.stringify(cards)) return cards; // or an open list would close
  cards = data;
  const chosen = picker.value || preferences.read("model");
  const names = cards.filter(({ kind }) => kind === "language").map(({ id }) => id);
  picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  picker.disabled = names.length < 2;
  tell();
  return cards;
}
