// The list of conversations.

/** @import {Chat} from "./chat.js" */
/** @import {Store} from "./store.js" */
/** @import {Heading} from "./types.js" */
import { pack, unpack } from "./archive.js";
import { arrange, button, fill, h, messageOf, setText } from "./dom.js";
import { notify, notifyUnsaved } from "./notices.js";

export class Shelf {
  #search = h("input", { type: "search", "aria-label": "Search chats", placeholder: "Search" });
  #list = h("ul");
  #empty = h("p", { class: "hint", role: "status" });
  #picker = h("input", { type: "file", accept: ".json", hidden: true });
  element = h(
    "div",
    { class: "shelf" },
    h("a", { class: "button", href: "#" }, "New chat"),
    this.#search,
    h("div", { class: "listed" }, this.#list, this.#empty),
    h(
      "div",
      { class: "pair" },
      button("Import", () => this.#picker.click()),
      button("Export", () => this.#export().catch(notifyUnsaved)),
    ),
    this.#picker,
  );
  /** @type {Map<string, HTMLLIElement>} */
  #rows = new Map();
  #store;
  #chat;

  /** @param {Store} store @param {Chat} chat */
  constructor(store, chat) {
    this.#store = store;
    this.#chat = chat;
    const refresh = () => this.#refresh().catch(notifyUnsaved);
    store.watch(refresh);
    addEventListener("hashchange", refresh);
    this.#search.addEventListener("input", refresh);
    this.#picker.addEventListener("change", () => this.#import());
    refresh();
  }

  async #refresh() {
    const query = this.#search.value;
    const headings = await this.#store.list(query);
    if (query !== this.#search.value) return;
    this.#rows = new Map(headings.map((heading) => [heading.id, this.#row(heading)]));
    arrange(this.#list, [...this.#rows.values()]);
    setText(this.#empty, headings.length ? "" : query ? "No chat has those words." : "No chats yet.");
  }

  /** @param {Heading} heading */
  #row({ id, title, updated }) {
    const row = this.#rows.get(id) ?? this.#newRow(id);
    const link = /** @type {HTMLAnchorElement} */ (row.firstElementChild);
    setText(link, title);
    link.title = `${title}\n${new Date(updated).toLocaleString()}`;
    link.ariaCurrent = location.hash === `#${id}` ? "page" : null;
    return row;
  }

  /** @param {string} id */
  #newRow(id) {
    const [row, link] = [h("li"), h("a", { href: `#${id}`, dir: "auto" })];
    const rename = button("Rename", () => this.#rename(id, link), "edit");
    fill(
      row,
      link,
      rename,
      button("Delete", () => this.#delete(id).catch(notifyUnsaved), "delete"),
    );
    return row;
  }

  /** @param {string} id @param {HTMLAnchorElement} link */
  #rename(id, link) {
    const field = h("input", { "aria-label": "Title", value: link.textContent, maxlength: 200 });
    field.addEventListener(
      "blur",
      () => {
        const title = field.value.trim();
        if (title && title !== link.textContent) this.#store.rename(id, title).catch(notifyUnsaved);
        link.hidden = false;
        field.remove();
      },
      { once: true },
    );
    field.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      if (event.key === "Escape") field.value = "";
      event.preventDefault();
      event.stopPropagation();
      link.hidden = false;
      link.focus();
    });
    link.hidden = true;
    link.after(field);
    field.focus();
    field.select();
  }

  /** @param {string} id */
  async #delete(id) {
    await this.#chat.stop(id);
    const [saved, wasShown] = [await this.#store.remove(id), location.hash === `#${id}`];
    if (!saved) return;
    if (wasShown) location.replace("#");
    notify(`Deleted “${saved.title}”.`, async () => {
      await this.#store.restore(saved).catch(notifyUnsaved);
      if (wasShown) location.hash = id;
    });
  }

  /** Those that are listed, so a search chooses which. */
  async #export() {
    const all = await Promise.all([...this.#rows.keys()].map((id) => this.#store.load(id)));
    const href = URL.createObjectURL(
      new Blob([pack(all.filter((each) => each !== null))], { type: "application/json" }),
    );
    h("a", { href, download: `shohin-chats-${new Date().toISOString().slice(0, 10)}.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }

  async #import() {
    const file = this.#picker.files?.[0];
    if (!file) return;
    try {
      const conversations = unpack(await file.text());
      for (const saved of conversations) await this.#store.restore(saved);
      notify(`Imported ${conversations.length} chat${conversations.length === 1 ? "" : "s"}.`);
    } catch (error) {
      notify(
        `${file.name} was not imported: ${error instanceof SyntaxError ? "it is not JSON" : messageOf(error)}.`,
      );
    }
    this.#picker.value = "";
  }
}
