// An SVG figure that is written from top to bottom, in the page's present colours.

import { shape } from "./dom.js";
import { resolved } from "./shading.js";
import { oneLine } from "./text.js";

// In pixels.
export const [MARGIN, LINE, CHARACTER] = [10, 18, 7.3];

export class Sheet {
  /** The top of the line that is being written. */
  y = MARGIN;
  /** @type {SVGElement[]} */
  #parts = [];
  #colours = new Map([["none", "none"]]);

  /** @param {number} width */
  constructor(width) {
    this.width = width;
  }

  /** @param {number} x @param {string} content @param {Record<string, unknown>} look */
  text(x, content, look = {}) {
    this.#parts.push(shape("text", { x, y: this.y + 13, fill: this.#colour("var(--ink)"), ...look }, content));
  }

  /**
   * Write text across the sheet, on as many lines as it needs, and move below it.
   * @param {string} content
   * @param {Record<string, unknown>} look
   */
  paragraph(content, look = {}) {
    const length = Math.floor((this.width - 2 * MARGIN) / CHARACTER);
    for (const line of oneLine(content).match(new RegExp(`.{1,${length}}(?: |$)|.{1,${length}}`, "gu")) ?? []) {
      this.text(MARGIN, line, look);
      this.y += LINE;
    }
  }

  /**
   * @param {number} x
   * @param {number} width
   * @param {number} height
   * @param {string} fill A CSS colour, as is `stroke`.
   * @param {string} [stroke]
   */
  box(x, width, height, fill, stroke) {
    const colours = { fill: this.#colour(fill), stroke: stroke && this.#colour(stroke) };
    this.#parts.push(shape("rect", { x, y: this.y, width, height, ...colours }));
  }

  svg() {
    const size = { width: this.width, height: this.y + MARGIN };
    const figure = shape(
      "svg",
      { ...size, viewBox: `0 0 ${size.width} ${size.height}`, "font-family": "monospace", "font-size": 12 },
      shape("rect", { ...size, fill: this.#colour("var(--panel)") }),
    );
    for (const part of this.#parts) figure.append(part);
    return new XMLSerializer().serializeToString(figure);
  }

  /**
   * Resolving a colour makes the browser compute styles, so each is resolved only once.
   * @param {string} colour
   */
  #colour(colour) {
    if (!this.#colours.has(colour)) this.#colours.set(colour, resolved(colour));
    return this.#colours.get(colour);
  }
}
