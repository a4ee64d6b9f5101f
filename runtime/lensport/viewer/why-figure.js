// The "Why?" panel as a part of the saved figure.

import {
  COLOUR_KEY,
  headMap,
  largestParts,
  readingTitle,
  sameHead,
  signed,
  sourcesOf,
  subjectOf,
} from "./attribution.js";
import { CHARACTER, LINE, MARGIN } from "./sheet.js";
import { visible } from "./text.js";

/** @import {Sheet} from "./sheet.js" */
/** @import {Attribution, HeadReading} from "./types.js" */

// In pixels.
const [BAR, HEAD_LABEL, WIDEST_HEAD, NUMBER] = [260, 24, 24, 18];
// Of a longer text, the figure has this many tokens around the strongest source.
const MOST_TOKENS = 400;

/** @param {Sheet} sheet @param {Attribution} found @param {HeadReading | undefined} reading */
export function drawWhy(sheet, found, reading) {
  sheet.y += LINE;
  sheet.paragraph(`Why ${visible(found.token)}?`, { "font-weight": "bold" });
  sheet.paragraph(`${subjectOf(found)} ${COLOUR_KEY}`);
  heading(sheet, "Largest parts");
  for (const { name, value, share, fill } of largestParts(found)) {
    sheet.box(MARGIN, BAR * share, LINE - 1, fill);
    sheet.text(MARGIN + 4, name);
    sheet.text(MARGIN + BAR - 4, signed(value), { "text-anchor": "end" });
    sheet.y += LINE;
  }
  drawHeads(sheet, headMap(found), reading);
  if (reading) heading(sheet, `${readingTitle(reading)} ${reading.top.map(visible).join(" ")}`);
  const sources = sourcesOf(found, reading);
  if (sources) drawSources(sheet, sources);
}

/** @param {Sheet} sheet @param {string} text */
function heading(sheet, text) {
  sheet.y += LINE / 2;
  sheet.paragraph(text);
}

/** @param {Sheet} sheet @param {ReturnType<typeof headMap>} columns @param {HeadReading | undefined} reading */
function drawHeads(sheet, columns, reading) {
  if (!columns.length) return;
  heading(sheet, "Heads, by block");
  const step = Math.min(WIDEST_HEAD, (sheet.width - 2 * MARGIN - HEAD_LABEL) / columns.length);
  const left = (/** @type {number} */ column) => MARGIN + HEAD_LABEL + step * column;
  for (const [x, [{ block }]] of columns.entries())
    if (x % Math.ceil(NUMBER / step) === 0) sheet.text(left(x) + step / 2, String(block), { "text-anchor": "middle" });
  sheet.y += LINE;
  for (let head = 0; columns.some((column) => column[head]); head++) {
    sheet.text(MARGIN, String(head));
    for (const [x, { [head]: cell }] of columns.entries())
      if (cell) sheet.box(left(x), step - 1, LINE - 1, cell.fill, `var(--${sameHead(cell, reading) ? "ink" : "line"})`);
    sheet.y += LINE;
  }
}

/** @param {Sheet} sheet @param {NonNullable<ReturnType<typeof sourcesOf>>} sources */
function drawSources(sheet, { title, tokens, strongest }) {
  const first = Math.max(0, Math.min(strongest - MOST_TOKENS / 2, tokens.length - MOST_TOKENS));
  const shown = tokens.slice(first, first + MOST_TOKENS);
  heading(sheet, title);
  if (shown.length < tokens.length) sheet.paragraph(`Positions ${first} to ${first + shown.length - 1}:`);
  let x = MARGIN;
  for (const { text, fill } of shown) {
    // A character of an East Asian script, or an emoji, takes two places.
    const width = CHARACTER * [...text.replace(/[\u2e80-\u{10ffff}]/gu, "  ")].length;
    if (x > MARGIN && x + width > sheet.width - MARGIN) {
      x = MARGIN;
      sheet.y += LINE;
    }
    sheet.box(x, width, LINE - 1, fill);
    // SVG drops ordinary spaces at the start of a text.
    sheet.text(x, text.replaceAll(" ", "\u00a0"));
    x += width;
  }
  sheet.y += LINE;
}
