// The form that shapes a request: the answer's format, the system prompt and sampling.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";

const form = byId("options");
const { format, regex, schema, system, temperature, max_tokens } = form.elements;
const controlOfParam = { regex, response_format: schema, temperature, max_tokens };

form.addEventListener("input", unmark);

/** The fields of a chat request. A blank number is null, which leaves it to the server. */
export function requestFor(messages) {
  unmark();
  return {
    model: byId("model").value,
    messages: system.value.trim() ? [{ role: "system", content: system.value }, ...messages] : messages,
    temperature: numberIn(temperature),
    max_tokens: numberIn(max_tokens),
    // The line break that a paste brings along is not meant as part of the pattern.
    regex: format.value === "regex" ? regex.value.replace(/\n+$/, "") : null,
    response_format: format.value === "schema" ? schemaFormat() : null,
  };
}

/** Marks the control that an error's `param` blames, if there is one. */
export function markInvalid(param) {
  controlOfParam[param]?.setAttribute("aria-invalid", "true");
}

function unmark() {
  for (const control of Object.values(controlOfParam)) control.removeAttribute("aria-invalid");
}

function numberIn({ name, value, validity }) {
  if (validity.badInput) throw new ApiError({ message: `${name}: this is not a number`, param: name });
  return value === "" ? null : Number(value);
}

function schemaFormat() {
  try {
    return { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(schema.value) } };
  } catch (error) {
    throw new ApiError({ message: `The schema is not JSON: ${error.message}`, param: "response_format" });
  }
}
