// Links. One holds the runs on screen and how they are looked at, in the address's fragment, which is never sent.

import { draftOfOldLink, EMPTY } from "./draft.js";
import { visible } from "./text.js";

/** @import {Draft, Model, Pin, Question, Snapshot} from "./types.js" */

/**
 * Without what is as it started, and without whatever was in the form but took no part in the run.
 * @param {Draft} draft
 */
function brief(draft) {
  const unused = ["message", "transcript", ...(draft.chat ? ["prompt"] : ["system", "turns", "extras"])];
  const defaults = new Map(Object.entries(EMPTY).map(([key, value]) => [key, JSON.stringify(value)]));
  return Object.fromEntries(
    Object.entries(draft).filter(
      ([key, value]) => !unused.includes(key) && defaults.get(key) !== JSON.stringify(value),
    ),
  );
}

/** @param {Pick<Snapshot, "shown" | "lengths" | "view">} snapshot */
export function linkTo({ shown, lengths, view }) {
  const page = location.origin + location.pathname + location.search;
  return shown ? `${page}#${encodeURIComponent(JSON.stringify({ shown: brief(shown), lengths, view }))}` : page;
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
    extras: Object(draft.extras),
    turns: draft.turns.map((/** @type {import("./types.js").Turn} */ turn) => ({
      ...turn,
      message: { ...turn.message, role: turn.message.role.toString() },
    })),
    edits: draft.edits.map((/** @type {object} */ edit) =>
      Object.fromEntries(Object.entries(edit).map(([key, value]) => [key, String(value)])),
    ),
  };
}

/** @param {Question} question @returns {Question} */
function checkedQuestion({ position, column, lens, id, head }) {
  return {
    position: Number(position),
    column: Number(column),
    lens: String(lens),
    id: Number(id),
    head: head ? { block: Number(head.block), head: Number(head.head) } : null,
  };
}

/**
 * The link in the address. Those of earlier releases are read too.
 * @param {Model} model
 * @returns {Snapshot}
 */
export function readLink(model) {
  try {
    const link = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    const [first] = model.lenses.keys();
    const old = link.request && {
      ...link,
      lenses: link.lens === "both" ? [first, "logit"] : [link.lens],
      selected: link.cell && { position: link.cell[0], column: link.cell[1] },
    };
    const { lenses, pins = [], active, selected, why, compact, corner } = old ?? link.view;
    const shown = checkedDraft(old ? draftOfOldLink(link, model.sites) : link.shown);
    pins.forEach(visible);
    return {
      shown,
      typed: checkedDraft(link.typed) ?? shown ?? EMPTY,
      setAside: null,
      lengths: Object(link.lengths),
      view: {
        lenses: lenses.map(String).slice(0, 2),
        compact: Boolean(compact),
        corner: corner && { top: Number(corner.top), left: Number(corner.left), showsCell: Boolean(corner.showsCell) },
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
        why: why ? checkedQuestion(why) : null,
      },
    };
  } catch {
    throw new Error("This link is damaged or cut short, so its view can't be restored. Ask for it again.");
  }
}
