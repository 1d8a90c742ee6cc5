// All the chats: which one is shown, and listing, renaming and deleting them. The address names the one that is shown.

import { Chat, RECORD_KINDS } from "./chat.js";
import { emit, on } from "./events.js";
import { dismiss, notify } from "./notices.js";
import { forgetSave, hasUnsaved, save, saveAll } from "./saving.js";
import { decode, recordOf, transact, whyNotStored } from "./storage.js";
import { titleFrom } from "./wording.js";

export let current = new Chat();
export const inMemory = new Set([current]); // the one that is shown, and those that are answering or unsaved

const held = (id) => [...inMemory].find((chat) => chat.id === id);
const isBusy = (chat) => chat.answering || RECORD_KINDS.some((kind) => chat.isUnsaved(kind));

export function showChat(chat = new Chat()) {
  current = chat;
  for (const other of inMemory) if (!isBusy(other)) inMemory.delete(other);
  inMemory.add(chat);
  history.replaceState(null, "", `#${chat.id}`);
  for (const topic of ["undo", "deleted elsewhere", "same answer"]) dismiss(topic);
  emit("chat shown");
}

export async function findChat(id) {
  const chat = held(id) ?? new Chat(id);
  const problem = await chat.load().then(
    (found) => found && `${found}. It is left as it is, and "Export all" includes it`,
    (error) => !held(id) && `cannot be read. ${whyNotStored(error)}`,
  );
  if (!problem) return chat;
  notify("unreadable", `That chat ${problem}.`);
}

export async function openChat(id) {
  const chat = await findChat(id);
  if (!chat) return;
  dismiss("unreadable");
  showChat(chat);
}

// Returns { id, title, updated, canRename, isAnswering } for each chat, the latest first, even if it has only a draft.
export async function listChats() {
  const both = (store) => Promise.all([store.entries("draft:"), store.entries("chat:")]);
  const stored = await transact("readonly", both).catch(() => []); // the first write reports why
  const listed = new Map();
  const draftTitle = (text) => `Draft: ${titleFrom(text) || "attachments"}`;
  for (const [key, record] of stored.flat()) {
    const { data, problem } = decode(key, record);
    const title = problem ? `A chat that ${problem}` : (data.title ?? draftTitle(data.text));
    const id = key.slice(key.indexOf(":") + 1);
    listed.set(id, { id, title, updated: data?.updated ?? 0, canRename: data?.title !== undefined });
  }
  for (const chat of inMemory) {
    if (!isBusy(chat) || !(chat.messages.length || chat.hasDraft)) continue;
    const about = { title: chat.name || draftTitle(chat.draft), updated: chat.updated };
    listed.set(chat.id, { id: chat.id, ...about, ...listed.get(chat.id), isAnswering: Boolean(chat.answering) });
  }
  return [...listed.values()].sort((one, other) => other.updated - one.updated);
}

export function renameChat(id, title) {
  if (held(id)) held(id).title = title;
  return save(`title:${id}`, () =>
    transact("readwrite", async (store) => {
      const { data } = await store.read(`chat:${id}`);
      if (data) store.set(`chat:${id}`, recordOf({ ...data, title }));
    }),
  );
}

// The records leave the storage at once, so that they make room. Undo writes them back from memory.
export async function deleteChat(id, title) {
  const chat = held(id);
  const wasShown = chat === current;
  chat?.answering?.abort();
  await chat?.answered;
  await saveAll();
  const wasUnsaved = chat && isBusy(chat);
  const keys = RECORD_KINDS.map((kind) => `${kind}:${id}`);
  let records = [];
  try {
    records = await transact("readwrite", async (store) => {
      const found = await Promise.all(keys.map(store.get));
      for (const key of keys) store.set(key, undefined);
      return found;
    });
  } catch (error) {
    if (!wasUnsaved) return notify("storage", `${whyNotStored(error)}. The chat was not deleted.`);
  }
  for (const key of keys) forgetSave(key);
  inMemory.delete(chat);
  if (wasShown) showChat();
  saveAll(); // there may be room now

  async function restore(store) {
    if (await store.get(keys[0])) return; // another tab has gone on with it
    records.forEach((record, index) => record && store.set(keys[index], record));
  }
  async function undo() {
    try {
      if (wasUnsaved) {
        inMemory.add(chat);
        if (chat.messages.length) chat.save();
        chat.setDraft(chat.draft, [...chat.attachments]);
      } else await transact("readwrite", restore);
    } catch (error) {
      return notify(`deleted ${id}`, `${whyNotStored(error)}. "${title}" is not back yet.`, { Undo: undo });
    }
    saveAll();
    if (wasShown) openChat(id);
  }
  notify(`deleted ${id}`, `Deleted "${title}".`, { Undo: undo });
}

on("stored elsewhere", async (keys) => {
  const chat = current;
  if (!keys.some((key) => key.endsWith(`:${chat.id}`)) || !(await findChat(chat.id)) || chat !== current) return;
  if (keys.includes(`messages:${chat.id}`)) dismiss("undo"); // it would undo the other tab's work too
  if (chat.wasDeleted)
    notify("deleted elsewhere", "Another tab deleted this chat. If you go on with it, it is saved again.");
  else dismiss("deleted elsewhere");
  emit("chat changed", chat);
  emit("draft changed");
});

on("chat moved", (chat) => chat === current && history.replaceState(null, "", `#${chat.id}`));

export async function openAddressed() {
  const id = location.hash.slice(1);
  if (id === "") showChat();
  else showChat((/^\w{1,40}$/.test(id) && (await findChat(id))) || current);
}
addEventListener("hashchange", openAddressed);

addEventListener("beforeunload", (event) => {
  const answering = [...inMemory].filter((chat) => chat.answering);
  for (const chat of answering) chat.save();
  if (answering.length || hasUnsaved()) event.preventDefault();
});
