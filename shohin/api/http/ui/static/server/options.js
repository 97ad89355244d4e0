// The form that shapes a chat request: the answer's format, the system prompt, thinking and sampling.

/** @import {Message} from "../chat/types.js" */
import { byId, messageOf, setText } from "../chat/dom.js";
import { ApiError } from "./api.js";
import { Fields } from "./forms.js";
import { chosenCard, watchModels } from "./models.js";

const SAMPLING = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty"];
const RIVALS = 5; // for each token whose probability is asked for
/** @type {Record<string, string>} */
const FORMATS = { regex: "Regex", json_schema: "JSON Schema" };

const fields = new Fields(byId("options", HTMLFormElement));
const valueOf = (/** @type {string} */ name) => fields.control(name).value;
const thinks = () => chosenCard()?.abilities.includes("think") ?? false;

addEventListener("input", showOptions);
watchModels(showOptions);
showOptions();

/** @param {Message[]} messages */
export function requestFor(messages) {
  const [format, system] = [valueOf("format"), valueOf("system")];
  fields.unmark();
  return {
    model: chosenCard()?.id,
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    ...Object.fromEntries([...SAMPLING, "seed"].map((name) => [name, fields.number(name)])),
    max_tokens: fields.number("max_tokens"),
    reasoning_effort: (thinks() && valueOf("reasoning_effort")) || null,
    top_logprobs: fields.control("top_logprobs").checked ? RIVALS : null,
    // The line break that a paste brings along is not meant as part of the pattern.
    regex: format === "regex" ? valueOf("regex").replace(/\n+$/, "") : null,
    json_schema: format === "json_schema" ? schemaText() : null,
  };
}

/** @param {ApiError} error */
export const explained = (error) => fields.explained(error);

/** It is sent as it was typed, since parsing it here would round long integers and reorder keys. */
function schemaText() {
  try {
    JSON.parse(valueOf("json_schema"));
  } catch (error) {
    throw new ApiError({ message: `this is not JSON: ${messageOf(error)}`, param: "json_schema" });
  }
  return valueOf("json_schema");
}

/** Shows the model's defaults in the blanks, and beside the message box what is in force. */
function showOptions() {
  const [card, effort] = [chosenCard(), thinks() ? valueOf("reasoning_effort") : "none"];
  // With no effort chosen, the model's template decides whether it thinks.
  const profiles = [
    effort !== "none" && card?.thinking_sampling,
    (!effort || effort === "none") && card?.sampling,
  ];
  for (const name of SAMPLING) {
    const values = profiles.flatMap((profile) => (profile ? [Number(profile[name].toPrecision(6))] : []));
    fields.control(name).placeholder = [...new Set(values)].join(" or ");
  }
  fields.control("max_tokens").placeholder = String(card?.max_tokens ?? "No limit");
  byId("effort", HTMLElement).hidden = !thinks();
  const inForce = [FORMATS[valueOf("format")], valueOf("system").trim() && "System prompt"];
  setText(byId("in-force", HTMLElement), inForce.filter(Boolean).join(" · "));
}
