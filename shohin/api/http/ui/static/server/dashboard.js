// The charts and the actors, which describe the whole server and not only this page's requests.

import { byId, h, rounded, setText } from "../chat/dom.js";
import { get } from "./api.js";
import { Chart } from "./chart.js";

const KV_LEVELS = ["fp16", "q8", "q4"];
const ACTORS = {
  intake: "prepares requests",
  scheduler: "plans each step",
  masker: "applies constraints",
  drafter: "guesses ahead",
  target: "runs the model",
  pressure: "watches the cache",
  metrics: "keeps the counts",
};

/** The latest reading of one quantity, with its chart. */
class Gauge {
  #reading = h("strong", {}, "–");
  #detail = h("span", { class: "hint" });

  /** @param {string} place The id of its parent. @param {string} title @param {number} leastTop */
  constructor(place, title, leastTop) {
    this.chart = new Chart(leastTop);
    const parts = [h("figcaption", {}, title), this.#reading, this.#detail, this.chart.element];
    byId(place, HTMLElement).append(h("figure", { "aria-label": title }, ...parts));
  }

  /** @param {number | null} value @param {string} detail */
  show(value, detail, reading = value === null ? "–" : rounded(value)) {
    this.chart.add(value);
    setText(this.#reading, reading);
    setText(this.#detail, detail);
  }
}

const speed = new Gauge("charts", "Tokens/s", 10);
const queue = new Gauge("charts", "Queue", 4);
const cache = new Gauge("charts", "KV level", KV_LEVELS.length - 1);
const draft = new Gauge("charts", "Draft length", 4);
const actors = Object.entries(ACTORS).map(([name, work]) => ({
  name,
  work,
  gauge: new Gauge("actors", name, 4),
}));

/** The last scrape, since a rate needs two. @type {ReturnType<typeof scrape> | null} */
let previous = null;

/** Adds a sample to each chart, and gives the server's status. @returns {Promise<string>} */
export async function sample() {
  const stats = await (await get("admin/workload-stats")).json();
  const now = scrape(await (await get("metrics")).text());
  const { level, used_bytes, capacity_bytes } = stats.kv_cache;
  queue.show(stats.queued_requests, `${stats.running_sequences} running`);
  cache.show(
    KV_LEVELS.indexOf(level),
    `${rounded((100 * used_bytes) / (capacity_bytes || 1))}% in use`,
    level.toUpperCase(),
  );
  for (const { name, work, gauge } of actors) gauge.show(now.depthOf(name), work);
  if (previous && now.generated >= previous.generated) addRates(previous, now); // a restart resets counters
  previous = now;
  return stats.status;
}

/** Leaves a gap, so that no old reading stays up and no rate spans it. */
export function interrupt() {
  previous = null;
  for (const gauge of [speed, queue, cache, draft]) gauge.show(null, "");
  for (const { work, gauge } of actors) gauge.show(null, work);
}

/** @param {ReturnType<typeof scrape>} before @param {ReturnType<typeof scrape>} now */
function addRates(before, now) {
  const rate = (now.generated - before.generated) / (now.time - before.time);
  speed.show(rate, `peak ${rounded(Math.max(rate, speed.chart.peak))}`);

  const drafted = now.drafted - before.drafted;
  const acceptance = Math.round((100 * (now.accepted - before.accepted)) / drafted);
  // The server's gauge keeps its last value while nothing drafts.
  draft.show(drafted > 0 ? now.lookahead : 0, drafted > 0 ? `${acceptance}% accepted` : "no drafts");
}

/** Reads Prometheus text. Names are matched by their ends, since --metrics-prefix sets how they begin. @param {string} text */
function scrape(text) {
  const values = (/** @type {string} */ name, label = "") =>
    [...text.matchAll(new RegExp(`^\\w+_${name}(\\{.*\\})? (\\S+)$`, "gm"))]
      .filter(([, labels = ""]) => labels.includes(label))
      .map(([, , value]) => Number(value));
  const sum = (/** @type {number[]} */ all) => all.reduce((total, value) => total + value, 0);
  return {
    time: performance.now() / 1000,
    generated: sum(values("generated_tokens_total")),
    drafted: sum(values("drafted_tokens_total")),
    accepted: sum(values("accepted_tokens_total")),
    lookahead: Math.max(0, ...values("speculation_lookahead")),
    /** Null while no model is loaded, and so no actor is alive. @param {string} actor */
    depthOf(actor) {
      const depths = values("mailbox_depth", `actor="${actor}"`);
      return depths.length ? sum(depths) : null;
    },
  };
}
