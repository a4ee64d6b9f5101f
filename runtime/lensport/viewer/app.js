// The viewer's state, what changes it, and one `draw` that shows it.

const SAVED = JSON.parse($("saved").textContent);
const state = { sites: [], base: null, edited: null, edit: null, pins: [], active: null, selected: null, pointed: null, version: 0 };
let controller = new AbortController(), queue = Promise.resolve(), pending = 0, frame = 0;
const shown = {};

const gridEvents = {
  point: (cell) => update({ pointed: cell }),
  select: (cell) => (update({ selected: cell, pointed: null }), remember()),
  pick: (cell) => {
    const best = cell.view.run.result(cell.position, cell.site, modes()[0])?.top[0];
    if (best) pin(best);
  },
};
const views = { base: new GridView($("base"), gridEvents), edited: new GridView($("edited"), gridEvents) };
const modes = () => ($("lens").value === "both" ? ["jacobian", "logit"] : [$("lens").value]);

function update(changes = {}) {
  Object.assign(state, changes);
  frame ||= requestAnimationFrame(draw);
}

/** Redraw a part only if what it shows has changed, so that a click or the focus in it is not lost. */
function ifChanged(part, inputs, redraw) {
  if (!shown[part] || inputs.some((input, index) => input !== shown[part][index])) redraw();
  shown[part] = inputs;
}

function draw() {
  frame = 0;
  const { base, edited, edit, pins, active } = state;
  const last = base?.tokens.length ? { view: views.base, position: base.tokens.length - 1, site: base.meta.sites.length - 1 } : null;
  const rightEdge = views.base.element.scrollLeft + views.base.element.clientWidth;
  $("edited").hidden = $("edit-clear").hidden = !edited;
  $("panes").classList.toggle("comparing", Boolean(edited));
  const look = { modes: modes(), pin: active, selected: state.selected, version: state.version };
  views.base.draw(base, { ...look });
  views.edited.draw(edited, { ...look });
  // Both panes open on the same blocks, the last of them the one that was last in view.
  ifChanged("panes", [edited], () => (views.base.element.scrollLeft = views.edited.element.scrollLeft = rightEdge - views.base.element.clientWidth));
  drawCaption(views.base, base?.completion || edited ? base : null, edited ? "Unedited:" : "Completion:");
  drawCaption(views.edited, edited, edit ? `${edit.kind} ${[edit.token, edit.other].filter(Boolean).map(visible).join(" ↔ ")}:` : "");
  const cell = [state.pointed, state.selected, last].find((c) => c?.view.run?.tokens[c.position] && c.view.run.meta.sites[c.site]);
  const run = cell?.view.run, place = [run, cell?.position, cell?.site, $("lens").value];
  ifChanged("detail", place, () => drawDetail(run, cell, modes(), pin));
  ifChanged("curves", [...place, pins, state.version, run?.tokens.length], () => drawCurves(run, cell, modes(), pins));
  ifChanged("pins", [pins, active], () => drawPins(pins, active, (p) => setPins(pins, p.id === active ? null : p.id), unpin));
  const colour = active === null ? "Colour: the top token's probability." : "Colour and number: the pinned token's rank.";
  $("legend").textContent = base ? `${colour}${modes().length > 1 ? " Jacobian above, logit below." : ""}` : "";
  $("status").textContent = pending ? "Running…" : base ? `${base.tokens.length} positions${base.done ? "" : ", stopped"}` : "";
  $("stop").disabled = !pending;
  $("download").disabled = !base?.meta;
}

function showError(error) {
  $("error").hidden = !error;
  $("error").textContent = error?.message ?? "";
}

/** Server work runs in order, and Stop ends all of it. */
function enqueue(work) {
  const { signal } = controller;
  pending++;
  showError(null);
  queue = queue
    .then(() => signal.aborted || work(signal))
    .catch((error) => signal.aborted || showError(error))
    .finally(() => (pending--, update()));
  update();
}

function stop() {
  controller.abort();
  controller = new AbortController();
}

async function stream(name, request, signal) {
  const run = new Run(request);
  for await (const message of analyze({ ...request, pinned_token_ids: state.pins.map((p) => p.id) }, signal)) {
    run.add(message);
    // The seed that was used makes a link, and an edited run, repeat the same draws.
    if (message.seed !== undefined) request.seed = message.seed;
    update({ [name]: run });
    if (message.kind === "meta") remember();
  }
}

function run() {
  const request = readRequest();
  stop();
  enqueue(async (signal) => {
    update({ edited: null });
    await stream("base", request, signal);
    if (state.edit) await streamEdited(signal);
  });
}

function streamEdited(signal) {
  const { kind, token, other, strength, first, last } = state.edit;
  const intervention = { kind, token_id: token.id, with_token_id: other?.id, strength, sites: state.sites.slice(first, last + 1) };
  return stream("edited", { ...state.base.request, interventions: [intervention] }, signal);
}

function setPins(pins, active) {
  update({ pins, active });
  remember();
}

function pin(token) {
  setPins(state.pins.some((p) => p.id === token.id) ? state.pins : [...state.pins, brief(token)], token.id);
  if (SAVED) return;
  $("edit-token").value = visible(token);
  enqueue(async (signal) => {
    const changed = () => update({ version: state.version + 1 });
    for (const each of [state.base, state.edited]) await each?.addPins(state.pins.map((p) => p.id), signal, changed);
  });
}

function unpin(token) {
  setPins(state.pins.filter((p) => p.id !== token.id), state.active === token.id ? null : state.active);
}

/** The view goes in the address's fragment, which browsers never send. The bearer token stays out of it. */
function remember() {
  if (SAVED || !state.base) return;
  const { pins, active, edit, selected } = state;
  const view = { request: state.base.request, lens: $("lens").value, pins, active, edit, cell: selected && [selected.position, selected.site] };
  clearTimeout(remember.timer);
  remember.address = `#${encodeURIComponent(JSON.stringify(view))}`;
  // Browsers limit how often the address may change, and a held arrow key would pass that.
  remember.timer = setTimeout(() => history.replaceState(null, "", remember.address), 150);
}

function restore() {
  if (location.hash.length < 2) return;
  try {
    const view = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    writeRequest(view.request);
    if (view.edit) writeEdit(view.edit);
    view.pins?.forEach(visible);
    $("lens").value = ["logit", "both"].includes(view.lens) ? view.lens : "jacobian";
    const selected = view.cell ? { view: views.base, position: view.cell[0], site: view.cell[1] } : null;
    update({ pins: view.pins ?? [], active: view.active ?? null, edit: view.edit ?? null, selected });
    run();
  } catch {
    showError(new Error("This link is damaged, so its view can't be restored."));
  }
}

function download() {
  for (const name of ["base", "edited"].filter((each) => state[each]?.meta)) {
    const lines = state[name].messages.map((message) => `${JSON.stringify(message)}\n`);
    const href = URL.createObjectURL(new Blob(lines, { type: "application/x-ndjson" }));
    make("a", { href, download: name === "base" ? "lensport.ndjson" : "lensport-edited.ndjson" }).click();
    setTimeout(() => URL.revokeObjectURL(href), 10000);
  }
}

function onSubmit(id, action) {
  $(id).onsubmit = async (event) => {
    event.preventDefault();
    showError(null);
    await Promise.resolve().then(action).catch(showError);
  };
}

function openSaved() {
  document.body.classList.add("saved");
  const base = new Run(SAVED.request);
  SAVED.messages.forEach((message) => base.add(message));
  const known = base.vocabulary, ids = [...new Set(SAVED.request.pinned_token_ids ?? [])];
  const pins = ids.map((id) => brief(known.find((token) => token.id === id) ?? { id, text: SAVED.names[id] ?? `#${id}` }));
  if (base.meta.modes.length === 1) [$("lens").value, $("lens").disabled] = [base.meta.modes[0], true];
  $("model").textContent = `${base.meta.model_repo} @ ${base.meta.model_revision.slice(0, 8)}${SAVED.request.interventions ? ", edited" : ""}`;
  update({ base, pins, active: pins[0]?.id ?? null });
}

async function openLive() {
  const manifest = await (await call("manifest")).json();
  $("model").textContent = `${manifest.model.repo_id} @ ${manifest.model.revision.slice(0, 8)}`;
  state.sites = manifest.sites.map((site) => site.id);
  setUpForms(manifest);
  addEventListener("hashchange", restore);
  restore();
}

for (const [from, to] of [[views.base, views.edited], [views.edited, views.base]]) {
  from.element.addEventListener("scroll", () => {
    if (from.element.matches(":hover, :focus")) to.element.scrollTo(from.element.scrollLeft, from.element.scrollTop);
  });
}
onSubmit("form", run);
onSubmit("pin-form", async () => {
  if ($("pin-text").value) pin(await findToken($("pin-text").value, SAVED ? state.base.vocabulary : state.pins));
  $("pin-text").value = "";
});
onSubmit("edit-form", async () => {
  state.edit = await readEdit(state.pins);
  if (state.base) enqueue(streamEdited);
  else run();
});
$("edit-clear").onclick = () => (stop(), update({ edit: null, edited: null }), remember());
$("stop").onclick = stop;
$("words").onchange = () => state.base && $("form").requestSubmit();
$("lens").onchange = () => (update(), remember());
$("download").onclick = download;
$("link").onclick = async () => {
  const address = new URL(remember.address ?? "", location.href).href;
  try {
    await navigator.clipboard.writeText(address);
    $("status").textContent = "Link copied.";
  } catch {
    prompt("Copy this link:", address);
  }
};
$("theme").onclick = () => {
  const dark = (document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  document.documentElement.dataset.theme = dark ? "light" : "dark";
};
update();
if (SAVED) openSaved();
else openLive().catch(showError);
