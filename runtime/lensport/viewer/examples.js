// Things to try. Each pins the token that it is about, if the model has that as one token.

/**
 * The grid opens on the last token of `opensAt`.
 * @typedef {{name: string, prompt: string, pins: string[], opensAt?: string, swap?: [string, string]}} Example
 */

/** @type {Example[]} */
export const EXAMPLES = [
  {
    name: "A silent correction",
    prompt: "The new policy was announced last week by the federal goverment",
    pins: ["government"],
  },
  {
    name: "Two hops",
    prompt: "People who live near the Louvre usually speak",
    pins: ["France"],
    opensAt: "Louvre",
  },
  {
    name: "A swap",
    prompt: "The capital of France is the city of",
    pins: ["Paris", "Rome"],
    swap: ["France", "Italy"],
  },
  { name: "Code", prompt: "def mean(values):\n    return sum(values) /", pins: ["len"] },
];
