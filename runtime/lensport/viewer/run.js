// A run: one request, and all that has been read of it. Everything on screen is drawn from runs, never from the form.

import { textOf } from "./text.js";

/** @import {DoneLine, Draft, Line, MetaLine, Outcome, PlacedToken, Ranked, Request, Token, TokenLine} from "./types.js" */

/** One position through one lens, at every column. Long runs have millions of entries, hence the typed arrays. */
export class Row {
  /**
   * Each pin's rank, logit and log-probability, for one column after another.
   * @type {Map<number, Float64Array>}
   */
  pins = new Map();
  /**
   * Each phrase's score at every column, or NaN where it has none.
   * @type {Map<string, Float64Array>}
   */
  scores = new Map();

  /** @param {number} position @param {number} columns @param {number} k */
  constructor(position, columns, k) {
    this.position = position;
    this.k = k;
    this.ids = new Int32Array(columns * k).fill(-1);
    this.logits = new Float64Array(columns * k);
    this.logprobs = new Float64Array(columns * k).fill(Number.NaN);
  }

  /** @param {number} column @returns {Ranked[]} */
  top(column) {
    const entries = Array.from({ length: this.k }, (_, index) => {
      const at = column * this.k + index;
      return entry(this.ids[at], index + 1, this.logits[at], this.logprobs[at]);
    });
    return entries.filter(({ id }) => id >= 0);
  }

  /** @param {number} column @param {number[]} ids @returns {Ranked[]} */
  pinned(column, ids) {
    return ids.flatMap((id) => {
      const own = this.pins.get(id);
      return own ? [entry(id, own[3 * column], own[3 * column + 1], own[3 * column + 2])] : [];
    });
  }
}

/**
 * @param {number} id
 * @param {number} rank
 * @param {number} logit
 * @param {number} logprob
 */
const entry = (id, rank, logit, logprob) => ({ id, logit, rank, logprob: Number.isNaN(logprob) ? undefined : logprob });

export class Run {
  /** @type {PlacedToken[]} */
  prompt = [];
  /** @type {PlacedToken[]} */
  tokens = [];
  /**
   * By lens, then position.
   * @type {Map<string, (Row | undefined)[]>}
   */
  rows = new Map();
  /** @type {Map<number, Token>} */
  names = new Map();
  /** @type {DoneLine | null} */
  done = null;
  /** @type {Outcome} */
  outcome = "running";
  version = 0;

  /**
   * @param {MetaLine} meta
   * @param {Request} request
   * @param {Draft | null} draft What was typed, unless it is a saved run.
   */
  constructor(meta, request, draft) {
    this.meta = meta;
    this.request = request;
    this.draft = draft;
    this.lens = meta.lens ?? "jacobian";
    this.columns = new Map(meta.sites.map((site, column) => [site, column]));
  }

  get edits() {
    return this.meta.interventions ?? [];
  }

  get completion() {
    return this.done?.completion ?? textOf(this.tokens.filter((token) => token.generated));
  }

  /**
   * An edit's directions come from its lens, so reading through another would be another experiment.
   * @param {string} lens
   */
  canRead(lens) {
    return lens === "logit" || lens === this.lens || !this.edits.length;
  }

  /** @param {number} id @returns {Token} */
  name(id) {
    return this.names.get(id) ?? { id, text: `#${id}` };
  }

  /** @param {string} lens @param {number} position */
  row(lens, position) {
    return position < this.tokens.length ? this.rows.get(lens)?.[position] : undefined;
  }

  /**
   * In the whole vocabulary, or 0 if it is not known. Under the word filter, the top list ranks only words.
   * @param {Row | undefined} row
   * @param {number} column
   * @param {number} id
   */
  rank(row, column, id) {
    const pinned = row?.pins.get(id);
    if (pinned || !row || this.request.filter_non_word_tokens) return pinned?.[3 * column] ?? 0;
    for (let index = 0; index < row.k; index++) if (row.ids[column * row.k + index] === id) return index + 1;
    return 0;
  }

  /**
   * The positions that lack this lens's readout, or one of these pins.
   * @param {string} lens
   * @param {number[]} ids
   */
  lacking(lens, ids) {
    const has = (/** @type {Row | undefined} */ row) => row && ids.every((id) => row.pins.has(id));
    return this.tokens.map((token) => token.position).filter((position) => !has(this.row(lens, position)));
  }

  /**
   * The positions that have this lens's readout, and lack the score of one of these phrases.
   * @param {string} lens
   * @param {string[]} phrases
   */
  unscored(lens, phrases) {
    const lacks = (/** @type {Row | undefined} */ row) => row && !phrases.every((text) => row.scores.has(text));
    return this.tokens.map((token) => token.position).filter((position) => lacks(this.row(lens, position)));
  }

  /**
   * Take over the readouts of the first `count` positions of a run with the same start.
   * @param {Run} earlier
   * @param {number} count
   */
  inherit(earlier, count) {
    this.names = new Map(earlier.names);
    for (const [lens, rows] of earlier.rows) this.rows.set(lens, rows.slice(0, count));
  }

  /** @param {MetaLine} meta */
  learnNames({ named_tokens = [] }) {
    for (const token of named_tokens) if (!this.names.has(token.id)) this.names.set(token.id, token);
  }

  /** @param {Line} line */
  add(line) {
    if (line.kind === "meta") this.learnNames(line);
    if (line.kind === "prompt") this.prompt = line.tokens;
    if (line.kind === "done") [this.done, this.outcome] = [line, "done"];
    if (line.kind === "token") {
      const { position, id, text, bytes_base64, generated } = line;
      this.tokens.push({ position, id, text, bytes_base64, generated });
      this.names.set(id, { id, text, bytes_base64 });
      this.addResults(line, this.lens);
      this.addScores(line, this.meta.concepts ?? []);
    }
    this.version++;
  }

  /**
   * A score belongs to the residual and not to a lens, so every lens's row takes it.
   * @param {TokenLine} line
   * @param {string[]} phrases In the order of its scores.
   */
  addScores({ position, concepts }, phrases) {
    if (!concepts) return;
    const bySite = new Map(concepts.map(({ site, scores }) => [site, scores]));
    for (const [index, text] of phrases.entries()) {
      const own = Float64Array.from(this.meta.sites, (site) => bySite.get(site)?.[index] ?? Number.NaN);
      for (const rows of this.rows.values()) rows[position]?.scores.set(text, own);
    }
    this.version++;
  }

  /**
   * A row that is already there takes only the pins.
   * @param {TokenLine} line
   * @param {string} lens Of the `jacobian` mode.
   */
  addResults({ position, results }, lens) {
    const fresh = new Set();
    for (const { mode, site, top, pinned } of results) {
      const name = mode === "logit" ? mode : lens;
      const rows = this.rows.get(name) ?? [];
      const row = rows[position] ?? new Row(position, this.columns.size, Math.max(1, top.length));
      const column = this.columns.get(site) ?? 0;
      if (!rows[position]) fresh.add(row);
      rows[position] = row;
      this.rows.set(name, rows);
      for (const [index, { id, text, bytes_base64, logit, logprob }] of fresh.has(row) ? top.entries() : []) {
        const at = column * row.k + index;
        row.ids[at] = id;
        row.logits[at] = logit;
        row.logprobs[at] = logprob ?? Number.NaN;
        if (!this.names.has(id)) this.names.set(id, { id, text, bytes_base64 });
      }
      for (const { id, rank, logit, logprob } of pinned ?? []) {
        const own = row.pins.get(id) ?? new Float64Array(3 * this.columns.size);
        own.set([rank, logit, logprob ?? Number.NaN], 3 * column);
        row.pins.set(id, own);
      }
    }
    this.version++;
  }
}
