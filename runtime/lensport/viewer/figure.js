// The view as an SVG figure: for each run, its caption and the cells that are on screen.

import { captionOf } from "./caption.js";
import { shape } from "./dom.js";
import { activePin, fillOf, legendOf, rankText, resolved, shadeOf, topText } from "./shading.js";
import { blockOf, visible } from "./text.js";

/** @import {Grid} from "./grid.js" */
/** @import {Run} from "./run.js" */
/** @import {View} from "./types.js" */

const [MARGIN, LABEL, COLUMN, LINE, CHARACTER] = [10, 150, 124, 18, 7.3];

/** @param {string} text @param {number} length */
const cut = (text, length) => ([...text].length > length ? `${[...text].slice(0, length - 1).join("")}…` : text);

/** @param {number} start @param {number} count @param {number} total */
const inView = (start, count, total) =>
  Array.from({ length: total }, (_, index) => index).slice(Math.round(start), Math.round(start + count));

/** @param {{run: Run, grid: Grid}[]} shown @param {View} view */
export function figureOf(shown, view) {
  const pin = activePin(view);
  const [ink, rule] = ["var(--ink)", "var(--line)"].map(resolved);
  const fills = [0, 1, 2, 3, 4].map((shade) => resolved(fillOf(shade, pin)));
  const width = Math.max(520, 2 * MARGIN + LABEL + COLUMN * Math.round(shown[0].grid.window.columns));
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
    for (const line of content.match(
      new RegExp(`.{1,${Math.floor((width - 2 * MARGIN) / CHARACTER)}}(?: |$)|\\S+`, "gu"),
    ) ?? []) {
      text(MARGIN, y, line, more);
      y += LINE;
    }
  };
  /**
   * @param {number} x
   * @param {number} size
   * @param {number} height
   * @param {number} shade
   */
  const box = (x, size, height, shade) =>
    parts.push(shape("rect", { x, y, width: size, height, fill: fills[Math.max(0, shade)], stroke: rule }));

  paragraph(`${shown[0].run.meta.model_repo} @ ${shown[0].run.meta.model_revision.slice(0, 8)}`, {
    "font-weight": "bold",
  });
  const legend = legendOf(view);
  paragraph(legend.text);
  for (const [index, key] of legend.keys.entries()) {
    box(MARGIN + 56 * index, 56, LINE, index + 1);
    text(MARGIN + 56 * index + 6, y, key);
  }
  y += LINE;
  for (const { run, grid } of shown) {
    const { top, left, rows, columns } = grid.window;
    const { title, details, partial } = captionOf(run, view, shown.length > 1);
    const chosen = inView(left, columns, run.columns.size).map((column, index) => ({
      column,
      x: MARGIN + LABEL + COLUMN * index,
    }));
    y += LINE;
    paragraph(`${title}. ${details}. ${partial}`, { "font-weight": "bold" });
    for (const { column, x } of chosen) text(x + 4, y, `block ${blockOf(run.meta.sites[column])}`);
    y += LINE;
    for (const position of inView(top, rows, run.tokens.length)) {
      text(MARGIN, y, cut(`${position} ${visible(run.tokens[position])}`, 20), { "font-weight": "bold" });
      for (const row of view.lenses.map((lens) => run.row(lens, position))) {
        for (const { column, x } of chosen) {
          box(x, COLUMN, pin ? 2 * LINE : LINE, shadeOf(run, row, column, pin));
          text(x + 4, y, cut(topText(run, row, column), 16));
          if (pin)
            text(x + 4, y + LINE, `${cut(visible(pin), 10)} ${rankText(run.rank(row, column, pin.id))}`, {
              "font-style": "italic",
            });
        }
        y += pin ? 2 * LINE : LINE;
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
