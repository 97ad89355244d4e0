import { fromTemplate, rounded } from "./dom.js";

/** A question and its answer on the page. What either side says only ever enters a text node. */
export class Exchange {
  element = fromTemplate("exchange");
  #question = new Text();
  #reasoning = new Text();
  #answer = new Text();

  constructor(question) {
    this.#question.data = question;
    this.#part(".question").append(this.#question);
    this.#part(".reasoning").append(this.#reasoning);
    this.#part(".answer").append(this.#answer);
    this.element.setAttribute("aria-busy", "true");
  }

  get answered() {
    return this.#answer.length + this.#reasoning.length > 0;
  }

  get messages() {
    return [
      { role: "user", content: this.#question.data },
      { role: "assistant", content: this.#answer.data },
    ];
  }

  add(chunk) {
    const [choice] = chunk.choices;
    this.#answer.appendData(choice?.delta.content ?? "");
    if (choice?.delta.reasoning_content) {
      this.#reasoning.appendData(choice.delta.reasoning_content);
      this.#part("details").hidden = false;
    }
    if (choice?.finish_reason === "length") this.warn("Cut off at the token limit");
    if (chunk.shohin_metrics) this.#showMetrics(chunk);
  }

  warn(text) {
    this.#addFact(text).className = "warning";
  }

  end() {
    this.element.removeAttribute("aria-busy");
  }

  #showMetrics({ shohin_metrics: metrics, usage, kv_precision }) {
    const drafts = metrics.speculative_iterations;
    const facts = [
      `${rounded(metrics.tokens_per_second)} tokens/s`,
      `first token in ${rounded(metrics.ttft_ms)} ms`,
      `${usage.prompt_tokens} tokens in, ${usage.completion_tokens} out`,
      drafts && `${drafts} draft${drafts > 1 ? "s" : ""}, ${rounded(metrics.acceptance_rate)}% accepted`,
      `KV ${kv_precision.toUpperCase()}`,
      metrics.grammar_constrained && "constrained",
    ];
    for (const fact of facts.filter(Boolean)) this.#addFact(fact);
    this.#part(".answer").classList.toggle("code", metrics.grammar_constrained);
  }

  #addFact(text) {
    const fact = this.#part(".facts").appendChild(document.createElement("li"));
    fact.textContent = text;
    return fact;
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}
