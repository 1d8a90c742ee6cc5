// Shows a text as Markdown while it grows. New text appears at once, and is formatted when the server has parsed it.

import { fetchJson } from "./api.js";
import { element } from "./dom.js";
import { on } from "./events.js";
import { nodeFrom } from "./nodes.js";
import { sentence } from "./wording.js";

const REST_MS = { least: 300, most: 3000, perBusyMs: 40 }; // between requests for a growing text
const MARKUP = /[\n*_`~|\\<>&#)\]]/;

const unformatted = new Set(); // views that wait for the server, the newest last
let isFormatting = false;

// One request at a time, and none while the server is away: the next good poll starts this again.
async function formatWaiting() {
  if (isFormatting) return;
  isFormatting = true;
  for (let view; (view = [...unformatted].pop());) {
    unformatted.delete(view);
    try {
      await view.format();
    } catch {
      unformatted.add(view);
      break;
    }
  }
  isFormatting = false;
}
on("reached", formatWaiting);

export class MarkdownView {
  #root;
  #text = "";
  #isGrowing = false;
  #isExact = true; // whether it shows the parse of its whole text, and not one that was put together from parts
  #settled = { blocks: 0, length: 0 }; // what more text cannot change
  #formatted = 0; // the length of the text that has been formatted
  #rest = element("span", { className: "plain" }); // what follows that
  #notBefore = 0;
  #timer = null;
  #isRefused = false;

  constructor(root) {
    this.#root = root;
    root.append(this.#rest);
  }

  // The text only ever grows.
  show(text, isGrowing) {
    if (text === this.#text && isGrowing === this.#isGrowing) return;
    if (text !== this.#text) {
      this.#rest.append(text.slice(this.#text.length));
      this.#isExact = false;
    }
    this.#text = text;
    this.#isGrowing = isGrowing;
    this.#schedule();
  }

  close() {
    clearTimeout(this.#timer);
    unformatted.delete(this);
    this.#isExact = true;
  }

  async format() {
    if (this.#isExact || this.#isRefused) return;
    const text = this.#text;
    const from = this.#isGrowing ? this.#settled : { blocks: 0, length: 0 };
    const began = performance.now();
    try {
      const parsed = await fetchJson("page/markdown", { text: text.slice(from.length) });
      this.#replace(from, text, parsed);
    } catch (failure) {
      if (![400, 413, 500].includes(failure.status)) throw failure;
      this.#isRefused = true;
      const why = failure.status === 500 ? sentence(failure.message) : "This text is too large or too deep to format.";
      this.#root.append(element("p", { className: "faint" }, why));
    }
    const rest = Math.max(REST_MS.least, REST_MS.perBusyMs * (performance.now() - began));
    this.#notBefore = performance.now() + Math.min(REST_MS.most, rest);
    this.#schedule();
  }

  #schedule() {
    if (this.#isExact || this.#isRefused) return;
    const request = () => {
      this.#timer = null;
      if (this.#isGrowing && document.hidden) return;
      unformatted.add(this);
      formatWaiting();
    };
    if (!this.#isGrowing) {
      clearTimeout(this.#timer);
      request();
    } else if (this.#mayLookDifferent()) {
      this.#timer ??= setTimeout(request, this.#notBefore - performance.now());
    }
  }

  // More words in a paragraph need no parser, and code is coloured line by line.
  #mayLookDifferent() {
    const added = this.#text.slice(this.#formatted);
    if (this.#rest.parentNode === this.#root) return added.trim() !== "";
    if (this.#rest.closest("pre")) return /[\n`]/.test(added);
    // A line's start tells what it is: "12" may become "12. Next".
    const lineWasShort = this.#formatted - this.#text.lastIndexOf("\n", this.#formatted) < 6;
    return MARKUP.test(added) || (lineWasShort && added !== "");
  }

  #replace(from, text, { blocks, settled_blocks, settled_lines }) {
    this.#rest.remove();
    while (this.#root.children.length > from.blocks) this.#root.lastChild.remove();
    for (const block of blocks) {
      const node = nodeFrom(block);
      node.dir ||= "auto";
      this.#root.append(node);
    }
    const lineBreak = /\r\n?|\n/g;
    lineBreak.lastIndex = from.length;
    for (let line = 0; line < settled_lines; line++) lineBreak.exec(text);
    this.#settled = { blocks: from.blocks + settled_blocks, length: lineBreak.lastIndex };
    this.#isExact = from.length === 0 && text === this.#text;
    this.#placeRest(text);
  }

  // Puts the unformatted text where it is likely to end up.
  #placeRest(text) {
    const last = this.#root.lastElementChild;
    const leaf =
      last && [last, ...last.querySelectorAll("*")].findLast((node) => node.matches("p, li, pre, h3, h4, h5, h6"));
    const space = /\s*$/.exec(text.slice(-200))[0]; // which the parser drops, except in code
    const inCode = leaf?.matches("pre") && !/(```|~~~)\s*$/.test(text.slice(-200));
    const goesOn = leaf && !leaf.matches("pre") && !space.includes("\n");
    const dropped = inCode ? (text.endsWith("\n") ? "\n" : "") : goesOn ? space : "";
    this.#formatted = text.length;
    this.#rest.textContent = (this.#isGrowing ? dropped : "") + this.#text.slice(text.length);
    (inCode || goesOn ? leaf : this.#root).append(this.#rest);
  }
}
