// The request form and the edit form, read and written as plain objects.

const EXAMPLES = {
  "A typo, corrected in silence": "The new policy was announced last week by the federal goverment",
  "A fact in two hops": "Fact: The language spoken in the country where the Amazon River ends is",
  "A capital": "The capital of France is",
  "Arithmetic": "(2 + 3) * 4 =",
  "Code": "def mean(values):\n    return sum(values) /",
};

function addTurn({ role, content }) {
  const roles = make("select", { "aria-label": "Role" }, ...["system", "user", "assistant"].map((name) => make("option", {}, name)));
  const text = make("textarea", { rows: 1, "aria-label": "Message" });
  [roles.value, text.value] = [role, content];
  const turn = make("div.turn", {}, roles, text, make("button", { type: "button", "aria-label": "Remove message", onclick: () => turn.remove() }, "×"));
  $("turns").append(turn);
}

function showInput() {
  const chat = $("as-chat").checked;
  [$("prompt").hidden, $("chat").hidden] = [chat, !chat];
  if (chat && !$("turns").children.length) addTurn({ role: "user", content: $("prompt").value });
}

function readRequest() {
  const chat = [...$("turns").children].map((turn) => ({ role: turn.children[0].value, content: turn.children[1].value }));
  return {
    ...($("as-chat").checked ? { chat } : { prompt: $("prompt").value }),
    max_new_tokens: $("new-tokens").valueAsNumber,
    temperature: $("temperature").valueAsNumber,
    seed: $("seed").value ? $("seed").valueAsNumber : undefined,
    top_k: $("top-k").valueAsNumber,
    filter_non_word_tokens: $("words").checked,
    logprobs: true,
  };
}

function writeRequest(request) {
  $("prompt").value = request.prompt ?? "";
  $("turns").replaceChildren();
  request.chat?.forEach(addTurn);
  $("as-chat").checked = Boolean(request.chat);
  $("new-tokens").value = request.max_new_tokens ?? 12;
  $("temperature").value = request.temperature ?? 0;
  $("seed").value = request.seed ?? "";
  $("top-k").value = request.top_k ?? 8;
  $("words").checked = Boolean(request.filter_non_word_tokens);
  showInput();
}

function showEditFields() {
  const kind = $("edit-kind").value;
  [$("edit-other").hidden, $("edit-other").required, $("strength-field").hidden] = [kind !== "swap", kind === "swap", kind !== "steer"];
}

/** An edit is {kind, token, other, strength, first, last}, with tokens as {id, text} and sites by index. */
async function readEdit(known) {
  const kind = $("edit-kind").value;
  const [first, last] = [$("edit-first").selectedIndex, $("edit-last").selectedIndex].sort((a, b) => a - b);
  const find = async (id) => brief(await findToken($(id).value, known));
  const other = kind === "swap" ? await find("edit-other") : undefined;
  return { kind, token: await find("edit-token"), other, strength: kind === "steer" ? $("edit-strength").valueAsNumber : undefined, first, last };
}

function writeEdit(edit) {
  $("edit-kind").value = edit.kind;
  $("edit-token").value = visible(edit.token);
  $("edit-other").value = edit.other ? visible(edit.other) : "";
  $("edit-strength").value = edit.strength ?? 0.1;
  [$("edit-first").selectedIndex, $("edit-last").selectedIndex] = [edit.first, edit.last];
  showEditFields();
}

const brief = ({ id, text, bytes_base64 }) => ({ id, text, bytes_base64 });

function setUpForms(manifest) {
  const sites = manifest.sites.map((site) => site.id);
  for (const [id, share] of [["edit-first", 0.4], ["edit-last", 0.8]]) {
    $(id).append(...sites.map((site) => make("option", { value: site }, blockOf(site))));
    $(id).selectedIndex = Math.floor(share * (sites.length - 1));
  }
  $("token-field").hidden = !manifest.execution.requires_auth;
  if (!manifest.chat.template_fingerprint) {
    $("as-chat").disabled = true;
    $("as-chat").parentElement.title = "This model has no chat template";
  }
  $("examples").append(...Object.keys(EXAMPLES).map((name) => make("option", {}, name)));
  $("examples").onchange = () => {
    writeRequest({ ...readRequest(), chat: undefined, prompt: EXAMPLES[$("examples").value] });
    $("examples").value = "";
    $("form").requestSubmit();
  };
  $("as-chat").onchange = showInput;
  $("edit-kind").onchange = showEditFields;
  $("add-turn").onclick = () => addTurn({ role: $("turns").lastChild?.children[0].value === "user" ? "assistant" : "user", content: "" });
  $("form").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    $("form").requestSubmit();
  });
}
