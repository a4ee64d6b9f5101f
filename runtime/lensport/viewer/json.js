// JSON that keeps its numbers as they were written. JavaScript would turn a tool call's 100.0 into 100, and round a
// long id, and the model would then read other tokens than the transcript has.

const WRITTEN = "lensport.number";
/** Browsers from before 2025 lack this, and the reviver's `source` with it. Their numbers stay plain. */
const { rawJSON } = /** @type {{rawJSON?: (text: string) => unknown}} */ (JSON);

/**
 * A number that would change becomes a small object, which can be copied and stored like the rest.
 * @param {string} text
 */
export function parseExactly(text) {
  /** @param {string} _key @param {unknown} value @param {{source?: string}} [context] */
  const reviver = (_key, value, { source } = {}) =>
    typeof value === "number" && source && source !== String(value) ? { [WRITTEN]: source } : value;
  return JSON.parse(text, reviver);
}

/** @param {unknown} content */
export function stringifyExactly(content) {
  return JSON.stringify(content, (_key, value) => {
    const written = value?.[WRITTEN];
    return written ? (rawJSON?.(written) ?? Number(written)) : value;
  });
}
