// The message box, its attachments and its button.

/** @import {Attachment, Draft} from "./types.js" */
import { attachmentView, readAttachment } from "./attachments.js";
import { button, fill, h, icon, messageOf, setText } from "./dom.js";
import { drafts } from "./notes.js";
import { notify } from "./notices.js";

const SETTLING_MS = 400;
const touch = matchMedia("(pointer: coarse)");

/**
 * Calls `send` on Enter. A phone has no Shift+Enter, so there Enter adds a line.
 * @param {HTMLElement} box @param {() => unknown} send
 */
export function sendOnEnter(box, send) {
  box.addEventListener("keydown", (event) => {
    const { key, shiftKey, ctrlKey, metaKey, isComposing } = event;
    const addsLine = (shiftKey || touch.matches) && !(ctrlKey || metaKey);
    if (key !== "Enter" || isComposing || addsLine) return;
    event.preventDefault();
    send();
  });
}

/** Whether a press is meant for what a button does now, and not for what it did a moment ago. */
export class Settling {
  #since = -Infinity;

  begin() {
    this.#since = performance.now();
  }

  end() {
    this.#since = -Infinity;
  }

  /** @param {MouseEvent} click */
  allows(click) {
    return click.detail < 2 && click.timeStamp - this.#since > SETTLING_MS;
  }
}

export class Composer {
  /** A place for the page's own controls. */
  tools = h("div", { class: "tools" });
  #text = h("textarea", { rows: 1, dir: "auto", "aria-label": "Message", placeholder: "Message" });
  #files = h("ul", { class: "attachments" });
  #picker = h("input", { type: "file", multiple: true, hidden: true });
  #attach = button("Attach", () => this.#picker.click(), "attach");
  #button = h("button", { type: "button", class: "primary round" });
  #meter = h("meter", { "aria-label": "Context in use" });
  #count = h("span");
  #context = h("p", { class: "context hint" }, this.#meter, this.#count);
  element = h(
    "div",
    { class: "composer" },
    h(
      "div",
      { class: "entry" },
      this.#files,
      this.#text,
      h("div", { class: "row" }, this.#attach, this.tools, this.#button),
    ),
    this.#context,
    this.#picker,
  );

  /** @type {Attachment[]} */
  #attachments = [];
  #id = "";
  #sees = false;
  #isRunning = false;
  #settling = new Settling();
  /** How many files are on their way to being attached. */
  #reading = 0;
  /** @type {(() => void) | null} */
  #onceRead = null;

  /** @param {(draft: Draft) => void} send @param {() => void} stop */
  constructor(send, stop) {
    const submit = () => {
      if (this.#reading) return void (this.#onceRead = submit); // a photograph takes a second
      const draft = { text: this.#text.value, attachments: this.#attachments };
      if (this.#isRunning || !(draft.text.trim() || draft.attachments.length)) return;
      this.#text.value = "";
      this.#keepText();
      this.#setAttachments([]);
      send(draft);
    };
    this.#text.addEventListener("input", () => {
      this.#settling.end();
      this.#keepText();
    });
    sendOnEnter(this.#text, submit);
    this.#text.addEventListener("paste", (event) => {
      // Office programs offer a picture of the text beside the text itself.
      const { files, types } = event.clipboardData ?? new DataTransfer();
      const isText = types.includes("text/html") && types.includes("text/plain");
      if (!files.length || isText) return;
      event.preventDefault();
      this.attach([...files]);
    });
    this.#button.addEventListener("click", (click) => {
      if (this.#settling.allows(click)) (this.#isRunning ? stop : submit)();
      if (click.detail) this.focus();
    });
    this.#picker.addEventListener("change", () => {
      this.attach([...(this.#picker.files ?? [])]);
      this.#picker.value = "";
    });
    this.#showButton();
  }

  /** Shows what this tab had half typed in a conversation. @param {string} id Empty for a new one. */
  open(id) {
    this.#id = id;
    this.#onceRead = null;
    this.#text.value = drafts.read(`text.${id}`) ?? "";
    this.#setAttachments(JSON.parse(drafts.read(`files.${id}`) ?? "[]"));
  }

  /** On a phone this would raise the keyboard over the answer. */
  focus() {
    if (!touch.matches) this.#text.focus();
  }

  /** @param {File[]} files */
  async attach(files) {
    this.#reading += files.length;
    for (const file of files) {
      try {
        const attachment = await readAttachment(file, this.#sees);
        this.#setAttachments([...this.#attachments, attachment]);
      } catch (error) {
        notify(`${file.name} was not attached: ${messageOf(error)}.`);
        this.#onceRead = null; // the question would make no sense without it
      }
      this.#reading -= 1;
    }
    const waiting = this.#onceRead;
    this.#onceRead = null;
    waiting?.();
  }

  /** @param {{isRunning: boolean, sees: boolean, contextLength: number | null, used: number, isExact: boolean}} state */
  update({ isRunning, sees, contextLength, used, isExact }) {
    if (isRunning !== this.#isRunning) {
      this.#isRunning = isRunning;
      this.#settling.begin();
      this.#showButton();
    }
    this.#sees = sees;
    this.#attach.title = this.#attach.ariaLabel = sees
      ? "Attach pictures or text files"
      : "Attach text files";
    this.#context.hidden = !contextLength;
    this.#meter.value = used / (contextLength || 1);
    this.#meter.classList.toggle("full", this.#meter.value > 0.9);
    const counts = [used, contextLength ?? 0].map((count) => count.toLocaleString("en"));
    setText(this.#count, `${isExact ? "" : "About "}${counts.join(" of ")} tokens of context`);
  }

  #keepText() {
    drafts.write(`text.${this.#id}`, this.#text.value || null);
  }

  #showButton() {
    this.#button.title = this.#button.ariaLabel = this.#isRunning ? "Stop" : "Send";
    fill(this.#button, icon(this.#isRunning ? "stop" : "send"));
  }

  /** @param {Attachment[]} attachments */
  #setAttachments(attachments) {
    this.#attachments = attachments;
    const remove = (/** @type {Attachment} */ gone) => {
      this.#setAttachments(attachments.filter((each) => each !== gone));
      this.focus();
    };
    fill(this.#files, ...attachments.map((each) => attachmentView(each, () => remove(each))));
    drafts.write(`files.${this.#id}`, attachments.length ? JSON.stringify(attachments) : null);
  }
}
