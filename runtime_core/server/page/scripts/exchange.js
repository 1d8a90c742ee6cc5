// Chats as files: one as Markdown to read, or all as JSON to keep or to move to another browser.

import { RECORD_KINDS, newId } from "./chat.js";
import { findChat, inMemory } from "./chats.js";
import { $, element } from "./dom.js";
import { notify } from "./notices.js";
import { withFiles } from "./prompt.js";
import { saveAll } from "./saving.js";
import { VERSION, decode, recordOf, transact, whyNotStored } from "./storage.js";
import { counted } from "./wording.js";

const FORMAT = "runtime-core chats";
const MAX_IMPORT_MIB = 256;

function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function exportChat(id) {
  const chat = await findChat(id);
  if (!chat) return;
  const draft = chat.hasDraft ? [{ role: "draft", content: chat.draft, attachments: chat.attachments }] : [];
  const parts = [...chat.messages, ...draft].flatMap((message) => [
    `## ${{ user: "You", draft: "Draft" }[message.role] ?? message.model ?? "Model"}`,
    message.reasoning?.trim().replace(/^/gm, "> "),
    ...(message.attachments ?? []).map(({ name, url }) => url && `![${name.replace(/[[\]\\]/g, "\\$&")}](${url})`),
    withFiles(message),
  ]);
  const name = chat.name || "Draft";
  download(`${name}.md`, `${[`# ${name}`, ...parts].filter(Boolean).join("\n\n")}\n`, "text/markdown");
}

$("export-all").onclick = async () => {
  const stored = await transact("readonly", (store) => store.entries()).catch((error) =>
    notify("export", `${whyNotStored(error)}. The file has only the changes that are unsaved in this tab.`),
  );
  const records = Object.fromEntries(stored ?? []);
  delete records.options;
  for (const chat of inMemory) {
    const { id, name: title, updated, start, messages, attachments } = chat;
    const about = { title, updated, start, revision: newId() };
    if (chat.isUnsaved("chat"))
      Object.assign(records, { [`chat:${id}`]: recordOf(about), [`messages:${id}`]: recordOf(messages) });
    if (chat.isUnsaved("draft"))
      records[`draft:${id}`] = chat.hasDraft ? recordOf({ text: chat.draft, updated }) : undefined;
    if (chat.isUnsaved("attachments")) records[`attachments:${id}`] = recordOf(attachments);
  }
  download(
    "runtime-core-chats.json",
    JSON.stringify({ format: FORMAT, version: VERSION, records }),
    "application/json",
  );
};

// Never replaces a chat: one that differs from the stored one with its id is added beside it.
async function addRecords(records, store) {
  const ids = new Set(
    Object.keys(records)
      .map((key) => /^(?:chat|draft):(\w{1,40})$/.exec(key)?.[1])
      .filter(Boolean),
  );
  const totals = { added: 0, known: 0, unreadable: 0 };
  for (const id of ids) {
    const keys = RECORD_KINDS.map((kind) => `${kind}:${id}`);
    const given = keys.map((key) => records[key]);
    const stored = await Promise.all(keys.map(store.get));
    if (JSON.stringify(given) === JSON.stringify(stored)) totals.known++;
    else if (keys.some((key) => decode(key, records[key]).problem) || !given[0] !== !given[1]) totals.unreadable++;
    else {
      const freeId = stored.some(Boolean) ? newId() : id;
      RECORD_KINDS.forEach((kind, index) => store.set(`${kind}:${freeId}`, given[index]));
      totals.added++;
    }
  }
  return totals;
}

async function importFile(file) {
  if (file.size > MAX_IMPORT_MIB * 2 ** 20) return `${file.name} is over ${MAX_IMPORT_MIB} MiB.`;
  const { format, version, records } =
    (await file
      .text()
      .then(JSON.parse)
      .catch(() => null)) ?? {};
  if (format === FORMAT && version > VERSION) return `${file.name} was exported by a newer version.`;
  if (format !== FORMAT || !(records instanceof Object)) return `${file.name} is not a file from "Export all".`;
  try {
    const { added, known, unreadable } = await transact("readwrite", (store) => addRecords(records, store));
    const skipped = [known && `${known} already here`, unreadable && `${unreadable} damaged or too new`].filter(
      Boolean,
    );
    return `Imported ${counted(added, "chat")}.${skipped.length ? ` Left out: ${skipped.join(", ")}.` : ""}`;
  } catch (error) {
    return `${whyNotStored(error)}. Nothing was imported.`;
  }
}

$("import").onclick = () => $("import-file").click();
$("import-file").onchange = async ({ target }) => {
  const [file] = target.files;
  target.value = "";
  if (file) notify("import", await importFile(file));
  saveAll();
};
