// The cells that are worth a look: where a pin ranks best, in a run and in each of its messages, and where to open.

import { SINK } from "./caption.js";
import { isPhrase, levelOf, measureOf } from "./measures.js";
import { textOf } from "./text.js";

/** @import {Run} from "./run.js" */
/** @import {Cell, Pin, PlacedToken} from "./types.js" */

// A rank of 10 or better, or a score of 4 or more.
const HIGH_LEVEL = 3;
// The band of the depth in which lenses show concepts best.
const [EARLY, LATE] = [0.38, 0.92];

/** @param {string} text */
const wordOf = (text) => text.trim().toLowerCase() || text;

/**
 * Where a pin does best among some tokens' rows; of equal ranks, where it is likeliest. The sink is left out, and so
 * are the rows of a pinned token itself, which any lens would only repeat.
 * @param {Run} run
 * @param {string} lens
 * @param {Pin} pin
 * @param {PlacedToken[]} tokens
 */
export function bestCell(run, lens, pin, tokens = run.tokens) {
  const { read, merit } = measureOf(pin);
  let best = null;
  for (const { position, text } of tokens) {
    const row = run.row(lens, position);
    if (!row || position === SINK || (!isPhrase(pin) && wordOf(text) === wordOf(pin.text))) continue;
    for (let column = 0; column < run.columns.size; column++) {
      const value = read(run, row, column, pin);
      if (Number.isNaN(value) || (best && merit(value) < merit(best.value))) continue;
      const logprob = row.pins.get(pin.id)?.[3 * column + 2] ?? row.logprobs[column * row.k + value - 1];
      if (!best || value !== best.value || logprob > best.logprob) best = { position, column, value, logprob };
    }
  }
  return best;
}

/**
 * The tokens of each message of a chat, and then of its answer. The template's own tokens are in none of them.
 * @param {Run} run
 */
export function messagesOf({ request, prompt, tokens }) {
  if (!request.chat) return [];
  /** @type {{name: string, tokens: PlacedToken[]}[]} */
  const messages = request.chat.map(({ role }, index) => ({ name: `${index + 1}. ${role}`, tokens: [] }));
  for (const token of prompt) if (typeof token.message === "number") messages[token.message].tokens.push(token);
  messages.push({ name: "answer", tokens: tokens.filter((token) => token.generated) });
  return messages.filter((message) => message.tokens.length);
}

/**
 * Where to look first. That is the row at the end of `word`, if one is given, and otherwise the prompt's last row,
 * unless the pin ranks high only elsewhere. With no pin, it is the lens's surest cell there among the middle blocks.
 * @param {Run} run
 * @param {string} lens
 * @param {Pin | undefined} pin
 * @param {string} [word]
 * @returns {Cell | null}
 */
export function headline(run, lens, pin, word) {
  const prompt = run.tokens.slice(0, run.meta.prompt_length);
  const named = word ? prompt.find((_, at) => textOf(prompt.slice(0, at + 1)).includes(word)) : undefined;
  const token = named ?? prompt.findLast(({ position }) => run.row(lens, position));
  const row = token && run.row(lens, token.position);
  if (!row) return run.tokens.length ? { pane: "base", position: 0, column: 0 } : null;
  if (pin) {
    // Looking further reads the whole run, so that waits for its end.
    const places = run.done && !named ? [[token], prompt, run.tokens] : [[token]];
    const cells = places.map((tokens) => bestCell(run, lens, pin, tokens));
    const best = cells.find((cell) => cell && levelOf(pin, cell.value) >= HIGH_LEVEL) ?? cells.at(-1);
    if (best) return { pane: "base", position: best.position, column: best.column };
  }
  const count = run.columns.size;
  const columns = [...run.columns.values()].slice(Math.floor(EARLY * count), Math.ceil(LATE * count));
  const surest = columns.reduce((first, second) =>
    row.logprobs[second * row.k] > row.logprobs[first * row.k] ? second : first,
  );
  return { pane: "base", position: token.position, column: surest };
}
