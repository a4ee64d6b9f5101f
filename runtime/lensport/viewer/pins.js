// The pinned tokens: each chooses the shading, names its best cell and jumps there.

import { bestCell, messagesOf } from "./best.js";
import { $, make, redraw } from "./dom.js";
import { activePin, dot } from "./shading.js";
import { blockOf, visible } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Cell, PaneName, Pin, PlacedToken, Token, View} from "./types.js" */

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
 * A button that names a pin's best cell among some tokens, and jumps there.
 * @param {{view: View, pane: PaneName, run: Run, events: PinEvents}} where
 * @param {Pin} pin
 * @param {string} label
 * @param {PlacedToken[]} tokens
 */
function bestButton({ view, pane, run, events }, pin, label, tokens) {
  const best = bestCell(run, view.lenses[0], pin, tokens);
  if (!best) return null;
  const { position, column, rank } = best;
  const place = `${pane === "edited" ? "edited, " : ""}block ${blockOf(run.meta.sites[column])}, position ${position}`;
  const attributes = {
    type: "button",
    "data-key": `best-${pin.id}-${tokens[0].position}`,
    title: "Position 0 and the rows of the pinned word itself are left out.",
    click: () => events.jump({ pane, position, column }, pin),
  };
  return make("button.best", attributes, `${label} #${rank}: ${place}`);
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
  const inputs = [view.pins, view.active, view.lenses[0], run, busy || run?.version];
  const where = run && !busy ? { view, pane, run, events } : null;
  redraw($("bests"), inputs, () => {
    const pin = activePin(view);
    if (!where || !pin) return [];
    return messagesOf(where.run).flatMap(({ name, tokens }) => {
      const button = bestButton(where, pin, "best", tokens);
      return button ? [make("li", {}, make("b", {}, name), button)] : [];
    });
  });
  redraw($("pins"), inputs, () =>
    view.pins.map((pin) => {
      const name = visible(pin);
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
        where && bestButton(where, pin, "best", where.run.tokens),
        make(
          "button",
          button("remove", () => events.remove(pin), { "aria-label": `Unpin ${name}` }),
          "×",
        ),
      );
    }),
  );
}
