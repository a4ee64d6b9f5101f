// A run's grid: a row for each position and a column for each site. Only the cells in view exist.

import { beginningsOf, SINK, SINK_NOTE } from "./caption.js";
import { compactReading, wideReading } from "./cell.js";
import { make, redraw, styled } from "./dom.js";
import { activePin } from "./shading.js";
import { blockOf, splitCharacters, visible } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Cell, PaneName, Scroll, View} from "./types.js" */

/**
 * @typedef {{point: (cell: Cell | null) => void, select: (cell: Cell, reveal: boolean) => void,
 *   jump: (cell: Cell) => void, pick: (cell: Cell, lens: string) => void, scrolled: (pane: PaneName) => void}} GridEvents
 */

const HEAD = 22;
const NARROWEST_COLUMN = 92;
const NUMBER_WIDTH = 16;
const SPARE_ROWS = 2;

/** @param {number} value @param {number} last */
export const within = (value, last) => Math.max(0, Math.min(last, value));

export class Grid {
  /** @type {Map<number, HTMLElement>} */
  #rows = new Map();
  #size = { row: 22, label: 140, column: NARROWEST_COLUMN };
  #head = make("div.row.head", { role: "row", "aria-rowindex": 1 });
  #sheet = make("div.sheet", { role: "rowgroup" }, this.#head);
  /** @type {Run | null} */
  #run = null;
  /** @type {Map<number, string>} */
  #beginnings = new Map();
  /** @type {unknown} */
  #prompt = null;

  /** @param {PaneName} pane @param {View} view @param {GridEvents} events */
  constructor(pane, view, events) {
    this.pane = pane;
    this.view = view;
    this.events = events;
    const keys = "Arrows move, Enter pins, Shift+Enter pins the second lens's.";
    const label = `${pane === "edited" ? "Edited top" : "Top"} tokens by position and block. ${keys}`;
    this.element = make("div.grid", { role: "grid", tabindex: 0, "aria-label": label }, this.#sheet);
    this.element.addEventListener("scroll", () => events.scrolled(pane));
    this.element.addEventListener("keydown", (event) => this.#press(event));
    this.element.addEventListener(
      "pointermove",
      (event) => event.pointerType === "mouse" && events.point(this.#cellAt(event)),
    );
    this.element.addEventListener("pointerleave", () => events.point(null));
    this.element.addEventListener("click", (event) => {
      const cell = this.#cellAt(event);
      if (cell) events.select(cell, false);
    });
    this.element.addEventListener("dblclick", (event) => {
      const [cell, lens] = [this.#cellAt(event), /** @type {Element} */ (event.target).closest("[data-lens]")];
      if (cell && lens) events.pick(cell, lens.getAttribute("data-lens") ?? "");
    });
    this.element.addEventListener("focus", () => {
      if (this.element.matches(":focus-visible")) events.select(this.#current(), true);
    });
  }

  /** The rows and columns in view, as fractions. */
  get window() {
    const { scrollTop, scrollLeft, clientHeight, clientWidth } = this.element;
    const { row, column, label } = this.#size;
    return {
      top: scrollTop / row,
      left: scrollLeft / column,
      rows: (clientHeight - HEAD) / row,
      columns: (clientWidth - label) / column,
    };
  }

  /** Whether the columns are too narrow for a token each. */
  get compact() {
    return this.#size.column < NARROWEST_COLUMN;
  }

  /** @param {Run} run @param {Scroll | null} scroll */
  draw(run, scroll) {
    this.#run = run;
    if (this.#prompt !== run.prompt) [this.#prompt, this.#beginnings] = [run.prompt, beginningsOf(run)];
    this.#measure(run);
    if (scroll?.corner)
      this.element.scrollTo(scroll.corner.left * this.#size.column, scroll.corner.top * this.#size.row);
    if (scroll?.cell) this.#reveal(scroll.cell, Boolean(scroll.centre));
    const { top, left, rows, columns } = this.window;
    const first = Math.max(0, Math.floor(top) - SPARE_ROWS);
    const end = Math.min(run.tokens.length, Math.ceil(top + rows) + SPARE_ROWS);
    const shown = run.meta.sites
      .map((_, column) => column)
      .slice(Math.max(0, Math.floor(left) - 1), Math.ceil(left + columns) + 1);
    const look = [run, String(shown), this.#size.column, this.#size.label, String(this.view.lenses), this.view.active];
    const numbered = Math.ceil(NUMBER_WIDTH / this.#size.column);
    redraw(this.#head, look, () => [
      make("div.label.muted", { role: "columnheader" }, "Token ↓  Block →"),
      ...shown.map((column) => {
        const number = make(column % numbered ? "span.unseen" : "span", {}, blockOf(run.meta.sites[column]));
        return this.#placed(make("div.cell", { role: "columnheader" }, number), column);
      }),
    ]);
    for (const [position, element] of this.#rows) {
      if (position < first || position >= end) {
        element.remove();
        this.#rows.delete(position);
      }
    }
    for (let position = first; position < end; position++) this.#drawRow(run, position, shown, look);
    this.#markSelected();
  }

  /**
   * A whole number of columns fits, so that none is cut at the edge.
   * @param {Run} run
   */
  #measure(run) {
    const width = this.element.clientWidth;
    const label = width < 520 ? 112 : 148;
    const wide = within(Math.floor((width - label) / NARROWEST_COLUMN) - 1, run.columns.size - 1) + 1;
    const fitting = this.view.compact ? run.columns.size : wide;
    const before = this.window;
    const size = {
      row: this.view.lenses.length * (activePin(this.view) ? 35 : 21) + 1,
      label,
      column: (width - label) / fitting,
    };
    const resized = JSON.stringify(size) !== JSON.stringify(this.#size);
    this.#size = size;
    this.element.classList.toggle("compact", this.compact);
    styled(this.#sheet, {
      "--row": `${size.row}px`,
      "--label": `${label}px`,
      "--column": `${size.column}px`,
      width: `${label + size.column * run.columns.size}px`,
      height: `${HEAD + size.row * run.tokens.length}px`,
    });
    if (resized) this.element.scrollTo(Math.round(before.left) * size.column, before.top * size.row);
    this.element.setAttribute("aria-rowcount", String(run.tokens.length + 1));
    this.element.setAttribute("aria-colcount", String(run.columns.size + 1));
  }

  /** @param {Cell} cell @param {boolean} centre */
  #reveal({ position, column }, centre) {
    const { top, left, rows, columns } = this.window;
    /** @param {number} at @param {number} start @param {number} count */
    const moved = (at, start, count) =>
      centre ? at - Math.floor((count - 0.99) / 2) : Math.min(at, Math.max(start, at + 1 - count));
    this.element.scrollTo(
      Math.round(moved(column, left, columns)) * this.#size.column,
      moved(position, top, rows) * this.#size.row,
    );
  }

  /** @param {HTMLElement} cell @param {number} column */
  #placed(cell, column) {
    cell.setAttribute("aria-colindex", String(column + 2));
    return styled(cell, { left: `${this.#size.label + column * this.#size.column}px` });
  }

  /**
   * @param {Run} run
   * @param {number} position
   * @param {number[]} columns
   * @param {unknown[]} look
   */
  #drawRow(run, position, columns, look) {
    let element = this.#rows.get(position);
    if (!element) {
      element = styled(make("div.row", { role: "row", "aria-rowindex": position + 2 }), {
        top: `calc(${HEAD}px + ${position} * var(--row))`,
      });
      const later = [...this.#rows.keys()].filter((other) => other > position);
      this.#sheet.insertBefore(element, this.#rows.get(Math.min(...later)) ?? null);
      this.#rows.set(position, element);
    }
    const token = run.tokens[position];
    const [begins, whole] = [this.#beginnings.get(position), splitCharacters(run.tokens, position)];
    const rows = this.view.lenses.map((lens) => run.row(lens, position));
    element.classList.toggle("begins", Boolean(begins));
    element.classList.toggle("generated", Boolean(token.generated));
    element.classList.toggle("sink", position === SINK);
    redraw(element, [...look, whole, ...rows, ...rows.flatMap((row) => [row?.pins.size, row?.scores.size])], () => [
      make(
        "div.label",
        { role: "rowheader", title: visible(token) },
        make("span.muted", {}, String(position)),
        make("span.token", {}, visible(token)),
        whole && make("span.muted.piece", {}, `of ${whole}`),
        begins && make("span.role", {}, begins),
        position === SINK && make("span.tag", { title: SINK_NOTE }, "sink"),
      ),
      ...columns.map((column) => this.#placed(this.#cell(run, position, column), column)),
    ]);
  }

  /** @param {Run} run @param {number} position @param {number} column */
  #cell(run, position, column) {
    const pin = activePin(this.view);
    const readings = this.view.lenses.map((lens) => {
      const place = { run, lens, position, column };
      return this.compact ? compactReading(place, pin, this.#size.column) : wideReading(place, pin);
    });
    return make("div.cell", { role: "gridcell", id: `${this.pane}-${position}-${column}` }, ...readings);
  }

  #markSelected() {
    const { selected } = this.view;
    const cell =
      selected?.pane === this.pane
        ? document.getElementById(`${this.pane}-${selected.position}-${selected.column}`)
        : null;
    this.element.querySelector("[aria-selected]")?.removeAttribute("aria-selected");
    cell?.setAttribute("aria-selected", "true");
    if (cell) this.element.setAttribute("aria-activedescendant", cell.id);
    else this.element.removeAttribute("aria-activedescendant");
  }

  /** @param {Event} event @returns {Cell | null} */
  #cellAt({ target }) {
    const [, position, column] = /** @type {Element} */ (target).closest("[role=gridcell]")?.id.split("-") ?? [];
    return position ? { pane: this.pane, position: Number(position), column: Number(column) } : null;
  }

  /**
   * The chosen cell in this pane, moved by so many rows and columns.
   * @returns {Cell}
   */
  #current(rows = 0, columns = 0) {
    const { position, column } = this.view.selected ?? { position: 0, column: 0 };
    return {
      pane: this.pane,
      position: within(position + rows, (this.#run?.tokens.length ?? 1) - 1),
      column: within(column + columns, (this.#run?.columns.size ?? 1) - 1),
    };
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    const [page, far] = [Math.max(1, Math.floor(this.window.rows)), Number.POSITIVE_INFINITY];
    /** @type {Record<string, number[]>} */
    const moves = {
      ArrowUp: [-1, 0],
      ArrowDown: [1, 0],
      ArrowLeft: [0, -1],
      ArrowRight: [0, 1],
      PageUp: [-page, 0],
      PageDown: [page, 0],
      Home: event.ctrlKey ? [-far, 0] : [0, -far],
      End: event.ctrlKey ? [far, 0] : [0, far],
    };
    if (event.altKey || event.metaKey) return;
    if (event.key === "Enter")
      this.events.pick(this.#current(), this.view.lenses[event.shiftKey ? this.view.lenses.length - 1 : 0]);
    else if (moves[event.key]) this.events.select(this.#current(...moves[event.key]), true);
    else return;
    event.preventDefault();
  }
}
