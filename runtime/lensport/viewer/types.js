// The shapes that the modules pass to each other. The first few are the protocol's.

/**
 * @typedef {{id: number, text: string, bytes_base64?: string}} Token
 * @typedef {Token & {position: number, message?: number | null, generated?: boolean}} PlacedToken
 * @typedef {{id: number, logit: number, rank: number, logprob?: number}} Ranked
 * @typedef {{mode: string, site: string, top: (Token & Ranked)[], pinned?: Ranked[]}} Result
 * @typedef {{site: string, scores: (number | null)[]}} Scored
 * @typedef {PlacedToken & {kind: "token", results: Result[], concepts?: Scored[]}} TokenLine
 * @typedef {{kind: "prompt", tokens: PlacedToken[]}} PromptLine
 * @typedef {{kind: "done", completion: string, finish_reason?: string}} DoneLine
 * @typedef {{kind: "error", code: string, message: string}} ErrorLine
 * @typedef {{kind: "meta", model_repo: string, model_revision: string, sites: string[], modes: string[],
 *   prompt_length: number, max_new_tokens: number, lens?: string, seed?: number, ignored?: string[],
 *   interventions?: Intervention[], named_tokens?: Token[], approximate?: boolean, concepts?: string[],
 *   concept_sites?: string[]}} MetaLine
 * @typedef {MetaLine | PromptLine | TokenLine | DoneLine | ErrorLine} Line
 * @typedef {{kind: string, sites: string[], token_id?: number, with_token_id?: number, strength?: number,
 *   positions?: number[]}} Intervention
 * @typedef {{role: string, content?: unknown} & Record<string, unknown>} Message
 * @typedef {{chat?: Message[], interventions?: Intervention[], lens?: string, seed?: number, temperature?: number,
 *   top_k?: number, filter_non_word_tokens?: boolean} & Record<string, unknown>} Request
 */

/**
 * The answer of the attribution route, which splits one logit into parts.
 * @typedef {{block: number, head: number}} Head
 * @typedef {{kind: "embedding" | "attention" | "recurrent" | "mlp" | "constant" | "block", block: number | null,
 *   value: number, heads?: number[] | null, sources?: number[] | null}} Part
 * @typedef {Head & {value: number, top: (Token & Ranked)[], attention?: number[] | null,
 *   sources?: number[] | null}} HeadReading
 * @typedef {{site: string, position: number, mode: string, lens: string, token: Token, logit: number,
 *   uncapped_logit: number, parts: Part[], head_readings: HeadReading[], tokens: PlacedToken[]}} Attribution
 */

/**
 * What the page needs to know of the served model. Each lens has the sites that it can read.
 * @typedef {{name: string, sites: string[], lenses: Map<string, string[]>, chats: boolean, thinks: boolean,
 *   needsToken: boolean, keepsAlerts: boolean}} Model
 */

/**
 * An `answer` is a turn that the model wrote and nobody has changed. Its `prefill` is the start that someone gave it,
 * and `partial` says why it ends early. A chat's `message` is not sent yet, and `extras` are a transcript's tools and
 * template settings.
 * @typedef {{message: Message, answer?: boolean, prefill?: string, partial?: "stopped" | "failed",
 *   pasted?: boolean}} Turn
 * @typedef {{system: string, turns: Turn[], message: string, extras: Record<string, unknown>}} Chat
 * @typedef {{chat: Message[], tools: object[] | null, chat_template_kwargs: Record<string, unknown> | null,
 *   ignored: string[]}} Transcript
 * @typedef {"running" | "done" | "stopped" | "failed"} Outcome
 */

/**
 * A draft is all that is typed, as it is typed. A prompt that came from an alert also has its exact `tokenIds`.
 * @typedef {{kind: string, token: string, other: string, strength: string, first: string, last: string,
 *   positions: string}} EditDraft
 * @typedef {Chat & {chat: boolean, prompt: string, transcript: string, thinking: boolean, newTokens: string,
 *   temperature: string, seed: string, topK: string, words: boolean, edits: EditDraft[], lens: string,
 *   tokenIds?: number[]}} Draft
 */

/**
 * A view is how the runs are looked at. `lenses` has one name, or two to compare; "logit" is the logit lens. `compact`
 * squeezes all the blocks into the grid's width. A stored view also has the row and column at the grid's `corner`, and
 * whether the chosen cell was in sight from there. `why` is the token that "Why?" explains in a cell of the unedited
 * run, with the head that is chosen.
 * @typedef {"base" | "edited"} PaneName
 * @typedef {{pane: PaneName, position: number, column: number}} Cell
 * @typedef {Token & {colour: number}} Pin
 * @typedef {{position: number, column: number, lens: string, id: number, head: Head | null}} Question
 * @typedef {{lenses: string[], pins: Pin[], active: number | null, selected: Cell | null, why: Question | null,
 *   compact: boolean}} View
 * @typedef {{top: number, left: number, showsCell: boolean}} Corner
 * @typedef {View & {corner?: Corner}} StoredView
 * @typedef {{cell?: Cell | null, centre?: boolean, corner?: Corner}} Scroll Where a grid is to be moved.
 */

/**
 * A snapshot is the whole page. `shown` gives the runs on screen, and `lengths` says where those that are partial
 * ended. `typed` is in the form, and `setAside` in the stash. With `unreadLink`, the address holds a link that waits
 * for the server.
 * @typedef {Partial<Record<PaneName, number>>} Lengths
 * @typedef {{shown: Draft | null, lengths: Lengths, view: StoredView, typed: Draft, setAside: Draft | null,
 *   unreadLink?: boolean}} Snapshot
 */

export {};
