// The pinned tokens and phrases: each chooses the shading, names its best cell and jumps there.

import { bestCell, messagesOf } from "./best.js";
import { $, make, redraw } from "./dom.js";
import { isPhrase, measureOf, pinName } from "./measures.js";
import { activePin, dot } from "./shading.js";
import { blockOf } from "./text.js";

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
 * @param {PlacedToken[]} tokens
 */
function bestButton({ view, pane, run, events }, pin, tokens) {
  const best = bestCell(run, view.lenses[0], pin, tokens);
  if (!best) return null;
  const { position, column, value } = best;
  const place = `${pane === "edited" ? "edited, " : ""}block ${blockOf(run.meta.sites[column])}, position ${position}`;
  const attributes = {
    type: "button",
    "data-key": `best-${pin.id}-${tokens[0].position}`,
    title: isPhrase(pin) ? "Position 0 is left out." : "Position 0 and the rows of the word itself are left out.",
    click: () => events.jump({ pane, position, column }, pin),
  };
  return make("button.best", attributes, `best ${measureOf(pin).text(value)}: ${place}`);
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
      const button = bestButton(where, pin, tokens);
      return button ? [make("li", {}, make("b", {}, name), button)] : [];
    });
  });
  redraw($("pins"), inputs, () =>
    view.pins.map((pin) => {
      const name = pinName(pin);
      /** @param {string} key @param {() => void} click @param {Record<string, unknown>} more */
      const button = (key, click, more = {}) => ({ type: "button", "data-key": `${key}-${pin.id}`, click, ...more });
      return make(
        "li",
        {},
        make(
          "button",
          button("shade", () => events.toggle(pin), {
            "aria-pressed": String(pin.id === view.active),
            title: isPhrase(pin) ? "Shade by this phrase's score" : "Shade by this token's rank",
          }),
          dot(pin),
          make("span.token", {}, name),
        ),
        where && bestButton(where, pin, where.run.tokens),
        make(
          "button",
          button("remove", () => events.remove(pin), { "aria-label": `Unpin ${name}` }),
          "×",
        ),
      );
    }),
  );
}
