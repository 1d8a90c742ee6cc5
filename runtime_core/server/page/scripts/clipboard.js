import { button, element, write } from "./dom.js";

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // That exists only on HTTPS and localhost, and a phone often reaches the server by its address.
  const focused = document.activeElement;
  const field = document.body.appendChild(element("textarea", { className: "unseen", value: text, readOnly: true }));
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  focused.focus();
  if (!copied) throw new Error("the browser refused to copy");
}

export function copyButton(textOf) {
  return button("Copy", async ({ target }) => {
    write(
      target,
      await copy(textOf()).then(
        () => "Copied",
        () => "Not allowed",
      ),
    );
    setTimeout(() => write(target, "Copy"), 1500);
  });
}
