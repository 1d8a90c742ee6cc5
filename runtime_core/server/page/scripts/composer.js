// The message box, with its attachments and its buttons.

import { ask, mayAnswer } from "./answers.js";
import { readAttachment, showAttachments } from "./attachments.js";
import { current } from "./chats.js";
import { $, focusMessage, isSendKey } from "./dom.js";
import { emit, on } from "./events.js";
import { chosenModel } from "./models.js";
import { dismiss, notify } from "./notices.js";

const MAX_ATTACHMENTS = 16;

let filesBeingRead = 0;

function showDraft() {
  if ($("message").value !== current.draft) $("message").value = current.draft;
  showAttachments($("attached"), current.attachments, (removed) => {
    current.setDraft(
      current.draft,
      current.attachments.filter((file) => file !== removed),
    );
    showDraft();
    focusMessage();
  });
}

// Stop has a place of its own, so that a click which comes just after the answer's end does not land on Send.
function showButtons() {
  const isAnswering = Boolean(current.answering);
  if (!isAnswering && document.activeElement === $("stop")) focusMessage(); // it is about to vanish
  $("stop").hidden = !isAnswering;
  $("send").disabled = isAnswering || filesBeingRead > 0;
}

async function attach(files) {
  const chat = current;
  const refusals = [];
  filesBeingRead++;
  showButtons();
  for (const file of files) {
    try {
      if (chat.attachments.length >= MAX_ATTACHMENTS)
        throw new Error(`a message takes ${MAX_ATTACHMENTS} files at most`);
      const attachment = await readAttachment(file, chosenModel());
      chat.setDraft(chat.draft, [...chat.attachments, attachment]);
    } catch (error) {
      refusals.push(`${file.name} was not attached: ${error.message}.`);
    }
  }
  filesBeingRead--;
  if (refusals.length) notify("attach", refusals.join("\n"));
  else dismiss("attach");
  showButtons();
  showDraft();
}

$("compose").onsubmit = (event) => {
  event.preventDefault();
  const { draft: content, attachments } = current;
  if (!(content.trim() || attachments.length) || filesBeingRead || !mayAnswer(current)) return;
  ask(current, current.messages.length, { role: "user", content, attachments });
  current.setDraft("", []);
  dismiss("attach");
  showDraft();
  focusMessage();
  emit("asked");
};

$("message").oninput = () => current.setDraft($("message").value);
$("message").onkeydown = (event) => {
  if (event.key === "ArrowUp" && !current.hasDraft && current.messages.length) emit("edit wanted");
  else if (isSendKey(event)) $("compose").requestSubmit();
  else return;
  event.preventDefault();
};
$("message").onpaste = (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || types.includes("text/rtf")) return; // office programs add a picture of the text that was copied
  event.preventDefault();
  attach([...files]);
};

$("stop").onclick = () => current.answering?.abort();
$("chat").onkeydown = ({ target, key, ctrlKey, metaKey, altKey }) => {
  if (target === $("chat") && /^\S$/u.test(key) && !(ctrlKey || metaKey || altKey)) $("message").focus();
};
$("attach").onclick = () => $("files").click();
$("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

on("chat shown", showDraft);
on("draft changed", showDraft);
on("chat shown", showButtons);
on("chat changed", showButtons);
