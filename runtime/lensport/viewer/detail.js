// The top tokens of one cell, the pins, and a grid's caption.

function drawDetail(run, cell, modes, pin) {
  if (!cell) return $("detail").replaceChildren(make("div.muted", {}, "Hover over a cell, or move with the arrow keys, for its top tokens."));
  const entry = (token) => {
    const probability = probabilityOf(token);
    const score = probability === null ? token.logit.toFixed(2) : `${(100 * probability).toFixed(1)}%`;
    const attributes = { title: `Pin token ${token.id} (logit ${token.logit.toFixed(3)})`, "--heat": `${100 * (probability ?? 0)}%`, onclick: () => pin(token) };
    return make("button.entry", attributes, tokenSpan(token), make("span", {}, score));
  };
  const list = (mode) => make("div", {}, make("div.muted", {}, LENS_NAMES[mode]), ...(run.result(cell.position, cell.site, mode)?.top ?? []).map(entry));
  const place = ` at position ${cell.position}, block ${blockOf(run.meta.sites[cell.site])}${run.request.interventions ? ", edited" : ""}`;
  $("detail").replaceChildren(
    make("h2", {}, tokenSpan(run.tokens[cell.position]), place),
    make("div.lists", {}, ...modes.map(list)),
    make("div.muted", {}, "Click a token to pin it."),
  );
}

function drawPins(pins, active, toggle, remove) {
  const chip = (pin, index) =>
    make(
      "span.pin",
      { "--pin": pinColour(index) },
      make("button", { "aria-pressed": pin.id === active, title: "Colour the grid by this token's rank", onclick: () => toggle(pin) }, tokenSpan(pin)),
      make("button", { "aria-label": `Unpin ${visible(pin)}`, onclick: () => remove(pin) }, "×"),
    );
  $("pins").replaceChildren(...pins.map(chip));
}

function drawCaption(view, run, title) {
  const completion = make("span.token", {}, run?.completion.replaceAll("\n", "↵") ?? "");
  view.section.querySelector(".caption").replaceChildren(...(run ? [make("b", {}, title), " ", completion] : []));
}
