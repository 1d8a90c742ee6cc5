// Reads pictures and text files for a message. An attachment is { name, url } or { name, text }.

import { button, element } from "./dom.js";

const MAX_PICTURE_MIB = 32;
const MAX_TEXT_MIB = 1;
const LONGEST_SIDE = 2048; // pixels; every turn sends the picture again
const KEPT_TYPES = ["image/png", "image/jpeg", "image/webp"];

function refuseOver(file, mebibytes) {
  if (file.size > mebibytes * 2 ** 20) throw new Error(`it is over ${mebibytes} MiB`);
}

async function readPicture(file) {
  refuseOver(file, MAX_PICTURE_MIB);
  const bitmap = await createImageBitmap(file).catch(() => null); // turned as its EXIF data says
  if (!bitmap) throw new Error("this browser cannot read the picture. Save it as JPEG or PNG");
  const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
  if (scale === 1 && KEPT_TYPES.includes(file.type) && file.size < 2 ** 21) {
    return new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve(reader.result);
      reader.onerror = () => reject(reader.error);
      reader.readAsDataURL(file);
    });
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(scale * side)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

async function readText(file) {
  refuseOver(file, MAX_TEXT_MIB);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  try {
    const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
    if (!text.includes("\0") && !/^(%PDF-|\{\\rtf)/.test(text)) return text.replace(/\r\n?/g, "\n");
  } catch {}
  throw new Error("it is neither a picture nor plain text in UTF-8. Save it as one of those");
}

// Throws an Error that says why, if the file cannot be attached.
export async function readAttachment(file, model) {
  const { name, type } = file;
  if (!type.startsWith("image/") || type === "image/svg+xml") return { name, text: await readText(file) };
  if (model?.sees_images === false) throw new Error(`${model.name} cannot see pictures`);
  return { name, url: await readPicture(file) };
}

// Fills a list. With `remove`, each entry has a button that calls it.
export function showAttachments(list, attachments, remove) {
  const entry = (file) => {
    const face = file.url ? element("img", { src: file.url, alt: file.name }) : element("span", {}, file.name);
    const close = remove && button("×", () => remove(file), { className: "quiet", ariaLabel: `Remove ${file.name}` });
    return element("li", { title: file.name }, face, close);
  };
  list.replaceChildren(...attachments.map(entry));
}
