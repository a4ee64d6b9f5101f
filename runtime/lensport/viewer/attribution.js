// An attribution in words and shades. The "Why?" panel and the saved figure both draw what this module gives.

import { blockOf, lensName, oneLine, visible } from "./text.js";

/** @import {Attribution, Head, HeadReading, Part} from "./types.js" */

const [MOST_PARTS, MOST_SOURCES] = [8, 3];
// A value's shade gets stronger at each of these shares of the largest value beside it.
const STEPS = [0.02, 0.08, 0.25, 0.6];
const KINDS = {
  embedding: "Embedding",
  attention: "Attention",
  recurrent: "Recurrent layer",
  mlp: "MLP",
  constant: "Bias",
  block: "Block",
};

export const COLOUR_KEY = "Blue raises the logit, and orange lowers it.";

/** @param {number} value */
export const signed = (value) => `${value < 0 ? "−" : "+"}${Math.abs(value).toFixed(2)}`;

/** @param {Head} head */
export const headName = ({ block, head }) => `Head ${block}.${head}`;

/** @param {Head | null | undefined} first @param {Head | null | undefined} second */
export const sameHead = (first, second) => first?.block === second?.block && first?.head === second?.head;

/** @param {{value: number}[]} items */
const largestOf = (items) => items.reduce((most, { value }) => Math.max(most, Math.abs(value)), Number.MIN_VALUE);

/** @param {{value: number}} first @param {{value: number}} second */
const bySize = (first, second) => Math.abs(second.value) - Math.abs(first.value);

/** @param {number} value @param {number} shade From 0 to 4. */
const colourOf = (value, shade) => `var(--${value < 0 ? "rank" : "probability"}-${shade})`;

/** @param {number} value @param {number} largest */
const shadeOf = (value, largest) => colourOf(value, STEPS.filter((step) => Math.abs(value) >= step * largest).length);

/**
 * Which logit is explained.
 * @param {Attribution} found
 */
export function subjectOf({ site, position, mode, lens, logit, uncapped_logit, tokens }) {
  const cap = Math.abs(logit - uncapped_logit) > 0.005 ? `, or ${uncapped_logit.toFixed(2)} before its soft cap` : "";
  const place = `at block ${blockOf(site)}, position ${position} (${visible(tokens[position])})`;
  return `Its logit ${place} is ${logit.toFixed(2)}${cap}. ${lensName(mode === "logit" ? mode : lens)}.`;
}

/**
 * The largest parts, with each head as a part of its own. A last entry has the sum of the rest, so the list adds up.
 * @param {Attribution} found
 * @returns {{name: string, value: number, share: number, fill: string, head?: Head}[]}
 */
export function largestParts({ parts }) {
  /** @type {(part: Part) => {name: string, value: number, head?: Head}[]} */
  const split = ({ kind, block, value, heads }) => {
    if (!heads || block === null) return [{ name: `${KINDS[kind]} ${block ?? ""}`.trim(), value }];
    return heads.map((value, head) => ({ name: headName({ block, head }), value, head: { block, head } }));
  };
  const listed = parts.flatMap(split).sort(bySize);
  if (listed.length > MOST_PARTS + 1) {
    const rest = listed.splice(MOST_PARTS);
    listed.push({ name: `${rest.length} others`, value: rest.reduce((sum, { value }) => sum + value, 0) });
  }
  const largest = largestOf(listed);
  return listed.map((part) => ({ ...part, share: Math.abs(part.value) / largest, fill: colourOf(part.value, 2) }));
}

/**
 * For each block that has heads, what each head adds. It is empty for a bundle that splits only by blocks.
 * @param {Attribution} found
 */
export function headMap({ parts }) {
  const columns = parts.flatMap(({ block, heads }) =>
    heads && block !== null ? [heads.map((value, head) => ({ block, head, value }))] : [],
  );
  const largest = largestOf(columns.flat());
  return columns.map((column) => column.map((cell) => ({ ...cell, fill: shadeOf(cell.value, largest) })));
}

/**
 * The text, with what attention brings from each token: through one head, or else through all of them.
 * @param {Attribution} found
 * @param {HeadReading | undefined} reading
 */
export function sourcesOf({ parts, tokens }, reading) {
  const layers = (reading ? [reading] : parts).flatMap(({ sources }) => (sources ? [sources] : []));
  if (!layers.length) return null;
  const sources = tokens.map((token, position) => ({
    token,
    value: layers.reduce((sum, layer) => sum + layer[position], 0),
  }));
  const largest = largestOf(sources);
  const shaded = sources.map(({ token, value }) => {
    const weight = reading?.attention?.[token.position];
    const attention = weight === undefined ? "" : ` (${(100 * weight).toFixed(0)}% of its attention)`;
    return {
      position: token.position,
      text: token.text.includes("\ufffd") ? visible(token) : oneLine(token.text),
      label: `${visible(token)} ${signed(value)}${attention}`,
      value,
      fill: shadeOf(value, largest),
    };
  });
  const strongest = [...shaded].sort(bySize).slice(0, MOST_SOURCES);
  const named = strongest.filter(({ value }, rank) => !rank || Math.abs(value) >= STEPS[1] * largest);
  const through = reading ? headName(reading).toLowerCase() : "all heads";
  return {
    title: `Source tokens, through ${through}: ${named.map(({ label }) => label).join(", ")}`,
    tokens: shaded,
    strongest: strongest[0].position,
  };
}

/** @param {HeadReading} reading */
export const readingTitle = (reading) => `${headName(reading)} adds ${signed(reading.value)}. Its top tokens:`;
