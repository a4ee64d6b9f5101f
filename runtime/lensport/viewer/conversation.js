// The one owner of a chat. The form shows it, the history stores copies of it, and runs answer it, but only the
// methods here change it. It knows nothing of the page or the server, so its tests need neither.

/** @import {Chat, Outcome, Request, Transcript, Turn} from "./types.js" */

/** @type {Chat} */
export const NO_CHAT = { system: "", turns: [], message: "", extras: {} };

/**
 * Whether the model would go on from this turn's text. A turn that was pasted, or that calls a tool, is over.
 * @param {Turn | undefined} turn
 */
function isOpen(turn) {
  if (turn?.message.role !== "assistant" || turn.pasted || turn.message.tool_calls) return false;
  return typeof turn.message.content === "string" && turn.message.content !== "";
}

/**
 * Whether a chat ends in a pasted assistant's turn. It is then read as it stands, and nothing is generated.
 * @param {Chat} chat
 */
export function isFinished({ turns }) {
  const last = turns.at(-1);
  return last?.message.role === "assistant" && Boolean(last.pasted);
}

/**
 * The fields of a request that stand for a chat.
 * @param {Chat} chat
 * @returns {Request}
 */
export function chatFields(chat) {
  const { system, turns, extras } = chat;
  const last = turns.at(-1);
  if (!last) throw new Error("Type a message first.");
  const opening = system.trim() ? [{ role: "system", content: system }] : [];
  const fields = { ...extras, chat: [...opening, ...turns.map((turn) => turn.message)] };
  if (isFinished(chat)) return { ...fields, add_generation_prompt: false, continue_final_message: false };
  if (last.message.role === "assistant" && !isOpen(last)) return { ...fields, add_generation_prompt: true };
  return fields;
}

export class Conversation {
  #chat = structuredClone(NO_CHAT);
  /**
   * The answer so far, while one streams.
   * @type {string | null}
   */
  #incoming = null;
  #changed;

  /** @param {() => void} changed */
  constructor(changed) {
    this.#changed = changed;
  }

  /**
   * For drawing. `turns` is a new array whenever a turn has come or gone.
   * @returns {Readonly<Chat & {incoming: string | null}>}
   */
  get current() {
    return { ...this.#chat, incoming: this.#incoming };
  }

  /** A copy to store, which `restore` takes. */
  get state() {
    return structuredClone(this.#chat);
  }

  /**
   * What a run is asked: the chat without the unsent message, and without what the model last added to it.
   * @returns {Chat}
   */
  get question() {
    const chat = { ...this.state, message: "" };
    const answer = chat.turns.at(-1)?.answer ? chat.turns.pop() : undefined;
    if (answer?.prefill) chat.turns.push({ message: { ...answer.message, content: answer.prefill } });
    return chat;
  }

  /** Whether the last turn is an answer that the model wrote to its end. */
  get answered() {
    const last = this.#chat.turns.at(-1);
    return Boolean(last?.answer && !last.partial);
  }

  /** @param {Chat} chat */
  restore({ system, turns, message, extras }) {
    this.#chat = structuredClone({ system, turns, message, extras });
    this.#incoming = null;
    this.#changed();
  }

  clear() {
    this.restore(NO_CHAT);
  }

  /**
   * Start again from a transcript that the server has read. Nothing of the earlier chat stays.
   * @param {Transcript} transcript
   */
  load({ chat, tools, chat_template_kwargs }) {
    const { role, content, ...more } = chat[0];
    const fitsTheBox = role === "system" && typeof content === "string" && !Object.keys(more).length;
    const system = fitsTheBox && content.trim() && chat.length > 1 ? content : "";
    this.restore({
      system,
      turns: chat.slice(system ? 1 : 0).map((message) => ({ message, pasted: true })),
      message: "",
      extras: { ...(tools && { tools }), ...(chat_template_kwargs && { chat_template_kwargs }) },
    });
  }

  /** @param {"system" | "message"} box @param {string} text */
  type(box, text) {
    this.#chat[box] = text;
    this.#changed();
  }

  /**
   * A turn that someone changes is no longer the model's. An answer under way was to another question, and is dropped.
   * @param {number} index
   * @param {{role: string} | {content: string}} changes
   */
  change(index, changes) {
    const { message, pasted } = this.#chat.turns[index];
    this.#chat.turns[index] = { message: { ...message, ...changes }, ...(pasted && { pasted }) };
    this.#incoming = null;
    this.#changed();
  }

  /**
   * A transcript's tools and template settings go with its last turn.
   * @param {number} index
   */
  remove(index) {
    const turns = this.#chat.turns.toSpliced(index, 1);
    this.restore({ ...this.#chat, turns, extras: turns.length ? this.#chat.extras : {} });
  }

  /** The typed message becomes a turn. An answer that is still streaming becomes one first, as far as it has come. */
  send() {
    const { message } = this.#chat;
    if (!message.trim()) return;
    this.receive(this.#incoming ?? "", "stopped");
    const turns = [...this.#chat.turns, { message: { role: "user", content: message } }];
    this.restore({ ...this.#chat, turns, message: "" });
  }

  /**
   * A run has begun. If it was asked the present question, its answer takes the place of any earlier one.
   * @param {Chat} asked
   */
  begin(asked) {
    const { turns } = this.question;
    const current = JSON.stringify(turns) === JSON.stringify(asked.turns) && !isFinished(asked);
    if (current) this.#chat.turns = turns;
    this.#incoming = current ? "" : null;
    this.#changed();
  }

  /**
   * The whole text so far of the answer that has begun. Once its run is over, it becomes a turn.
   * @param {string} text
   * @param {Outcome} outcome
   */
  receive(text, outcome) {
    if (this.#incoming === null) return;
    this.#incoming = outcome === "running" ? text : null;
    if (outcome !== "running" && text) this.#addAnswer(text, outcome === "done" ? undefined : outcome);
    this.#changed();
  }

  /** @param {string} text @param {Turn["partial"]} partial */
  #addAnswer(text, partial) {
    const turns = [...this.#chat.turns];
    const begun = isOpen(turns.at(-1)) ? turns.pop()?.message : undefined;
    const prefill = String(begun?.content ?? "");
    const message = { ...begun, role: "assistant", content: prefill + text };
    this.#chat.turns = [...turns, { message, answer: true, ...(prefill && { prefill }), ...(partial && { partial }) }];
  }
}
