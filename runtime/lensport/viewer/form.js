// The controls that hold a draft. Nothing else reads them, and nothing but `write` changes what is typed.

import { connectChat, drawChat } from "./chat.js";
import { Conversation } from "./conversation.js";
import { $, field, fill, make, select, showText } from "./dom.js";
import { EMPTY, newEdit, usualStrength } from "./draft.js";
import { blockOf } from "./text.js";

/** @import {Draft, EditDraft, Model, Transcript} from "./types.js" */

const TEXTS = /** @type {const} */ ({
  prompt: "prompt",
  transcript: "transcript",
  newTokens: "new-tokens",
  temperature: "temperature",
  seed: "seed",
  topK: "top-k",
});
const SWITCHES = /** @type {const} */ ({ chat: "as-chat", thinking: "thinking", words: "words" });
const CHAT_TOKENS = "64";

export class Form {
  /** Called whenever the draft has changed. */
  changed = () => {};
  /**
   * Their rows write to them as they are typed in.
   * @type {EditDraft[]}
   */
  #edits = [];
  /** @type {string[]} */
  #sites = [];
  /**
   * A flagged conversation's tokens, which its text might not split into again. They stand until the text is changed.
   * @type {{text: string, tokenIds: number[]} | undefined}
   */
  #exact;

  /** @param {() => number | undefined} selectedPosition */
  constructor(selectedPosition) {
    this.selectedPosition = selectedPosition;
    /** @type {Conversation} */
    this.conversation = new Conversation(() => {
      drawChat(this.conversation);
      this.changed();
    });
    connectChat(this.conversation);
    $("inputs").addEventListener("input", () => {
      this.#showKind();
      this.changed();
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
      this.write({ edits: [...this.#edits, newEdit(this.#sites)] });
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
    field("edit-add").disabled = false;
    // An example that was chosen before the server answered has no blocks yet.
    this.write({
      edits: this.#edits.map(({ first, last, ...rest }) =>
        newEdit(model.sites, first ? { ...rest, first, last } : rest),
      ),
    });
  }

  /** If not, the browser points at the first control that is wrong. */
  valid() {
    return ["form", "edit-form"].every((id) => /** @type {HTMLFormElement} */ ($(id)).reportValidity());
  }

  /** @returns {Draft} */
  read() {
    const texts = Object.entries(TEXTS).map(([key, id]) => [key, field(id).value]);
    const switches = Object.entries(SWITCHES).map(([key, id]) => [key, field(id).checked]);
    const edits = structuredClone(this.#edits);
    const exact = this.#exact?.text === field("prompt").value && { tokenIds: this.#exact.tokenIds };
    return { ...this.conversation.state, ...Object.fromEntries([...texts, ...switches]), ...exact, edits, lens: "" };
  }

  /**
   * Only the controls of the fields that are given are touched.
   * @param {Partial<Draft>} changes
   */
  write(changes) {
    /** @type {Record<string, unknown>} */
    const given = changes;
    for (const [key, id] of Object.entries(TEXTS)) if (key in given) field(id).value = String(given[key]);
    for (const [key, id] of Object.entries(SWITCHES)) if (key in given) field(id).checked = Boolean(given[key]);
    if ("prompt" in given)
      this.#exact = changes.tokenIds && { text: field("prompt").value, tokenIds: changes.tokenIds };
    field("as-prompt").checked = !field("as-chat").checked;
    if (changes.turns) {
      this.conversation.restore({ ...this.conversation.state, ...changes });
      showText("ignored", "");
    }
    if (changes.edits) this.#drawEdits(changes.edits);
    this.#showKind();
    this.changed();
  }

  /**
   * A clean start from a transcript. Edits go too, since they name the tokens and positions of another text.
   * @param {Transcript} transcript
   */
  load(transcript) {
    const thinking = transcript.chat_template_kwargs?.enable_thinking;
    this.conversation.load(transcript);
    this.write({ chat: true, transcript: "", edits: [], thinking: thinking !== false });
    $("paste").removeAttribute("open");
    $("message").focus();
  }

  #showKind() {
    const chat = field("as-chat").checked;
    $("prompt").hidden = chat;
    $("chat").hidden = $("paste").hidden = $("new-chat").hidden = !chat;
    $("space-hint").hidden = chat || !field("prompt").value.endsWith(" ") || document.activeElement === $("prompt");
    $("run").textContent = chat ? "Send" : "Run";
  }

  /** @param {EditDraft[]} edits */
  #drawEdits(edits) {
    this.#edits = structuredClone(edits);
    fill($("edits"), ...this.#edits.map((edit, index) => this.#editRow(edit, index)));
    $("edit-apply").hidden = !edits.length;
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
    let usual = usualStrength(this.#sites, edit);
    // Until someone types a strength of their own, it follows the kind and the blocks.
    const chosen = () => {
      const untouched = edit.strength === usual;
      usual = usualStrength(this.#sites, edit);
      if (untouched) strength.value = edit.strength = usual;
      showKind();
    };
    const remove = () => {
      this.write({ edits: this.#edits.toSpliced(index, 1) });
      $("edit-add").focus();
    };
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
    for (const control of [kind, first, last]) control.addEventListener("input", chosen);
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
      make("button.remove", { type: "button", "aria-label": `Remove edit ${index + 1}`, click: remove }, "×"),
    );
  }
}
