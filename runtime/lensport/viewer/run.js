// One request's messages, as they arrive.

class Run {
  meta = null;
  prompt = null;
  tokens = [];
  done = null;

  constructor(request) {
    this.request = request;
  }

  add(message) {
    if (message.kind === "token") this.tokens.push(message);
    else this[message.kind] = message;
  }

  get messages() {
    const tokens = this.tokens.filter((token) => !token.generated).map(({ position, id, text, bytes_base64 }) => ({ position, id, text, bytes_base64 }));
    return [this.meta, this.prompt ?? { kind: "prompt", tokens }, ...this.tokens, this.done].filter(Boolean);
  }

  get completion() {
    return this.done?.completion ?? this.tokens.filter((token) => token.generated).map((token) => token.text).join("");
  }

  /** Every token that it shows, once each. */
  get vocabulary() {
    const all = this.tokens.flatMap((token) => [token, ...token.results.flatMap((result) => result.top)]);
    return [...new Map(all.map((token) => [token.id, token])).values()];
  }

  result(position, site, mode) {
    const { modes } = this.meta;
    return modes.includes(mode) ? this.tokens[position]?.results[site * modes.length + modes.indexOf(mode)] : undefined;
  }

  /** A token's rank in the whole vocabulary, or undefined. Under the word filter, `top` ranks only words. */
  rank(result, id) {
    const top = this.request.filter_non_word_tokens ? [] : result?.top ?? [];
    return (result?.pinned?.find((pin) => pin.id === id) ?? top.find((entry) => entry.id === id))?.rank;
  }

  /** Fetch ranks for the `ids` that it lacks, by reading the same tokens again. */
  async addPins(ids, signal, changed) {
    const last = this.tokens.at(-1)?.results[0];
    const missing = ids.filter((id) => last && !last.pinned?.some((pin) => pin.id === id));
    if (!missing.length) return;
    const input_token_ids = this.tokens.map((token) => token.id);
    const request = { input_token_ids, max_new_tokens: 0, top_k: 1, pinned_token_ids: missing, interventions: this.request.interventions };
    for await (const message of analyze(request, signal)) {
      if (message.kind !== "token") continue;
      this.tokens[message.position].results.forEach((result, index) => {
        result.pinned = [...(result.pinned ?? []).filter((pin) => !missing.includes(pin.id)), ...message.results[index].pinned];
      });
      changed();
    }
  }
}
