// What was typed before an example, a transcript, a link or a new chat replaced it. One click brings it back.

import { $ } from "./dom.js";
import { EMPTY } from "./draft.js";

/** @import {Form} from "./form.js" */
/** @import {Draft} from "./types.js" */

/**
 * What a person would miss if it were replaced.
 * @param {Draft} draft
 */
const textsOf = ({ prompt, system, turns, message, edits }) => JSON.stringify([prompt, system, turns, message, edits]);

export class Stash {
  /** @type {Draft | null} */
  #draft = null;
  /** What the page itself last put in the form. Replacing that loses nothing. */
  #offered = textsOf(EMPTY);

  /** @param {Form} form */
  constructor(form) {
    this.form = form;
    $("restore").addEventListener("click", () => this.#bringBack());
  }

  get draft() {
    return this.#draft;
  }

  set draft(draft) {
    this.#draft = draft;
    $("restore").hidden = !draft;
  }

  /** Whether the form still holds what the page put there. */
  get untouched() {
    return textsOf(this.form.read()) === this.#offered;
  }

  /** @param {Draft} draft */
  keep(draft = this.form.read()) {
    if (![this.#offered, textsOf(EMPTY)].includes(textsOf(draft))) this.draft = draft;
  }

  /**
   * Keep what is typed, and put something of the page's own in its place.
   * @param {() => void} replace
   */
  offer(replace) {
    this.keep();
    replace();
    this.#offered = textsOf(this.form.read());
  }

  #bringBack() {
    const kept = this.#draft;
    if (!kept) return;
    this.draft = null;
    this.keep();
    this.form.write(kept);
    $(kept.chat ? "message" : "prompt").focus();
  }
}
