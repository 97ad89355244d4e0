// The view that renders pictures.

import { sendOnEnter, Settling } from "../chat/composer.js";
import { announce, byId, h, messageOf, rounded, setText } from "../chat/dom.js";
import { ApiError, connectionLost, stream } from "./api.js";
import { Fields } from "./forms.js";
import { imageCard } from "./models.js";

const form = byId("studio", HTMLFormElement);
const fields = new Fields(form);
const [trigger, gallery, failure] = ["render", "gallery", "render-error"].map((id) => byId(id, HTMLElement));
const settling = new Settling();
/** @type {AbortController | null} */
let running = null;

export function startStudio() {
  form.addEventListener("input", () => settling.end());
  sendOnEnter(fields.control("prompt"), () => running ?? render());
  trigger.addEventListener(
    "click",
    (click) => settling.allows(click) && (running ? running.abort() : render()),
  );
}

async function render() {
  const prompt = fields.control("prompt").value;
  if (!prompt.trim()) return;
  const [controller, waiting] = [new AbortController(), h("figure", { class: "waiting hint" }, "Rendering…")];
  setRunning(controller);
  setText(failure, "");
  fields.unmark();
  gallery.prepend(waiting);
  try {
    waiting.replaceWith(await picture(prompt, controller.signal));
    announce("The picture is ready.");
  } catch (error) {
    waiting.remove();
    if (!controller.signal.aborted)
      setText(failure, messageOf(error instanceof ApiError ? fields.explained(error) : error));
  }
  setRunning(null);
}

/** @param {string} prompt @param {AbortSignal} signal */
async function picture(prompt, signal) {
  const size =
    fields
      .control("size")
      .value.trim()
      .replace(/\s*[×x]\s*/i, "x") || null;
  const request = {
    model: imageCard()?.id,
    prompt,
    size,
    steps: fields.number("steps"),
    seed: fields.number("seed"),
  };
  const start = performance.now();
  for await (const made of stream("v1/images/generations", request, signal)) {
    const src = `data:image/png;base64,${made.b64_json}`;
    const seconds = rounded((performance.now() - start) / 1000);
    const facts = [
      made.size,
      `seed ${made.seed}`,
      `${seconds} s`,
      made.truncated && "the prompt was cut short",
    ];
    const save = h("a", { class: "button", href: src, download: `shohin-${made.seed}.png` }, "Save");
    const caption = h(
      "figcaption",
      {},
      h("p", { dir: "auto" }, prompt),
      h("p", { class: "hint" }, facts.filter(Boolean).join(" · ")),
      save,
    );
    return h("figure", {}, h("img", { src, alt: prompt }), caption);
  }
  throw connectionLost();
}

/** @param {AbortController | null} controller */
function setRunning(controller) {
  running = controller;
  settling.begin();
  setText(trigger, controller ? "Stop" : "Render");
}
