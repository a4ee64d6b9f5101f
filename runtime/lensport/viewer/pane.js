// One run on screen: its caption, its completion, its overview and its grid.

import { captionOf, endingOf } from "./caption.js";
import { $, keepingTheEnd, make, redraw } from "./dom.js";
import { Grid } from "./grid.js";
import { Overview } from "./overview.js";

/** @import {GridEvents} from "./grid.js" */
/** @import {Run} from "./run.js" */
/** @import {PaneName, Scroll, View} from "./types.js" */

export class Pane {
  #caption = make("p.caption");
  #completion = make("p.completion", { tabindex: 0 });

  /** @param {PaneName} name @param {View} view @param {GridEvents} events */
  constructor(name, view, events) {
    this.element = $(name);
    this.grid = new Grid(name, view, events);
    this.overview = new Overview(this.grid);
    this.element.append(this.#caption, this.#completion, this.overview.element, this.grid.element);
  }

  /**
   * Text first, in every pane, since it decides the room that the grids have.
   * @param {Run | null} run
   * @param {boolean} beside
   */
  drawText(run, beside) {
    this.element.hidden = !run;
    if (!run) return;
    const { title, details, partial } = captionOf(run, this.grid.view, beside);
    redraw(this.#caption, [title, details, partial], () => [
      make("b", {}, `${title}. `),
      details && make("span.muted", {}, `${details}. `),
      make("span.partial", {}, partial),
    ]);
    this.#completion.hidden = !run.meta.max_new_tokens;
    const parts = () => [
      make("span.muted", {}, run.request.chat ? "Answer: " : "Completion: "),
      make("span.token", {}, run.completion),
      make("span.muted.ending", {}, run.done && ` (${endingOf(run)})`),
    ];
    const write = () => redraw(this.#completion, [run, run.tokens.length, run.done], parts);
    // A saved result did not stream, so it is shown from its start.
    if (run.draft) keepingTheEnd(this.#completion, write);
    else write();
  }

  /** @param {Run | null} run @param {Scroll | null} scroll @param {string} theme */
  drawGrid(run, scroll, theme) {
    if (!run?.columns.size) return;
    this.grid.draw(run, scroll);
    this.overview.draw(run, theme);
  }
}
