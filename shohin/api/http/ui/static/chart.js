import { fromTemplate } from "./dom.js";

const SPAN_SECONDS = 60;
const GAP_SECONDS = 5; // samples further apart than this are not joined

/** The latest reading of one quantity, over a line of its last minute. */
export class Chart {
  element = fromTemplate("chart");
  #samples = [];
  #leastTop;

  /** The scale runs from 0 to the highest sample, or to `leastTop` if that is higher. */
  constructor(title, leastTop) {
    this.#leastTop = leastTop;
    this.element.setAttribute("aria-label", title);
    this.element.querySelector("figcaption").textContent = title;
    this.element.querySelector("svg").setAttribute("viewBox", `${-SPAN_SECONDS} -1 ${SPAN_SECONDS} 1`);
  }

  get peak() {
    return Math.max(0, ...this.#samples.map(({ value }) => value));
  }

  add(time, value) {
    this.#samples = [...this.#samples.filter((each) => time - each.time <= SPAN_SECONDS), { time, value }];
    const top = Math.max(this.#leastTop, this.peak);
    let [line, area] = ["", ""];
    for (const run of this.#runs()) {
      const points = run.map((each) => `${each.time - time},${-each.value / top}`).join(" ");
      line += `M${points}`;
      area += `M${points}V0H${run[0].time - time}Z`;
    }
    this.element.querySelector(".line").setAttribute("d", line);
    this.element.querySelector(".area").setAttribute("d", area);
  }

  label(reading, detail) {
    this.element.querySelector("strong").textContent = reading;
    this.element.querySelector(".hint").textContent = detail;
  }

  #runs() {
    const runs = [];
    for (const sample of this.#samples) {
      if (!runs.length || sample.time - runs.at(-1).at(-1).time > GAP_SECONDS) runs.push([]);
      runs.at(-1).push(sample);
    }
    return runs;
  }
}
