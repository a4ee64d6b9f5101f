// The server's public endpoints, relative to wherever this page is mounted.

const BASE = location.pathname.replace(/\/?$/, "/");

async function call(path, body, signal) {
  const token = $("token").value.trim();
  const response = await fetch(`${location.origin}${BASE}v1/lens/${path}`, {
    method: body ? "POST" : "GET",
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.message ?? `The server answered ${response.status}.`);
}

async function* analyze(request, signal) {
  const reader = (await call("analyze", request, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The stream ended before its last line.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.trim())) {
      const message = JSON.parse(line);
      if (message.kind === "error") throw new Error(message.message);
      yield message;
      if (message.kind === "done") return;
    }
  }
}

/** The one token that typed text names. A bare word means the word inside a sentence, with its space. */
async function findToken(typed, known) {
  const text = typed.replaceAll("·", " ").replaceAll("↵", "\n");
  let pieces = [];
  for (const spelling of /^\p{L}/u.test(text) ? [` ${text}`, text] : [text]) {
    const seen = known.find((token) => token.text === spelling);
    if (seen) return seen;
    if (SAVED) continue;
    const found = await (await call("tokenize", { text: spelling })).json();
    if (found.token) return found.token;
    pieces = found.tokens;
  }
  if (SAVED) throw new Error(`“${typed}” is not among this saved result's tokens.`);
  throw new Error(`“${typed}” is not one token; it splits as ${pieces.map(visible).join(" | ")}.`);
}
