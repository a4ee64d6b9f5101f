// What is typed, and the request that it stands for.

import { findToken } from "./api.js";
import { visible } from "./text.js";

/** @import {Draft, EditDraft, Intervention, Message, Model, Request, Token, Turn} from "./types.js" */

/** @type {Draft} */
export const EMPTY = {
  chat: false,
  prompt: "",
  system: "",
  turns: [],
  message: "",
  transcript: "",
  thinking: true,
  extras: {},
  newTokens: "12",
  temperature: "0",
  seed: "",
  topK: "8",
  words: false,
  edits: [],
  lens: "",
};

/**
 * The draft as it is run. A new message becomes a turn; with none, the model's last answer is asked for again.
 * @param {Draft} draft
 * @returns {Draft}
 */
export function sent(draft) {
  if (!draft.chat) return draft;
  const { turns, message } = draft;
  if (message.trim())
    return { ...draft, turns: [...turns, { message: { role: "user", content: message } }], message: "" };
  return { ...draft, turns: turns.at(-1)?.answer ? turns.slice(0, -1) : turns };
}

/**
 * The fields that decide the tokens.
 * @param {Draft} draft
 * @param {Model} model
 * @returns {Request}
 */
export function inputOf(draft, model) {
  if (!draft.chat) {
    if (!draft.prompt) throw new Error("Type a prompt first, or try an example.");
    return { prompt: draft.prompt };
  }
  if (!draft.turns.length) throw new Error("Type a message first.");
  const system = draft.system.trim() ? [{ role: "system", content: draft.system }] : [];
  const variables = {
    ...Object(draft.extras.chat_template_kwargs),
    ...(model.thinks ? { enable_thinking: draft.thinking } : {}),
  };
  const last = draft.turns[draft.turns.length - 1].message;
  // A turn that calls a tool is over, and has no text to go on from.
  const closed = last.role === "assistant" && (!last.content || last.tool_calls) ? { add_generation_prompt: true } : {};
  return {
    chat: [...system, ...draft.turns.map((turn) => turn.message)],
    ...draft.extras,
    chat_template_kwargs: variables,
    ...closed,
  };
}

/** @param {Draft} draft @param {Model} model @returns {Request} */
export function requestOf(draft, model) {
  return {
    ...inputOf(draft, model),
    max_new_tokens: Number(draft.newTokens),
    temperature: Number(draft.temperature),
    seed: draft.seed ? Number(draft.seed) : undefined,
    top_k: Number(draft.topK),
    filter_non_word_tokens: draft.words,
    logprobs: true,
    lens: draft.lens || undefined,
  };
}

/** @param {string} text */
function positionsOf(text) {
  return text.split(",").flatMap((part) => {
    const [, first, last = first] = part.trim().match(/^(\d{1,6})(?:-(\d{1,6}))?$/) ?? [];
    if (!first || Number(last) < Number(first)) throw new Error(`Write positions like 3,5-8, not “${part}”.`);
    return Array.from({ length: Number(last) - Number(first) + 1 }, (_, index) => Number(first) + index);
  });
}

/**
 * With the tokens that they name.
 * @param {Draft} draft
 * @param {Model} model
 * @param {AbortSignal} signal
 */
export async function interventionsOf(draft, model, signal) {
  /** @type {Intervention[]} */
  const interventions = [];
  /** @type {Token[]} */
  const tokens = [];
  for (const { kind, token, other, strength, first, last, positions } of draft.edits) {
    const named = await Promise.all(
      [token, ...(kind === "swap" ? [other] : [])].map((text) => findToken(text, signal)),
    );
    const [from, to] = [first, last].map((site) => model.sites.indexOf(site)).sort((a, b) => a - b);
    const readable = model.lenses.get(draft.lens) ?? model.sites;
    if (from < 0 || (kind !== "ablate" && !strength)) throw new Error("Give each edit its blocks and its strength.");
    tokens.push(...named);
    interventions.push({
      kind,
      sites: model.sites.slice(from, to + 1).filter((site) => readable.includes(site)),
      token_id: named[0].id,
      with_token_id: named[1]?.id,
      strength: kind === "ablate" ? undefined : Number(strength),
      positions: positions.trim() ? positionsOf(positions) : undefined,
    });
  }
  return { interventions, tokens };
}

/**
 * A list of messages, or an object with `messages`.
 * @param {Draft} draft
 * @returns {Draft}
 */
export function withTranscript(draft) {
  let content;
  try {
    content = JSON.parse(draft.transcript.trim());
  } catch (error) {
    throw new Error(`This is not JSON: ${/** @type {Error} */ (error).message}.`);
  }
  const { messages, chat, tools, chat_template_kwargs } = Array.isArray(content)
    ? { messages: content }
    : Object(content);
  /** @type {Message[]} */
  const all = messages ?? chat;
  if (!Array.isArray(all) || !all.length || !all.every((message) => typeof message?.role === "string")) {
    throw new Error("A transcript is a list of messages, each with a “role”, or an object with such “messages”.");
  }
  const system = all[0].role === "system" && typeof all[0].content === "string" ? all[0].content : "";
  const turns = all.slice(system ? 1 : 0).map((message) => ({ message }));
  return {
    ...draft,
    system,
    turns,
    transcript: "",
    extras: { tools, chat_template_kwargs },
    thinking: chat_template_kwargs?.enable_thinking ?? draft.thinking,
  };
}

/**
 * An edit over the middle blocks, where concepts are held.
 * @param {string[]} sites
 * @param {Partial<EditDraft>} changes
 * @returns {EditDraft}
 */
export function newEdit(sites, changes = {}) {
  const [first, last] = [0.28, 0.83].map((share) => sites[Math.floor(share * (sites.length - 1))]);
  return { kind: "steer", token: "", other: "", strength: "0.1", first, last, positions: "", ...changes };
}

/**
 * From a link of the first release, which held a request and one edit.
 * @param {{request: Request, edit?: {kind: string, token: Token, other?: Token, strength?: number, first: number, last:
 * number}}} link
 * @param {string[]} sites
 * @returns {Draft}
 */
export function draftOfOldLink({ request, edit }, sites) {
  /** @type {Turn[]} */
  const turns = request.chat?.map((message) => ({ message })) ?? [];
  const edits = (edit ? [edit] : []).map(({ kind, token, other, strength, first, last }) =>
    newEdit(sites, {
      kind,
      token: visible(token),
      other: other ? visible(other) : "",
      strength: String(strength ?? 1),
      first: sites[first],
      last: sites[last],
    }),
  );
  const [newTokens, temperature, topK, seed] = [
    request.max_new_tokens,
    request.temperature,
    request.top_k,
    request.seed ?? "",
  ].map(String);
  return {
    ...EMPTY,
    chat: Boolean(request.chat),
    prompt: String(request.prompt ?? ""),
    turns,
    edits,
    newTokens,
    temperature,
    topK,
    seed,
    words: Boolean(request.filter_non_word_tokens),
  };
}
