// Runs the recorded forward pass for one sequence, and remembers what it has computed.

/** @import {Draw, Manifest, MemoryMap} from "./types.js" */
/** @import {Pieces} from "./pieces.js" */
import { countThreads, spawn, UNSUPPORTED } from "./host.js";
import { instantiate } from "./kernels.js";

const DOWNLOADS = 2; // at a time
// A template writes the start of an answer in one way for a prompt, and in another once it is history.
const CHECKPOINT_BEFORE_END = 16;

/** @param {Manifest} manifest @param {Pieces} pieces @param {number | undefined} wanted @param {(done: number, total: number) => void} report */
export async function startMachine({ map, code, image }, pieces, wanted, report) {
  const { simd, modules } = await compile(code, pieces);
  const memory = allocate(map.memoryPages);
  const threads = Math.min(await countThreads(wanted), map.stacks.length);
  const steps = new Int32Array(memory.buffer, map.steps, 1);
  for (let thread = 1; thread < threads; thread++) {
    const helper = await spawn(new URL("./helper.js", import.meta.url));
    await helper.call("join", [modules, memory, map.stacks[thread]], map.team, thread, steps);
  }
  await fill(new Uint8Array(memory.buffer), image, pieces, report);
  const kernels = await instantiate(modules, memory, map.stacks[0]);
  return { simd, threads, machine: new Machine(map, memory.buffer, kernels, steps, threads) };
}

/** The first variant that this browser understands. @param {Manifest["code"]} code @param {Pieces} pieces */
async function compile(code, pieces) {
  for (const piece of code) {
    const bytes = await pieces.get(piece);
    const modules = piece.ends.map((end, index) => bytes.subarray(piece.ends[index - 1] ?? 0, end));
    if (!modules.every((module) => WebAssembly.validate(module))) continue;
    return { simd: piece.simd, modules: await Promise.all(modules.map((each) => WebAssembly.compile(each))) };
  }
  throw new Error(UNSUPPORTED);
}

/** Any page may make a shared memory, though only an isolated one can hand it to a worker. @param {number} pages */
function allocate(pages) {
  try {
    return new WebAssembly.Memory({ initial: pages, maximum: pages, shared: true });
  } catch (cause) {
    throw new Error(`This browser cannot give the model its ${Math.ceil(pages / 16)} MiB of memory.`, {
      cause,
    });
  }
}

/** @param {Uint8Array} memory @param {Manifest["image"]} image @param {Pieces} pieces @param {(done: number, total: number) => void} report */
async function fill(memory, image, pieces, report) {
  const [left, total] = [image.values(), image.reduce((sum, { bytes }) => sum + bytes, 0)];
  let done = 0;
  async function work() {
    let bytes;
    for (const piece of left) {
      bytes = await pieces.get(piece, bytes?.buffer);
      let start = 0;
      for (const [address, size] of piece.places) memory.set(bytes.subarray(start, (start += size)), address);
      report((done += piece.bytes), total);
    }
  }
  await Promise.all(Array.from({ length: DOWNLOADS }, work));
}

export class Machine {
  #computed = 0; // positions, whose tokens are in `#ids`
  #checkpoint = 0; // the positions that a hybrid's saved state has taken in
  #map;
  #view;
  #ids;
  #kernels;
  #steps;

  /** @param {MemoryMap} map @param {ArrayBuffer} buffer @param {Awaited<ReturnType<typeof instantiate>>} kernels @param {Int32Array} steps @param {number} threads */
  constructor(map, buffer, kernels, steps, threads) {
    this.#map = map;
    this.#view = new DataView(buffer);
    this.#ids = new Int32Array(buffer, map.ids, map.context);
    this.#kernels = kernels;
    this.#steps = steps;
    for (const address of map.threadCounts) this.#write(address, threads);
  }

  /** Goes back to what the prompt shares with the last sequence, and says how much that is. @param {number[]} prompt */
  rewind(prompt) {
    const most = Math.min(this.#computed, prompt.length - 1);
    let shared = 0;
    while (shared < most && prompt[shared] === this.#ids[shared]) shared++;
    if (this.#map.stateBytes && shared < this.#computed) {
      if (shared < this.#checkpoint) this.#checkpoint = 0;
      shared = this.#checkpoint;
      this.#copyState(this.#map.checkpoint, this.#map.state);
    }
    return (this.#computed = shared);
  }

  /** Computes one step's worth of the prompt, and says whether only the last step is left. @param {number[]} prompt */
  read(prompt) {
    const { stateBytes, stepTokens, state, checkpoint } = this.#map;
    const mark = prompt.length - CHECKPOINT_BEFORE_END;
    const end = Math.min(this.#computed + stepTokens, stateBytes && this.#computed < mark ? mark : Infinity);
    if (end >= prompt.length) return true;
    this.#step(prompt, end, 0);
    if (stateBytes && end === mark) {
      this.#copyState(state, checkpoint);
      this.#checkpoint = mark;
    }
    return false;
  }

  /** The token after these. @param {number[]} tokens @param {Draw} draw */
  draw(tokens, { plan, adjustments }) {
    const [ids, divisors, shifts] = this.#map.adjustments;
    for (const [index, [token, divisor, shift]] of adjustments.entries()) {
      this.#view.setInt32(ids + 4 * index, token, true);
      this.#view.setFloat32(divisors + 4 * index, divisor, true);
      this.#view.setFloat32(shifts + 4 * index, shift, true);
    }
    const row = tokens.length - this.#computed - 1;
    const fields = { ...plan, row, adjusted: adjustments.length, tokens: ids, divisors, shifts };
    for (const [name, value] of Object.entries(fields)) {
      const [address, kind] = this.#map.draw[name];
      if (kind === "float") this.#view.setFloat64(address, value, true);
      else this.#write(address, value);
    }
    this.#step(tokens, tokens.length, 1);
    const token = this.#view.getInt32(this.#map.pick, true);
    if (token >= 0) return token;
    this.#computed = this.#checkpoint = 0;
    throw new Error("The model's logits are not finite, so its weights may be damaged.");
  }

  /** @param {number[]} tokens @param {number} end @param {number} draws */
  #step(tokens, end, draws) {
    const [map, start] = [this.#map, this.#computed];
    this.#ids.set(tokens.slice(start, end), start);
    this.#write(map.drawCount, draws);
    this.#kernels.plan(map.solo, start, end);
    Atomics.add(this.#steps, 0, 1);
    Atomics.notify(this.#steps, 0);
    this.#kernels.lead(map.team, map.program, map.programLength);
    this.#computed = end;
  }

  /** @param {number} source @param {number} target */
  #copyState(source, target) {
    new Uint8Array(this.#view.buffer).copyWithin(target, source, source + this.#map.stateBytes);
  }

  /** @param {number} address @param {number} value */
  #write(address, value) {
    this.#view.setBigInt64(address, BigInt(value), true);
  }
}
