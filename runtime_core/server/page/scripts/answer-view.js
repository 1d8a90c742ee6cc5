// An answer: its thinking and text, the wait before them, how it ended, and what can be done next.

import { ask, mayAnswer, resume, underWay } from "./answers.js";
import { Chat } from "./chat.js";
import { showChat } from "./chats.js";
import { copyButton } from "./clipboard.js";
import { modelState } from "./connection.js";
import { $, button, focusMessage, write } from "./dom.js";
import { emit } from "./events.js";
import { MarkdownView } from "./markdown.js";
import { laterStart } from "./prompt.js";
import { count, counted } from "./wording.js";

// An answer with no end was cut by a reload, or is being written in another tab.
const ENDINGS = new Map([
  ["done", ""],
  ["stopped", "Stopped"],
  ["limit", "Cut off at the limit"],
  ["full", "Cut off"],
  ["failed", "Failed"],
  ["interrupted", "Interrupted"],
]);

function outcomeOf({ end, content, reasoning, timings, model }) {
  const {
    predicted_n: tokens,
    predicted_per_second: rate,
    draft_n: drafted,
    draft_n_accepted: accepted = 0,
  } = timings ?? {};
  const isEmpty = !content && !reasoning;
  return [
    isEmpty && !["done", "stopped"].includes(end) ? "Not answered" : (ENDINGS.get(end) ?? "Unfinished"),
    tokens && counted(tokens, "token"),
    tokens > 1 && rate && `${rate.toFixed(1)} a second`,
    drafted && `${count(accepted)} from the draft`,
    !isEmpty && !$("models").hidden && model,
  ]
    .filter(Boolean)
    .join(" · ");
}

function waitingText(progress) {
  if (!progress) return modelState === "loaded" ? "Waiting for its turn" : "Loading the model";
  const { total, cache, processed, time_ms } = progress;
  const seconds = processed > cache ? Math.round(((total - processed) * time_ms) / (processed - cache) / 1000) : 0;
  const left = seconds > 1 ? `, about ${seconds} s left` : "";
  return `Reading the prompt: ${count(processed)} of ${counted(total, "token")}${left}`;
}

export class AnswerView {
  node = $("answer").content.firstElementChild.cloneNode(true);
  #chat;
  #message;
  #markdown = new MarkdownView(this.#part(".answer"));
  #thought = 0; // the characters of thinking that are shown
  #offered = ""; // the state for which the buttons were made

  constructor(chat, message) {
    this.#chat = chat;
    this.#message = message;
  }

  update() {
    const { content, reasoning = "" } = this.#message;
    const live = underWay.get(this.#message);
    this.node.ariaBusy = String(Boolean(live));
    this.#markdown.show(content, Boolean(live));
    if (reasoning.length > this.#thought) this.#part(".thinking").append(reasoning.slice(this.#thought));
    this.#thought = reasoning.length;
    this.#part("details").hidden = !reasoning;
    write(this.#part("summary"), live && !content ? `Thinking… ${counted(live.tokens, "token")}` : "Thinking");
    this.#showWaiting(live);
    write(this.#part(".outcome"), live ? "" : outcomeOf(this.#message));
    this.#offer();
  }

  close() {
    this.#markdown.close();
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  #showWaiting(live) {
    const isWaiting = Boolean(live) && !live.tokens;
    this.#part(".waiting").hidden = !isWaiting;
    if (!isWaiting) return;
    write(this.#part(".waiting span"), waitingText(live.progress));
    Object.assign(this.#part("progress"), { max: live.progress?.total ?? 1, value: live.progress?.processed ?? 0 });
  }

  #offer() {
    const chat = this.#chat;
    const { end, error, content } = this.#message;
    const isLast = chat.messages.at(-1) === this.#message;
    const state = [end, error, isLast, !chat.answering, chat.start].join();
    if (state === this.#offered) return;
    this.#offered = state;

    const isOpen = isLast && !chat.answering && end !== "done";
    const regenerate = () => ask(chat, chat.messages.indexOf(this.#message));
    const actions = [
      content && !underWay.has(this.#message) && copyButton(() => this.#message.content),
      !chat.answering && (content || !isOpen) && this.#asking("Regenerate", regenerate, { className: "quiet" }),
      isOpen && end !== "full" && this.#asking(content ? "Continue" : "Retry", () => resume(chat)),
    ];
    this.#part(".actions").replaceChildren(...actions.filter(Boolean));

    const [advice, ...remedies] = isOpen && end === "full" ? this.#whenFull() : [isOpen ? (error ?? "") : ""];
    this.#part(".advice").hidden = !advice;
    this.#part(".advice").classList.toggle("error", end === "failed");
    write(this.#part(".advice p"), advice);
    this.#part(".advice span").replaceChildren(...remedies);
  }

  // Returns advice, and the buttons that follow it.
  #whenFull() {
    const chat = this.#chat;
    const { content, reasoning, error } = this.#message;
    const unanswered = !content && chat.messages.at(-2);
    const startAnew = button(
      "New chat",
      () => {
        const next = new Chat();
        if (unanswered) next.setDraft(unanswered.content, unanswered.attachments ?? []);
        else if (chat.hasDraft) next.setDraft(chat.draft, [...chat.attachments]);
        showChat(next);
        focusMessage();
      },
      {},
    );
    // For when the model or its context has been changed since.
    const retry = this.#asking(content ? "Continue" : "Retry", () => resume(chat), { className: "quiet" });
    if (laterStart(chat)) {
      const drop = this.#asking("Drop early turns", () => resume(chat, true));
      return [
        "The context is full. The model can go on without the early turns, which stay on this page.",
        drop,
        startAnew,
        retry,
      ];
    }
    const larger = "start the server with a larger --ctx-size";
    if (content || reasoning)
      return [`This one turn has filled the context. Start a new chat, or ${larger}.`, startAnew, retry];
    const cause = error ? ` ${error.split(";")[0]}.` : "";
    const edit = button("Edit message", () => emit("edit wanted"), {});
    return [`This message is too long by itself.${cause} Shorten it or the system message, or ${larger}.`, edit, retry];
  }

  #asking(label, action, properties = {}) {
    return button(
      label,
      () => {
        if (!mayAnswer(this.#chat)) return;
        focusMessage(); // the button is about to vanish
        action();
        emit("asked");
      },
      properties,
    );
  }
}
