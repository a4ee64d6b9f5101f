// Draws a session through a view, once a frame, and turns clicks and keys on the results into changes of that view.

import { drawCurves } from "./curves.js";
import { drawDecomposition, drawDetail } from "./detail.js";
import { $, field, fill, make, redraw, remembered, saveFile, styled } from "./dom.js";
import { figureOf } from "./figure.js";
import { Pane } from "./pane.js";
import { drawPins, withPin } from "./pins.js";
import { activePin, fillOf, legendOf } from "./shading.js";
import { lensName } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Session} from "./session.js" */
/** @import {Cell, PaneName, Token, View} from "./types.js" */

const PANES = /** @type {const} */ (["base", "edited"]);
const DARK = matchMedia("(prefers-color-scheme: dark)");
const SHOWN_RANKS = 10;
// The band of the depth in which lenses show concepts best.
const [EARLY, LATE] = [0.38, 0.92];

/**
 * Where to look first: the shading pin's best cell, at the prompt's end if it ranks high there. With no pin, the lens's
 * surest cell there among the middle blocks.
 * @param {Run} run
 * @param {View} view
 * @returns {Cell | null}
 */
function headline(run, view) {
  const [lens] = view.lenses;
  const position = run.tokens.slice(0, run.meta.prompt_length).findLastIndex((token) => run.row(lens, token.position));
  const row = run.row(lens, position);
  if (!row) return run.tokens.length ? { pane: "base", position: 0, column: 0 } : null;
  if (view.active !== null) {
    const here = run.best(lens, view.active, position);
    // Looking everywhere reads the whole run, so that waits for its end.
    const best = run.done && (!here || here.rank > SHOWN_RANKS) ? run.best(lens, view.active) : here;
    if (best) return { pane: "base", position: best.position, column: best.column };
  }
  const columns = [...run.columns.values()].slice(
    Math.floor(EARLY * run.columns.size),
    Math.ceil(LATE * run.columns.size),
  );
  const surest = columns.reduce((first, second) =>
    row.logprobs[second * row.k] > row.logprobs[first * row.k] ? second : first,
  );
  return { pane: "base", position, column: surest };
}

export class Screen {
  /** Until someone chooses a cell or scrolls, the headline is chosen for them. */
  following = true;
  /** @type {{cell: Cell, centre: boolean} | null} */
  #reveal = null;
  /** @type {Cell | null} */
  #pointed = null;
  #frame = 0;

  /** @param {Session} session @param {(needsReading: boolean) => void} viewChanged */
  constructor(session, viewChanged) {
    this.session = session;
    this.view = session.view;
    this.viewChanged = viewChanged;
    /** @type {import("./grid.js").GridEvents} */
    const events = {
      point: (cell) => {
        this.#pointed = cell;
        this.update();
      },
      select: (cell, reveal) => this.select(cell, reveal ? { cell, centre: false } : null),
      jump: (cell) => this.select(cell, { cell, centre: true }),
      pick: ({ pane, position, column }, lens) => {
        const [run, best] = [session[pane], session[pane]?.row(lens, position)?.top(column)[0]];
        if (run && best) this.pin(run.name(best.id));
      },
      scrolled: (pane) => this.#scrolled(pane),
    };
    this.panes = { base: new Pane("base", this.view, events), edited: new Pane("edited", this.view, events) };
    const resized = new ResizeObserver(() => this.update());
    for (const { grid } of Object.values(this.panes)) {
      resized.observe(grid.element);
      for (const name of ["wheel", "pointerdown"])
        grid.element.addEventListener(name, () => this.#letGo(), { passive: true });
    }
    for (const id of ["lens", "compare"])
      $(id).addEventListener("change", () =>
        this.change({ lenses: [...new Set([field("lens").value, field("compare").value])].filter(Boolean) }),
      );
    $("download").addEventListener("click", () => this.#download());
    $("figure").addEventListener("click", () => this.#saveFigure());
    $("theme").addEventListener("click", () => this.#setTheme(this.#theme === "dark" ? "light" : "dark"));
    DARK.addEventListener("change", () => this.update());
    this.#setTheme(remembered("localStorage", "theme"));
  }

  /** @param {string[]} names */
  offerLenses(names) {
    const options = () => names.map((name) => make("option", { value: name }, lensName(name)));
    fill($("lens"), ...options());
    fill($("compare"), make("option", { value: "" }, "nothing"), ...options());
  }

  /**
   * Of the lenses or the pins. Rows may change their height, so the chosen cell is kept in view.
   * @param {Partial<View>} changes
   */
  change(changes) {
    Object.assign(this.view, changes);
    if (this.view.selected) this.#reveal = { cell: this.view.selected, centre: false };
    this.viewChanged(true);
    this.update();
  }

  /** @param {Token} token */
  pin(token) {
    this.following = this.following && Boolean(this.session.busy);
    this.change({ pins: withPin(this.view.pins, token), active: token.id });
  }

  /** @param {Cell} cell @param {{cell: Cell, centre: boolean} | null} reveal */
  select(cell, reveal) {
    this.view.selected = cell;
    this.following = false;
    this.#pointed = null;
    this.#reveal = reveal;
    this.viewChanged(false);
    this.update();
  }

  update() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#draw();
    });
  }

  #draw() {
    const { session, view } = this;
    if (this.following && session.base) {
      view.selected = headline(session.base, view);
      this.#reveal = view.selected && { cell: view.selected, centre: true };
    }
    const cell = [this.#pointed, view.selected].find((each) => each && this.#exists(each)) ?? null;
    const run = cell && session[cell.pane];
    this.#drawControls();
    for (const name of PANES) this.panes[name].drawText(session[name], Boolean(session.edited));
    for (const name of PANES) this.panes[name].drawGrid(session[name], this.#reveal, this.#theme);
    // While rows still arrive, a cell may not be there yet, or may not yet have room to be in the middle.
    if (session.busy !== "running" || !this.#reveal?.centre) this.#reveal = null;
    const pin = (/** @type {Token} */ token) => this.pin(token);
    drawDetail(run, cell, view, pin);
    drawCurves(run, cell, view);
    drawDecomposition(run, cell, view, pin, () => this.update());
  }

  #drawControls() {
    const { session, view } = this;
    const [last, pin] = [session.runs.at(-1), activePin(view)];
    field("lens").value = view.lenses[0];
    field("compare").value = view.lenses[1] ?? "";
    field("stop").disabled = !session.busy;
    field("download").disabled = field("figure").disabled = !last;
    $("welcome").hidden = Boolean(last);
    const count = last ? `${last.tokens.length} positions${last.done ? "" : ", stopped"}` : "";
    const status = session.busy ? { running: "Running…", filling: "Reading ranks…" }[session.busy] : count;
    redraw($("status"), [status], () => [status]);
    const gaps = Boolean(pin && !session.busy && session.base?.lacking(view.lenses[0], [pin.id]).length);
    redraw($("legend"), [Boolean(last), pin, gaps], () => {
      const { text, keys } = legendOf(view);
      const swatches = keys.map((key, index) =>
        styled(make("span.key", {}, key), { background: fillOf(index + 1, pin) }),
      );
      const why = last?.draft
        ? "has not been read"
        : "is not in this saved result, which knows only its own pins and top tokens";
      return last ? [`${text} `, ...swatches, gaps && ` A hatched “?” is a rank that ${why}.`] : [];
    });
    const pane = view.selected && this.#exists(view.selected) ? view.selected.pane : "base";
    drawPins(view, pane, session[pane], Boolean(session.busy), {
      toggle: ({ id }) => this.change({ active: id === view.active ? null : id }),
      jump: (cell, { id }) => {
        this.change({ active: id });
        this.select(cell, { cell, centre: true });
        this.panes[cell.pane].grid.element.scrollIntoView({ block: "nearest" });
      },
      remove: ({ id }) => {
        this.change({
          pins: view.pins.filter((each) => each.id !== id),
          active: id === view.active ? null : view.active,
        });
        $("pin-text").focus();
      },
    });
  }

  #letGo() {
    this.following = false;
    this.#reveal = null;
  }

  /** @param {Cell} cell */
  #exists({ pane, position, column }) {
    return Boolean(this.session[pane]?.tokens[position] && this.session[pane].meta.sites[column]);
  }

  /**
   * The pane that a person is scrolling leads the other.
   * @param {PaneName} pane
   */
  #scrolled(pane) {
    const [own, other] = [pane, pane === "base" ? "edited" : "base"].map(
      (name) => this.panes[/** @type {PaneName} */ (name)].grid.element,
    );
    if (own.matches(":hover") || (own.matches(":focus") && !other.matches(":hover")))
      other.scrollTo(own.scrollLeft, own.scrollTop);
    this.update();
  }

  get #theme() {
    return document.documentElement.dataset.theme ?? (DARK.matches ? "dark" : "light");
  }

  /** @param {string | null} theme */
  #setTheme(theme) {
    if (theme) {
      document.documentElement.dataset.theme = theme;
      remembered("localStorage", "theme", theme);
    }
    this.update();
  }

  /** A file for each run, and for each lens that is shown. The logit lens is in all of them. */
  #download() {
    for (const run of this.session.runs) {
      const named = this.view.lenses.filter((lens) => lens !== "logit" && run.canRead(lens));
      for (const lens of named.length ? named : [run.lens]) {
        const name = ["lensport", lens !== "jacobian" && lens, run.edits.length && "edited", !run.done && "partial"]
          .filter(Boolean)
          .join("-");
        saveFile(
          `${name}.ndjson`,
          Array.from(run.lines(lens), (line) => `${JSON.stringify(line)}\n`),
          "application/x-ndjson",
        );
      }
    }
  }

  #saveFigure() {
    const shown = this.session.runs.map((run, index) => ({ run, grid: this.panes[PANES[index]].grid }));
    saveFile("lensport.svg", [figureOf(shown, this.view)], "image/svg+xml");
  }
}
