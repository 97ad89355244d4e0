// From a chat's options to what the sampling kernel is told, as in runtime/sampling.py.

/** @import {Draw, Manifest, Settled} from "./types.js" */

const [LEAST_TEMPERATURE, LEAST_TOP_P, LEAST_DIVISOR] = [1e-6, 1e-9, 1e-20]; // the kernel works in float32

/** @param {Record<string, unknown>} options @param {Manifest["ranges"]} ranges */
export function checkNumbers(options, ranges) {
  for (const [name, value] of Object.entries(options)) {
    if (!Object.hasOwn(ranges, name)) throw new TypeError(`there is no option ${JSON.stringify(name)}`);
    const { type, minimum = -Infinity, exclusiveMinimum = -Infinity, maximum = Infinity } = ranges[name];
    const number = /** @type {number} */ (value);
    const isNumber = type === "integer" ? Number.isInteger(value) : Number.isFinite(value);
    if (isNumber && number >= minimum && number > exclusiveMinimum && number <= maximum) continue;
    const bounds = [
      Number.isFinite(minimum) && `at least ${minimum}`,
      Number.isFinite(exclusiveMinimum) && `above ${exclusiveMinimum}`,
      Number.isFinite(maximum) && `at most ${maximum}`,
    ];
    const kind = type === "integer" ? "a whole number" : "a number";
    throw new RangeError(`${name} must be ${[kind, ...bounds].filter(Boolean).join(", ")}`);
  }
}

/** @param {Settled} sampling @param {number} seed @param {number[]} tokens @param {number} promptLength @returns {Draw} */
export function drawAfter(sampling, seed, tokens, promptLength) {
  const key = mix(mix(BigInt(seed)) + BigInt(tokens.length));
  const plan = {
    temperature: sampling.temperature < LEAST_TEMPERATURE ? 0 : sampling.temperature,
    top_k: Math.min(sampling.top_k, 2 ** 31),
    top_p: Math.max(sampling.top_p, LEAST_TOP_P),
    log_min_p: Math.log(sampling.min_p),
    key_low: Number(key & 0xffffffffn),
    key_high: Number(key >> 32n),
  };
  return { plan, adjustments: penalties(sampling, tokens, promptLength) };
}

/** Without a window, the prompt counts only for the repetition penalty. @param {Settled} sampling @param {number[]} tokens @param {number} promptLength @returns {Draw["adjustments"]} */
function penalties(sampling, tokens, promptLength) {
  const { repetition_penalty, presence_penalty, frequency_penalty, repeat_last_n: last } = sampling;
  if (repetition_penalty === 1 && !presence_penalty && !frequency_penalty) return [];
  const start = last === null ? promptLength : last < 0 ? 0 : Math.max(0, tokens.length - last);
  const uses = new Map(tokens.slice(0, last === null ? promptLength : 0).map((token) => [token, 0]));
  for (const token of tokens.slice(start)) uses.set(token, (uses.get(token) ?? 0) + 1);
  const divisor = Math.max(repetition_penalty, LEAST_DIVISOR);
  return [...uses].map(([token, count]) => [
    token,
    divisor,
    count && -presence_penalty - frequency_penalty * count,
  ]);
}

/** SplitMix64's step. @param {bigint} value */
function mix(value) {
  value = BigInt.asUintN(64, value + 0x9e3779b97f4a7c15n);
  value = BigInt.asUintN(64, (value ^ (value >> 30n)) * 0xbf58476d1ce4e5b9n);
  value = BigInt.asUintN(64, (value ^ (value >> 27n)) * 0x94d049bb133111ebn);
  return value ^ (value >> 31n);
}
