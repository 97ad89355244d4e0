// The four charts, which describe the whole server and not only this page's requests.

import { get } from "./api.js";
import { Chart } from "./chart.js";
import { byId, rounded } from "./dom.js";

const KV_LEVELS = ["fp16", "q8", "q4"];

const speed = new Chart("Tokens/s", 10);
const queue = new Chart("Queue", 4);
const cache = new Chart("KV level", KV_LEVELS.length - 1);
const draft = new Chart("Draft length", 4);
const charts = [speed, queue, cache, draft];
byId("charts").append(...charts.map((chart) => chart.element));

let previous = null; // the last scrape, since a rate needs two

/** Adds a sample to each chart, and gives the server's status. */
export async function sample() {
  const stats = await (await get("admin/workload-stats")).json();
  const now = scrape(await (await get("metrics")).text());
  const { level, used_bytes, capacity_bytes } = stats.kv_cache;
  queue.add(now.time, stats.queued_requests);
  queue.label(rounded(stats.queued_requests), `${stats.running_sequences} running`);
  cache.add(now.time, KV_LEVELS.indexOf(level));
  cache.label(level.toUpperCase(), `${rounded((100 * used_bytes) / (capacity_bytes || 1))}% in use`);
  if (previous && now.generated >= previous.generated) addRates(previous, now); // a restart resets counters
  previous = now;
  return stats.status;
}

/** Ends the run of samples, so that no old reading stays up and no rate spans the gap. */
export function interrupt() {
  previous = null;
  for (const chart of charts) chart.label("–", "");
}

function addRates(before, now) {
  const rate = (now.generated - before.generated) / (now.time - before.time);
  speed.add(now.time, rate);
  speed.label(rounded(rate), `peak ${rounded(speed.peak)}`);

  const drafted = now.drafted - before.drafted;
  const acceptance = Math.round((100 * (now.accepted - before.accepted)) / drafted);
  const length = drafted > 0 ? now.lookahead : 0; // the gauge keeps its last value while nothing drafts
  draft.add(now.time, length);
  draft.label(rounded(length), drafted > 0 ? `${acceptance}% accepted` : "no drafts");
}

/** Reads Prometheus text. Names are matched by their ends, since --metrics-prefix sets how they begin. */
function scrape(text) {
  const total = (name) => {
    const samples = text.matchAll(new RegExp(`^\\w+_${name}(?:\\{.*\\})? (\\S+)$`, "gm"));
    return [...samples].reduce((sum, [, value]) => sum + Number(value), 0);
  };
  return {
    time: performance.now() / 1000,
    generated: total("generated_tokens_total"),
    drafted: total("drafted_tokens_total"),
    accepted: total("accepted_tokens_total"),
    lookahead: total("speculation_lookahead"),
  };
}
