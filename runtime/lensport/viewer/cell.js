// What one cell of the grid shows through one lens: in full, or in a column that is too narrow for a token.

import { make, styled } from "./dom.js";
import { measured, measureOf, pinName, valueText } from "./measures.js";
import { fillOf, shadeOf, stretchAt, topText, UNKNOWN } from "./shading.js";

/** @import {Run} from "./run.js" */
/** @import {Pin} from "./types.js" */

/** @typedef {{run: Run, lens: string, position: number, column: number}} Place */

// In pixels. Less room than a short word needs would show only an ellipsis.
const [SHORTEST_WORD, DIGIT] = [28, 6.5];

/**
 * @param {Place} place
 * @param {Pin | undefined} pin
 * @param {import("./dom.js").Child[]} children
 */
function shaded({ run, lens, position, column }, pin, ...children) {
  const shade = shadeOf(run, run.row(lens, position), column, pin);
  const reading = make(shade === UNKNOWN ? "div.reading.unknown" : "div.reading", { "data-lens": lens }, ...children);
  return shade > 0 ? styled(reading, { background: fillOf(shade, pin) }) : reading;
}

/** @param {Place} place @param {Pin | undefined} pin */
export function wideReading(place, pin) {
  const { run, lens, position, column } = place;
  const row = run.row(lens, position);
  const top = make("span.token", {}, topText(run, row, column));
  if (!pin || !row) return shaded(place, pin, top);
  const value = make("b", {}, valueText(pin, measured(run, row, column, pin)));
  return shaded(place, pin, top, make("span.rank", {}, make("span.token", {}, pinName(pin)), value));
}

/**
 * Only what fits is written. A screen reader is given all of it.
 * @param {Place} place
 * @param {Pin | undefined} pin
 * @param {number} width
 */
export function compactReading(place, pin, width) {
  const { run, lens, position, column } = place;
  const row = run.row(lens, position);
  const [top, stretch] = [topText(run, row, column), stretchAt(row, column)];
  const value = pin ? measured(run, row, column, pin) : Number.NaN;
  const number = pin && !Number.isNaN(value) ? measureOf(pin).brief(value) : "";
  const reading = shaded(
    place,
    pin,
    stretch * width >= SHORTEST_WORD && styled(make("span.token", {}, top), { width: `${stretch * width - 3}px` }),
    number !== "" && number.length * DIGIT <= width && make("b", {}, number),
  );
  reading.classList.toggle("first", stretch > 0);
  return Object.assign(reading, {
    role: "img",
    ariaLabel: `${top || "Not read"} ${pin ? valueText(pin, value) : ""}`.trim(),
  });
}
