// The controls of a chat. They show the conversation and pass on what is typed, and keep nothing themselves.

import { $, field, keepingTheEnd, make, redraw, select } from "./dom.js";
import { stringifyExactly } from "./json.js";

/** @import {Conversation} from "./conversation.js" */
/** @import {Chat, Turn} from "./types.js" */

const BOXES = /** @type {const} */ (["system", "message"]);

/** @param {Conversation} conversation */
export function connectChat(conversation) {
  // On a slow connection the boxes are on the page, and may be typed in, before this script is.
  const early = BOXES.map((box) => field(box).value);
  for (const [index, box] of BOXES.entries()) {
    conversation.type(box, early[index]);
    $(box).addEventListener("input", () => conversation.type(box, field(box).value));
  }
}

/** @param {Conversation} conversation */
export function drawChat(conversation) {
  const chat = conversation.current;
  // Writing a box's value moves its caret, and would break off a character that is being composed.
  for (const box of BOXES) if (field(box).value !== chat[box]) field(box).value = chat[box];
  const { top, bottom } = $("message").getBoundingClientRect();
  const chatting = document.activeElement?.matches("#message, #run") && top > 0 && bottom <= innerHeight;
  redraw($("turns"), [chat.turns], () => chat.turns.map((turn, index) => turnRow(conversation, turn, index)));
  $("incoming").hidden = chat.incoming === null;
  keepingTheEnd($("incoming"), () => redraw($("incoming"), [chat.incoming], () => [chat.incoming || "…"]));
  $("extras").textContent = describeExtras(chat);
  // A growing chat must not push the message's box off the screen.
  if (chatting) $("message").scrollIntoView({ block: "nearest" });
}

/** @param {Chat} chat */
function describeExtras({ extras: { tools, chat_template_kwargs } }) {
  const count = Array.isArray(tools) ? tools.length : 0;
  const settings = Object.keys(Object(chat_template_kwargs));
  const parts = [
    count && `${count} ${count > 1 ? "tools" : "tool"}`,
    settings.length && `template settings (${settings.join(", ")})`,
  ].filter(Boolean);
  return parts.length ? `Sent with the transcript's ${parts.join(" and ")}.` : "";
}

/**
 * Who wrote a turn, and whether it is whole.
 * @param {Turn} turn
 */
function noteOf({ answer, prefill, partial }) {
  if (!answer) return "";
  const author = prefill ? "continued by the model" : "by the model";
  return partial ? `${author}, ${partial === "failed" ? "cut off" : "stopped"}` : author;
}

/**
 * A message that is more than text, such as a tool call, is shown whole and can't be changed.
 * @param {Conversation} conversation
 * @param {Turn} turn
 * @param {number} index
 */
function turnRow(conversation, turn, index) {
  const { role, ...rest } = turn.message;
  const plain = typeof rest.content === "string" && Object.keys(rest).length === 1;
  const roles = select(`Role of message ${index + 1}`, [...new Set(["user", "assistant", "system", role])], role);
  const note = make(turn.partial ? "span.note.partial" : "span.note.muted", {}, noteOf(turn));
  const click = () => {
    conversation.remove(index);
    $("message").focus();
  };
  const remover = make("button.remove", { type: "button", "aria-label": `Remove message ${index + 1}`, click }, "×");
  const text = make(
    "textarea",
    { rows: 1, "aria-label": `Message ${index + 1}`, "data-key": `turn-${index}`, readonly: !plain },
    plain ? String(rest.content) : stringifyExactly(rest),
  );
  const row = make("div.turn", { "data-role": role }, roles, note, remover, text);
  row.addEventListener("input", ({ target }) => {
    const { value } = /** @type {HTMLInputElement} */ (target);
    conversation.change(index, target === roles ? { role: value } : { content: value });
    if (target === roles) row.dataset.role = value;
    note.replaceChildren();
  });
  return row;
}
