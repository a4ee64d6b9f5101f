// One cell in full: its top tokens through each lens, and on request its sparse decomposition.

import { ask } from "./api.js";
import { SINK, SINK_NOTE } from "./caption.js";
import { $, make, redraw, styled } from "./dom.js";
import { blockOf, lensName, visible } from "./text.js";
import { whyButton } from "./why.js";

/** @import {Run} from "./run.js" */
/** @import {Cell, Question, Token, View} from "./types.js" */

/**
 * @param {string} key
 * @param {Token} token
 * @param {number} share
 * @param {string} value
 * @param {(token: Token) => void} pin
 * @param {import("./dom.js").Child} [beside]
 */
function entry(key, token, share, value, pin, beside) {
  const attributes = { type: "button", "data-key": key, title: `Pin ${visible(token)}`, click: () => pin(token) };
  const button = make("button.entry", attributes, make("span.token", {}, visible(token)), make("span", {}, value));
  return make("li", {}, styled(button, { "--share": `${100 * share}%` }), beside);
}

/**
 * @param {Run | null} run
 * @param {Cell | null} cell
 * @param {View} view
 * @param {(token: Token) => void} pin
 * @param {(question: Question) => void} explain
 */
export function drawDetail(run, cell, view, pin, explain) {
  const rows = view.lenses.map((lens) => cell && run?.row(lens, cell.position));
  redraw($("detail"), [run, cell?.position, cell?.column, String(view.lenses), ...rows], () => {
    if (!run || !cell) return [];
    const block = blockOf(run.meta.sites[cell.column]);
    const place = `${cell.pane === "edited" ? "Edited, block" : "Block"} ${block}, position ${cell.position}: `;
    const lists = view.lenses.flatMap((lens, index) => {
      const entries = (rows[index]?.top(cell.column) ?? []).map(({ id, logit, logprob, rank }) => {
        const share = Math.exp(logprob ?? Number.NEGATIVE_INFINITY);
        return entry(
          `${index}-${rank}`,
          run.name(id),
          share,
          logprob === undefined ? `logit ${logit.toFixed(2)}` : `${(100 * share).toFixed(1)}%`,
          pin,
          whyButton(cell, lens, run.name(id), explain),
        );
      });
      return [
        make("h3", {}, lensName(lens)),
        entries.length ? make("ol", {}, ...entries) : make("p.muted", {}, "Not read here."),
      ];
    });
    const heading = make("h2", {}, place, make("span.token", {}, visible(run.tokens[cell.position])));
    return [heading, cell.position === SINK && make("p.muted", {}, SINK_NOTE), ...lists];
  });
}

/**
 * Empty while it is awaited.
 * @typedef {{error?: string, share?: number, tokens?: (Token & {weight: number})[]}} Decomposed
 */

/**
 * By run, then lens and cell.
 * @type {WeakMap<Run, Map<string, Decomposed>>}
 */
const decompositions = new WeakMap();

/**
 * @param {Run | null} run
 * @param {Cell | null} cell
 * @param {View} view
 * @param {(token: Token) => void} pin
 * @param {() => void} changed
 */
export function drawDecomposition(run, cell, view, pin, changed) {
  const lens = view.lenses.find((name) => name !== "logit" && run?.canRead(name)) ?? run?.lens ?? "";
  const key = String([lens, cell?.position, cell?.column]);
  const known = (run && decompositions.get(run)) ?? new Map();
  /** @type {Decomposed | undefined} */
  const found = known.get(key);
  redraw($("decomposition"), [run, key, found], () => {
    if (!run || !cell) return [];
    const click = async () => {
      if (found && !found.error) return;
      decompositions.set(run, known.set(key, {}));
      changed();
      const input_token_ids = run.tokens.slice(0, cell.position + 1).map((token) => token.id);
      const request = {
        input_token_ids,
        site: run.meta.sites[cell.column],
        position: cell.position,
        lens,
        interventions: run.request.interventions,
      };
      known.set(key, await ask("decompose", request).catch((error) => ({ error: error.message })));
      changed();
      // The frame that `changed` asked for comes first, so the list is there by then.
      requestAnimationFrame(() => $("decomposition").scrollIntoView({ block: "nearest" }));
    };
    const tokens = [...(found?.tokens ?? [])].sort((a, b) => b.weight - a.weight);
    const share = `${(100 * (found?.share ?? 0)).toFixed(1)}% of this residual's squared length`;
    const summary = `${tokens.length} tokens' directions (${lensName(lens)}) span ${share}. Their weights:`;
    return [
      make("button", { type: "button", "data-key": "decompose", click }, "Decompose this cell"),
      found?.error
        ? make("p.error", { role: "alert" }, found.error)
        : found && make("h3", {}, found.tokens ? summary : "Working…"),
      make(
        "ol",
        {},
        ...tokens.map((token) =>
          entry(`atom-${token.id}`, token, token.weight / tokens[0].weight, token.weight.toPrecision(3), pin),
        ),
      ),
    ];
  });
}
