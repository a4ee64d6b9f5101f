// The server's routes, relative to wherever this page is mounted. Every failure becomes a sentence that says what to
// do.

import { field } from "./dom.js";
import { parseExactly, stringifyExactly } from "./json.js";
import { approximateLenses, spellings, visible } from "./text.js";

/** @import {Attribution, Line, Model, Request, Token, Transcript} from "./types.js" */

const SILENCE_MS = 12_000;
const HEALTH_MS = 5_000;
// This page's chats share the server's cached prefixes with each other, and with no one else's.
const CACHE_SALT = crypto.getRandomValues(new Uint32Array(4)).join("-");
const LOST = "The server can't be reached. Check that it is running, then try again.";
const FROZEN = "The server has stopped answering. It may be frozen or overloaded; check it, then try again.";

/** A failure that may pass, so that trying again is worth offering. */
export class Outage extends Error {}

/** Typed text that the model has as several tokens. It can be followed as a phrase, but not edited. */
export class SeveralTokens extends Error {}

/** @param {string} path */
const address = (path) => `${location.origin}${location.pathname.replace(/\/?$/, "/")}${path}`;

/** @param {{code?: string, message?: string}} line @param {number} [status] */
function refusal({ code, message }, status) {
  if (code === "unauthorized") {
    field("token").closest("label")?.removeAttribute("hidden");
    const cause = field("token").value
      ? "The server did not accept this access token. Correct it"
      : "This server needs an access token. Enter it";
    return new Outage(`${cause} under “Access token”, then try again.`);
  }
  if (code === "model_unavailable")
    return new Outage(`The server is busy or stopping, so wait a moment. It said: ${message}.`);
  if (message?.includes("(max_context)"))
    return new Error(`This is too long: shorten the text, or remove earlier turns. The server said: ${message}.`);
  if (message) return new Error(`The server could not do this: ${message}.`);
  return new Outage(
    `Something in front of the server answered with error ${status}. The server may be starting or down.`,
  );
}

/**
 * Wait for the server. After a silence, its health tells slow work from a frozen process.
 * @template T
 * @param {Promise<T>} work
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
function patiently(work, signal) {
  return new Promise((resolve, reject) => {
    const check = () =>
      fetch(address("healthz"), { signal: AbortSignal.timeout(HEALTH_MS), cache: "no-store" }).catch(() =>
        fail(new Outage(FROZEN)),
      );
    const timer = setInterval(check, SILENCE_MS);
    /** @param {Error} error */
    function fail(error) {
      clearInterval(timer);
      reject(error);
    }
    work.then(resolve, (error) => fail(signal?.aborted ? error : new Outage(LOST))).finally(() => clearInterval(timer));
  });
}

/** @param {string} route @param {object} [body] @param {AbortSignal} [signal] */
async function call(route, body, signal) {
  const token = field("token").value.trim();
  if (/[^!-~]/.test(token)) throw refusal({ code: "unauthorized" });
  const options = { method: body ? "POST" : "GET", body: body && stringifyExactly(body), signal };
  const response = await patiently(
    fetch(address(`v1/lens/${route}`), { ...options, headers: token ? { Authorization: `Bearer ${token}` } : {} }),
    signal,
  );
  if (!response.ok) throw refusal(await response.json().catch(() => ({})), response.status);
  return response;
}

/** @param {string} route @param {object} [body] @param {AbortSignal} [signal] */
export const ask = async (route, body, signal) => patiently((await call(route, body, signal)).json(), signal);

/**
 * Only the server knows the shapes in which transcripts are saved.
 * @param {string} text
 * @returns {Promise<Transcript>}
 */
export async function readTranscript(text) {
  return parseExactly(await patiently((await call("transcript", { text })).text()));
}

/** @returns {Promise<Model>} */
export async function fetchModel() {
  const { model, sites, chat, execution, lensport } = await ask("manifest");
  /** @type {{id: string, order: number}[]} */
  const all = sites;
  /** @type {{name: string, blocks: number[], approximate?: boolean}[]} */
  const lenses = lensport.lenses;
  for (const { name, approximate } of lenses) if (approximate) approximateLenses.add(name);
  return {
    name: `${model.repo_id} @ ${model.revision.slice(0, 8)}`,
    sites: all.map((site) => site.id),
    lenses: new Map(
      lenses.map(({ name, blocks }) => [
        name,
        all.filter((site) => blocks.includes(site.order)).map((site) => site.id),
      ]),
    ),
    chats: Boolean(chat.template_fingerprint),
    thinks: Boolean(chat.thinking_mode),
    needsToken: execution.requires_auth,
    keepsAlerts: lensport.serving?.limits.keep_alerts > 0,
  };
}

/** @param {Request} request @param {AbortSignal} signal @returns {AsyncGenerator<Line>} */
export async function* analyze(request, signal) {
  const response = await call("analyze", { ...request, cache_salt: CACHE_SALT }, signal);
  const body = /** @type {ReadableStream<BufferSource>} */ (response.body);
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let rest = "", rested = performance.now(); ; ) {
      const { value, done } = await patiently(reader.read(), signal);
      if (done) throw new Outage(LOST);
      const texts = (rest + value).split("\n");
      rest = texts.pop() ?? "";
      for (const text of texts.filter(Boolean)) {
        signal.throwIfAborted();
        const line = JSON.parse(text);
        if (line.kind === "error") throw refusal(line);
        yield line;
        if (line.kind === "done") return;
        // A quick server would otherwise leave the page no turn to draw or to take a click.
        if (performance.now() - rested > 20)
          rested = await new Promise((resume) => setTimeout(() => resume(performance.now())));
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** @param {object} request @param {AbortSignal} signal @returns {Promise<Attribution>} */
export const attribute = (request, signal) => ask("attribute", { ...request, cache_salt: CACHE_SALT }, signal);

/**
 * The tokens of those texts that the model has as one token.
 * @param {string[]} texts
 * @param {AbortSignal} signal
 */
export async function findTokens(texts, signal) {
  const skip = (/** @type {Error} */ error) => (error instanceof Outage || signal.aborted ? Promise.reject(error) : []);
  return (await Promise.all(texts.map((text) => findToken(text, signal).catch(skip)))).flat();
}

/**
 * The one token that typed text names.
 * @param {string} typed
 * @param {AbortSignal} [signal]
 * @returns {Promise<Token>}
 */
export async function findToken(typed, signal) {
  for (const bytes of spellings(typed)) {
    const { token } = await ask(
      "tokenize",
      { text: "", bytes_base64: btoa(bytes.map((byte) => String.fromCharCode(byte)).join("")) },
      signal,
    );
    if (token) return { id: token.id, text: token.text, bytes_base64: token.bytes_base64 };
  }
  const { tokens } = await ask(
    "tokenize",
    { text: new TextDecoder().decode(Uint8Array.from(spellings(typed)[0])) },
    signal,
  );
  throw new SeveralTokens(
    `“${typed}” is not one token. It splits as ${tokens.map(visible).join(" | ")}, so try one of those.`,
  );
}
