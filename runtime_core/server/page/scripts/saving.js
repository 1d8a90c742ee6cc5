// Writes changes to storage in order. A write that fails is reported, and tried again with the next one.

import { emit } from "./events.js";
import { dismiss, notify } from "./notices.js";
import { whyNotStored } from "./storage.js";

const unsaved = new Map(); // functions that each write a thing as it then is
let saving = null;

export const isUnsaved = (key) => unsaved.has(key);
export const hasUnsaved = () => unsaved.size > 0;
export const forgetSave = (key) => unsaved.delete(key);

export function save(key, store) {
  unsaved.set(key, () => store()); // a new function, by which `writeAll` sees that it was asked for again
  return saveAll();
}

export const saveAll = () => (saving ??= writeAll());

async function writeAll() {
  await null; // so that `saving` is set before this can end
  const tried = new Set();
  let trouble;
  for (let next; (next = [...unsaved].find(([, store]) => !tried.has(store)));) {
    const [key, store] = next;
    tried.add(store);
    try {
      await store();
      if (unsaved.get(key) === store) unsaved.delete(key);
    } catch (error) {
      trouble = whyNotStored(error);
    }
  }
  saving = null;
  if (trouble)
    notify("storage", `${trouble}. Your latest changes are only in this tab, so export them before you close it.`);
  else dismiss("storage");
  emit("saved");
}
