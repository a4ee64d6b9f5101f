// What is asked of the server about runs that are already on screen: a typed pin, missing ranks, and a whole download.

import { findToken, Outage } from "./api.js";
import { $, field, onSubmit, showError } from "./dom.js";
import { downloadsOf, save } from "./download.js";

/** @import {Screen} from "./screen.js" */
/** @import {Session} from "./session.js" */
/** @import {Model} from "./types.js" */

export class Readings {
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
    if (!model || !this.session.incomplete) return;
    showError("pin-error", null);
    await this.session.complete(model).catch((error) => this.reportGaps(error.message));
  }

  /** @param {string} cause */
  reportGaps(cause) {
    const retry = () => this.session.busy !== "running" && this.complete();
    showError("pin-error", `Some ranks or readouts are missing. ${cause}`, retry);
  }

  async #pinTyped() {
    const typed = field("pin-text").value;
    showError("pin-error", null);
    try {
      this.screen.pin(await findToken(typed));
      if (field("pin-text").value === typed) field("pin-text").value = "";
    } catch (error) {
      showError("pin-error", error, error instanceof Outage ? () => this.#pinTyped() : undefined);
    }
  }

  /** A pin is read only through the lenses on screen, but a download has two, so the rest is read first. */
  async #download() {
    const { session } = this;
    const model = this.model();
    const downloads = downloadsOf(session.runs, session.view);
    const pinned = session.pinnedIds;
    if (!model || $("download").ariaBusy) return;
    $("download").ariaBusy = "true";
    $("notice").textContent = "Preparing the download…";
    try {
      for (const { run, lens } of downloads) await session.readWhole(run, [lens, "logit"], model);
    } catch (error) {
      const cause = /** @type {Error} */ (error).message;
      showError("pin-error", `The download leaves out what could not be read. ${cause}`, () => this.#download());
    }
    for (const download of downloads) save(download, pinned);
    $("download").ariaBusy = null;
    $("notice").replaceChildren();
  }
}
