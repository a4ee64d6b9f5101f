// The pins' ranks and scores at the chosen cell, and as curves along its row and its column.

import { $, make, redraw, shape, styled } from "./dom.js";
import { measured, measureOf, pinName, RANK, SCORE } from "./measures.js";
import { colourOf, dot } from "./shading.js";
import { blockOf, lensName } from "./text.js";
import { whyButton } from "./why.js";

/** @import {Run} from "./run.js" */
/** @import {Cell, Pin, Question, View} from "./types.js" */

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [236, 116, 40, 9, 98];

/**
 * @param {string} title
 * @param {string[]} labels One for each step.
 * @param {number} here
 * @param {Pin[]} pins All tokens, or all phrases.
 * @param {(pin: Pin, step: number) => number} valueAt
 */
function chart(title, labels, here, pins, valueAt) {
  const { height, ticks } = measureOf(pins[0]);
  const x = (/** @type {number} */ step) => LEFT + (step * (WIDTH - LEFT - 10)) / Math.max(1, labels.length - 1);
  const y = (/** @type {number} */ value) => TOP + height(value) * (BOTTOM - TOP);
  const paths = pins.map((pin) => {
    const values = labels.map((_, step) => valueAt(pin, step));
    const known = values.map((value) => !Number.isNaN(value));
    const steps = values.map((value, step) =>
      known[step] ? `${known[step - 1] ? "L" : "M"}${x(step).toFixed(1)} ${y(value).toFixed(1)}h0` : "",
    );
    return styled(shape("path", { d: steps.join("") }), { stroke: colourOf(pin) });
  });
  const ends = [0, labels.length - 1].filter((step) => Math.abs(x(step) - x(here)) > 28);
  return [
    make("h3", {}, title),
    shape(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      ...ticks.flatMap(([value, label]) => [
        shape("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
        shape("text", { x: LEFT - 4, y: y(value) + 4, "text-anchor": "end" }, label),
      ]),
      shape("line", { class: "here", x1: x(here), x2: x(here), y1: 0, y2: BOTTOM }),
      ...[...ends, here].map((step) =>
        shape("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, labels[step]),
      ),
      ...paths,
    ),
  ];
}

/**
 * @param {Run} run
 * @param {Cell} cell
 * @param {string} lens
 * @param {Pin[]} pins All tokens, or all phrases.
 * @param {(question: Question) => void} explain
 */
function section(run, cell, lens, pins, explain) {
  const { position, column } = cell;
  const measure = measureOf(pins[0]);
  /** @param {Pin} pin @param {number} row @param {number} at */
  const valueAt = (pin, row, at) => measured(run, run.row(lens, row), at, pin);
  const values = pins.map((pin) => {
    const value = valueAt(pin, position, column);
    const text = make("b", {}, Number.isNaN(value) ? "not known" : measure.text(value));
    const why = measure === RANK && whyButton(cell, lens, pin, explain);
    return make("li", {}, dot(pin), make("span.token", {}, pinName(pin)), text, why);
  });
  const blocks = run.meta.sites.map(blockOf);
  const positions = run.tokens.map((token) => String(token.position));
  return [
    make("h3", {}, measure === RANK ? `Ranks here (${lensName(lens)})` : "Scores here"),
    make("ul", {}, ...values),
    ...chart(`${measure.noun} by block, at position ${position}`, blocks, column, pins, (pin, at) =>
      valueAt(pin, position, at),
    ),
    ...chart(`${measure.noun} by position, at block ${blocks[column]}`, positions, position, pins, (pin, row) =>
      valueAt(pin, row, column),
    ),
  ];
}

/**
 * @param {Run | null} run
 * @param {Cell | null} cell
 * @param {View} view
 * @param {(question: Question) => void} explain
 */
export function drawCurves(run, cell, { pins, lenses: [lens] }, explain) {
  redraw($("curves"), [run, run?.version, cell?.position, cell?.column, pins, lens], () =>
    [RANK, SCORE].flatMap((measure) => {
      const alike = pins.filter((pin) => measureOf(pin) === measure);
      return run && cell && alike.length ? section(run, cell, lens, alike, explain) : [];
    }),
  );
}
