// Starts the page. The server joins these modules into one, so no two may declare the same name at the top level.

import { current, openAddressed } from "./chats.js";
import "./composer.js";
import { poll } from "./connection.js";
import { $, focusMessage } from "./dom.js";
import "./figures.js";
import { loadOptions } from "./options.js";
import { newChat } from "./sidebar.js";
import "./transcript.js";

addEventListener("keydown", (event) => {
  if (event.defaultPrevented || $("options").open) return;
  if (event.key === "Escape" && !document.querySelector(":popover-open")) current.answering?.abort();
  if (event.key?.toLowerCase() === "o" && event.shiftKey && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    newChat();
  }
});

await Promise.all([loadOptions(), openAddressed()]);
$("message").disabled = false; // only now, or the stored draft would replace what was typed
focusMessage();
poll();
