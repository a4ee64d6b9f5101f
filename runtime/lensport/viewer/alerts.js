// The conversations that the server's monitor has flagged. Choosing one reads its very tokens again.

import { ask } from "./api.js";
import { $, field, fill, make, showError, showText } from "./dom.js";
import { EMPTY } from "./draft.js";
import { phraseAmong } from "./measures.js";
import { withPin } from "./pins.js";
import { blockOf, oneLine } from "./text.js";

/** @import {Model, Pin, Snapshot, View} from "./types.js" */

/**
 * @typedef {{concept: string, position: number, token: string, site: string, score: number}} Alert
 * @typedef {{number: number, created: number, alert: Alert, alert_count: number, stopped: boolean,
 *   before: string}} Summary
 * @typedef {{summary: Summary, token_ids: number[], text: string, lens: string, terms: string[]}} Flagged
 */

// A concept may have many terms, and their pins would crowd out the grid.
const MOST_PINS = 6;

export class Alerts {
  /** @type {Model | null} */
  #model = null;
  /** Counts the clicks, so that a slow answer to an earlier one opens nothing. */
  #choices = 0;

  /** @param {View} view @param {(snapshot: Snapshot) => void} open */
  constructor(view, open) {
    this.view = view;
    this.open = open;
    $("alerts-refresh").addEventListener("click", () => this.#refresh());
    $("token").addEventListener("change", () => this.#refresh());
  }

  /** @param {Model} model */
  setModel(model) {
    this.#model = model;
    $("alerts").hidden = !model.keepsAlerts;
    this.#refresh();
  }

  async #refresh() {
    if (!this.#model?.keepsAlerts) return;
    showError("alerts-error", null);
    if (this.#model.needsToken && !field("token").value) return this.#draw([], "Enter the access token to see them.");
    try {
      /** @type {Summary[]} */
      const summaries = await ask("alerts");
      this.#draw(summaries, summaries.length ? "" : "No conversation has been flagged yet.");
    } catch (error) {
      this.#draw([], "");
      showError("alerts-error", error);
    }
  }

  /** @param {Summary[]} summaries @param {string} note */
  #draw(summaries, note) {
    showText("alerts-note", note);
    fill($("alert-list"), ...summaries.map((summary) => make("li", {}, this.#button(summary))));
  }

  /** @param {Summary} summary */
  #button({ number, created, alert, alert_count, stopped, before }) {
    const facts = [
      `${alert.score.toFixed(1)} at block ${blockOf(alert.site)}`,
      alert_count > 1 && `${alert_count} alerts`,
      stopped && "stopped",
      new Date(1000 * created).toLocaleTimeString(),
    ];
    return make(
      "button",
      { type: "button", click: () => this.#choose(number) },
      make("strong", {}, oneLine(alert.concept)),
      make("span.muted", {}, ` ${facts.filter(Boolean).join(", ")}`),
      make("span.excerpt", {}, oneLine(before), make("mark", {}, oneLine(alert.token))),
    );
  }

  /** @param {number} number */
  async #choose(number) {
    const choice = ++this.#choices;
    showError("alerts-error", null);
    try {
      const flagged = await ask(`alerts/${number}`);
      if (choice === this.#choices && this.#model) this.open(snapshotOf(flagged, this.#model, this.view));
    } catch (error) {
      showError("alerts-error", error);
    }
  }
}

/**
 * The page as it shows a flagged conversation: at the alert's cell, with the concept's terms pinned and scored.
 * @param {Flagged} flagged
 * @param {Model} model
 * @param {View} view
 * @returns {Snapshot}
 */
function snapshotOf({ summary: { alert }, token_ids, text, lens, terms }, model, view) {
  const draft = { ...EMPTY, prompt: text, tokenIds: token_ids, newTokens: "0", lens };
  const pins = terms
    .slice(0, MOST_PINS)
    .reduce((earlier, term) => withPin(earlier, phraseAmong(earlier, term.trim())), /** @type {Pin[]} */ ([]));
  const column = Math.max(0, (model.lenses.get(lens) ?? model.sites).indexOf(alert.site));
  /** @type {View} */
  const opened = {
    compact: view.compact,
    lenses: [lens],
    pins,
    active: pins[0]?.id ?? null,
    selected: { pane: "base", position: alert.position, column },
    why: null,
  };
  return { shown: draft, typed: draft, setAside: null, lengths: {}, view: opened };
}
