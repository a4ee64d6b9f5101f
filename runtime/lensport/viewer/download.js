// Runs as the protocol's streams, in files.

import { saveFile } from "./dom.js";
import { approximateLenses } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Line, Result, View} from "./types.js" */

/**
 * A download is a run as far as it had come when it was asked for, through one lens and the logit lens.
 * @typedef {{run: Run, lens: string, length: number, ending: Line}} Download
 */

/**
 * One for each run, and for each lens that is shown. A partial run ends in an error line.
 * @param {Run[]} runs
 * @param {View} view
 * @returns {Download[]}
 */
export function downloadsOf(runs, view) {
  return runs.flatMap((run) => {
    const named = view.lenses.filter((lens) => lens !== "logit" && run.canRead(lens));
    const { length } = run.tokens;
    /** @type {Line} */
    const ending = run.done ?? {
      kind: "error",
      code: run.outcome,
      message: `this run is partial: it has ${length} positions`,
    };
    return (named.length ? named : [run.lens]).map((lens) => ({ run, lens, length, ending }));
  });
}

/**
 * @param {Download} download
 * @param {number[]} pinned
 * @param {string[]} phrases
 * @returns {Generator<Line>}
 */
function* linesOf({ run, lens, length, ending }, pinned, phrases) {
  const tokens = run.tokens.slice(0, length);
  const rowsAt = (/** @type {number} */ position) =>
    run.meta.modes.map((mode) => run.row(mode === "logit" ? mode : lens, position));
  // As in the server's own streams, a pin is in every result or in none.
  const ids = pinned.filter((id) =>
    tokens.every(({ position }) => rowsAt(position).every((row) => !row || row.pins.has(id))),
  );
  const edited = run.edits.flatMap((edit) => [edit.token_id ?? [], edit.with_token_id ?? []].flat());
  const named = [...new Set([...ids, ...edited])].map((id) => run.name(id));
  const approximate = approximateLenses.has(lens) || undefined;
  const scored = phrases.filter((text) =>
    tokens.every(({ position }) => rowsAt(position).every((row) => !row || row.scores.has(text))),
  );
  const concepts = scored.length ? { concepts: scored, concept_sites: run.meta.sites } : {};
  yield { ...run.meta, lens, approximate, named_tokens: named.length ? named : undefined, ...concepts };
  yield { kind: "prompt", tokens: run.prompt };
  for (const token of tokens) {
    const rows = rowsAt(token.position);
    /** @type {Result[]} */
    const results = run.meta.sites.flatMap((site, column) =>
      run.meta.modes.flatMap((mode, index) => {
        const top = rows[index]?.top(column).map((each) => ({ ...run.name(each.id), ...each })) ?? [];
        return top.length
          ? [{ mode, site, top, pinned: ids.length ? rows[index]?.pinned(column, ids) : undefined }]
          : [];
      }),
    );
    const row = scored.length ? rows.find(Boolean) : undefined;
    // A score that is NaN is written as null.
    const scoresAt = (/** @type {number} */ column) => scored.map((text) => row?.scores.get(text)?.[column] ?? null);
    const scores = row && run.meta.sites.map((site, column) => ({ site, scores: scoresAt(column) }));
    yield { kind: "token", ...token, results, concepts: scores };
  }
  yield ending;
}

/** @param {Download} download @param {number[]} pinned @param {string[]} phrases */
export function save(download, pinned, phrases) {
  const { run, lens, ending } = download;
  const parts = [
    "lensport",
    lens !== "jacobian" && lens,
    run.edits.length && "edited",
    ending.kind !== "done" && "partial",
  ];
  const lines = Array.from(linesOf(download, pinned, phrases), (line) => `${JSON.stringify(line)}\n`);
  saveFile(`${parts.filter(Boolean).join("-")}.ndjson`, lines, "application/x-ndjson");
}
