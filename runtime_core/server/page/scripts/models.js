// The menu of models and adapters. Those that cannot chat are listed, and cannot be chosen.

import { fetchJson } from "./api.js";
import { $, element, write } from "./dom.js";
import { emit, on } from "./events.js";
import { options, setOption, showDefaults } from "./options.js";

const CANNOT_CHAT = { embed: "an embedding model", rerank: "a reranker" };

let models = [];
let knownStates = ""; // for which `models` was fetched

export function chosenModel() {
  const able = models.filter((model) => model.task === "generate");
  return able.find((model) => model.name === options.model) ?? able[0] ?? models[0];
}

export function whyNoChat() {
  const model = chosenModel();
  const kind = CANNOT_CHAT[model?.task];
  const route = model?.task === "embed" ? "/v1/embeddings" : "/v1/rerank";
  return kind ? `${model.name} is ${kind}, which cannot chat. Its route is ${route}.` : "";
}

// The list changes only when a model loads or unloads, or the server restarts.
export async function refreshModels(states) {
  if (JSON.stringify(states) === knownStates) return;
  models = await fetchJson("page/models");
  knownStates = JSON.stringify(states);
  showModels();
}

export function forgetModels() {
  knownStates = "";
}

function labelOf({ name, base, task }) {
  return name + (task in CANNOT_CHAT ? ` (${CANNOT_CHAT[task]})` : name === base ? "" : ` (adapter of ${base})`);
}

function showModels() {
  const chosen = chosenModel();
  if (!chosen) return;
  const entry = (model) =>
    element("option", { value: model.name, disabled: model.task in CANNOT_CHAT }, labelOf(model));
  $("models").replaceChildren(...models.map(entry));
  $("models").value = chosen.name;
  $("models").hidden = models.length < 2;
  $("model").classList.toggle("unseen", models.length > 1);
  write($("model"), chosen.name);
  showDefaults(chosen.defaults);
}

on("options loaded", showModels);
$("models").onchange = () => {
  setOption("model", $("models").value);
  showModels();
  emit("poll wanted");
};
