// A model's Markdown as elements. HTML in it stays text, and what marked makes of the rest is sanitised too.

import DOMPurify from "../vendor/dompurify.js";
import { Marked } from "../vendor/marked.js";
import { arrange, copyButton, fill, h } from "./dom.js";

const ALLOWED = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong table tbody td th thead tr ul".split(
      " ",
    ),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ADD_URI_SAFE_ATTR: ["align", "start"],
  ALLOWED_URI_REGEXP: /^(?:https?:\/\/|mailto:)/i,
};
const LONGEST_HIGHLIGHTED = 50_000; // characters
const DISPLAYED = /^(?:\$\$((?:(?!\$\$)[^])+)\$\$|\\\[((?:(?!\\\])[^])+)\\\])/;
const DISPLAYED_ALONE = new RegExp(`${DISPLAYED.source} *(?:\\n|$)`);
// Dollars both hug their formula or, as Qwen writes them, both stand off. No digit may follow, so "$5 or $6" is two prices.
const IN_LINE = new RegExp(
  [
    /^\$(?!\s)((?:\\.|[^\\$\n`])+?)(?<!\s)\$(?!\d)/,
    /^\$ ((?:\\.|[^\\$\n`])+?) \$(?! ?\d)/,
    /^\\\(([^]+?)\\\)/,
  ]
    .map(({ source }) => source)
    .join("|"),
);

/** @param {string} text */
const escaped = (text) => text.replace(/[&<>"']/g, (mark) => `&#${mark.charCodeAt(0)};`);

/** @param {string} html */
const sanitised = (html) => DOMPurify.sanitize(html, { ...ALLOWED, RETURN_DOM_FRAGMENT: true });

/** @param {string} name @param {"block" | "inline"} level @param {RegExp} start @param {RegExp} pattern */
function maths(name, level, start, pattern) {
  const kind = pattern === IN_LINE ? "maths" : "maths displayed";
  return {
    name,
    level,
    start: (/** @type {string} */ source) => source.match(start)?.index,
    tokenizer(/** @type {string} */ source) {
      const found = pattern.exec(source);
      const text = found?.slice(1).find(Boolean);
      return found && text && !text.includes("\n\n") ? { type: name, raw: found[0], text } : undefined;
    },
    renderer: (/** @type {Record<string, string>} */ { text }) =>
      `<span class="${kind}">${escaped(text)}</span>`,
  };
}

const marked = new Marked({
  breaks: true,
  tokenizer: {
    html: () => undefined,
    tag: () => undefined,
    // 2*3*4 is a product, and not 234. Returning false leaves the rest to marked.
    emStrong: (source, _, before = "") => (/\d$/.test(before) && /^\*+\d/.test(source) ? undefined : false),
  },
  renderer: {
    image: ({ href, text }) => `<a href="${escaped(href)}">${escaped(text || href)}</a>`,
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
  extensions: [
    maths("blockMaths", "block", /\n(?:\$\$|\\\[) *\n/, DISPLAYED_ALONE),
    maths("inlineMaths", "inline", /\$|\\\(/, IN_LINE),
    maths("displayedMaths", "inline", /\$\$|\\\[/, DISPLAYED),
  ],
});

/** Text that may grow. Only the blocks that changed are made again, so a selection in the others lasts. */
export class Markdown {
  element = h("div", { class: "markdown" });
  #text = "";
  /** @type {{html: string, element: Element}[]} */
  #blocks = [];

  /** @param {string} text */
  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    this.#blocks = blocksOf(text).map((html, index) =>
      this.#blocks[index]?.html === html ? this.#blocks[index] : { html, element: build(html) },
    );
    arrange(
      this.element,
      this.#blocks.map(({ element }) => element),
    );
  }
}

/** @param {string} text */
function blocksOf(text) {
  try {
    return marked
      .lexer(text)
      .map((token) => marked.parser([token]))
      .filter(Boolean);
  } catch {
    return [`<pre><code>${escaped(text)}</code></pre>`]; // thousands of nested quotes overflow the stack
  }
}

/** @param {string} html */
function build(html) {
  const block = h("div", { dir: "auto" }, sanitised(html));
  for (const link of block.querySelectorAll("a")) {
    if (link.href) Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
    else link.replaceWith(...link.childNodes);
  }
  for (const table of block.querySelectorAll("table")) {
    const frame = h("div", { class: "table", tabindex: 0 });
    table.replaceWith(frame);
    frame.append(table);
  }
  for (const cell of block.querySelectorAll("td, th")) breakLines(cell);
  for (const code of block.querySelectorAll("pre > code")) {
    const text = code.textContent.replace(/\n$/, "");
    code.parentElement?.replaceWith(codeBlock(text, code.className.replace("language-", "")));
  }
  for (const formula of block.querySelectorAll("span.maths")) typeset(/** @type {HTMLElement} */ (formula));
  return block;
}

/** A table's cell has no other way to hold several lines than <br>. @param {Element} cell */
function breakLines(cell) {
  for (const node of [...cell.childNodes].filter((each) => each instanceof Text)) {
    const [first, ...rest] = node.data.split(/<br ?\/?>/i);
    node.replaceWith(first, ...rest.flatMap((line) => [h("br"), line]));
  }
}

/** @param {string} text @param {string} language */
function codeBlock(text, language) {
  const code = h("code", {}, text);
  if (language && text.length <= LONGEST_HIGHLIGHTED) highlight(code, language);
  const bar = h(
    "div",
    { class: "bar" },
    h("span", {}, language),
    copyButton("Copy code", () => text),
  );
  return h("div", { class: "listing", dir: "ltr" }, bar, h("pre", { tabindex: 0 }, code));
}

/**
 * Loads a library when it is first needed. From then on it is there before the next paint.
 * @template Module @param {() => Promise<Module>} load
 */
function lazily(load) {
  /** @type {Promise<Module | null> | undefined} */
  let loading;
  return () => (loading ??= load().catch(() => null)); // without it, the source is shown as it is
}

const highlighter = lazily(() => import("../vendor/highlight.js"));
const typesetter = lazily(() => {
  document.head.append(
    h("link", { rel: "stylesheet", href: new URL("../vendor/temml.css", import.meta.url).href }),
  );
  return import("../vendor/temml.js");
});

/** @param {HTMLElement} code @param {string} language */
async function highlight(code, language) {
  const library = (await highlighter())?.default;
  if (library?.getLanguage(language))
    fill(code, sanitised(library.highlight(code.textContent, { language }).value));
}

/** Temml builds MathML nodes, and without its `trust` option none that loads anything. @param {HTMLElement} formula */
async function typeset(formula) {
  const [library, source] = [(await typesetter())?.default, formula.textContent];
  const displayMode = formula.classList.contains("displayed");
  try {
    library?.render(source, formula, { displayMode, throwOnError: true, maxSize: [20, 200] });
    // Those of \label and \ref could stand for the page's own.
    for (const node of formula.querySelectorAll("[id], [href]"))
      ["id", "href"].forEach((name) => node.removeAttribute(name));
  } catch {
    fill(formula, h("code", {}, source));
  }
}
