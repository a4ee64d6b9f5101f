// A run in words. These come from the run alone, so they always describe what is under them.

import { blockOf, lensName, ranges, visible } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Intervention, View} from "./types.js" */

export const SINK = 0;
export const SINK_NOTE =
  "Position 0 is an attention sink: later tokens park their spare attention here. Its residual is huge, and reads " +
  "as much the same junk for every prompt, so no best cell is taken from this row.";

/** @param {Run} run @param {Intervention} edit */
function describeEdit(run, { kind, sites, token_id, with_token_id, strength, positions }) {
  const tokens = [token_id, with_token_id].filter((id) => id !== undefined).map((id) => visible(run.name(id)));
  const by = kind === "ablate" || kind === "patch" ? "" : `, strength ${strength ?? 1}`;
  const at = positions ? `, positions ${ranges(positions)}` : "";
  const blocks = ranges(sites.map((site) => Number(blockOf(site))));
  return `${kind} ${tokens.join(" ↔ ") || "a vector"} at blocks ${blocks}${by}${at}`;
}

/** @param {Run} run @param {View} view @param {boolean} beside Whether an edited run is shown too. */
export function captionOf(run, view, beside) {
  const { request, meta } = run;
  const lenses = view.lenses.filter((lens) => run.canRead(lens));
  const details = [
    lenses.map(lensName).join(" above "),
    run.edits.some((edit) => typeof edit.token_id === "number") &&
      `edited along directions from the ${lensName(run.lens)}`,
    request.filter_non_word_tokens && "words only",
    request.temperature && `temperature ${request.temperature}, seed ${meta.seed}`,
    lenses.length < view.lenses.length && `only the ${lensName(run.lens)} and the logit lens can read this edit`,
    meta.ignored?.length && `no effect: ${meta.ignored.slice(0, 5).join(", ")}${meta.ignored.length > 5 ? ", …" : ""}`,
  ];
  const count = request.chat?.length;
  const input = count ? `chat of ${count} ${count > 1 ? "messages" : "message"}` : "prompt";
  const edits = run.edits.map((edit) => describeEdit(run, edit)).join("; ");
  return {
    title: edits ? `Edited: ${edits}` : `${beside ? "Unedited" : "A"} ${input}, ${meta.prompt_length} tokens`,
    details: details.filter(Boolean).join("; "),
    partial: {
      running: "Still running.",
      stopped: "Stopped: this run is partial.",
      failed: "Cut off: this run is partial.",
      done: "",
    }[run.outcome],
  };
}

/** @param {Run} run */
export function endingOf({ done, meta }) {
  if (!done) return "";
  return done.finish_reason === "length"
    ? `cut at the limit of ${meta.max_new_tokens} new tokens`
    : "the model ended here";
}

/**
 * What begins at each position where something does: a message, by its role, or the model's own tokens.
 * @param {Run} run
 */
export function beginningsOf({ prompt, request, meta }) {
  const beginnings = new Map([[meta.prompt_length, request.chat ? "answer" : "output"]]);
  const seen = new Set();
  for (const { position, message } of prompt) {
    if (typeof message !== "number" || seen.has(message)) continue;
    seen.add(message);
    beginnings.set(position, request.chat?.[message].role ?? "message");
  }
  return beginnings;
}
