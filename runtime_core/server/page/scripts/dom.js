// Text from the model, the user or the server reaches the document only as text nodes.

export const $ = (id) => document.getElementById(id);

export function write(node, text) {
  if (node.textContent !== text) node.textContent = text; // or a screen reader says it again
}

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) made.append(child);
  return made;
}

export function button(label, onclick, properties = { className: "quiet" }) {
  return element("button", { type: "button", onclick, ...properties }, label);
}

export const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

let wasEnter = false; // the latest input
for (const kind of ["keydown", "pointerdown"])
  addEventListener(kind, (event) => (wasEnter = event.key === "Enter"), true);

// Enter on another control never leads into a box with a draft, which a second Enter would send. Typing gets there.
export function focusMessage() {
  if (isTouchScreen()) return; // it would bring up the keyboard
  const hasDraft = $("message").value.trim() || $("attached").firstChild;
  $(wasEnter && hasDraft ? "chat" : "message").focus();
}

// Whether a key asks to send what is typed. On a phone, Enter is the only way to start a line.
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && (event.ctrlKey || event.metaKey || !isTouchScreen());
}

// An input method's keys are its own: Enter picks a word, and Esc drops it. Safari marks the last only by its code.
addEventListener("keydown", (event) => (event.isComposing || event.keyCode === 229) && event.stopPropagation(), true);

// One gesture does one thing. Its first press may have put another control under the pointer, or moved the focus.
function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && swallow(event), true);
addEventListener(
  "keydown",
  (event) => event.repeat && event.key === "Enter" && !event.shiftKey && swallow(event),
  true,
);

// The tap that closes a drawer does not also press what lies beside it.
let closesDrawer = false;
addEventListener(
  "pointerdown",
  ({ target }) => (closesDrawer = document.querySelector(":popover-open")?.contains(target) === false),
);
addEventListener("click", (event) => closesDrawer && event.detail && swallow(event), true);
