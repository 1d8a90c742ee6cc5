// The list of chats.

import { current, deleteChat, listChats, openChat, renameChat, showChat } from "./chats.js";
import { $, button, element, focusMessage } from "./dom.js";
import { on } from "./events.js";
import { exportChat } from "./exchange.js";

let rows = new Map(); // by what each shows
const withTools = new Set(); // the ids of the chats whose tools are unfolded

function leaveSidebar() {
  if ($("sidebar").matches(":popover-open")) $("sidebar").hidePopover();
  focusMessage();
}

export function newChat() {
  if (current.messages.length || current.hasDraft) showChat();
  leaveSidebar();
}

function editTitle(row, { id, title }) {
  const field = element("input", { value: title, maxLength: 200, ariaLabel: "Title" });
  const opener = row.firstChild;
  function finish(text) {
    field.onblur = null;
    field.replaceWith(opener);
    if (text && text !== title) renameChat(id, text);
    else showList();
  }
  field.onblur = () => finish(field.value.trim());
  field.onkeydown = (event) => {
    if (!["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    finish(event.key === "Enter" && field.value.trim());
    opener.focus();
  };
  opener.replaceWith(field);
  field.focus();
  field.select();
}

function rowOf(entry) {
  const { id, title, canRename, isAnswering } = entry;
  const opener = button(title, () => openChat(id).then(leaveSidebar), { className: "opener", title, dir: "auto" });
  const tools = element("div", { className: "tools", hidden: !withTools.has(id) });
  const more = button("⋯", () => {
    if (!withTools.delete(id)) withTools.add(id);
    tools.hidden = !withTools.has(id);
    more.ariaExpanded = String(!tools.hidden);
  });
  Object.assign(more, { ariaLabel: `More for ${title}`, ariaExpanded: String(!tools.hidden) });
  const row = element("li", { className: isAnswering ? "answering" : "" }, opener, more, tools);
  if (canRename) tools.append(button("Rename", () => editTitle(row, entry)));
  tools.append(
    button("Export", () => exportChat(id)),
    button("Delete", () => deleteChat(id, title).then(leaveSidebar)),
  );
  if (id === current.id) opener.ariaCurrent = "true";
  row.dataset.id = id;
  return row;
}

// A row that is unchanged stays in the document, or it would lose the focus and a click that has begun.
async function showList() {
  const entries = await listChats();
  const list = $("chats");
  if (list.querySelector("input")) return;
  const focused = document.activeElement.closest("#chats li")?.dataset.id;
  const before = rows;
  rows = new Map();
  for (const entry of entries) {
    const key = JSON.stringify({ ...entry, updated: 0, isCurrent: entry.id === current.id });
    rows.set(key, before.get(key) ?? rowOf(entry));
  }
  for (const [key, row] of before) if (!rows.has(key)) row.remove();
  let next = list.firstChild;
  for (const row of rows.values()) {
    if (row === next) next = next.nextSibling;
    else list.insertBefore(row, next);
    if (row.dataset.id === focused && !row.contains(document.activeElement)) row.firstChild.focus();
  }
  const title = entries.find((entry) => entry.id === current.id && entry.canRename)?.title;
  document.title = title ? `${title} · runtime-core` : "runtime-core";
}

for (const name of ["chat shown", "saved", "stored elsewhere"]) on(name, showList);
$("new").onclick = newChat;
