// Polls the server, shows whether it can be used, and asks for its API key.

import { fetchJson, useKey } from "./api.js";
import { inMemory } from "./chats.js";
import { $, focusMessage, write } from "./dom.js";
import { emit, on } from "./events.js";
import { chosenModel, forgetModels, refreshModels, whyNoChat } from "./models.js";
import { sentence } from "./wording.js";

const POLL_MS = { busy: 1000, idle: 2500 };
const NOT_LOADED = { unloaded: "a message loads it", loading: "loading the model", failed: "its last load failed" };

export let contextSize = 0; // of the chosen model; 0 until it is loaded
export let modelState = "";

let pollTimer;
let isPolling = false;
let isPollWanted = false;
let wasFailing = false;

async function fetchStats() {
  const statsOf = (model) => fetchJson(model ? `stats?${new URLSearchParams({ model })}` : "stats");
  const stats = await statsOf(chosenModel()?.base).catch((failure) => {
    if (failure.status !== 404) throw failure;
    forgetModels(); // the server was started again with others
    return statsOf();
  });
  await refreshModels(stats.models);
  return stats.model === chosenModel().base ? stats : statsOf(chosenModel().base);
}

function showState(failure) {
  const locked = failure?.status === 401;
  const unwell = failure?.isOutage ? "Unreachable" : /loading/.test(failure?.message) ? "Loading" : "Unavailable";
  document.body.classList.toggle("ready", !failure);
  write($("state"), !failure ? "Ready" : locked ? "Locked" : unwell);
  write($("trouble"), failure ? sentence(failure.message) : whyNoChat());
  if ($("unlock").hidden !== locked) return;
  $("unlock").hidden = !locked;
  if (locked) $("key").focus();
  else focusMessage();
}

// One at a time: a poll that is asked for during another follows it.
export async function poll() {
  clearTimeout(pollTimer);
  isPollWanted = isPolling;
  if (isPolling || document.hidden) return;
  isPolling = true;
  let failure;
  const stats = await fetchStats().catch((caught) => void (failure = caught));
  isPolling = false;
  if (stats) {
    contextSize = stats.ctx_size ?? 0;
    modelState = stats.models[stats.model];
    write($("device"), ` · ${stats.device ?? NOT_LOADED[modelState]}`);
    emit("reached", stats);
    if (wasFailing) emit("recovered");
  } else {
    forgetModels();
  }
  wasFailing = Boolean(failure);
  if (isPollWanted) return poll();
  showState(failure);
  const isAnswering = [...inMemory].some((chat) => chat.answering);
  if (failure?.status !== 401) pollTimer = setTimeout(poll, isAnswering ? POLL_MS.busy : POLL_MS.idle);
}

on("poll wanted", poll);
document.addEventListener("visibilitychange", poll);

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  useKey($("key").value);
  $("key").value = "";
  poll();
};
