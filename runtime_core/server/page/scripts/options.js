// The options, which are stored as they were typed, and the chosen model.

import { $, element, write } from "./dom.js";
import { emit, on } from "./events.js";
import { notify } from "./notices.js";
import { isUnsaved, save } from "./saving.js";
import { recordOf, transact } from "./storage.js";
import { count } from "./wording.js";

const optionsForm = $("options").querySelector("form");
const numberFields = [...optionsForm.querySelectorAll("input")];
const optionFields = [...optionsForm.querySelectorAll("[name]")];

export let options = {};

export function setOption(name, value) {
  options[name] = value;
  save("options", () => transact("readwrite", (store) => store.set("options", recordOf(options))));
}

export async function loadOptions() {
  const { data, problem } = await transact("readonly", (store) => store.read("options")).catch(() => ({}));
  if (problem)
    notify("options", `The record of your options ${problem}, so the defaults hold. Changing an option replaces it.`);
  if (!data || isUnsaved("options")) return;
  options = data;
  for (const field of optionFields) field.value = options[field.name] ?? "";
  emit("options loaded");
}
on("stored elsewhere", (keys) => keys.includes("options") && loadOptions());

// Returns undefined for an empty field, and NaN for a wrong one. A browser's own number field drops what it dislikes,
// which turns 0,7 into 7.
function numberIn(field) {
  const text = field.value.normalize("NFKC").trim();
  if (!text) return undefined;
  const form = "whole" in field.dataset ? /^\d+$/ : /^(\d+[.,]?\d*|[.,]\d+)$/;
  const number = form.test(text) ? Number(text.replace(",", ".")) : NaN;
  return number >= field.dataset.least && number <= field.dataset.most ? number : NaN;
}

function checkField(field) {
  const { least, most, whole } = field.dataset;
  const isWrong = Number.isNaN(numberIn(field));
  const hint =
    whole === undefined ? `a number from ${least} to ${most}` : `only digits, from ${least} to ${count(Number(most))}`;
  field.ariaInvalid = String(isWrong);
  write($(`${field.name}-hint`), isWrong ? `Use ${hint}.` : "");
  return !isWrong;
}

// If an option is wrong, this shows which, and returns false.
export function checkOptions() {
  const [wrong] = numberFields.filter((field) => !checkField(field));
  if (wrong && !$("options").open) $("options").showModal();
  wrong?.focus();
  return !wrong;
}

export function requestOptions() {
  const fields = Object.fromEntries(numberFields.map((field) => [field.name, numberIn(field)]));
  return options.thinking
    ? { ...fields, chat_template_kwargs: { enable_thinking: options.thinking === "On" } }
    : fields;
}

export function showDefaults(defaults = {}) {
  for (const field of numberFields) {
    const value = defaults[field.name] ?? -1;
    field.placeholder = value < 0 ? "Default" : `Default: ${Number(value.toPrecision(6))}`;
  }
}

export function openOptions() {
  $("options").showModal();
  checkOptions();
}

for (const field of numberFields) {
  Object.assign(field, { inputMode: "whole" in field.dataset ? "numeric" : "decimal", autocomplete: "off" });
  field.after(element("small", { id: `${field.name}-hint`, ariaLive: "polite" }));
}
showDefaults();
optionsForm.oninput = ({ target }) => {
  setOption(target.name, target.value);
  if (target.ariaInvalid === "true") checkField(target);
};
optionsForm.onsubmit = (event) => {
  event.preventDefault();
  if (checkOptions()) $("options").close();
};
$("options").onclose = () => $("show-options").focus(); // not the message box, where one more Enter would send
$("show-options").onclick = openOptions;
