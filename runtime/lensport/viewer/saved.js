// The page with one result inside it, and no server.

import { $, field, onSubmit, showError } from "./dom.js";
import { downloadsOf, save } from "./download.js";
import { withPin } from "./pins.js";
import { Run } from "./run.js";
import { Screen } from "./screen.js";
import { Session } from "./session.js";
import { approximateLenses, bytesOf, spellings } from "./text.js";

/** @import {Line, MetaLine, Request, View} from "./types.js" */

/**
 * @param {{request: Request, messages: [MetaLine, ...Line[]], names: Record<number, string>}} saved
 * @param {View} view
 */
export function openSaved({ request, messages, names }, view) {
  const session = new Session(view, () => {});
  const screen = new Screen(session, () => {});
  const run = new Run(messages[0], request, null);
  for (const [id, text] of Object.entries(names)) run.names.set(Number(id), { id: Number(id), text });
  for (const line of messages) run.add(line);
  if (run.meta.approximate) approximateLenses.add(run.lens);
  const lenses = run.meta.modes.map((mode) => (mode === "logit" ? mode : run.lens));
  const pinned = /** @type {number[]} */ (request.pinned_token_ids ?? []);
  const concepts = run.meta.concepts ?? [];
  const phrases = concepts.map((text, index) => ({ id: -1 - index, text }));
  const pins = [...pinned.map((id) => run.name(id)), ...phrases].reduce(withPin, []);
  document.body.classList.add("saved");
  $("model").textContent = `${run.meta.model_repo} @ ${run.meta.model_revision.slice(0, 8)}`;
  session.base = run;
  screen.offerLenses(lenses);
  screen.change({ lenses: lenses.slice(0, 1), pins, active: pins[0]?.id ?? null });
  $("download").addEventListener("click", () => {
    for (const download of downloadsOf([run], view)) save(download, pinned, concepts);
  });
  onSubmit("pin-form", () => {
    const byBytes = new Map([...run.names.values()].map((token) => [String(bytesOf(token)), token]));
    const phrase = phrases.find(({ text }) => text === field("pin-text").value.trim());
    const token =
      phrase ??
      spellings(field("pin-text").value)
        .map((bytes) => byBytes.get(String(bytes)))
        .find(Boolean);
    showError("pin-error", token ? null : `“${field("pin-text").value}” is not among this saved result's tokens.`);
    if (!token) return;
    screen.pin(token);
    field("pin-text").value = "";
  });
}
