// Draws a session through a view, once a frame, and turns clicks and keys on the results into changes of that view.

import { headline } from "./best.js";
import { drawCurves } from "./curves.js";
import { drawDecomposition, drawDetail } from "./detail.js";
import { $, field, fill, make, redraw, remembered, saveFile, styled } from "./dom.js";
import { figureOf } from "./figure.js";
import { isPhrase } from "./measures.js";
import { Pane } from "./pane.js";
import { drawPins, withPin } from "./pins.js";
import { activePin, fillOf, legendOf } from "./shading.js";
import { lensName } from "./text.js";
import { Why } from "./why.js";

/** @import {Session} from "./session.js" */
/** @import {Cell, PaneName, Question, Scroll, StoredView, Token, View} from "./types.js" */

const PANES = /** @type {const} */ (["base", "edited"]);
const DARK = matchMedia("(prefers-color-scheme: dark)");

export class Screen {
  /**
   * Until someone chooses a cell or scrolls, the headline is chosen for them, at this word if there is one.
   * @type {{word?: string} | null}
   */
  #following = {};
  /** @type {Scroll | null} */
  #scroll = null;
  /**
   * Where the grids go once the next run has begun.
   * @type {Scroll | null}
   */
  #resumeAt = null;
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
    this.why = new Why({
      ask: (question) => this.#explain(question),
      pin: (token) => this.pin(token),
      changed: () => this.#keepCellInSight(),
    });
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
    $("compact").addEventListener("change", () => this.change({ compact: field("compact").checked }));
    $("figure").addEventListener("click", () => this.#saveFigure());
    $("theme").addEventListener("click", () => this.#setTheme(this.#theme === "dark" ? "light" : "dark"));
    DARK.addEventListener("change", () => this.update());
    this.#setTheme(remembered("localStorage", "theme"));
  }

  /**
   * A copy of the view to store, with where the grid is, or is on its way to.
   * @returns {StoredView}
   */
  get state() {
    const { selected } = this.view;
    const { top, left, rows, columns } = this.panes.base.grid.window;
    /** @param {number} at @param {number} start @param {number} count */
    const inSight = (at, start, count) => start - 1 < at && at < start + count;
    const showsCell = Boolean(
      selected && inSight(selected.position, top, rows) && inSight(selected.column, left, columns),
    );
    const coming = this.#resumeAt ?? this.#scroll;
    const here = { top: Number(top.toFixed(2)), left: Number(left.toFixed(2)), showsCell };
    return structuredClone({ ...this.view, corner: coming || !this.session.base ? coming?.corner : here });
  }

  /**
   * For runs that are about to begin.
   * @param {StoredView} stored
   */
  restore({ corner, ...view }) {
    Object.assign(this.view, { why: null }, view);
    const cell = view.selected;
    this.#following = cell ? null : {};
    // In a smaller window than the one that it was stored from, a cell that was in sight stays in sight.
    this.#resumeAt = corner ? { corner, cell: corner.showsCell ? cell : null } : cell && { cell, centre: true };
    this.update();
  }

  /**
   * The next run opens on its headline.
   * @param {string} [word]
   */
  follow(word) {
    this.#following = { word };
    this.view.why = null;
    this.#resumeAt = null;
  }

  /** The next run opens on the cell that is chosen now. */
  stay() {
    this.#following = this.view.selected ? null : {};
    this.#resumeAt = null;
  }

  /**
   * A run has begun.
   * @param {boolean} bringIntoView Whether the page should scroll to it.
   */
  begin(bringIntoView) {
    const cell = this.#following ? null : this.view.selected;
    this.#scroll = this.#resumeAt ?? (this.#scroll?.corner ? this.#scroll : cell && { cell, centre: true });
    this.#resumeAt = null;
    this.update();
    if (bringIntoView) requestAnimationFrame(() => $("legend").scrollIntoView());
  }

  /** @param {string[]} names */
  offerLenses(names) {
    const options = () => names.map((name) => make("option", { value: name }, lensName(name)));
    fill($("lens"), ...options());
    fill($("compare"), make("option", { value: "" }, "nothing"), ...options());
  }

  /**
   * Of the lenses, the pins or the layout. Rows may change their height, so the chosen cell is kept in view.
   * @param {Partial<View>} changes
   */
  change(changes) {
    Object.assign(this.view, changes);
    if (this.view.selected) this.#scroll = { cell: this.view.selected, centre: "compact" in changes };
    this.viewChanged(true);
    this.update();
  }

  /** @param {Token} token */
  pin(token) {
    if (!this.session.busy) this.#following = null;
    this.change({ pins: withPin(this.view.pins, token), active: token.id });
  }

  /** @param {Cell} cell @param {Scroll | null} scroll */
  select(cell, scroll) {
    this.view.selected = cell;
    this.#following = null;
    this.#pointed = null;
    this.#scroll = scroll;
    this.viewChanged(false);
    this.update();
  }

  update() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#draw();
    });
  }

  /** @param {Question | null} question */
  #explain(question) {
    this.view.why = question;
    if (question) this.#following = null;
    this.viewChanged(false);
    this.#keepCellInSight();
  }

  /** The "Why?" panel takes its room from the grids, and grows when its answer comes. */
  #keepCellInSight() {
    const { selected, why } = this.view;
    if (why && selected?.position === why.position) this.#scroll ??= { cell: selected, centre: false };
    this.update();
  }

  #draw() {
    const { session, view } = this;
    if (this.#following && session.base) {
      view.selected = headline(session.base, view.lenses[0], activePin(view), this.#following.word);
      this.#scroll = { cell: view.selected, centre: true };
    }
    const cell = [this.#pointed, view.selected].find((each) => each && this.#exists(each)) ?? null;
    const run = cell && session[cell.pane];
    this.#drawControls();
    this.why.draw(session.base, view.why);
    for (const name of PANES) this.panes[name].drawText(session[name], Boolean(session.edited));
    for (const name of PANES) this.panes[name].drawGrid(session[name], this.#scroll, this.#theme);
    // While rows still arrive, a cell may not be there yet, or may not yet have room to be in the middle.
    if (session.busy !== "running" || !(this.#scroll?.centre || this.#scroll?.corner)) this.#scroll = null;
    const pin = (/** @type {Token} */ token) => this.pin(token);
    const explain = (/** @type {Question} */ question) => {
      this.#explain(question);
      // The frame that this asks for comes first, so the panel is there by then.
      requestAnimationFrame(() => $("why").focus());
    };
    drawDetail(run, cell, view, pin, explain);
    drawCurves(run, cell, view, explain);
    drawDecomposition(run, cell, view, pin, () => this.update());
  }

  #drawControls() {
    const { session, view } = this;
    const [last, pin] = [session.runs.at(-1), activePin(view)];
    field("lens").value = view.lenses[0];
    field("compare").value = view.lenses[1] ?? "";
    field("compact").checked = view.compact;
    field("stop").disabled = !session.busy;
    field("download").disabled = field("figure").disabled = !last;
    $("welcome").hidden = Boolean(last);
    const count = last ? `${last.tokens.length} positions${last.done ? "" : ", stopped"}` : "";
    const status = session.busy ? { running: "Running…", filling: "Reading…" }[session.busy] : count;
    redraw($("status"), [status], () => [status]);
    const [base, lens] = [session.busy ? null : session.base, view.lenses[0]];
    const gaps = Boolean(
      pin && (isPhrase(pin) ? base?.unscored(lens, [pin.text]) : base?.lacking(lens, [pin.id]))?.length,
    );
    redraw($("legend"), [Boolean(last), pin, gaps], () => {
      const { text, keys } = legendOf(view);
      const swatches = keys.map((key, index) =>
        styled(make("span.key", {}, key), { background: fillOf(index + 1, pin) }),
      );
      const why = last?.draft
        ? "has not been read"
        : "is not in this saved result, which knows only its own pins and top tokens";
      return last ? [`${text} `, ...swatches, gaps && ` A hatched “?” is a value that ${why}.`] : [];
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
    this.#following = this.#scroll = null;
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
    this.viewChanged(false);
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

  #saveFigure() {
    const shown = this.session.runs.map((run, index) => ({ run, grid: this.panes[PANES[index]].grid }));
    saveFile("lensport.svg", [figureOf(shown, this.view, this.why)], "image/svg+xml");
  }
}
