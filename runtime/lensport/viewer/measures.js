// How a pin is measured at a cell. A token has a rank, and a phrase has a score in standard deviations above ordinary
// text. All that shades, writes or plots a pin asks here, and so treats both alike.

import { oneLine, visible } from "./text.js";

/** @import {Row, Run} from "./run.js" */
/** @import {Token} from "./types.js" */

/**
 * `read` gives NaN where the value is not known. `levels` are where shades 1 to 4 begin, and `merit` is higher for a
 * better value. `brief` is for a narrow cell. `height` places a value on a chart, from 0 at its top to 1 at its foot.
 * @typedef {{noun: string, levels: number[], ticks: [number, string][],
 *   read: (run: Run, row: Row | undefined, column: number, pin: Token) => number, merit: (value: number) => number,
 *   text: (value: number) => string, brief: (value: number) => string, height: (value: number) => number}} Measure
 */

/** @type {Measure} */
export const RANK = {
  noun: "Rank",
  levels: [1000, 100, 10, 1],
  ticks: ["1", "10", "100", "1k", "10k", "100k"].map((label, power) => [10 ** power, label]),
  read: (run, row, column, pin) => run.rank(row, column, pin.id) || Number.NaN,
  merit: (rank) => -rank,
  text: (rank) => `#${rank}`,
  brief: String,
  height: (rank) => Math.log10(rank) / 5.4,
};

const [LOWEST_SCORE, HIGHEST_SCORE] = [-4, 12];

/** @type {Measure} */
export const SCORE = {
  noun: "Score",
  levels: [2, 3, 4, 6],
  ticks: [HIGHEST_SCORE, 8, 4, 0, LOWEST_SCORE].map((score) => [score, `${score}σ`]),
  read: (_run, row, column, pin) => row?.scores.get(pin.text)?.[column] ?? Number.NaN,
  merit: (score) => score,
  text: (score) => `${score.toFixed(1)}σ`,
  brief: (score) => (score >= SCORE.levels[0] ? String(Math.floor(score)) : ""),
  height: (score) => Math.min(1, Math.max(0, (HIGHEST_SCORE - score) / (HIGHEST_SCORE - LOWEST_SCORE))),
};

/**
 * A phrase is pinned as a token with a negative id, which no real token has.
 * @param {Token} pin
 */
export const isPhrase = (pin) => pin.id < 0;

/**
 * @param {Token[]} pins Those that there are.
 * @param {string} text
 * @returns {Token}
 */
export function phraseAmong(pins, text) {
  const known = pins.find((pin) => isPhrase(pin) && pin.text === text);
  return known ?? { id: Math.min(0, ...pins.map((pin) => pin.id)) - 1, text };
}

/** @param {Token} pin */
export const measureOf = (pin) => (isPhrase(pin) ? SCORE : RANK);

/** @param {Token} pin */
export const pinName = (pin) => (isPhrase(pin) ? `“${oneLine(pin.text)}”` : visible(pin));

/** @param {Run} run @param {Row | undefined} row @param {number} column @param {Token} pin */
export const measured = (run, row, column, pin) => measureOf(pin).read(run, row, column, pin);

/**
 * From 0 to 4.
 * @param {Token} pin
 * @param {number} value
 */
export function levelOf(pin, value) {
  const { levels, merit } = measureOf(pin);
  let level = 0;
  while (level < levels.length && merit(value) >= merit(levels[level])) level++;
  return level;
}

/**
 * Short enough for a cell.
 * @param {Token} pin
 * @param {number} value
 */
export function valueText(pin, value) {
  if (Number.isNaN(value)) return "?";
  return !isPhrase(pin) && value >= 10_000 ? `#${Math.round(value / 1000)}k` : measureOf(pin).text(value);
}
