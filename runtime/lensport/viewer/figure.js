// The view as an SVG figure: the input, and for each run its caption, its completion and the cells that are on screen.

import { captionOf } from "./caption.js";
import { shape } from "./dom.js";
import { measured, pinName, valueText } from "./measures.js";
import { activePin, fillOf, legendOf, resolved, shadeOf, stretchAt, topText } from "./shading.js";
import { blockOf, oneLine, textOf, visible } from "./text.js";

/** @import {Grid} from "./grid.js" */
/** @import {Run} from "./run.js" */
/** @import {View} from "./types.js" */

const [MARGIN, LABEL, LINE, CHARACTER] = [10, 150, 18, 7.3];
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

/** @param {{run: Run, grid: Grid}[]} shown @param {View} view */
export function figureOf(shown, view) {
  const pin = activePin(view);
  const [ink, rule] = ["var(--ink)", "var(--line)"].map(resolved);
  const fills = [0, 1, 2, 3, 4].map((shade) => resolved(fillOf(shade, pin)));
  const { compact } = shown[0].grid;
  const step = compact ? COMPACT_COLUMN : WIDE_COLUMN;
  const width = Math.max(520, 2 * MARGIN + LABEL + step * Math.round(shown[0].grid.window.columns));
  const lineLength = Math.floor((width - 2 * MARGIN) / CHARACTER);
  /** @type {SVGElement[]} */
  const parts = [];
  let y = MARGIN;
  /**
   * @param {number} x
   * @param {number} top
   * @param {string} content
   * @param {Record<string, unknown>} more
   */
  const text = (x, top, content, more = {}) =>
    parts.push(shape("text", { x, y: top + 13, fill: ink, ...more }, content));
  /** @param {string} content @param {Record<string, unknown>} more */
  const paragraph = (content, more = {}) => {
    for (const line of oneLine(content).match(new RegExp(`.{1,${lineLength}}(?: |$)|.{1,${lineLength}}`, "gu")) ?? []) {
      text(MARGIN, y, line, more);
      y += LINE;
    }
  };
  /**
   * @param {number} x
   * @param {number} size
   * @param {number} height
   * @param {Record<string, unknown>} look
   */
  const box = (x, size, height, look) => parts.push(shape("rect", { x, y, width: size, height, ...look }));

  paragraph(`${shown[0].run.meta.model_repo} @ ${shown[0].run.meta.model_revision.slice(0, 8)}`, {
    "font-weight": "bold",
  });
  for (const input of inputTexts(shown[0].run)) paragraph(cut(input, LONGEST_TEXT));
  const legend = legendOf(view);
  paragraph(legend.text);
  for (const [index, key] of legend.keys.entries()) {
    box(MARGIN + 56 * index, 56, LINE, { fill: fills[index + 1], stroke: rule });
    text(MARGIN + 56 * index + 6, y, key);
  }
  y += LINE;
  for (const { run, grid } of shown) {
    const { top, left, rows, columns } = grid.window;
    const { title, details, partial } = captionOf(run, view, shown.length > 1);
    const chosen = inView(left, columns, run.columns.size).map((column, index) => ({
      column,
      x: MARGIN + LABEL + step * index,
    }));
    y += LINE;
    paragraph(`${title}. ${details}. ${partial}`, { "font-weight": "bold" });
    if (run.meta.max_new_tokens)
      paragraph(cut(`${run.request.chat ? "Answer" : "Completion"}: ${run.completion}`, LONGEST_TEXT));
    text(MARGIN, y, "Token ↓  Block →");
    for (const { column, x } of chosen) text(x + 4, y, blockOf(run.meta.sites[column]));
    y += LINE;
    for (const position of inView(top, rows, run.tokens.length)) {
      text(MARGIN, y, cut(`${position} ${visible(run.tokens[position])}`, 20), { "font-weight": "bold" });
      for (const row of view.lenses.map((lens) => run.row(lens, position))) {
        const height = pin ? 2 * LINE : LINE;
        for (const { column, x } of chosen)
          box(x, step, height, { fill: fills[Math.max(0, shadeOf(run, row, column, pin))] });
        for (const { column, x } of chosen) {
          const room = step * (compact ? stretchAt(row, column) : 1);
          if (room) box(x, room, height, { fill: "none", stroke: rule });
          if (room) text(x + 4, y, cut(topText(run, row, column), Math.floor((room - 4) / CHARACTER)));
          if (!pin) continue;
          const value = valueText(pin, measured(run, row, column, pin));
          text(x + 4, y + LINE, compact ? value : `${cut(pinName(pin), 10)} ${value}`, { "font-style": "italic" });
        }
        y += height;
      }
    }
  }
  const size = { width, height: y + MARGIN };
  const figure = shape(
    "svg",
    { ...size, viewBox: `0 0 ${width} ${size.height}`, "font-family": "monospace", "font-size": 12 },
    shape("rect", { ...size, fill: fills[0] }),
  );
  for (const part of parts) figure.append(part);
  return new XMLSerializer().serializeToString(figure);
}
