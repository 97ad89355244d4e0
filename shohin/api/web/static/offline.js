// A service worker that keeps the page for when the network is gone. engine/pieces.js keeps the model.

const worker = /** @type {any} */ (self);
const SITE = worker.registration.scope;
const PATIENCE_MS = 4000; // after which a stored file is used

worker.oninstall = (/** @type {any} */ event) => event.waitUntil(storeAll().then(() => worker.skipWaiting()));
worker.onactivate = (/** @type {any} */ event) => event.waitUntil(worker.clients.claim());
worker.onfetch = (/** @type {any} */ event) => {
  const { url, method } = event.request;
  const isOurs = method === "GET" && url.startsWith(SITE) && !url.startsWith(`${SITE}pieces/`);
  if (isOurs) event.respondWith(newest(event.request));
};

async function storeAll() {
  const { files } = await (await fetch("model.json", { cache: "no-cache" })).json();
  await (await caches.open(SITE)).addAll(["./", "model.json", ...files]);
}

/** The host comes first, so that a new export takes the old one's place. @param {Request} request */
async function newest(request) {
  const cache = await caches.open(SITE);
  const stored = await cache.match(request.url.replace(/\/index\.html\b/, "/"), { ignoreSearch: true });
  const fresh = fetch(request, { cache: "no-cache" }).then((response) => {
    const isFile = stored || request.url.endsWith(".js"); // other things may be hosted below this folder
    if (response.ok && isFile) cache.put(request.url.split("?")[0], response.clone()).catch(() => {});
    return response.status >= 500 && stored ? stored : response;
  });
  if (!stored) return fresh;
  return Promise.race([
    fresh.catch(() => stored),
    new Promise((use) => setTimeout(use, PATIENCE_MS, stored)),
  ]);
}
