// Messages above the message box. Each stays until it is dismissed, or replaced by one on the same topic.

import { $, button, element, focusMessage } from "./dom.js";

const notices = new Map();

export function dismiss(topic) {
  if (notices.get(topic)?.contains(document.activeElement)) focusMessage();
  notices.get(topic)?.remove();
  notices.delete(topic);
}

// `actions` has a function for each button's label.
export function notify(topic, text, actions = {}) {
  if (notices.get(topic)?.firstChild.textContent === text && !Object.keys(actions).length) return;
  dismiss(topic);
  const closing = (action) => () => {
    dismiss(topic);
    action?.();
  };
  const buttons = Object.entries(actions).map(([label, action]) => button(label, closing(action), {}));
  const close = button("×", closing(), { className: "quiet", ariaLabel: "Dismiss" });
  notices.set(topic, element("div", { className: "notice" }, element("p", {}, text), ...buttons, close));
  $("notices").append(notices.get(topic));
  $("notices").scrollTop = $("notices").scrollHeight;
}
