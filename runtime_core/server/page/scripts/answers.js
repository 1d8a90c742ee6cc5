// Asks the server for answers: a first one, another, or the rest of one.

import { Failure, fetchEvents } from "./api.js";
import { current, inMemory } from "./chats.js";
import { contextSize, poll } from "./connection.js";
import { $, write } from "./dom.js";
import { emit, on } from "./events.js";
import { chosenModel } from "./models.js";
import { dismiss, notify } from "./notices.js";
import { checkOptions, openOptions, options, requestOptions } from "./options.js";
import { laterStart, messagesOf } from "./prompt.js";
import { sentence } from "./wording.js";

const MAX_ANSWERING = 3; // a browser opens six connections to a server, and polls and formatting need some
const SAVE_MS = 2000;

// For a message that is being written: { progress, tokens, firstAt, lastAt }. An event counts as a token.
export const underWay = new WeakMap();
const failedInPassing = new WeakSet(); // messages whose error was the server's state, and ends with it

export const tokensOf = ({ cache_n = 0, prompt_n = 0, predicted_n = 0 }) => cache_n + prompt_n + predicted_n;

// If no answer can be asked for now, this shows why.
export function mayAnswer(chat) {
  if (chat.answering) return false;
  if ([...inMemory].filter((other) => other.answering).length < MAX_ANSWERING) return checkOptions();
  notify("busy", `${MAX_ANSWERING} other chats are being answered. Stop one, or wait for it.`);
  return false;
}

// Keeps the first `kept` messages, adds the question if there is one, and has the model answer. What that replaces can
// be brought back.
export async function ask(chat, kept, question) {
  const before = { messages: chat.messages, start: chat.start };
  const replaced = chat.messages.slice(kept);
  const message = { role: "assistant", content: "" };
  chat.messages = [...chat.messages.slice(0, kept), ...(question ? [question] : []), message];
  if (chat.start >= chat.messages.length - 1) chat.start = 0;
  for (const topic of ["undo", "same answer", "busy", "deleted elsewhere"]) dismiss(topic);

  async function undo() {
    chat.answering?.abort();
    await chat.answered;
    Object.assign(chat, before).changed();
  }
  if (replaced.some((each) => each.content || each.attachments?.length)) {
    notify("undo", replaced.length > 1 ? `Replaced ${replaced.length} messages.` : "Replaced the answer.", {
      Undo: undo,
    });
  }
  await answer(chat, message);
  const isGreedy = (requestOptions().temperature ?? chosenModel()?.defaults?.temperature) === 0;
  if (!question && isGreedy && message.content && message.content === replaced[0]?.content && chat === current) {
    if (replaced.length === 1) dismiss("undo");
    notify("same answer", "At temperature 0, the model gives the same answer each time.", { Options: openOptions });
  }
}

// Goes on with the last answer, or begins it again if it has no text.
// With `makeRoom`, early turns are left out until it fits.
export function resume(chat, makeRoom = false) {
  if (!chat.messages.at(-1).content)
    chat.messages = [...chat.messages.slice(0, -1), { role: "assistant", content: "" }];
  if (makeRoom) chat.start = laterStart(chat);
  return answer(chat, chat.messages.at(-1), makeRoom);
}

function answer(chat, message, makeRoom = false) {
  chat.answering = new AbortController();
  return (chat.answered = fill(chat, message, makeRoom));
}

async function fill(chat, message, makeRoom) {
  for (const name of ["end", "error", "timings"]) delete message[name];
  message.model = chosenModel()?.name;
  underWay.set(message, { progress: null, tokens: 0 });
  write($("spoken"), "");
  chat.changed();
  while (!message.end) {
    try {
      await stream(chat, message);
    } catch (failure) {
      const isTooLong = failure.code === "context_length_exceeded";
      if (isTooLong && makeRoom && laterStart(chat)) chat.start = laterStart(chat);
      else if (chat.answering.signal.aborted) message.end = "stopped";
      else if (failure.isOutage) message.end = "interrupted";
      else Object.assign(message, { end: isTooLong ? "full" : "failed", error: sentence(failure.message) });
      if (failure.status === 503) failedInPassing.add(message);
    }
  }
  underWay.delete(message);
  chat.answering = null;
  if (chat === current) write($("spoken"), message.content); // whole, or a screen reader would stutter
  chat.changed();
  poll();
}

async function stream(chat, message) {
  const body = {
    model: message.model,
    messages: messagesOf(chat, options.system ?? ""),
    ...requestOptions(),
    continue_final_message: message.content !== "" || undefined,
    stream: true,
    return_progress: true,
  };
  const live = underWay.get(message);
  let savedAt = performance.now();
  poll();
  for await (const events of fetchEvents("v1/chat/completions", body, chat.answering.signal)) {
    if (!live.progress && events[0]?.prompt_progress) poll(); // it has left the queue
    for (const event of events) takeEvent(message, live, event, body.max_tokens);
    emit("answer grew", chat, message);
    if (performance.now() - savedAt < SAVE_MS) continue;
    savedAt = performance.now();
    chat.save();
  }
  if (!message.end) throw new Failure("the connection closed before the answer was finished");
}

function takeEvent(message, live, { choices: [{ delta, finish_reason }], model, prompt_progress, timings }, most) {
  message.model = model;
  live.progress = prompt_progress ?? live.progress;
  if (delta.content) message.content += delta.content;
  if (delta.reasoning_content) message.reasoning = (message.reasoning ?? "") + delta.reasoning_content;
  if (delta.content || delta.reasoning_content) {
    live.tokens++;
    live.lastAt = performance.now();
    live.firstAt ??= live.lastAt;
  }
  if (!finish_reason) return;
  const limit = most ?? chosenModel()?.defaults?.max_tokens;
  const isFull = contextSize ? tokensOf(timings) >= contextSize : timings.predicted_n !== limit;
  Object.assign(message, { timings, end: finish_reason !== "length" ? "done" : isFull ? "full" : "limit" });
}

on("recovered", () => {
  for (const chat of inMemory) {
    const message = chat.messages.at(-1);
    if (!failedInPassing.delete(message) || message.end !== "failed") continue;
    delete message.error;
    message.end = "interrupted";
    chat.changed();
  }
});
