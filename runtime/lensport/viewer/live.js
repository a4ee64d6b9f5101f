// The page in front of a server: what its buttons do, and how it is remembered.

import { linkTo, recalled, remember } from "./address.js";
import { fetchModel, findToken, Outage } from "./api.js";
import { $, field, make, onSubmit, remembered, showError } from "./dom.js";
import { EMPTY, newEdit, sent, withTranscript } from "./draft.js";
import { EXAMPLES } from "./examples.js";
import { Form } from "./form.js";
import { withPin } from "./pins.js";
import { Screen } from "./screen.js";
import { Session } from "./session.js";

/** @import {Snapshot} from "./address.js" */
/** @import {Run} from "./run.js" */
/** @import {Lengths} from "./session.js" */
/** @import {Draft, Model, View} from "./types.js" */

// Browsers limit how often the address may change, and a held key would pass that.
const REMEMBER_MS = 350;
const NARROW = matchMedia("(max-width: 1000px)");
const ERRORS = ["load-error", "error", "edit-error", "pin-error", "paste-error"];

/**
 * What a person would miss if it were replaced.
 * @param {Draft} draft
 */
const contentOf = ({ chat, prompt, system, turns, message, edits }) =>
  JSON.stringify([chat, prompt, system, turns, message, edits]);

export class Live {
  /** @type {Model | null} */
  #model = null;
  /** @type {Draft | null} */
  #setAside = null;
  /** The content that an example put in the form, or that it started with. Replacing that loses nothing. */
  #offered = contentOf(EMPTY);
  /**
   * A link's runs, until they have arrived. A reload meanwhile must not forget them.
   * @type {Snapshot | null}
   */
  #restoring = null;
  #failed = false;
  #timer = 0;

  /** @param {View} view */
  constructor(view) {
    this.view = view;
    this.session = new Session(view, (begun) => this.#sessionChanged(begun));
    this.screen = new Screen(this.session, (needsReading) => {
      this.#rememberSoon();
      if (needsReading && this.session.busy !== "running") this.#complete();
    });
    this.form = new Form(
      () => this.#rememberSoon(),
      () => view.selected?.position,
    );
    field("token").value = remembered("sessionStorage", "token") ?? "";
    $("token").addEventListener("input", () => remembered("sessionStorage", "token", field("token").value));
    onSubmit("form", () => this.#submit("error"));
    onSubmit("edit-form", () => this.#submit("edit-error"));
    onSubmit("pin-form", () => this.#pinTyped());
    onSubmit("paste-form", () => this.#loadTranscript());
    $("stop").addEventListener("click", () => this.#stop());
    $("edit-clear").addEventListener("click", () => this.#clearEdits());
    $("restore").addEventListener("click", () => this.#bringBack());
    $("link").addEventListener("click", () => this.#copyLink());
    $("examples").append(
      ...EXAMPLES.map((example) =>
        make("button", { type: "button", click: () => this.#tryExample(example) }, example.name),
      ),
    );
    addEventListener("popstate", () => this.#recall());
    addEventListener("beforeunload", () => this.#rememberNow("keepAddress"));
    this.#recall();
  }

  async load() {
    try {
      const model = await fetchModel();
      this.#rememberNow();
      this.#model = model;
    } catch (error) {
      showError("load-error", error, () => this.load());
      return;
    }
    const names = [...this.#model.lenses.keys()];
    $("model").textContent = this.#model.name;
    $("load-error").hidden = true;
    this.view.lenses = names.slice(0, 1);
    this.screen.offerLenses([...names, "logit"]);
    this.form.setModel(this.#model);
    this.#recall();
    this.screen.update();
  }

  /** @returns {Snapshot} */
  get #snapshot() {
    const { shown, lengths } = this.#restoring ?? this.session;
    return { shown, lengths, view: structuredClone(this.view), typed: this.form.read(), setAside: this.#setAside };
  }

  #rememberSoon() {
    $("edit-clear").hidden = !this.session.edited && !$("edits").children.length;
    $("restore").hidden = !this.#setAside;
    this.#timer ||= setTimeout(() => this.#rememberNow(), REMEMBER_MS);
  }

  /** @param {"replace" | "keepAddress"} how */
  #rememberNow(how = "replace") {
    clearTimeout(this.#timer);
    this.#timer = 0;
    // Before the model is known, the address may hold a link that has not been read, and the form has no edits.
    if (this.#model) remember(this.#snapshot, how);
    else if (history.state)
      remember({ ...history.state, typed: { ...this.form.read(), edits: history.state.typed.edits } }, how);
    else if (!location.hash) remember(this.#snapshot, how);
  }

  #recall() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    if (!this.#model) {
      if (history.state) this.form.write({ ...history.state.typed, edits: [] });
      return;
    }
    try {
      const snapshot = recalled(this.#model);
      if (!snapshot) return;
      const { shown, typed, view, lengths } = snapshot;
      this.session.stop();
      this.session.base = this.session.edited = null;
      this.#setAside =
        snapshot.setAside ?? (history.state || contentOf(this.form.read()) === this.#offered ? null : this.form.read());
      this.form.write(typed ?? shown ?? EMPTY);
      Object.assign(this.view, view, view.lenses.length ? {} : { lenses: this.view.lenses });
      this.screen.following = true;
      if (view.selected) this.screen.select(view.selected, { cell: view.selected, centre: true });
      this.#restoring = shown && snapshot;
      if (shown) this.#run(shown, "error", { lengths });
      this.#rememberSoon();
    } catch (error) {
      showError("load-error", error);
    }
  }

  /** @param {string} slot Where an error is shown. */
  #submit(slot) {
    const forms = ["form", "edit-form"].map((id) => /** @type {HTMLFormElement} */ ($(id)));
    if (!forms.every((form) => form.reportValidity())) return;
    if (!this.#model) return showError(slot, "The server has not answered yet.", () => this.load());
    const typed = this.form.read();
    const draft = {
      ...sent(typed),
      lens: this.view.lenses.find((name) => name !== "logit") ?? this.session.base?.lens ?? "",
    };
    const { shown } = this.session;
    if (shown && contentOf(shown) !== contentOf(draft)) {
      // Back returns to the run that this one replaces, with its own text in the form.
      remember({ ...this.#snapshot, typed: shown });
      remember(this.#snapshot, "push");
    }
    this.form.write(draft.chat ? { turns: draft.turns, message: draft.message } : { chat: false });
    this.#restoring = null;
    this.screen.following = !shown || contentOf({ ...shown, edits: [] }) !== contentOf({ ...draft, edits: [] });
    this.#run(draft, slot, { keep: slot === "edit-error" });
  }

  /** @param {Draft} draft @param {string} slot @param {{keep?: boolean, lengths?: Lengths}} options */
  async #run(draft, slot, options) {
    if (!this.#model) return;
    for (const id of ERRORS) showError(id, null);
    this.#failed = false;
    try {
      if (!(await this.session.run(draft, this.#model, options))) return;
      this.#restoring = null;
    } catch (error) {
      this.#failed = true;
      const aboutEdits = draft.edits.length && !(error instanceof Outage) && !/too long|first/.test(String(error));
      showError(
        aboutEdits ? "edit-error" : slot,
        error,
        error instanceof Outage ? () => this.#run(draft, slot, options) : undefined,
      );
    }
    this.#addAnswer();
    this.#rememberSoon();
    if (!this.#failed) this.#complete();
  }

  /** @param {Run} [begun] */
  #sessionChanged(begun) {
    if (begun) {
      const { selected } = this.view;
      if (selected && !this.screen.following) this.screen.select(selected, { cell: selected, centre: true });
      // On a narrow screen the results lie below the form. Someone who is chatting stays with the chat.
      const scroll = () => requestAnimationFrame(() => $("results").scrollIntoView());
      if (NARROW.matches && (this.#restoring || !begun.request.chat)) requestAnimationFrame(scroll);
      this.#rememberSoon();
    }
    this.screen.update();
  }

  /** The unedited answer becomes the chat's next turn, if the chat in the form is still the one that was asked. */
  #addAnswer() {
    const { base } = this.session;
    const { turns } = this.form.read();
    if (!base?.draft?.chat || !base.completion || JSON.stringify(turns) !== JSON.stringify(base.draft.turns)) return;
    const last = turns[turns.length - 1];
    const continued = last.message.role === "assistant" && !base.request.add_generation_prompt;
    if (!continued) turns.push({ message: { role: "assistant", content: base.completion }, answer: true });
    else if (typeof last.message.content === "string") last.message.content += base.completion;
    const free =
      document.activeElement === document.body || document.activeElement?.matches("#run, #stop, #turns *, #message");
    this.form.write({ turns });
    if (free) $("message").focus();
  }

  async #complete() {
    if (!this.#model || !this.session.incomplete) return;
    showError("pin-error", null);
    try {
      await this.session.complete(this.#model);
    } catch (error) {
      showError("pin-error", `Some ranks or readouts are missing. ${/** @type {Error} */ (error).message}`, () =>
        this.#complete(),
      );
    }
  }

  #stop() {
    const { busy } = this.session;
    this.session.stop();
    this.#restoring = null;
    $("run").focus();
    this.#addAnswer();
    this.#rememberSoon();
    if (busy === "running") this.#complete();
    else
      showError("pin-error", "Some ranks or readouts are missing, since reading them was stopped.", () =>
        this.#complete(),
      );
  }

  #clearEdits() {
    if (this.session.base?.done && this.session.busy === "running") this.session.stop();
    this.session.edited = this.#restoring = null;
    this.form.write({ edits: [] });
    showError("edit-error", null);
    if (this.view.selected) this.screen.select({ ...this.view.selected, pane: "base" }, null);
    this.screen.update();
    this.#rememberSoon();
    $("edit-add").focus();
  }

  async #pinTyped() {
    const typed = field("pin-text").value;
    showError("pin-error", null);
    try {
      this.screen.pin(await findToken(typed));
      if (field("pin-text").value === typed) field("pin-text").value = "";
    } catch (error) {
      showError("pin-error", error, error instanceof Outage ? () => this.#pinTyped() : undefined);
    }
  }

  /**
   * Put something else in the form, and keep what was typed where one click brings it back.
   * @param {Partial<Draft>} changes
   */
  #replace(changes) {
    if (contentOf(this.form.read()) !== this.#offered) this.#setAside = this.form.read();
    this.form.write(changes);
    this.#rememberSoon();
  }

  #bringBack() {
    const [kept, current] = [this.#setAside, this.form.read()];
    if (!kept) return;
    this.#setAside = contentOf(current) === this.#offered ? null : current;
    this.form.write(kept);
    this.#rememberSoon();
    $(kept.chat ? "message" : "prompt").focus();
  }

  /** @param {(typeof EXAMPLES)[number]} example */
  async #tryExample({ prompt, pins, swap }) {
    const edits = swap
      ? [newEdit(this.#model?.sites ?? [], { kind: "swap", token: swap[0], other: swap[1], strength: "1" })]
      : [];
    this.#replace({ chat: false, prompt, edits });
    this.#offered = contentOf(this.form.read());
    const found = await Promise.allSettled(pins.map((text) => findToken(text)));
    this.view.pins = found.flatMap((each) => (each.status === "fulfilled" ? [each.value] : [])).reduce(withPin, []);
    this.view.active = this.view.pins[0]?.id ?? null;
    this.#submit("error");
    this.screen.following = true;
  }

  #loadTranscript() {
    try {
      this.#replace(withTranscript(this.form.read()));
      showError("paste-error", null);
      $("paste").removeAttribute("open");
      $("message").focus();
    } catch (error) {
      showError("paste-error", error);
    }
  }

  async #copyLink() {
    const address = linkTo(this.#snapshot, this.#failed);
    try {
      await navigator.clipboard.writeText(address);
      $("notice").textContent = "Link copied.";
      setTimeout(() => $("notice").replaceChildren(), 4000);
    } catch {
      prompt("Copy this link:", address);
    }
  }
}
