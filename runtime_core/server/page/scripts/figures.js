// The live figures: the chat's come from its latest answer, and the server's from /stats.

import { tokensOf, underWay } from "./answers.js";
import { current } from "./chats.js";
import { contextSize } from "./connection.js";
import { $, element, write } from "./dom.js";
import { on } from "./events.js";
import { count, counted, share, size } from "./wording.js";

const REFRESH_MS = 500; // of a growing answer's figures

function showFigure(id, value = "–", note = "") {
  write($(id).querySelector(".value"), value);
  write($(id).querySelector(".note"), note);
}

let earlier = null; // the previous poll's stats, to tell what is happening now

function showServerFigures(stats) {
  const { kv, graph_cache: graphs, pool, requests, draft } = stats;
  const before = earlier?.model === stats.model ? earlier : {};
  earlier = stats;
  showFigure("resident", size(stats.resident_bytes));
  if (requests) showFigure("requests", `${count(requests.running)} running`, `${count(requests.waiting)} waiting`);
  if (kv)
    showFigure("kv", `${count(kv.used_blocks)} of ${count(kv.total_blocks)}`, `${count(kv.cached_blocks)} cached`);
  // A model that is not loaded has no counters, and one that has been in a long step since its load has only some.
  for (const id of kv ? (graphs ? [] : ["graphs", "pool", "draft"]) : ["requests", "kv", "graphs", "pool", "draft"])
    showFigure(id);
  if (!graphs) return;
  showFigure("pool", size(pool.used_bytes), `${size(pool.reserved_bytes)} reserved`);

  const grew = (group, name) => stats[group][name] > before[group]?.[name];
  const caching = grew("graph_cache", "compiles") ? " · compiling" : grew("graph_cache", "hits") ? " · reusing" : "";
  showFigure(
    "graphs",
    share(graphs.hits, graphs.hits + graphs.misses),
    `${counted(graphs.entries, "graph")} kept${caching}`,
  );
  if (!draft) return showFigure("draft", "No draft", "--draft adds one");
  const drafting = grew("draft", "drafted")
    ? " · guessing"
    : requests.running && grew("steps", "count")
      ? " · resting"
      : "";
  showFigure("draft", share(draft.accepted, draft.drafted), `of ${counted(draft.drafted, "token")}${drafting}`);
}

// Returns { rate, used, cached, prompt, isLive, isEstimate } of the latest answer that has any.
function chatFigures() {
  for (const message of current.messages.slice(current.start).reverse()) {
    const { progress, tokens, firstAt, lastAt } = underWay.get(message) ?? {};
    if (progress) {
      const rate = lastAt > firstAt ? (1000 * (tokens - 1)) / (lastAt - firstAt) : 0;
      return {
        rate,
        used: progress.total + tokens,
        cached: progress.cache,
        prompt: progress.total,
        isLive: true,
        isEstimate: true,
      };
    }
    if (message.end === "full" && !message.timings) return { used: contextSize }; // its prompt was refused
    if (message.timings) {
      const { predicted_per_second: rate, cache_n: cached = 0, prompt_n = 0 } = message.timings;
      const isEstimate = message !== current.messages.at(-1); // the later ones were not counted
      return { rate, used: tokensOf(message.timings), cached, prompt: cached + prompt_n, isEstimate };
    }
  }
  return { used: 0, isEstimate: current.messages.length > 0 };
}

let shownAt = 0;

function showChatFigures() {
  shownAt = performance.now();
  const { rate, used, cached, prompt, isLive, isEstimate } = chatFigures();
  const about = isEstimate ? "≈ " : "";
  if (rate) showFigure("rate", (isLive ? "≈ " : "") + rate.toFixed(1), isLive ? "this answer" : "latest answer");
  else showFigure("rate");
  if (prompt) showFigure("prefix", share(cached, prompt), `${count(cached)} of ${counted(prompt, "token")}`);
  else showFigure("prefix");

  const isKnown = contextSize > 0 && (used > 0 || !isEstimate);
  const left = Math.max(0, contextSize - used);
  if (isKnown) showFigure("context", about + count(left), `of ${counted(contextSize, "token")}`);
  else showFigure("context");
  write($("room"), isKnown && used ? `${about}${counted(left, "token")} left` : "");
  $("room").classList.toggle("low", left < contextSize / 10);
}

for (const summary of $("figures").querySelectorAll("summary")) {
  summary.append(element("span", { className: "value" }, "–"), element("span", { className: "note" }));
}
on("reached", showServerFigures);
for (const name of ["reached", "chat shown", "chat changed"]) on(name, showChatFigures);
on("answer grew", (_, message) => {
  if (!underWay.get(message).tokens || performance.now() - shownAt > REFRESH_MS) showChatFigures();
});
