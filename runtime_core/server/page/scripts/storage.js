// Records in the browser's IndexedDB, each with the version of its format. docs/chat-page.md describes them.

import { emit } from "./events.js";

export const VERSION = 1;

const isText = (value) => typeof value === "string";
const isListOf = (check) => (value) => Array.isArray(value) && value.every(check);
const isAbsentOr = (check) => (value) => value === undefined || check(value);
const isPicture = (url) => isText(url) && /^data:image\/\w+;base64,/.test(url) && !/[^\w+/=:;,]/.test(url);
const isAttachment = (file) => isText(file?.name) && ("url" in file ? isPicture(file.url) : isText(file.text));
const isMessage = (message) =>
  ["user", "assistant"].includes(message?.role) &&
  isText(message.content) &&
  [message.reasoning, message.model, message.end, message.error].every(isAbsentOr(isText)) &&
  isAbsentOr(isListOf(isAttachment))(message.attachments) &&
  Object.values(message.timings ?? {}).every(Number.isFinite);
const isCount = (value) => Number.isInteger(value) && value >= 0;

// By the part of a record's key before the colon.
const SHAPES = {
  chat: (data) => isText(data?.title) && isText(data.revision) && [data.updated, data.start].every(isCount),
  messages: isListOf(isMessage),
  draft: (data) => isText(data?.text) && isCount(data.updated),
  attachments: isListOf(isAttachment),
  options: (data) => data instanceof Object && Object.values(data).every(isText),
};

export const recordOf = (data) => ({ version: VERSION, data });

// Returns { data }, or { problem } for a record that this page cannot read, or {} if there is no record.
export function decode(key, record) {
  if (record === undefined) return {};
  if (record?.version > VERSION) return { problem: "was saved by a newer version" };
  return record?.version === VERSION && SHAPES[key.split(":")[0]](record.data)
    ? { data: record.data }
    : { problem: "is damaged" };
}

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

async function openDatabase() {
  const request = indexedDB.open("runtime-core", 1);
  request.onupgradeneeded = () => request.result.createObjectStore("records");
  const opened = await resultOf(request);
  opened.onversionchange = () => opened.close(); // for a newer page in another tab
  return opened;
}

const otherTabs = new BroadcastChannel("runtime-core");
otherTabs.onmessage = ({ data: keys }) => emit("stored elsewhere", keys);

// Runs `work` as one transaction, which takes effect wholly or not at all. `work` may await only its own reads.
export async function transact(mode, work) {
  const transaction = (await (database ??= openDatabase())).transaction("records", mode);
  const store = transaction.objectStore("records");
  const ended = new Promise((resolve) => (transaction.oncomplete = transaction.onabort = resolve));
  const changed = [];
  let result;
  try {
    result = await work({
      get: (key) => resultOf(store.get(key)),
      read: async (key) => decode(key, await resultOf(store.get(key))),
      async entries(prefix = "") {
        const range = IDBKeyRange.bound(prefix, `${prefix}\uffff`);
        const [keys, records] = await Promise.all([resultOf(store.getAllKeys(range)), resultOf(store.getAll(range))]);
        return keys.map((key, index) => [key, records[index]]);
      },
      set(key, record) {
        changed.push(key);
        if (record === undefined) store.delete(key);
        else store.put(record, key);
      },
    });
  } catch (error) {
    if (!transaction.error) transaction.abort();
    throw error;
  }
  if ((await ended).type === "abort") throw transaction.error;
  if (changed.length) otherTabs.postMessage(changed);
  return result;
}

export function whyNotStored(error) {
  if (error?.name === "QuotaExceededError") return "The browser's storage is full. Delete some chats to make room";
  if (["VersionError", "InvalidStateError"].includes(error?.name))
    return "The browser's storage is closed, or belongs to a newer version";
  return "The browser does not let this page store anything";
}
