// A message of the user's, which can be edited and sent again.

import { ask, mayAnswer } from "./answers.js";
import { showAttachments } from "./attachments.js";
import { copyButton } from "./clipboard.js";
import { $, button, element, focusMessage, isSendKey, write } from "./dom.js";
import { emit } from "./events.js";

// An edit is not stored until it is sent.
addEventListener("beforeunload", (event) => $("turns").querySelector("form") && event.preventDefault());

export class QuestionView {
  node = $("question").content.firstElementChild.cloneNode(true);
  #chat;
  #message;
  #editButton = button("Edit", () => this.edit());

  constructor(chat, message) {
    this.#chat = chat;
    this.#message = message;
    write(this.node.querySelector(".question"), message.content);
    showAttachments(this.node.querySelector(".attachments"), message.attachments ?? []);
    this.node.querySelector(".actions").append(
      copyButton(() => message.content),
      this.#editButton,
    );
  }

  update() {
    this.#editButton.disabled = Boolean(this.#chat.answering);
  }

  close() {}

  edit() {
    if (this.#chat.answering || this.node.querySelector("form")) return;
    let attachments = this.#message.attachments ?? [];
    const list = element("ul", { className: "attachments" });
    const showKept = (removed) =>
      showAttachments(list, (attachments = attachments.filter((file) => file !== removed)), showKept);
    const field = element("textarea", { value: this.#message.content, dir: "auto", ariaLabel: "Edited message" });
    const cancel = () => {
      form.remove();
      this.#editButton.focus();
    };
    const send = element("button", { className: "primary" }, "Send again");
    const form = element("form", {}, list, field, element("div", {}, button("Cancel", cancel), send));
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!(field.value.trim() || attachments.length) || !mayAnswer(this.#chat)) return;
      form.remove();
      ask(this.#chat, this.#chat.messages.indexOf(this.#message), { role: "user", content: field.value, attachments });
      focusMessage();
      emit("asked");
    };
    field.onkeydown = (event) => {
      if (event.key === "Escape") cancel();
      else if (isSendKey(event)) form.requestSubmit();
      else return;
      event.preventDefault();
    };
    showKept();
    this.node.append(form);
    field.focus();
    field.setSelectionRange(field.value.length, field.value.length);
  }
}
