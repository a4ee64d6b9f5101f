// Tokens as exact bytes, and as text in which spaces, control characters and stray bytes can be seen and typed.

/** @import {Token} from "./types.js" */

const MARKS = new Map([
  [" ", "·"],
  ["\n", "↵"],
  ["\t", "⇥"],
]);
const UNMARKED = new Map([...MARKS].map(([plain, mark]) => [mark, plain]));
const encoder = new TextEncoder();
const strict = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

/** @param {Token} token */
export function bytesOf({ text, bytes_base64 }) {
  return bytes_base64 ? [...atob(bytes_base64)].map((character) => character.charCodeAt(0)) : [...encoder.encode(text)];
}

/**
 * Joined as bytes, so that a character that is split over tokens comes out whole. An unfinished one is left out.
 * @param {Token[]} tokens
 */
export const textOf = (tokens) => new TextDecoder().decode(Uint8Array.from(tokens.flatMap(bytesOf)), { stream: true });

/** @param {number} number @param {number} digits */
const hex = (number, digits) => number.toString(16).toUpperCase().padStart(digits, "0");

// Spaces of every kind, control characters, and others that are drawn as nothing, such as the blank Braille cell.
const BLANKS = /[\p{Z}\p{C}\p{Default_Ignorable_Code_Point}\u2800]/gu;

/** @param {string} character */
const markOf = (character) => MARKS.get(character) ?? `‹U+${hex(character.codePointAt(0) ?? 0, 4)}›`;

/**
 * A combining mark with no letter before it sits on a dotted circle, as in Unicode's own charts.
 * @param {string} text
 */
const marked = (text) => text.replace(BLANKS, markOf).replace(/(?<=^|[·↵⇥›])(?=\p{M})/gu, "◌");

/**
 * Running text on one line. Only control characters, such as line breaks, are marked.
 * @param {string} text
 */
export const oneLine = (text) => text.replace(/[\p{Cc}\p{Cs}\p{Zl}\p{Zp}\ufffe\uffff]/gu, markOf);

/**
 * Each whole character, or stray byte (with no `character`), and where it lies.
 * @param {number[]} bytes
 */
function* characters(bytes) {
  for (let start = 0; start < bytes.length; ) {
    const size = 1 + [0xc0, 0xe0, 0xf0].filter((lead) => bytes[start] >= lead).length;
    let character;
    try {
      character = strict.decode(Uint8Array.from(bytes.slice(start, start + size)));
    } catch {
      character = undefined;
    }
    const end = start + (character ? size : 1);
    yield { start, end, character };
    start = end;
  }
}

/** @param {Token} token */
export function visible(token) {
  if (!token.text.includes("\ufffd")) return marked(token.text);
  const bytes = bytesOf(token);
  return [...characters(bytes)]
    .map(({ start, character }) => (character ? marked(character) : `‹${hex(bytes[start], 2)}›`))
    .join("");
}

/**
 * The characters of which this token is only a piece.
 * @param {Token[]} tokens
 * @param {number} position
 */
export function splitCharacters(tokens, position) {
  if (!tokens[position].text.includes("\ufffd")) return "";
  const before = tokens.slice(Math.max(0, position - 3), position).flatMap(bytesOf);
  const edges = [before.length, before.length + bytesOf(tokens[position]).length];
  const all = characters([...before, ...tokens.slice(position, position + 4).flatMap(bytesOf)]);
  return marked(
    [...all]
      .map(({ start, end, character }) => (edges.some((edge) => start < edge && edge < end) ? character : ""))
      .join(""),
  );
}

/**
 * The bytes that typed text may mean, likeliest first. A bare word means the word in a sentence, after its space.
 * @param {string} typed
 */
export function spellings(typed) {
  const [trimmed, isWord] = [typed.trim(), /^\p{L}/u.test(typed)];
  const exact = [...(isWord ? [` ${trimmed}`] : []), typed, trimmed].filter(Boolean);
  return [...[...new Set(exact)].map(unmarked), [...encoder.encode(typed)]];
}

/** @param {string} typed */
function unmarked(typed) {
  const bare = typed.replace(/◌(?=\p{M})/gu, "");
  return [...bare.matchAll(/‹([0-9A-F]{2})›|‹U\+((?:10|[0-9A-F])?[0-9A-F]{4})›|./gisu)].flatMap(
    ([character, byte, point]) => {
      if (byte) return [Number.parseInt(byte, 16)];
      return [
        ...encoder.encode(
          point ? String.fromCodePoint(Number.parseInt(point, 16)) : (UNMARKED.get(character) ?? character),
        ),
      ];
    },
  );
}

/** @param {string} site */
export const blockOf = (site) => site.replace(/^block\.0*(\d+)\.post$/, "$1");

/**
 * The mean-field lenses, which the manifest or a saved result names. They are never shown without saying so.
 * @type {Set<string>}
 */
export const approximateLenses = new Set();

/** @param {string} name */
export function lensName(name) {
  if (approximateLenses.has(name)) return `${name === "jacobian" ? "Mean-field lens" : `Lens ${name}`} (approximation)`;
  return { logit: "Logit lens", jacobian: "Jacobian lens" }[name] ?? `Lens ${name}`;
}

/**
 * "3,5-8" for [3, 5, 6, 7, 8].
 * @param {number[]} numbers
 */
export function ranges(numbers) {
  const all = new Set(numbers);
  const [starts, ends] = [-1, 1].map((step) => [...all].filter((n) => !all.has(n + step)).sort((a, b) => a - b));
  return starts.map((start, index) => (start === ends[index] ? start : `${start}-${ends[index]}`)).join(",");
}
