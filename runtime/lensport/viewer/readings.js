// What is asked of the server about runs that are already on screen: a typed pin, missing ranks, and a whole download.

import { findToken, Outage, SeveralTokens } from "./api.js";
import { $, field, onSubmit, showError } from "./dom.js";
import { downloadsOf, save } from "./download.js";
import { phraseAmong } from "./measures.js";

/** @import {Screen} from "./screen.js" */
/** @import {Session} from "./session.js" */
/** @import {Model} from "./types.js" */

export class Readings {
  #gapsReported = false;

  /** @param {Session} session @param {Screen} screen @param {() => Model | null} model */
  constructor(session, screen, model) {
    this.session = session;
    this.screen = screen;
    this.model = model;
    onSubmit("pin-form", () => this.#pinTyped());
    $("download").addEventListener("click", () => this.#download());
  }

  /** Read what the view needs and the runs lack. */
  async complete() {
    const model = this.model();
    if (this.#gapsReported) showError("pin-error", null);
    this.#gapsReported = false;
    if (!model || !this.session.incomplete) return;
    await this.session.complete(model).catch((error) => this.reportGaps(error.message));
  }

  /** @param {string} cause */
  reportGaps(cause) {
    this.#gapsReported = true;
    const retry = () => this.session.busy !== "running" && this.complete();
    showError("pin-error", `Some ranks, scores or readouts are missing. ${cause}`, retry);
  }

  async #pinTyped() {
    const typed = field("pin-text").value;
    showError("pin-error", null);
    try {
      this.screen.pin(await this.#tokenOrPhrase(typed));
      if (field("pin-text").value === typed) field("pin-text").value = "";
    } catch (error) {
      showError("pin-error", error, error instanceof Outage ? () => this.#pinTyped() : undefined);
    }
  }

  /** @param {string} typed */
  async #tokenOrPhrase(typed) {
    try {
      return await findToken(typed);
    } catch (error) {
      // Punctuation, and bytes that are typed as escapes, were meant as a token.
      const hasWords = /[\p{L}\p{N}]/u.test(typed) && !typed.includes("‹");
      if (!(error instanceof SeveralTokens && hasWords)) throw error;
      return phraseAmong(this.session.view.pins, typed.replaceAll("·", " ").trim());
    }
  }

  /** A pin is read only through the lenses on screen, but a download has two, so the rest is read first. */
  async #download() {
    const { session } = this;
    const model = this.model();
    const downloads = downloadsOf(session.runs, session.view);
    const { pinnedIds, phrases } = session;
    if (!model || $("download").ariaBusy) return;
    $("download").ariaBusy = "true";
    $("notice").textContent = "Preparing the download…";
    try {
      for (const { run, lens } of downloads) await session.readWhole(run, [lens, "logit"], model);
    } catch (error) {
      const cause = /** @type {Error} */ (error).message;
      showError("pin-error", `The download leaves out what could not be read. ${cause}`, () => this.#download());
    }
    for (const download of downloads) save(download, pinnedIds, phrases);
    $("download").ariaBusy = null;
    $("notice").replaceChildren();
  }
}
