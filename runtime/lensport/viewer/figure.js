// The view as an SVG figure: the input, and for each run its caption, its completion and the cells that are on screen.
// An open "Why?" comes last.

import { captionOf } from "./caption.js";
import { measured, pinName, valueText } from "./measures.js";
import { activePin, fillOf, legendOf, shadeOf, stretchAt, topText } from "./shading.js";
import { CHARACTER, LINE, MARGIN, Sheet } from "./sheet.js";
import { blockOf, textOf, visible } from "./text.js";
import { drawWhy } from "./why-figure.js";

/** @import {Grid} from "./grid.js" */
/** @import {Run} from "./run.js" */
/** @import {View} from "./types.js" */
/** @import {Why} from "./why.js" */

const LABEL = 150;
const [WIDE_COLUMN, COMPACT_COLUMN] = [124, 44];
const LONGEST_TEXT = 600;

/** @param {string} text @param {number} length */
const cut = (text, length) => ([...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text);

/** @param {number} start @param {number} count @param {number} total */
const inView = (start, count, total) =>
  Array.from({ length: total }, (_, index) => index).slice(Math.round(start), Math.round(start + count));

/**
 * The prompt, or each message, as the model read it.
 * @param {Run} run
 */
function inputTexts({ request, prompt }) {
  const message = (/** @type {number} */ index) => textOf(prompt.filter((token) => token.message === index));
  return request.chat?.map(({ role }, index) => `${role}: ${message(index)}`) ?? [`Prompt: ${textOf(prompt)}`];
}

/** @param {{run: Run, grid: Grid}[]} shown @param {View} view @param {Why} why */
export function figureOf(shown, view, why) {
  const { run, grid } = shown[0];
  const step = grid.compact ? COMPACT_COLUMN : WIDE_COLUMN;
  const sheet = new Sheet(Math.max(520, 2 * MARGIN + LABEL + step * Math.round(grid.window.columns)));
  sheet.paragraph(`${run.meta.model_repo} @ ${run.meta.model_revision.slice(0, 8)}`, { "font-weight": "bold" });
  for (const input of inputTexts(run)) sheet.paragraph(cut(input, LONGEST_TEXT));
  const legend = legendOf(view);
  sheet.paragraph(legend.text);
  for (const [index, key] of legend.keys.entries()) {
    sheet.box(MARGIN + 56 * index, 56, LINE, fillOf(index + 1, activePin(view)), "var(--line)");
    sheet.text(MARGIN + 56 * index + 6, key);
  }
  sheet.y += LINE;
  for (const each of shown) {
    const { title, details, partial } = captionOf(each.run, view, shown.length > 1);
    sheet.y += LINE;
    sheet.paragraph(`${title}. ${details}. ${partial}`, { "font-weight": "bold" });
    if (each.run.meta.max_new_tokens)
      sheet.paragraph(cut(`${each.run.request.chat ? "Answer" : "Completion"}: ${each.run.completion}`, LONGEST_TEXT));
    drawCells(sheet, each, view, grid.compact);
  }
  if (why.found) drawWhy(sheet, why.found, why.reading);
  return sheet.svg();
}

/** @param {Sheet} sheet @param {{run: Run, grid: Grid}} shown @param {View} view @param {boolean} compact */
function drawCells(sheet, { run, grid }, view, compact) {
  const pin = activePin(view);
  const { top, left, rows, columns } = grid.window;
  const step = compact ? COMPACT_COLUMN : WIDE_COLUMN;
  const height = pin ? 2 * LINE : LINE;
  const chosen = inView(left, columns, run.columns.size).map((column, index) => ({
    column,
    x: MARGIN + LABEL + step * index,
  }));
  sheet.text(MARGIN, "Token ↓  Block →");
  for (const { column, x } of chosen) sheet.text(x + 4, blockOf(run.meta.sites[column]));
  sheet.y += LINE;
  for (const position of inView(top, rows, run.tokens.length)) {
    sheet.text(MARGIN, cut(`${position} ${visible(run.tokens[position])}`, 20), { "font-weight": "bold" });
    for (const row of view.lenses.map((lens) => run.row(lens, position))) {
      for (const { column, x } of chosen)
        sheet.box(x, step, height, fillOf(Math.max(0, shadeOf(run, row, column, pin)), pin));
      for (const { column, x } of chosen) {
        const room = step * (compact ? stretchAt(row, column) : 1);
        if (room) sheet.box(x, room, height, "none", "var(--line)");
        if (room) sheet.text(x + 4, cut(topText(run, row, column), Math.floor((room - 4) / CHARACTER)));
        if (!pin) continue;
        const value = valueText(pin, measured(run, row, column, pin));
        const look = { "font-style": "italic", dy: LINE };
        sheet.text(x + 4, compact ? value : `${cut(pinName(pin), 10)} ${value}`, look);
      }
      sheet.y += height;
    }
  }
}
