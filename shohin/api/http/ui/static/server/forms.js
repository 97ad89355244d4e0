// What the forms of options share: lasting through a reload, and taking the blame for an error.

import { preferences } from "../chat/notes.js";
import { ApiError } from "./api.js";

/** A form whose controls are named as the request's fields are. */
export class Fields {
  #form;

  /** @param {HTMLFormElement} form */
  constructor(form) {
    this.#form = form;
    for (const control of this.#controls) {
      const [key, isBox] = [`${form.id}.${control.name}`, control.type === "checkbox"];
      const kept = preferences.read(key);
      if (kept !== null && isBox) control.checked = kept === "true";
      else if (kept !== null && control.type === "radio") control.checked = kept === control.value;
      else if (kept !== null) control.value = kept;
      control.addEventListener("input", () => {
        control.ariaInvalid = null;
        preferences.write(key, isBox ? String(control.checked) : control.value);
      });
    }
  }

  /** @param {string} name */
  control(name) {
    return /** @type {HTMLInputElement} */ (this.#form.elements.namedItem(name));
  }

  /** A blank is null, which leaves it to the server. @param {string} name */
  number(name) {
    const { value, validity } = this.control(name);
    const refuse = (/** @type {string} */ problem) =>
      new ApiError({ message: `${name}: ${problem}`, param: name });
    if (validity.badInput) throw refuse("this is not a number");
    if (Math.abs(Number(value)) > Number.MAX_SAFE_INTEGER) throw refuse("this number is too large");
    return value === "" ? null : Number(value);
  }

  unmark() {
    for (const control of this.#controls) control.ariaInvalid = null;
  }

  /** Marks the control that is to blame, and calls each field by its label. @param {ApiError} error */
  explained({ message, param }) {
    const named = (/** @type {string | null} */ field) => this.#controls.find(({ name }) => name === field);
    const blamed = named(param);
    const problem = message
      .replace(/^[\w.[\]]+: /, (field) => (param && field.startsWith(param) ? "" : field))
      .replace(/\b[a-z]+_[a-z_]+\b/g, (word) => labelOf(named(word)) ?? word);
    if (blamed) blamed.ariaInvalid = "true";
    return new Error(blamed ? `${labelOf(blamed)}: ${problem}` : problem);
  }

  get #controls() {
    return /** @type {HTMLInputElement[]} */ ([...this.#form.elements]).filter(({ name }) => name);
  }
}

/** @param {HTMLInputElement} [control] */
const labelOf = (control) => control?.ariaLabel ?? control?.labels?.[0].firstChild?.textContent?.trim();
