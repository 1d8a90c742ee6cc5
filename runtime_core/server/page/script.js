// Text from the model, the user or the server reaches the document only as text nodes.

const $ = (id) => document.getElementById(id);
const BASE = location.origin + location.pathname.replace(/\/?$/, "/"); // a proxy may add a prefix
const POLL_MS = { busy: 1000, idle: 2500, patience: 15000 };

function write(element, text) {
  if (element.textContent !== text) element.textContent = text; // or a screen reader says it again
}

// The server

let key = "";

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(BASE + path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's errors are not JSON
  const { status } = response;
  if (status !== 401) throw new Refusal(body?.error?.message ?? `the server answered with status ${status}`, status);
  throw new Refusal(key ? "the server did not accept that API key" : "this server needs an API key", status);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (held + piece.value).split("\n");
    held = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
}

function explain(error) {
  const text = error instanceof Refusal ? error.message : "the server cannot be reached";
  return text.replace(/^(the|this|an?) /, (word) => word[0].toUpperCase() + word.slice(1)); // but no field's name
}

// The figures

const count = (number) => number.toLocaleString("en");
const counted = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
const share = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const size = (n) => (n < 2 ** 30 ? `${(n / 2 ** 20).toFixed(1)} MiB` : `${(n / 2 ** 30).toFixed(2)} GiB`);

function show(id, value = "–", note = "") {
  write($(id).querySelector(".value"), value);
  write($(id).querySelector(".note"), note);
}

const chosen = () => $("models").value || undefined; // on a server with several models

function showModels(states) {
  const names = Object.keys(states);
  const listed = Array.from($("models").options, (option) => option.value);
  if (names.length < 2 || (names.length === listed.length && names.every((name) => listed.includes(name)))) return;
  $("models").replaceChildren(...names.map((name) => new Option(name, name)));
  $("models").hidden = false;
}

function showStats({ model, models, device, ctx_size, resident_bytes, ...counters }) {
  const { kv, graph_cache: graphs, pool, requests, draft } = counters;
  showModels(models);
  document.title = `${model} · runtime-core`;
  write($("model"), model);
  write($("device"), device ? ` · ${device} · context ${count(ctx_size)}` : ` · ${models[model]}`);
  if (!device) for (const id of ["kv", "graphs", "pool", "requests", "draft"]) show(id);
  show("resident", size(resident_bytes));
  if (!kv) return; // the engine has been in a long step since the first poll
  show("kv", `${count(kv.used_blocks)} of ${count(kv.total_blocks)}`, `${count(kv.cached_blocks)} cached`);
  show("graphs", share(graphs.hits, graphs.hits + graphs.misses), counted(graphs.entries, "entry", "entries"));
  show("pool", size(pool.used_bytes), `${size(pool.reserved_bytes)} reserved`);
  show("requests", `${count(requests.running)} running`, `${count(requests.waiting)} waiting`);
  $("draft").hidden = !draft;
  if (draft) show("draft", share(draft.accepted, draft.drafted), `of ${counted(draft.drafted, "token")}`);
}

function showTimings({ cache_n, prompt_n, predicted_n, predicted_per_second }) {
  show("rate", predicted_n > 1 ? predicted_per_second.toFixed(1) : "–", "last answer");
  show("prefix", share(cache_n, cache_n + prompt_n), `${count(cache_n)} of ${counted(cache_n + prompt_n, "token")}`);
}

// Until the server's own figure comes with the last event, an event counts as a token.
function rateMeter() {
  let first, events = 0, shown = 0;
  return () => {
    const now = performance.now();
    first ??= now;
    if (events++ && now - Math.max(first, shown) > 250) {
      show("rate", `≈ ${((1000 * (events - 1)) / (now - first)).toFixed(1)}`, "this answer");
      shown = now;
    }
  };
}

function showState(error) {
  const locked = error?.status === 401;
  const unwell = error?.status ? (/loading/.test(error.message) ? "Loading" : "Unavailable") : "Unreachable";
  document.body.classList.toggle("ready", !error);
  write($("state"), !error ? "Ready" : locked ? "Locked" : unwell);
  write($("trouble"), error ? explain(error) : "");
  if ($("unlock").hidden !== locked) return;
  $("unlock").hidden = !locked;
  $(locked ? "key" : "message").focus();
}

let timer, polling = false, wanted = false;

// One at a time: a poll that is asked for during another follows it.
async function poll() {
  clearTimeout(timer);
  wanted = polling;
  if (polling || document.hidden) return;
  polling = true;
  let error;
  try {
    const query = chosen() ? `?${new URLSearchParams({ model: chosen() })}` : "";
    showStats(await (await call(`stats${query}`, { signal: AbortSignal.timeout(POLL_MS.patience) })).json());
  } catch (caught) {
    error = caught;
  }
  polling = false;
  if (wanted) return poll();
  showState(error);
  if (error?.status !== 401) timer = setTimeout(poll, answering ? POLL_MS.busy : POLL_MS.idle);
}

// The chat

let conversation = [];
let answering = null; // the AbortController of the answer under way

function setAnswering(controller) {
  answering = controller;
  if (document.activeElement === $(controller ? "send" : "stop")) $("message").focus(); // it is about to vanish
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

function addTurn(question) {
  const turn = $("turn").content.firstElementChild.cloneNode(true);
  write(turn.querySelector(".question"), question);
  $("chat").append(turn);
  $("chat").scrollTop = $("chat").scrollHeight;
  return turn;
}

// Follows the text as it grows, unless the reader has scrolled up.
function following(change) {
  const chat = $("chat");
  const atEnd = chat.scrollHeight - chat.scrollTop - chat.clientHeight < 40;
  change();
  if (atEnd) chat.scrollTop = chat.scrollHeight;
}

// Keeps the last line in view when the controls below it grow.
let chatHeight = 0;
new ResizeObserver(([{ target: chat }]) => {
  chat.scrollTop += Math.max(0, chatHeight - chat.clientHeight);
  chatHeight = chat.clientHeight;
}).observe($("chat"));

// Fills the turn, and returns how the answer ended.
async function stream(turn, messages, signal) {
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const temperature = $("temperature").value ? $("temperature").valueAsNumber : undefined;
  const body = JSON.stringify({ model: chosen(), messages: [...system, ...messages], temperature, stream: true });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const countToken = rateMeter();
  let outcome;
  poll();
  for await (const { choices: [{ delta, finish_reason }], timings } of eventsOf(response)) {
    following(() => {
      if (delta.content) turn.querySelector(".answer").append(delta.content);
      if (!delta.reasoning_content) return;
      turn.querySelector(".thinking").append(delta.reasoning_content);
      turn.querySelector("details").hidden = false;
    });
    if (delta.content || delta.reasoning_content) countToken();
    if (!finish_reason) continue;
    showTimings(timings);
    outcome = counted(timings.predicted_n, "token") + (finish_reason === "length" ? " · cut off at the limit" : "");
  }
  if (!outcome) throw new Refusal("the connection closed before the answer was finished");
  return outcome;
}

async function ask(question) {
  const messages = conversation; // New chat replaces it
  const asked = { role: "user", content: question };
  const turn = addTurn(question);
  const textOf = (part) => turn.querySelector(part).textContent;
  const controller = new AbortController();
  let outcome, kept = true;
  turn.ariaBusy = "true";
  write($("error"), "");
  write($("spoken"), "");
  setAnswering(controller);
  try {
    outcome = await stream(turn, [...messages, asked], controller.signal);
  } catch (error) {
    const stopped = controller.signal.aborted;
    kept = stopped && textOf(".answer") !== "";
    outcome = (stopped ? "Stopped" : "Failed") + (kept ? "" : " · left out of the conversation");
    if (!stopped && error.status !== 401) write($("error"), explain(error)); // the next poll asks for the key
  }
  turn.ariaBusy = "false";
  setAnswering(null);
  poll();
  if (messages !== conversation) return;
  following(() => write(turn.querySelector(".outcome"), outcome));
  if (kept) {
    const thinking = textOf(".thinking") || undefined;
    messages.push(asked, { role: "assistant", content: textOf(".answer"), reasoning_content: thinking });
    write($("spoken"), textOf(".answer")); // whole, since a screen reader would stutter through the stream
  } else {
    $("message").value = [question, $("message").value].filter(Boolean).join("\n\n");
    if (textOf(".answer") || textOf(".thinking")) turn.classList.add("left-out");
    else turn.remove();
  }
}

$("compose").onsubmit = (event) => {
  event.preventDefault();
  const question = $("message").value;
  if (answering || !question.trim()) return;
  $("message").value = "";
  ask(question);
};

$("message").onkeydown = (event) => {
  const composing = event.isComposing || event.keyCode === 229; // Safari ends the composition before this event
  if (event.key !== "Enter" || event.shiftKey || composing) return;
  event.preventDefault();
  $("compose").requestSubmit();
};

$("stop").onclick = (event) => event.detail < 2 && answering.abort(); // not a double click on Send, which lay here
$("temperature").oninvalid = () => ($("options").open = true); // or the browser cannot point at it

$("models").onchange = poll;

$("new").onclick = () => {
  answering?.abort();
  conversation = [];
  for (const id of ["chat", "error", "spoken"]) $(id).replaceChildren();
  $("message").focus();
};

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = String.fromCharCode(...new TextEncoder().encode($("key").value.trim())); // a header holds bytes
  $("key").value = "";
  poll();
};

for (const figure of document.querySelectorAll("dl > div")) {
  for (const className of ["value", "note"]) figure.append(Object.assign(document.createElement("dd"), { className }));
  show(figure.id);
}
$("message").focus(); // not by `autofocus`, which the browser may process after a poll has focused the key
document.onvisibilitychange = poll;
poll();
