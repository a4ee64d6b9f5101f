// The pins' ranks at the chosen cell, and as curves along its row and its column.

import { $, make, redraw, shape, styled } from "./dom.js";
import { colourOf, dot } from "./shading.js";
import { blockOf, lensName, visible } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Cell, Pin, View} from "./types.js" */

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [236, 116, 40, 9, 98];
const TICKS = ["1", "10", "100", "1k", "10k", "100k"];

/**
 * @param {string} title
 * @param {string[]} labels One for each step.
 * @param {number} here
 * @param {Pin[]} pins
 * @param {(pin: Pin, step: number) => number} rankAt
 */
function chart(title, labels, here, pins, rankAt) {
  const x = (/** @type {number} */ step) => LEFT + (step * (WIDTH - LEFT - 10)) / Math.max(1, labels.length - 1);
  const y = (/** @type {number} */ rank) => TOP + (Math.log10(rank) * (BOTTOM - TOP)) / 5.4;
  const paths = pins.map((pin) => {
    const ranks = labels.map((_, step) => rankAt(pin, step));
    const steps = ranks.map((rank, step) =>
      rank ? `${ranks[step - 1] ? "L" : "M"}${x(step).toFixed(1)} ${y(rank).toFixed(1)}h0` : "",
    );
    return styled(shape("path", { d: steps.join("") }), { stroke: colourOf(pin) });
  });
  const ends = [0, labels.length - 1].filter((step) => Math.abs(x(step) - x(here)) > 28);
  return [
    make("h3", {}, title),
    shape(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
      ...TICKS.flatMap((tick, power) => [
        shape("line", { x1: LEFT, x2: WIDTH, y1: y(10 ** power), y2: y(10 ** power) }),
        shape("text", { x: LEFT - 4, y: y(10 ** power) + 4, "text-anchor": "end" }, tick),
      ]),
      shape("line", { class: "here", x1: x(here), x2: x(here), y1: 0, y2: BOTTOM }),
      ...[...ends, here].map((step) =>
        shape("text", { x: x(step), y: HEIGHT - 4, "text-anchor": "middle" }, labels[step]),
      ),
      ...paths,
    ),
  ];
}

/** @param {Run | null} run @param {Cell | null} cell @param {View} view */
export function drawCurves(run, cell, { pins, lenses: [lens] }) {
  redraw($("curves"), [run, run?.version, cell?.position, cell?.column, pins, lens], () => {
    if (!run || !cell || !pins.length) return [];
    /** @param {Pin} pin @param {number} position @param {number} column */
    const rank = (pin, position, column) => run.rank(run.row(lens, position), column, pin.id);
    const values = pins.map((pin) => {
      const found = rank(pin, cell.position, cell.column);
      return make(
        "li",
        {},
        dot(pin),
        make("span.token", {}, visible(pin)),
        make("b", {}, found ? `#${found}` : "not known"),
      );
    });
    return [
      make("h3", {}, `Ranks here (${lensName(lens)})`),
      make("ul", {}, ...values),
      ...chart(
        `Rank by block, at position ${cell.position}`,
        run.meta.sites.map(blockOf),
        cell.column,
        pins,
        (pin, column) => rank(pin, cell.position, column),
      ),
      ...chart(
        `Rank by position, at block ${blockOf(run.meta.sites[cell.column])}`,
        run.tokens.map(({ position }) => String(position)),
        cell.position,
        pins,
        (pin, position) => rank(pin, position, cell.column),
      ),
    ];
  });
}
