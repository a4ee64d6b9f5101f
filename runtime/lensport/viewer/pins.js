// The pinned tokens: each chooses the shading, names its best cell and jumps there.

import { $, make, redraw } from "./dom.js";
import { dot } from "./shading.js";
import { blockOf, visible } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Cell, PaneName, Pin, Token, View} from "./types.js" */

/** @typedef {{toggle: (pin: Pin) => void, jump: (cell: Cell, pin: Pin) => void, remove: (pin: Pin) => void}} PinEvents */

/**
 * A pin keeps its colour when others go.
 * @param {Pin[]} pins
 * @param {Token} token
 * @returns {Pin[]}
 */
export function withPin(pins, { id, text, bytes_base64 }) {
  let colour = 0;
  while (pins.some((pin) => pin.colour === colour)) colour++;
  return pins.some((pin) => pin.id === id) ? pins : [...pins, { id, text, bytes_base64, colour }];
}

/**
 * @param {View} view
 * @param {PaneName} pane
 * @param {Run | null} run
 * @param {boolean} busy
 * @param {PinEvents} events
 */
export function drawPins(view, pane, run, busy, events) {
  // Finding a best cell reads the whole run, so it waits until that has arrived.
  redraw($("pins"), [view.pins, view.active, view.lenses[0], run, busy || run?.version], () =>
    view.pins.map((pin) => {
      const name = visible(pin);
      const best = busy ? null : run?.best(view.lenses[0], pin.id);
      const place =
        run &&
        best &&
        `${pane === "edited" ? "edited, " : ""}block ${blockOf(run.meta.sites[best.column])}, position ${best.position}`;
      /** @param {string} key @param {() => void} click @param {Record<string, unknown>} more */
      const button = (key, click, more = {}) => ({ type: "button", "data-key": `${key}-${pin.id}`, click, ...more });
      return make(
        "li",
        {},
        make(
          "button",
          button("shade", () => events.toggle(pin), {
            "aria-pressed": String(pin.id === view.active),
            title: "Shade by this token's rank",
          }),
          dot(pin),
          make("span.token", {}, name),
        ),
        best &&
          make(
            "button.best",
            button("best", () => events.jump({ pane, position: best.position, column: best.column }, pin)),
            `best #${best.rank}: ${place}`,
          ),
        make(
          "button",
          button("remove", () => events.remove(pin), { "aria-label": `Unpin ${name}` }),
          "×",
        ),
      );
    }),
  );
}
