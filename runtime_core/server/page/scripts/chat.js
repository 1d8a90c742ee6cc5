// A conversation with its unsent draft, and how it is written to storage.

import { emit } from "./events.js";
import { notify } from "./notices.js";
import { isUnsaved, save } from "./saving.js";
import { recordOf, transact } from "./storage.js";
import { titleFrom } from "./wording.js";

export const RECORD_KINDS = ["chat", "messages", "draft", "attachments"];

// Not `randomUUID`, which needs HTTPS.
export const newId = () => Array.from(crypto.getRandomValues(new Uint32Array(2)), (part) => part.toString(36)).join("");

export class Chat {
  title = "";
  updated = Date.now();
  revision = ""; // of the stored messages that these began from
  start = 0; // the first message that the model is sent
  messages = [];
  draft = "";
  attachments = []; // of the draft
  wasDeleted = false; // by another tab
  answering = null; // the AbortController of the answer under way
  answered = null; // a promise of its end

  constructor(id = newId()) {
    this.id = id;
  }

  get name() {
    const first = this.messages[0];
    return this.title || titleFrom(first?.content || first?.attachments?.[0]?.name || "");
  }

  get hasDraft() {
    return this.draft !== "" || this.attachments.length > 0;
  }

  isUnsaved(kind) {
    return isUnsaved(`${kind}:${this.id}`);
  }

  // Takes the stored state, except where this tab has a newer one. Returns why it cannot be read, if so.
  async load() {
    const { id } = this;
    const parts = await transact("readonly", (store) =>
      Promise.all(RECORD_KINDS.map((kind) => store.read(`${kind}:${id}`))),
    );
    if (id !== this.id) return; // it has become a copy meanwhile
    const [about, messages, draft, attachments] = parts.map((part) => part.data);
    const problem = parts.find((part) => part.problem)?.problem ?? (!about !== !messages && "is damaged");
    if (problem) return problem;
    if (about && !this.answering && !this.isUnsaved("chat")) {
      this.title = about.title;
      const { updated, revision, start } = about;
      if (revision !== this.revision)
        Object.assign(this, { updated, revision, start, messages: this.#keepingSame(messages) });
    }
    if (!this.isUnsaved("draft")) this.draft = draft?.text ?? "";
    if (!this.isUnsaved("attachments")) this.attachments = attachments ?? [];
    this.wasDeleted = !about && this.revision !== "";
  }

  // Call this after any change to the messages.
  changed() {
    this.updated = Date.now();
    emit("chat changed", this);
    return this.save();
  }

  save() {
    return save(`chat:${this.id}`, async () => (await this.#write()) || this.#becomeCopy());
  }

  setDraft(text, attachments = this.attachments) {
    const put = (kind, dataOf) =>
      save(`${kind}:${this.id}`, () =>
        transact("readwrite", (store) => store.set(`${kind}:${this.id}`, dataOf() ? recordOf(dataOf()) : undefined)),
      );
    if (attachments !== this.attachments) put("attachments", () => this.attachments.length && this.attachments);
    Object.assign(this, { draft: text, attachments });
    put("draft", () => this.hasDraft && { text: this.draft, updated: Date.now() });
  }

  // The first messages that are unchanged stay the same objects, so that they are not drawn again.
  #keepingSame(messages) {
    const changed = messages.findIndex(
      (message, index) => JSON.stringify(message) !== JSON.stringify(this.messages[index]),
    );
    const same = changed < 0 ? messages.length : changed;
    return [...this.messages.slice(0, same), ...messages.slice(same)];
  }

  // Returns false if the stored messages are no longer those that this tab began from.
  async #write() {
    const revision = newId();
    const written = await transact("readwrite", async (store) => {
      const { data, problem } = await store.read(`chat:${this.id}`);
      if (problem || (data && data.revision !== this.revision)) return false;
      this.title = data?.title ?? this.name; // another tab may have renamed it
      store.set(`chat:${this.id}`, recordOf({ title: this.title, updated: this.updated, start: this.start, revision }));
      store.set(`messages:${this.id}`, recordOf(this.messages));
      return true;
    });
    if (written) this.revision = revision;
    return written;
  }

  #becomeCopy() {
    Object.assign(this, { id: newId(), title: `${this.name} (copy)`, revision: "" });
    this.save();
    this.setDraft(this.draft, [...this.attachments]);
    notify("copy", "Another tab changed this chat too. Both versions are kept, and this one is now a copy.");
    emit("chat moved", this);
  }
}
