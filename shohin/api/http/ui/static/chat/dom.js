// Building elements. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";
const ICONS = {
  attach: "M19 11l-7.5 7.5a4.6 4.6 0 0 1-6.5-6.5l8-8a3 3 0 0 1 4.3 4.3l-8 8a1.4 1.4 0 0 1-2-2l7-7",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  cut: "M4 13h16M12 9V3M9 6l3-3 3 3M7 17h10M7 21h6",
  delete: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
  done: "M5 13l4 4L19 7",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  next: "M9 6l6 6-6 6",
  odds: "M5 20v-6M10 20V5M15 20v-9M20 20v-3",
  previous: "M15 6l-6 6 6 6",
  retry: "M19 8a8 8 0 1 0 1 5M20 3v5h-5",
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M7 7h10v10H7z",
};

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | number | boolean>} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value === true ? "" : String(value));
  }
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children Those that are false or empty are left out. */
export function fill(element, ...children) {
  element.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
}

/** As `replaceChildren`, but those that stay keep their focus. @param {Element} parent @param {Element[]} children */
export function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** @param {string} tag @param {Record<string, string>} attributes @param {Element[]} children */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** @param {keyof typeof ICONS} name */
export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: ICONS[name] }));

/** @param {string} label @param {() => unknown} act @param {keyof typeof ICONS} [picture] In place of the label. */
export function button(label, act, picture) {
  const element = picture
    ? h("button", { type: "button", class: "quiet", title: label, "aria-label": label }, icon(picture))
    : h("button", { type: "button" }, label);
  // The first half of a double click may have put another button under the pointer.
  element.addEventListener(
    "click",
    ({ detail }) => (detail < 2 || picture === "previous" || picture === "next") && act(),
  );
  return element;
}

/** @param {string} label @param {() => string} text */
export function copyButton(label, text) {
  const element = button(label, copy, "copy");
  function copy() {
    // Not `navigator.clipboard`, which a page lacks when it is served over plain HTTP from another machine.
    const supply = (/** @type {ClipboardEvent} */ event) => {
      event.clipboardData?.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    announce(isCopied ? "Copied" : "The browser refused to copy");
    fill(element, icon(isCopied ? "done" : "close"));
    setTimeout(() => fill(element, icon("copy")), 1500);
  }
  return element;
}

const announcer = document.body.appendChild(h("div", { class: "unseen", "aria-live": "polite" }));

/** Has a screen reader say it. @param {string} text */
export const announce = (text) => fill(announcer, h("p", {}, text));

/** Rewriting a live region with the same words would have them read again. @param {Element} element @param {string} text */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** @template {Element} Kind @param {string} id @param {new () => Kind} kind */
export function byId(id, kind) {
  const element = document.getElementById(id);
  if (!(element instanceof kind)) throw new TypeError(`#${id} is not a ${kind.name}`);
  return element;
}

/** A number with a decimal only while it is small. @param {number} value */
export const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
