export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

/** Rewriting a live region with the same words would have a screen reader repeat them. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** A number with a decimal only while it is small. */
export const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
