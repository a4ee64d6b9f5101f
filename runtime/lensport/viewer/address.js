// The page's state in the browser's history, which survives a reload and Back, and in a link's fragment, which is never
// sent.

import { draftOfOldLink, EMPTY } from "./draft.js";
import { visible } from "./text.js";

/** @import {Lengths} from "./session.js" */
/** @import {Draft, Model, Pin, View} from "./types.js" */

/**
 * `shown` gives the runs on screen, and `typed` is in the form. `setAside` is what an example or a transcript replaced.
 * @typedef {{shown: Draft | null, lengths: Lengths, view: View, typed: Draft | null, setAside: Draft | null}} Snapshot
 */

/**
 * Without what is as it started, and without whichever of prompt and chat is not in use.
 * @param {Draft | null} draft
 */
function brief(draft) {
  if (!draft) return undefined;
  const unused = draft.chat ? ["prompt", "transcript"] : ["system", "turns", "message", "transcript", "extras"];
  const defaults = new Map(Object.entries(EMPTY).map(([key, value]) => [key, JSON.stringify(value)]));
  return Object.fromEntries(
    Object.entries(draft).filter(
      ([key, value]) => !unused.includes(key) && defaults.get(key) !== JSON.stringify(value),
    ),
  );
}

/**
 * A link has the runs that are shown. It has what is typed only if there are none, or `withTyped`.
 * @param {Snapshot} snapshot
 * @param {boolean} withTyped
 */
export function linkTo({ shown, lengths, view, typed }, withTyped) {
  const content = { shown: brief(shown), lengths, view, typed: withTyped || !shown ? brief(typed) : undefined };
  return `${location.origin}${location.pathname}${location.search}#${encodeURIComponent(JSON.stringify(content))}`;
}

/**
 * With `keepAddress`, only the entry's state changes. A reload that is under way drops the state if the address moves.
 * @param {Snapshot} snapshot
 * @param {"push" | "replace" | "keepAddress"} how
 */
export function remember(snapshot, how = "replace") {
  const link = snapshot.shown ? linkTo(snapshot, false) : location.origin + location.pathname + location.search;
  const address = how === "keepAddress" ? location.href : link;
  if (how === "push") history.pushState(snapshot, "", address);
  // Changing an entry cancels a Back or Forward that is under way, so one is changed only if it must be.
  else if (address !== location.href || JSON.stringify(snapshot) !== JSON.stringify(history.state))
    history.replaceState(snapshot, "", address);
}

/**
 * Anyone can write a link, so each part of one is given the type that it should have.
 * @param {unknown} found
 * @returns {Draft | null}
 */
function checkedDraft(found) {
  if (!found) return null;
  const draft = { ...EMPTY, ...Object(found) };
  if (Object.entries(EMPTY).some(([key, value]) => typeof draft[key] !== typeof value)) throw new TypeError();
  return {
    ...draft,
    turns: draft.turns.map((/** @type {import("./types.js").Turn} */ turn) => ({
      ...turn,
      message: { ...turn.message, role: turn.message.role.toString() },
    })),
    edits: draft.edits.map((/** @type {object} */ edit) =>
      Object.fromEntries(Object.entries(edit).map(([key, value]) => [key, String(value)])),
    ),
  };
}

/** @param {Model} model @returns {Snapshot | null} */
export function recalled(model) {
  if (history.state) return history.state;
  if (location.hash.length < 2) return null;
  try {
    const link = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    const [first] = model.lenses.keys();
    const old = link.request && {
      ...link,
      lenses: link.lens === "both" ? [first, "logit"] : [link.lens],
      selected: link.cell && { position: link.cell[0], column: link.cell[1] },
    };
    const { lenses, pins = [], active, selected } = old ?? link.view;
    const known = lenses.filter((/** @type {string} */ name) => name === "logit" || model.lenses.has(name));
    pins.forEach(visible);
    return {
      shown: checkedDraft(old ? draftOfOldLink(link, model.sites) : link.shown),
      typed: checkedDraft(link.typed),
      setAside: null,
      lengths: Object(link.lengths),
      view: {
        lenses: known.length ? known.slice(0, 2) : [first],
        pins: pins.map((/** @type {Pin} */ pin, /** @type {number} */ index) => ({
          ...pin,
          id: Number(pin.id),
          colour: Number(pin.colour ?? index),
        })),
        active: active ?? null,
        selected: selected
          ? {
              pane: selected.pane === "edited" ? "edited" : "base",
              position: Number(selected.position),
              column: Number(selected.column),
            }
          : null,
      },
    };
  } catch {
    throw new Error("This link is damaged or cut short, so its view can't be restored. Ask for it again.");
  }
}
