// All that differs between a browser and Node: files, workers and the count of processors.

const global = /** @type {any} */ (globalThis);
const isNode = import.meta.url.startsWith("file:") && Boolean(global.process?.versions?.node);
const fromNode = (/** @type {string} */ name) => import(`node:${name}`);

export const UNSUPPORTED = "This browser cannot run the model, which needs WebAssembly with SIMD.";

export function checkSupport() {
  if (!global.WebAssembly) throw new Error(UNSUPPORTED);
  if (!global.crypto?.subtle) throw new Error("The model runs only in a page from HTTPS or localhost.");
}

/** Large machines count each core twice, and memory cannot feed many. @param {number} [wanted] */
export async function countThreads(wanted) {
  if (!isNode && !crossOriginIsolated) return 1;
  const processors = isNode ? (await fromNode("os")).availableParallelism() : navigator.hardwareConcurrency;
  return wanted ?? Math.min(processors, Math.max(4, processors >> 1), 8);
}

/** @param {URL} url @param {RequestCache} cache */
export async function request(url, cache) {
  if (isNode) return new Response(await (await fromNode("fs/promises")).readFile(url));
  const response = await fetch(url, { cache });
  if (!response.ok) throw new Error(`the host answered ${response.status}`);
  return response;
}

/** Starts a worker that calls `serve`. @param {URL} url @param {(...values: any[]) => void} [onReport] */
export async function spawn(url, onReport) {
  const worker = isNode
    ? new (await fromNode("worker_threads")).Worker(url, { execArgv: [] })
    : new Worker(url, { type: "module" });
  /** The calls that await answers, oldest first. @type {{resolve: (value: any) => void, reject: (error: Error) => void}[]} */
  const waiting = [];
  /** @type {Error | undefined} */
  let ending;

  /** @param {Error} error */
  function end(error) {
    ending ??= error;
    worker.terminate();
    for (const { reject } of waiting.splice(0)) reject(ending);
  }

  /** @param {any} message */
  function receive({ report, value, error }) {
    if (report) return onReport?.(...report);
    const call = waiting.shift();
    if (error) call?.reject(Object.assign(new Error(error.message), { name: error.name }));
    else call?.resolve(value);
    if (!waiting.length) worker.unref?.(); // an idle worker does not keep Node from exiting
  }

  const fail = (/** @type {any} */ { message }) => end(new Error(message ?? `Cannot load ${url}`));
  if (isNode) worker.on("message", receive).on("error", fail);
  else [worker.onmessage, worker.onerror] = [(/** @type {MessageEvent} */ { data }) => receive(data), fail];

  return {
    close: () => end(new Error("The model is closed.")),
    /** @param {string} name @param {unknown[]} values @returns {Promise<any>} */
    call: (name, ...values) =>
      new Promise((resolve, reject) => {
        if (ending) throw ending;
        worker.postMessage({ name, values });
        worker.ref?.();
        waiting.push({ resolve, reject });
      }),
  };
}

/** In a worker, answers calls. @param {(report: (...values: unknown[]) => void) => Record<string, Function>} make */
export async function serve(make) {
  const port = isNode ? (await fromNode("worker_threads")).parentPort : global;
  const functions = make((...report) => port.postMessage({ report }));
  let last = Promise.resolve();
  port.onmessage = (/** @type {MessageEvent} */ { data }) => {
    last = last
      .then(() => functions[data.name](...data.values))
      .then(
        (value) => port.postMessage({ value }),
        ({ name, message }) => port.postMessage({ error: { name, message } }),
      );
  };
}
