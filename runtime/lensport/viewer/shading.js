// What a cell says and how it is shaded. The grid, the overview and the figure all ask here.

import { SINK } from "./caption.js";
import { make, styled } from "./dom.js";
import { isPhrase, levelOf, measured, measureOf, pinName } from "./measures.js";
import { visible } from "./text.js";

/** @import {Row, Run} from "./run.js" */
/** @import {Pin, View} from "./types.js" */

const LOG_PROBABILITIES = [0.1, 0.3, 0.6, 0.9].map(Math.log);
export const UNKNOWN = -1;

/** @param {View} view */
export const activePin = (view) => view.pins.find((pin) => pin.id === view.active);

/**
 * From 0 to 4, or `UNKNOWN`.
 * @param {Run} run
 * @param {Row | undefined} row
 * @param {number} column
 * @param {Pin | undefined} pin
 */
export function shadeOf(run, row, column, pin) {
  if (!row || row.ids[column * row.k] < 0) return UNKNOWN;
  // The sink's huge residual scores far from 0 for any phrase, and would outshine the real hits.
  if (pin && isPhrase(pin) && row.position === SINK) return 0;
  if (pin) {
    const value = measured(run, row, column, pin);
    return Number.isNaN(value) ? UNKNOWN : levelOf(pin, value);
  }
  let shade = 0;
  while (row.logprobs[column * row.k] >= LOG_PROBABILITIES[shade]) shade++;
  return shade;
}

/** @param {number} shade @param {Pin | undefined} pin */
export const fillOf = (shade, pin) => `var(--${pin ? "rank" : "probability"}-${shade})`;

/**
 * As the page now shows a CSS colour.
 * @param {string} colour
 */
export function resolved(colour) {
  const probe = document.body.appendChild(styled(make("span"), { color: colour }));
  const found = getComputedStyle(probe).color;
  probe.remove();
  return found;
}

/** @param {Run} run @param {Row | undefined} row @param {number} column */
export const topText = (run, row, column) =>
  row && row.ids[column * row.k] >= 0 ? visible(run.name(row.ids[column * row.k])) : "";

/**
 * How many blocks in a row have this column's top token, or 0 if the block before has it too. A compact grid writes a
 * token once, across all of them.
 * @param {Row | undefined} row
 * @param {number} column
 */
export function stretchAt(row, column) {
  if (!row) return 1;
  const top = (/** @type {number} */ at) => row.ids[at * row.k];
  if (top(column - 1) === top(column)) return 0;
  let length = 1;
  while (top(column + length) === top(column)) length++;
  return length;
}

/**
 * Hues a golden angle apart never repeat.
 * @param {Pin} pin
 */
export function colourOf(pin) {
  const hue = (45 + 137.508 * pin.colour) % 360;
  return `light-dark(oklch(0.55 0.17 ${hue}), oklch(0.78 0.14 ${hue}))`;
}

/** @param {Pin} pin */
export const dot = (pin) => styled(make("span.dot"), { background: colourOf(pin) });

/**
 * The legend's sentence, and a label for each shade from 1 up.
 * @param {View} view
 */
export function legendOf(view) {
  const pin = activePin(view);
  if (!pin)
    return {
      text: "Each block's top token after each token, shaded by probability:",
      keys: ["10%", "30%", "60%", "90%"],
    };
  const { levels, text } = measureOf(pin);
  const what = isPhrase(pin)
    ? `the score of ${pinName(pin)}, which is the same under every lens. Shaded by standard deviations above ordinary text:`
    : `the rank of ${pinName(pin)}. Shaded by that rank:`;
  return { text: `Each block's top token, above ${what}`, keys: levels.map(text) };
}
