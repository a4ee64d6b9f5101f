// The runs that are shown, and all the server's work on them. A run is replaced only once its successor has begun.

import { analyze, ask, findTokens } from "./api.js";
import { inputOf, interventionsOf, requestOf } from "./draft.js";
import { isPhrase } from "./measures.js";
import { withPin } from "./pins.js";
import { Run } from "./run.js";

/** @import {Draft, Lengths, Model, PaneName, Request, Token, View} from "./types.js" */

/** @param {unknown} first @param {unknown} second */
const same = (first, second) => JSON.stringify(first) === JSON.stringify(second);

/**
 * All that decides a position's readout, besides the tokens up to it.
 * @param {Request} request
 */
const settingsOf = ({ lens, top_k, filter_non_word_tokens, interventions }) => [
  lens,
  top_k,
  filter_non_word_tokens,
  interventions,
];

export class Session {
  /** @type {Run | null} */
  base = null;
  /** @type {Run | null} */
  edited = null;
  /** @type {"running" | "filling" | null} */
  busy = null;
  #controller = new AbortController();
  /**
   * How far the edits of the draft that is being run have come.
   * @type {"waiting" | "running" | "dropped" | null}
   */
  #edits = null;

  /** @param {View} view @param {(begun?: Run) => void} changed */
  constructor(view, changed) {
    this.view = view;
    this.changed = changed;
  }

  get runs() {
    return [this.base, this.edited].filter((run) => run !== null);
  }

  get pinnedIds() {
    return this.view.pins.filter((pin) => !isPhrase(pin)).map((pin) => pin.id);
  }

  get phrases() {
    return this.view.pins.filter(isPhrase).map((pin) => pin.text);
  }

  /**
   * The draft that would give these very runs again.
   * @returns {Draft | null}
   */
  get shown() {
    const draft = this.base?.draft;
    return draft
      ? { ...draft, seed: String(this.base?.meta.seed ?? draft.seed), edits: this.edited?.draft?.edits ?? [] }
      : null;
  }

  /** @returns {Lengths} */
  get lengths() {
    const cut = (/** @type {Run | null} */ run) =>
      run?.outcome === "stopped" || run?.outcome === "failed" ? run.tokens.length : undefined;
    return { base: cut(this.base), edited: cut(this.edited) };
  }

  stop() {
    this.#controller.abort();
    for (const run of this.runs) if (run.outcome === "running") run.outcome = "stopped";
    this.busy = this.#edits = null;
    this.changed();
  }

  clear() {
    this.stop();
    this.base = this.edited = null;
  }

  /** The edited run goes, whether it is over, under way or still to come. The unedited one goes on. */
  dropEdits() {
    if (this.#edits === "waiting") this.#edits = "dropped";
    if (this.#edits === "running") this.stop();
    this.edited = null;
    this.changed();
  }

  /**
   * Run a draft, and then its edits. With `keep`, an unedited run that has the same request stays as it is. `pins` are
   * texts that take the place of the view's pins.
   * @param {Draft} draft
   * @param {Model} model
   * @param {{keep?: boolean, lengths?: Lengths, pins?: string[]}} options
   */
  run(draft, model, { keep = false, lengths = {}, pins }) {
    return this.#work("running", async (signal) => {
      this.#edits = "waiting";
      const request = requestOf(draft, model);
      if (pins) {
        this.view.pins = (await findTokens(pins, signal)).reduce(withPin, []);
        this.view.active = this.view.pins[0]?.id ?? null;
      }
      const interventions = await interventionsOf(draft, model, signal);
      const earlier = { base: this.base, edited: this.edited };
      /** @param {PaneName} pane @param {Request} asked */
      const stream = async (pane, asked) => {
        const kept = draft.chat ? await this.#keptPositions(earlier[pane], asked, inputOf(draft, model), signal) : 0;
        await this.#stream({ ...asked, read_from: kept || undefined }, lengths[pane], signal, (meta) => {
          const run = new Run(meta, asked, draft);
          if (kept && earlier[pane]) run.inherit(earlier[pane], kept);
          this.edited = null;
          this[pane] = run;
          return run;
        });
      };
      if (!(keep && this.base?.done && same(this.base.request, request))) await stream("base", request);
      if (!interventions.length || this.#edits !== "waiting") {
        this.edited = null;
        return;
      }
      this.#edits = "running";
      // The same seed makes the same draws, so that only the edit can change the completion.
      await stream("edited", { ...request, seed: this.base?.meta.seed, interventions });
    });
  }

  /** Whether the view needs what the runs lack: a new pin's ranks, a phrase's scores, or another lens. */
  get incomplete() {
    return this.runs.some((run) => this.view.lenses.some((lens) => run.canRead(lens) && this.#hasGaps(run, lens)));
  }

  /** @param {Run} run @param {string} lens */
  #hasGaps(run, lens) {
    return run.lacking(lens, this.pinnedIds).length + run.unscored(lens, this.phrases).length > 0;
  }

  /**
   * Read those, on the same tokens.
   * @param {Model} model
   */
  complete(model) {
    return this.#work("filling", (signal) => this.#fill(this.runs, this.view.lenses, model, signal));
  }

  /**
   * Read what a run lacks through these lenses, beside any other work, which it neither stops nor waits for.
   * @param {Run} run
   * @param {string[]} lenses
   * @param {Model} model
   */
  readWhole(run, lenses, model) {
    return this.#fill([run], lenses, model, new AbortController().signal);
  }

  /**
   * @param {"running" | "filling"} kind
   * @param {(signal: AbortSignal) => Promise<void>} work
   * @returns Whether it ran to its end.
   */
  async #work(kind, work) {
    this.stop();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    this.busy = kind;
    try {
      await work(signal);
    } catch (error) {
      if (signal.aborted) return false;
      for (const run of this.runs) if (run.outcome === "running") run.outcome = "failed";
      throw error;
    } finally {
      if (!signal.aborted) this.busy = this.#edits = null;
      this.changed();
    }
    return !signal.aborted;
  }

  /**
   * How many of a chat's first positions an earlier run has already read.
   * @param {Run | null} earlier
   * @param {Request} request
   * @param {Request} input
   * @param {AbortSignal} signal
   */
  async #keptPositions(earlier, request, input, signal) {
    if (!earlier || !same(settingsOf(earlier.request), settingsOf(request))) return 0;
    /** @type {{tokens: Token[]}} */
    const { tokens } = await ask("tokenize", input, signal);
    const differing = tokens.findIndex((token, position) => token.id !== earlier.tokens[position]?.id);
    return differing < 0 ? tokens.length - 1 : differing;
  }

  /**
   * @param {Request} request
   * @param {number | undefined} length Where to stop.
   * @param {AbortSignal} signal
   * @param {(meta: import("./types.js").MetaLine) => Run} begin
   */
  async #stream(request, length, signal, begin) {
    /** @type {Run | undefined} */
    let run;
    for await (const line of analyze({ ...request, pinned_token_ids: this.pinnedIds }, signal)) {
      if (run && run.tokens.length === length && line.kind !== "prompt") {
        run.outcome = "stopped";
        return;
      }
      if (line.kind === "meta") run = begin(line);
      run?.add(line);
      this.changed(line.kind === "meta" ? run : undefined);
    }
  }

  /**
   * Phrases come last, and apart from the runs, so that a new or a refused one holds up nothing else.
   * @param {Run[]} runs
   * @param {string[]} lenses
   * @param {Model} model
   * @param {AbortSignal} signal
   */
  async #fill(runs, lenses, model, signal) {
    const pairs = runs.flatMap((run) => lenses.filter((lens) => run.canRead(lens)).map((lens) => ({ run, lens })));
    for (const { run, lens } of pairs) await this.#readRanks(run, lens, model, signal);
    for (const { run, lens } of pairs) await this.#readScores(run, lens, signal);
  }

  /** @param {Run} run @param {string} lens @param {Model} model @param {AbortSignal} signal */
  async #readRanks(run, lens, model, signal) {
    const ids = this.pinnedIds;
    const ranks = {
      sites: run.meta.sites.filter((site) => model.lenses.get(lens)?.includes(site) ?? true),
      modes: [lens === "logit" ? lens : "jacobian"],
      lens: lens === "logit" ? run.lens : lens,
      top_k: run.lacking(lens, []).length ? run.request.top_k : 1,
      filter_non_word_tokens: run.request.filter_non_word_tokens,
      pinned_token_ids: ids,
      logprobs: true,
    };
    await this.#readAgain(run, run.lacking(lens, ids), ranks, signal, (line) => run.addResults(line, lens));
  }

  /** @param {Run} run @param {string} lens @param {AbortSignal} signal */
  async #readScores(run, lens, signal) {
    const { phrases } = this;
    const concepts = phrases.map((text) => ({ name: text, terms: [text] }));
    const scores = { sites: [], lens: run.lens, concept_sites: run.meta.sites, concepts };
    await this.#readAgain(run, run.unscored(lens, phrases), scores, signal, (line) => run.addScores(line, phrases));
  }

  /**
   * Read some positions of a run again, on the same tokens and with the same edits.
   * @param {Run} run
   * @param {number[]} positions
   * @param {Request} fields
   * @param {AbortSignal} signal
   * @param {(line: import("./types.js").TokenLine) => void} take
   */
  async #readAgain(run, positions, fields, signal, take) {
    if (!positions.length) return;
    const request = {
      input_token_ids: run.tokens.slice(0, positions[positions.length - 1] + 1).map((token) => token.id),
      max_new_tokens: 0,
      read_positions: positions,
      interventions: run.request.interventions,
      ...fields,
    };
    for await (const line of analyze(request, signal)) {
      if (line.kind === "meta") run.learnNames(line);
      if (line.kind === "token") take(line);
      this.changed();
    }
  }
}
