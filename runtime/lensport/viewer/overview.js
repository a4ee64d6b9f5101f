// A whole run in one small picture, with the grid's window drawn on it. Clicking or dragging in it moves the grid.

import { beginningsOf } from "./caption.js";
import { make, redraw, styled } from "./dom.js";
import { within } from "./grid.js";
import { activePin, fillOf, resolved, shadeOf, UNKNOWN } from "./shading.js";

/** @import {Grid} from "./grid.js" */
/** @import {Run} from "./run.js" */

const NAME_HEIGHT = 13;

export class Overview {
  #turns = make("div.turn-marks");
  #canvas = /** @type {HTMLCanvasElement} */ (make("canvas"));
  #window = make("div.window");
  #spot = make("div.spot");
  /** @type {Run | null} */
  #run = null;
  #painted = "";

  /** @param {Grid} grid */
  constructor(grid) {
    this.grid = grid;
    const label = "Overview of all positions (down) and blocks (across). Click to move the grid.";
    this.element = make(
      "div.overview",
      { role: "img", "aria-label": label, title: label },
      this.#canvas,
      this.#turns,
      this.#window,
      this.#spot,
    );
    this.element.addEventListener("pointerdown", (event) => {
      this.element.setPointerCapture(event.pointerId);
      this.#steer(event);
    });
    this.element.addEventListener(
      "pointermove",
      (event) => this.element.hasPointerCapture(event.pointerId) && this.#steer(event),
    );
  }

  /** @param {Run} run @param {string} theme */
  draw(run, theme) {
    const { view, pane } = this.grid;
    const height = Math.max(1, Math.min(run.tokens.length, this.element.clientHeight));
    const key = String([run.version, height, theme, view.lenses[0], view.active]);
    if (run !== this.#run || key !== this.#painted) this.#paint(run, height);
    [this.#run, this.#painted] = [run, key];
    const room = this.element.clientHeight;
    redraw(this.#turns, [run, run.prompt, run.tokens.length, room], () => this.#turnMarks(run, room));
    const { top, left, rows, columns } = this.grid.window;
    this.#place(this.#window, run, top, left, rows, columns);
    this.#spot.hidden = view.selected?.pane !== pane;
    if (view.selected) this.#place(this.#spot, run, view.selected.position, view.selected.column, 1, 1);
  }

  /**
   * A line where each message begins, with its role if there is room for that before the next.
   * @param {Run} run
   * @param {number} room The overview's height in pixels.
   */
  #turnMarks(run, room) {
    const count = run.tokens.length;
    const marks = [...beginningsOf(run)].filter(([position]) => position < count).sort(([a], [b]) => a - b);
    return marks.map(([position, role], index) => {
      const height = (((marks[index + 1]?.[0] ?? count) - position) * room) / count;
      const mark = make("div", { "data-role": role }, height >= NAME_HEIGHT && make("span", {}, role));
      return styled(mark, { top: `${(100 * position) / count}%` });
    });
  }

  /**
   * Where positions share a pixel it takes their strongest shade, so that no single hit is lost.
   * @param {Run} run
   * @param {number} height
   */
  #paint(run, height) {
    const [{ view }, width] = [this.grid, run.columns.size];
    const pin = activePin(view);
    const shades = new Int8Array(width * height).fill(UNKNOWN);
    for (let position = 0; position < run.tokens.length; position++) {
      const row = run.row(view.lenses[0], position);
      const start = width * Math.floor((position * height) / run.tokens.length);
      for (let column = 0; column < width; column++)
        shades[start + column] = Math.max(shades[start + column], shadeOf(run, row, column, pin));
    }
    const colours = ["var(--line)", ...[0, 1, 2, 3, 4].map((shade) => fillOf(shade, pin))].map((colour) => [
      ...(resolved(colour).match(/\d+/g) ?? []).map(Number),
      255,
    ]);
    const image = new ImageData(width, height);
    for (let pixel = 0; pixel < shades.length; pixel++) image.data.set(colours[shades[pixel] - UNKNOWN], 4 * pixel);
    Object.assign(this.#canvas, { width, height }).getContext("2d")?.putImageData(image, 0, 0);
  }

  /**
   * @param {HTMLElement} box
   * @param {Run} run
   * @param {number} top
   * @param {number} left
   * @param {number} rows
   * @param {number} columns
   */
  #place(box, run, top, left, rows, columns) {
    const [height, width] = [Math.max(1, run.tokens.length), run.columns.size];
    /** @param {number} part @param {number} whole */
    const share = (part, whole) => `${100 * within(part / whole, 1)}%`;
    styled(box, {
      top: share(top, height),
      left: share(left, width),
      height: share(Math.min(rows, height - top), height),
      width: share(Math.min(columns, width - left), width),
    });
  }

  /** @param {PointerEvent} event */
  #steer({ clientX, clientY }) {
    if (!this.#run?.tokens.length) return;
    const box = this.#canvas.getBoundingClientRect();
    /** @param {number} share @param {number} count */
    const index = (share, count) => within(Math.floor(share * count), count - 1);
    const position = index((clientY - box.top) / box.height, this.#run.tokens.length);
    this.grid.events.jump({
      pane: this.grid.pane,
      position,
      column: index((clientX - box.left) / box.width, this.#run.columns.size),
    });
  }
}
