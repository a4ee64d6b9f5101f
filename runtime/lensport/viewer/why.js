// The "Why?" panel: it asks the server what makes up one token's logit in one cell, and draws the answer.

import { attribute } from "./api.js";
import {
  COLOUR_KEY,
  headMap,
  headName,
  largestParts,
  readingTitle,
  sameHead,
  signed,
  sourcesOf,
  subjectOf,
} from "./attribution.js";
import { $, make, redraw, styled } from "./dom.js";
import { visible } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Attribution, Cell, Head, HeadReading, Question, Token} from "./types.js" */

const MOST_BLOCK_LABELS = 16;
/** @type {Record<string, [number, number]>} */
const MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const BY_BLOCKS = "This bundle splits a logit only by blocks. Export it again to see its heads and source tokens.";

/** @param {Question} question */
const keyOf = ({ position, column, lens, id }) => `why-${[position, column, encodeURIComponent(lens), id].join("-")}`;

/**
 * The button that asks about a token in a cell. The server explains only unedited runs, so an edited one has none.
 * @param {Cell} cell
 * @param {string} lens
 * @param {Token} token
 * @param {(question: Question) => void} ask
 */
export function whyButton({ pane, position, column }, lens, token, ask) {
  const question = { position, column, lens, id: token.id, head: null };
  const attributes = { type: "button", "data-key": keyOf(question), "aria-label": `Why? ${visible(token)}` };
  return pane === "base" && make("button.why.live", { ...attributes, click: () => ask(question) }, "Why?");
}

export class Why {
  /**
   * The answer on screen. It stays while the same logit is asked about again with another head.
   * @type {Attribution | null}
   */
  found = null;
  #error = "";
  /** @type {{run: Run, question: Question} | null} */
  #asked = null;
  #controller = new AbortController();

  /** @param {{ask: (question: Question | null) => void, pin: (token: Token) => void, changed: () => void}} events */
  constructor(events) {
    this.events = events;
    $("why").addEventListener("keydown", ({ key }) => key === "Escape" && this.#close());
  }

  /** The chosen head's reading, once it has come. */
  get reading() {
    return this.found?.head_readings.find((each) => sameHead(each, this.#asked?.question.head));
  }

  /** @param {Run | null} run @param {Question | null} question */
  draw(run, question) {
    const exists = run && question && run.tokens[question.position] && run.meta.sites[question.column];
    $("why").hidden = !exists;
    if (!exists) {
      this.#controller.abort();
      this.#asked = this.found = null;
      return;
    }
    if (run !== this.#asked?.run || question !== this.#asked.question) this.#fetch(run, question);
    const { found } = this;
    const retry = make("button", { type: "button", "data-key": "retry", click: () => this.#retry() }, "Try again");
    redraw($("why-head"), [question, found, this.#error], () => [
      make("h2", {}, "Why ", make("span.token", {}, visible(found?.token ?? run.name(question.id))), "?"),
      make("span.muted", {}, found ? `${subjectOf(found)} ${COLOUR_KEY}` : this.#error ? "" : "Working…"),
      make("button", { type: "button", "data-key": "close", click: () => this.#close() }, "Close"),
      this.#error && make("p.error", { role: "alert" }, this.#error, retry),
    ]);
    redraw($("why-body"), [question, found, this.#error], () => (found ? this.#sections(found, question) : []));
  }

  /** @param {Run} run @param {Question} question */
  async #fetch(run, question) {
    if (run !== this.#asked?.run || keyOf(question) !== keyOf(this.#asked.question)) this.found = null;
    this.#asked = { run, question };
    this.#error = "";
    this.#controller.abort();
    if (this.found && (!question.head || this.reading)) return;
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    const request = {
      input_token_ids: run.tokens.slice(0, question.position + 1).map((token) => token.id),
      site: run.meta.sites[question.column],
      token_id: question.id,
      ...(question.lens === "logit" ? { mode: "logit" } : { lens: question.lens }),
      read_heads: question.head ? [question.head] : [],
    };
    try {
      const found = await attribute(request, signal);
      if (!signal.aborted) this.found = found;
    } catch (error) {
      if (!signal.aborted) this.#error = /** @type {Error} */ (error).message;
    }
    this.events.changed();
  }

  #retry() {
    if (this.#asked) this.events.ask({ ...this.#asked.question });
    $("why").focus();
  }

  /** The focus goes back to the button that opened the panel, or to the grid if another cell is chosen by now. */
  #close() {
    const opener = this.#asked && document.querySelector(`[data-key="${CSS.escape(keyOf(this.#asked.question))}"]`);
    /** @type {HTMLElement} */ (opener ?? document.querySelector("#base .grid")).focus();
    this.events.ask(null);
  }

  /** @param {Attribution} found @param {Question} question */
  #sections(found, question) {
    /**
     * The attributes of a button that chooses a head, or lets it go if it is chosen.
     * @param {Head} head
     * @param {string} place
     */
    const choosing = ({ block, head }, place) => {
      const chosen = sameHead({ block, head }, question.head);
      const click = () => this.events.ask({ ...question, head: chosen ? null : { block, head } });
      return { type: "button", "data-key": `${place}-${block}-${head}`, "aria-pressed": String(chosen), click };
    };
    const parts = largestParts(found).map(({ name, value, share, fill, head }) => {
      const texts = [make("span", {}, name), make("span", {}, signed(value))];
      const entry = head ? make("button.entry", choosing(head, "part"), ...texts) : make("div.entry", {}, ...texts);
      return make("li", {}, styled(entry, { "--share": `${100 * share}%`, "--bar": fill }));
    });
    const columns = headMap(found);
    const heads = columns.length
      ? [make("h3", {}, "Heads, by block"), mapOf(columns, question.head, choosing), this.#readingOf(question.head)]
      : [found.parts.some((part) => part.kind === "block") && make("p.muted", {}, BY_BLOCKS)];
    return [
      make("div.parts", {}, make("h3", {}, "Largest parts"), make("ol", {}, ...parts)),
      make("div.heads", {}, ...heads, ...sourcesText(found, this.reading)),
    ];
  }

  /** @param {Head | null} head */
  #readingOf(head) {
    const { reading } = this;
    if (!head) return make("p.muted.head-tokens", {}, "Choose a head to read its output through the lens.");
    if (!reading) return make("p.muted.head-tokens", {}, this.#error ? "" : `Reading ${headName(head).toLowerCase()}…`);
    const tokens = reading.top.map(({ id, text, bytes_base64, logit }) => {
      const token = { id, text, bytes_base64 };
      const title = `Pin ${visible(token)}, to whose logit this head adds ${signed(logit)}`;
      const attributes = { type: "button", "data-key": `top-${id}`, title, click: () => this.events.pin(token) };
      return make("button.token", attributes, visible(token));
    });
    return make("p.head-tokens", {}, make("span", {}, readingTitle(reading)), ...tokens);
  }
}

/**
 * A column for each block, and a row for each head. It is one stop for Tab, and the arrow keys move within it.
 * @param {ReturnType<typeof headMap>} columns
 * @param {Head | null} chosen
 * @param {(head: Head, place: string) => Record<string, unknown>} choosing
 */
function mapOf(columns, chosen, choosing) {
  const cells = columns.flat();
  const largest = cells.reduce((best, cell) => (Math.abs(cell.value) > Math.abs(best.value) ? cell : best));
  const entrance = cells.find((cell) => sameHead(cell, chosen)) ?? largest;
  /** @param {HTMLElement} element @param {number} column @param {number} row */
  const placed = (element, column, row) => styled(element, { "grid-area": `${row + 2} / ${column + 2}` });
  /** @param {KeyboardEvent} event @param {number} x @param {number} y */
  const move = (event, x, y) => {
    if (!MOVES[event.key] || event.altKey) return;
    event.preventDefault();
    const [right, down] = MOVES[event.key];
    // A hybrid's blocks differ in their numbers of heads.
    const column = buttons[x + right] ?? [];
    column[Math.min(y + down, column.length - 1)]?.focus();
  };
  /** @type {HTMLElement[][]} */
  const buttons = columns.map((column, x) =>
    column.map((cell, y) => {
      const name = `${headName(cell)}: ${signed(cell.value)}`;
      const button = make("button", {
        ...choosing(cell, "map"),
        title: name,
        "aria-label": name,
        tabindex: cell === entrance ? 0 : -1,
        keydown: (/** @type {KeyboardEvent} */ event) => move(event, x, y),
      });
      return placed(styled(button, { background: cell.fill }), x, y);
    }),
  );
  const every = Math.ceil(columns.length / MOST_BLOCK_LABELS);
  const rows = Math.max(...columns.map((column) => column.length));
  /** @param {number} number */
  const label = (number) => make("span", { "aria-hidden": "true" }, String(number));
  const map = make(
    "div.head-map",
    { role: "group", "aria-label": "Heads, by block. Arrows move, and Enter reads a head." },
    ...columns.map(([{ block }], x) => (columns.length - 1 - x) % every === 0 && placed(label(block), x, -1)),
    ...Array.from({ length: rows }, (_, head) => placed(label(head), -1, head)),
    ...buttons.flat(),
  );
  requestAnimationFrame(() => reveal(map, map.querySelector("[tabindex='0']")));
  return styled(map, { "--blocks": String(columns.length) });
}

/** @param {Attribution} found @param {HeadReading | undefined} reading */
function sourcesText(found, reading) {
  const sources = sourcesOf(found, reading);
  if (!sources) return [];
  const spans = sources.tokens.map(({ text, label, fill }) =>
    styled(make("span", { title: label }, text), { background: fill }),
  );
  const box = make("p.sources", { tabindex: 0 }, ...spans);
  requestAnimationFrame(() => reveal(box, spans[sources.strongest]));
  return [make("h3", {}, sources.title), box];
}

/**
 * Scroll a box so that one of its children is in the middle. Unlike `scrollIntoView`, this never moves the page.
 * @param {HTMLElement} box
 * @param {HTMLElement | null} child
 */
function reveal(box, child) {
  if (child) box.scrollTo(child.offsetLeft - box.clientWidth / 2, child.offsetTop - box.clientHeight / 2);
}
