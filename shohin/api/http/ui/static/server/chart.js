import { svg } from "../chat/dom.js";

const SPAN_SECONDS = 60;

/** A line of one quantity's last minute. */
export class Chart {
  #area = svg("path", { class: "area" });
  #line = svg("path", { class: "line" });
  element = svg(
    "svg",
    {
      class: "chart",
      viewBox: `${-SPAN_SECONDS} -1 ${SPAN_SECONDS} 1`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
    },
    this.#area,
    this.#line,
  );
  /** @type {{time: number, value: number | null}[]} */
  #samples = [];
  #leastTop;

  /** @param {number} leastTop The scale runs from 0 to the highest sample, or to this if it is higher. */
  constructor(leastTop) {
    this.#leastTop = leastTop;
  }

  get peak() {
    return Math.max(0, ...this.#samples.map(({ value }) => value ?? 0));
  }

  /** @param {number | null} value Null moves the line on, and leaves a gap. */
  add(value) {
    const time = performance.now() / 1000;
    this.#samples = [...this.#samples.filter((each) => time - each.time <= SPAN_SECONDS), { time, value }];
    const top = Math.max(this.#leastTop, this.peak);
    /** @type {number[][][]} */
    const runs = [[]];
    for (const each of this.#samples) {
      if (each.value === null) runs.push([]);
      else runs[runs.length - 1].push([each.time - time, -each.value / top]);
    }
    const drawn = runs.filter((run) => run.length);
    this.#line.setAttribute("d", drawn.map((run) => `M${run.join(" ")}`).join(""));
    this.#area.setAttribute("d", drawn.map((run) => `M${run.join(" ")}V0H${run[0][0]}Z`).join(""));
  }
}
