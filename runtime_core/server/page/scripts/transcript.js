// The conversation that is shown. It follows a growing answer, unless the reader has scrolled up.

import { AnswerView } from "./answer-view.js";
import { current } from "./chats.js";
import { $, button, element, focusMessage } from "./dom.js";
import { on } from "./events.js";
import { QuestionView } from "./question-view.js";

const DRAW_MS = 100; // between drawings of a growing answer, since the browser often shares the cores with the model

const views = new Map(); // by message

const divider = element("p", { className: "divider" }, "The model no longer reads the turns above.");
divider.append(
  button("Include them", () => {
    focusMessage();
    Object.assign(current, { start: 0 }).changed();
  }),
);

function showTurns() {
  const { messages, start } = current;
  const shown = new Set(messages);
  for (const [message, view] of views) {
    if (shown.has(message)) continue;
    view.close();
    view.node.remove();
    views.delete(message);
  }
  for (const [index, message] of messages.entries()) {
    if (!views.has(message)) {
      // only the end of a chat ever changes
      views.set(message, new (message.role === "user" ? QuestionView : AnswerView)(current, message));
      $("turns").append(views.get(message).node);
    }
    views.get(message).update();
    views.get(message).node.classList.toggle("left-out", index < start);
  }
  const first = start > 0 && views.get(messages[start]);
  if (!first) divider.remove();
  else if (first.node.previousSibling !== divider) first.node.before(divider);
  $("welcome").hidden = messages.length > 0;
}

let drawnAt = 0;
let drawTimer = null;

function showGrowth() {
  const draw = () => {
    drawnAt = performance.now();
    drawTimer = null;
    views.get(current.messages.at(-1))?.update();
  };
  drawTimer ??= setTimeout(draw, drawnAt + DRAW_MS - performance.now());
}

let isFollowing = true;
let lastTop = 0;

function follow() {
  if (isFollowing) $("chat").scrollTop = $("chat").scrollHeight;
  lastTop = $("chat").scrollTop;
}

function toEnd() {
  isFollowing = true;
  $("to-end").hidden = true;
  follow();
}

$("chat").onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = $("chat");
  if (scrollHeight - scrollTop - clientHeight < 8) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
  $("to-end").hidden = isFollowing;
};
$("to-end").onclick = () => {
  focusMessage();
  toEnd();
};
const resizes = new ResizeObserver(follow);
for (const id of ["chat", "turns"]) resizes.observe($(id));

on("chat shown", showTurns);
on("chat shown", toEnd);
on("asked", toEnd);
on("chat changed", (chat) => chat === current && showTurns());
on("answer grew", (chat) => chat === current && showGrowth());
on("reached", showGrowth); // what an answer waits for may have changed
on("edit wanted", () => views.get(current.messages.findLast((message) => message.role === "user"))?.edit());
