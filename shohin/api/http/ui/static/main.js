// Joins the chat view to this server.

import { Chat } from "./chat/chat.js";
import { byId } from "./chat/dom.js";
import { Shelf } from "./chat/shelf.js";
import { Store } from "./chat/store.js";
import { showPanel, startPanels, uncover } from "./panels.js";
import { answer } from "./server/answers.js";
import { chosenCard, imageCard, watchModels } from "./server/models.js";
import { watchServer } from "./server/status.js";
import { startStudio } from "./server/studio.js";

const element = (/** @type {string} */ id) => byId(id, HTMLElement);

const store = new Store();
const chat = new Chat(store, answer);
chat.tools.append(element("tools"));
element("main").append(chat.element);
element("chats").append(new Shelf(store, chat).element);

/** @param {boolean} pictures */
function showView(pictures) {
  chat.element.hidden = pictures;
  element("pictures").hidden = !pictures;
  element("show-pictures").ariaPressed = String(pictures);
}

watchModels(() => {
  const card = chosenCard();
  chat.setModel({
    contextLength: card?.max_model_len ?? null,
    sees: card?.abilities.includes("see") ?? false,
  });
  element("show-pictures").hidden = !imageCard();
  if (!imageCard()) showView(false);
});
element("show-pictures").addEventListener("click", () => {
  uncover();
  showView(!chat.element.hidden);
});
element("in-force").addEventListener("click", () => {
  showPanel("settings", true);
  element("options").querySelector("input")?.scrollIntoView({ block: "center" });
  element("settings").focus({ preventScroll: true });
});
element("chats").addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLAnchorElement)) return;
  uncover();
  showView(false);
  chat.focus();
});
document.addEventListener("submit", (event) => event.preventDefault()); // no form here leaves the page

startPanels();
startStudio();
chat.focus();
watchServer(() => chat.focus());
