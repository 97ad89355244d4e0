// Files that go with a question.

/** @import {Attachment} from "./types.js" */
import { button, h } from "./dom.js";

const MOST_TEXT_BYTES = 1 << 20;
const LONGEST_SIDE = 1536; // pixels; a phone's photograph would not fit in a request
const MOST_UNCHANGED_BYTES = 1 << 19;
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** Throws with the reason if it cannot be sent. @param {File} file @param {boolean} sees @returns {Promise<Attachment>} */
export async function readAttachment(file, sees) {
  const { name, type } = file;
  if (!type.startsWith("image/") || type === "image/svg+xml") return { name, text: await readText(file) };
  if (!sees) throw new Error("this model does not read pictures");
  return { name, url: await readPicture(file) };
}

/** @param {Attachment} attachment @param {() => void} [remove] */
export function attachmentView(attachment, remove) {
  const { name } = attachment;
  const content = "url" in attachment ? h("img", { src: attachment.url, alt: name }) : h("span", {}, name);
  return h("li", {}, content, remove && button(`Remove ${name}`, remove, "close"));
}

/** @param {File} file */
async function readText(file) {
  if (file.size > MOST_TEXT_BYTES) throw new Error("a text file may have up to 1 MiB");
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0")) return text.replace(/\r\n?/g, "\n");
  } catch {
    // Refused below, like any other binary file.
  }
  throw new Error("it is not text in UTF-8 or UTF-16");
}

/** @param {File} file @returns {Promise<string>} */
async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("this browser cannot read the picture");
  });
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && file.size <= MOST_UNCHANGED_BYTES && SENT_AS_THEY_ARE.includes(file.type))
    return dataUrl(file);
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = h("canvas", { width, height });
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  Object.assign(pen, { fillStyle: "white", imageSmoothingQuality: "high" }); // JPEG has no transparency
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}

/** @param {File} file @returns {Promise<string>} */
const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
