// What is typed, and the request that it stands for.

import { findToken } from "./api.js";
import { chatFields, isFinished, NO_CHAT } from "./conversation.js";
import { visible } from "./text.js";

/** @import {Draft, EditDraft, Intervention, Model, Request, Token, Turn} from "./types.js" */

// A steer adds up over its blocks. Much more than this in all makes a model repeat the token and say nothing else.
const WHOLE_STEER = 0.4;

/** @type {Draft} */
export const EMPTY = {
  ...NO_CHAT,
  chat: false,
  prompt: "",
  transcript: "",
  thinking: true,
  newTokens: "12",
  temperature: "0",
  seed: "",
  topK: "8",
  words: false,
  edits: [],
  lens: "",
};

/**
 * The fields that decide the tokens.
 * @param {Draft} draft
 * @param {Model} model
 * @returns {Request}
 */
export function inputOf(draft, model) {
  if (!draft.chat) {
    if (draft.tokenIds) return { input_token_ids: draft.tokenIds };
    if (!draft.prompt) throw new Error("Type a prompt first, or try an example.");
    return { prompt: draft.prompt };
  }
  const variables = {
    ...Object(draft.extras.chat_template_kwargs),
    ...(model.thinks ? { enable_thinking: draft.thinking } : {}),
  };
  return { ...chatFields(draft), chat_template_kwargs: variables };
}

/** @param {Draft} draft @param {Model} model @returns {Request} */
export function requestOf(draft, model) {
  return {
    ...inputOf(draft, model),
    max_new_tokens: draft.chat && isFinished(draft) ? 0 : Number(draft.newTokens),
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
 * @param {Draft} draft
 * @param {Model} model
 * @param {AbortSignal} signal
 */
export async function interventionsOf(draft, model, signal) {
  /** @type {Intervention[]} */
  const interventions = [];
  for (const { kind, token, other, strength, first, last, positions } of draft.edits) {
    const named = await Promise.all(
      [token, ...(kind === "swap" ? [other] : [])].map((text) => findToken(text, signal)),
    );
    const [from, to] = [first, last].map((site) => model.sites.indexOf(site)).sort((a, b) => a - b);
    const readable = model.lenses.get(draft.lens) ?? model.sites;
    if (from < 0 || (kind !== "ablate" && !strength)) throw new Error("Give each edit its blocks and its strength.");
    interventions.push({
      kind,
      sites: model.sites.slice(from, to + 1).filter((site) => readable.includes(site)),
      token_id: named[0].id,
      with_token_id: named[1]?.id,
      strength: kind === "ablate" ? undefined : Number(strength),
      positions: positions.trim() ? positionsOf(positions) : undefined,
    });
  }
  return interventions;
}

/**
 * The strength that suits an edit's kind and its number of blocks.
 * @param {string[]} sites
 * @param {Pick<EditDraft, "kind" | "first" | "last">} edit
 */
export function usualStrength(sites, { kind, first, last }) {
  const count = Math.abs(sites.indexOf(last) - sites.indexOf(first)) + 1;
  return kind === "swap" ? "1" : String(Number((WHOLE_STEER / count).toPrecision(1)));
}

/**
 * An edit over the middle blocks, where concepts are held.
 * @param {string[]} sites
 * @param {Partial<EditDraft>} changes
 * @returns {EditDraft}
 */
export function newEdit(sites, changes = {}) {
  const [first, last] = [0.28, 0.83].map((share) => sites[Math.floor(share * (sites.length - 1))]);
  const edit = { kind: "steer", token: "", other: "", first, last, positions: "", ...changes };
  return { strength: usualStrength(sites, edit), ...edit };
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
