// The controls that hold a draft. Nothing else reads them, and nothing but `write` changes what is typed.

import { $, field, fill, make, select } from "./dom.js";
import { EMPTY, newEdit } from "./draft.js";
import { blockOf } from "./text.js";

/** @import {Draft, EditDraft, Model, Turn} from "./types.js" */

const TEXTS = /** @type {const} */ ({
  prompt: "prompt",
  system: "system",
  message: "message",
  transcript: "transcript",
  newTokens: "new-tokens",
  temperature: "temperature",
  seed: "seed",
  topK: "top-k",
});
const SWITCHES = /** @type {const} */ ({ chat: "as-chat", thinking: "thinking", words: "words" });
const CHAT_TOKENS = "64";

export class Form {
  /** The parts of the draft that have no fixed control. Their rows write to them as they change. */
  #own = structuredClone(EMPTY);
  /** @type {string[]} */
  #sites = [];

  /** @param {() => void} changed @param {() => number | undefined} selectedPosition */
  constructor(changed, selectedPosition) {
    this.changed = changed;
    this.selectedPosition = selectedPosition;
    $("inputs").addEventListener("input", () => {
      this.#showKind();
      changed();
    });
    $("as-chat").addEventListener("change", () => {
      if (field("new-tokens").value === EMPTY.newTokens) field("new-tokens").value = CHAT_TOKENS;
    });
    $("form").addEventListener("keydown", (event) => {
      const sends = event.ctrlKey || event.metaKey || (event.target === $("message") && !event.shiftKey);
      if (event.key !== "Enter" || !sends || event.isComposing) return;
      event.preventDefault();
      $("run").click();
    });
    $("settings").addEventListener("invalid", () => $("settings").setAttribute("open", ""), true);
    $("edit-add").addEventListener("click", () => {
      this.#own.edits.push(newEdit(this.#sites));
      this.#rowsChanged();
      $("edits").lastElementChild?.querySelector("input")?.focus();
    });
    // On a slow connection the controls are on the page, and may be typed in, before this script is.
    const early = Object.entries(this.read()).filter(([, value]) => value !== "");
    this.write({ ...EMPTY, ...Object.fromEntries(early) });
  }

  /** @param {Model} model */
  setModel(model) {
    this.#sites = model.sites;
    $("token-field").hidden = !model.needsToken;
    $("thinking-field").hidden = !model.thinks;
    $("no-chat").hidden = model.chats;
    field("as-chat").disabled = !model.chats;
  }

  /** @returns {Draft} */
  read() {
    const texts = Object.entries(TEXTS).map(([key, id]) => [key, field(id).value]);
    const switches = Object.entries(SWITCHES).map(([key, id]) => [key, field(id).checked]);
    return { ...structuredClone(this.#own), ...Object.fromEntries([...texts, ...switches]) };
  }

  /**
   * Only the controls of the fields that are given are touched.
   * @param {Partial<Draft>} changes
   */
  write(changes) {
    /** @type {Record<string, unknown>} */
    const given = changes;
    Object.assign(this.#own, structuredClone(changes));
    for (const [key, id] of Object.entries(TEXTS)) if (key in given) field(id).value = String(given[key]);
    for (const [key, id] of Object.entries(SWITCHES)) if (key in given) field(id).checked = Boolean(given[key]);
    field("as-prompt").checked = !field("as-chat").checked;
    if (changes.turns) this.#drawTurns();
    if (changes.edits) this.#drawEdits();
    this.#showKind();
  }

  #showKind() {
    const chat = field("as-chat").checked;
    $("prompt").hidden = chat;
    $("chat").hidden = $("paste").hidden = !chat;
    $("space-hint").hidden = chat || !field("prompt").value.endsWith(" ") || document.activeElement === $("prompt");
    $("run").textContent = chat ? "Send" : "Run";
  }

  #rowsChanged() {
    this.#drawTurns();
    this.#drawEdits();
    this.changed();
  }

  /**
   * @param {string} label
   * @param {unknown[]} list
   * @param {number} index
   * @param {string} next Takes the focus.
   */
  #remover(label, list, index, next) {
    const click = () => {
      list.splice(index, 1);
      this.#rowsChanged();
      $(next).focus();
    };
    return make("button.remove", { type: "button", "aria-label": label, click }, "×");
  }

  #drawTurns() {
    fill($("turns"), ...this.#own.turns.map((turn, index) => this.#turnRow(turn, index)));
  }

  /**
   * A message that is more than text, such as a tool call, is shown whole and can't be changed.
   * @param {Turn} turn
   * @param {number} index
   */
  #turnRow(turn, index) {
    const { role, ...rest } = turn.message;
    const plain = typeof rest.content === "string" && Object.keys(rest).length === 1;
    const roles = select(`Role of message ${index + 1}`, [...new Set(["user", "assistant", "system", role])], role);
    const text = make(
      "textarea",
      { rows: 1, "aria-label": `Message ${index + 1}`, readonly: !plain },
      plain ? String(rest.content) : JSON.stringify(rest),
    );
    const row = make(
      "div.turn",
      { "data-role": role },
      roles,
      this.#remover(`Remove message ${index + 1}`, this.#own.turns, index, "message"),
      text,
    );
    row.addEventListener("input", ({ target }) => {
      turn.message[target === roles ? "role" : "content"] = /** @type {HTMLInputElement} */ (target).value;
      turn.answer = false;
      row.dataset.role = turn.message.role;
    });
    return row;
  }

  #drawEdits() {
    fill($("edits"), ...this.#own.edits.map((edit, index) => this.#editRow(edit, index)));
    $("edit-apply").hidden = !this.#own.edits.length;
  }

  /** @param {EditDraft} edit @param {number} index */
  #editRow(edit, index) {
    /** @param {keyof EditDraft} key @param {HTMLElement} control */
    const bound = (key, control) => {
      const input = /** @type {HTMLInputElement} */ (control);
      input.name = key;
      input.value = edit[key];
      input.addEventListener("input", () => Object.assign(edit, { [key]: input.value }));
      return input;
    };
    /** @param {keyof EditDraft} key @param {string} label */
    const token = (key, label) =>
      bound(key, make("input", { "aria-label": label, placeholder: "token", required: true, autocapitalize: "off" }));
    const kind = bound("kind", select("Kind of edit", ["steer", "ablate", "swap"], edit.kind));
    const other = token("other", "Token to swap it with");
    const strength = bound("strength", make("input", { type: "number", step: "any", required: true }));
    const positions = bound(
      "positions",
      make("input", { placeholder: "all but 0", pattern: String.raw`[\d,\s\-]*`, title: "Such as 3,5-8" }),
    );
    const strengthLabel = make("label", {}, "Strength ", strength);
    const showKind = () => {
      other.hidden = other.disabled = edit.kind !== "swap";
      strengthLabel.hidden = strength.disabled = edit.kind === "ablate";
    };
    kind.addEventListener("input", () => {
      if (["0.1", "1"].includes(edit.strength)) strength.value = edit.strength = edit.kind === "swap" ? "1" : "0.1";
      showKind();
    });
    const addSelected = () => {
      positions.value = edit.positions = [edit.positions.trim(), this.selectedPosition() ?? ""]
        .filter((part) => part !== "")
        .join(",");
      this.changed();
    };
    showKind();
    const [first, last] = [
      bound("first", select("First block", this.#sites, edit.first, blockOf)),
      bound("last", select("Last block", this.#sites, edit.last, blockOf)),
    ];
    return make(
      "div.edit",
      { role: "group", "aria-label": `Edit ${index + 1}` },
      kind,
      token("token", "Token to edit"),
      other,
      make("span", {}, "Blocks ", first, " to ", last),
      strengthLabel,
      make("label", {}, "Positions ", positions),
      make("button", { type: "button", click: addSelected }, "Add this row"),
      this.#remover(`Remove edit ${index + 1}`, this.#own.edits, index, "edit-add"),
    );
  }
}
