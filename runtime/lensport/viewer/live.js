// The page in front of a server: what its buttons do, and when it is remembered.

import { linkTo, readLink } from "./address.js";
import { Alerts } from "./alerts.js";
import { fetchModel, Outage, readTranscript } from "./api.js";
import { $, field, make, onSubmit, remembered, showError, showText } from "./dom.js";
import { EMPTY, newEdit } from "./draft.js";
import { EXAMPLES } from "./examples.js";
import { Form } from "./form.js";
import { lastVisit, recalled, remember } from "./memory.js";
import { Readings } from "./readings.js";
import { Screen } from "./screen.js";
import { Session } from "./session.js";
import { Stash } from "./stash.js";

/** @import {Example} from "./examples.js" */
/** @import {Run} from "./run.js" */
/** @import {Draft, Lengths, Model, Snapshot, Transcript, View} from "./types.js" */

// Browsers limit how often the address may change, and a held key would pass that.
const REMEMBER_MS = 350;
const NARROW = matchMedia("(max-width: 1000px)");
const ERRORS = ["load-error", "error", "edit-error", "pin-error", "paste-error"];

/**
 * What decides a run's tokens.
 * @param {Draft} draft
 */
const inputText = ({ chat, prompt, system, turns }) => JSON.stringify(chat ? [system, turns] : prompt);

export class Live {
  /** @type {Model | null} */
  #model = null;
  /**
   * The runs of a link or of an entry in the history, until they have arrived. A reload meanwhile must not forget them.
   * @type {Snapshot | null}
   */
  #restoring = null;
  #unreadLink = false;
  /**
   * The example in the form, until a run of it has begun. Only then have its pins been looked up.
   * @type {Example | null}
   */
  #example = null;
  #timer = 0;

  /** @param {View} view */
  constructor(view) {
    this.view = view;
    this.session = new Session(view, (begun) => this.#sessionChanged(begun));
    this.screen = new Screen(this.session, (needsReading) => {
      this.#rememberSoon();
      if (needsReading && this.session.busy !== "running") this.readings.complete();
    });
    this.readings = new Readings(this.session, this.screen, () => this.#model);
    this.form = new Form(() => view.selected?.position);
    this.conversation = this.form.conversation;
    this.stash = new Stash(this.form);
    this.alerts = new Alerts(view, (snapshot) => this.#openFlagged(snapshot));
    this.form.changed = () => this.#rememberSoon();
    field("token").value = remembered("sessionStorage", "token") ?? "";
    $("token").addEventListener("input", () => remembered("sessionStorage", "token", field("token").value));
    onSubmit("form", () => this.#send("error"));
    onSubmit("edit-form", () => this.#send("edit-error"));
    onSubmit("paste-form", () => this.#loadTranscript());
    $("stop").addEventListener("click", () => this.#stop());
    $("new-chat").addEventListener("click", () => this.#newChat());
    $("edit-clear").addEventListener("click", () => this.#clearEdits());
    $("link").addEventListener("click", () => this.#copyLink());
    for (const example of EXAMPLES)
      $("examples").append(make("button", { type: "button", click: () => this.#tryExample(example) }, example.name));
    addEventListener("popstate", () => this.#recall());
    addEventListener("beforeunload", () => this.#rememberNow("keepAddress"));
    const last = lastVisit();
    if (last && !recalled()) this.stash.keep(last.snapshot.typed);
    this.#recall();
  }

  async load() {
    try {
      this.#model = await fetchModel();
    } catch (error) {
      return showError("load-error", error, () => this.load());
    }
    $("model").textContent = this.#model.name;
    for (const id of ERRORS) showError(id, null);
    this.screen.offerLenses([...this.#model.lenses.keys(), "logit"]);
    this.form.setModel(this.#model);
    this.alerts.setModel(this.#model);
    this.#resume();
  }

  /** @returns {Snapshot} */
  get #snapshot() {
    const { shown, lengths } = this.#restoring ?? this.session;
    const typed = this.form.read();
    return { shown, lengths, view: this.screen.state, typed, setAside: this.stash.draft, unreadLink: this.#unreadLink };
  }

  #rememberSoon() {
    $("edit-clear").hidden = !this.session.edited && !$("edits").children.length;
    this.#timer ||= setTimeout(() => this.#rememberNow(), REMEMBER_MS);
  }

  /** @param {"replace" | "keepAddress"} how */
  #rememberNow(how = "replace") {
    clearTimeout(this.#timer);
    this.#timer = 0;
    remember(this.#snapshot, how);
  }

  /** Back will return to the runs that are about to be replaced, with their own text in the form. */
  #addToHistory() {
    const { shown } = this.session;
    this.#restoring = null;
    if (!shown) return;
    remember({ ...this.#snapshot, typed: shown });
    remember(this.#snapshot, "push");
  }

  /** What was typed comes back at once. Runs and links wait for the server. */
  #recall() {
    const stored = recalled();
    this.#unreadLink = stored ? Boolean(stored.unreadLink) : location.hash.length > 1;
    if (stored) {
      this.stash.draft = stored.setAside;
      this.#open(stored);
    }
    this.#resume();
  }

  /** @param {Snapshot} snapshot */
  #open(snapshot) {
    this.session.clear();
    this.#example = null;
    this.form.write({ ...EMPTY, ...snapshot.typed });
    this.screen.restore(snapshot.view);
    this.#restoring = snapshot.shown && { ...snapshot, typed: this.form.read() };
  }

  /** @param {Snapshot} snapshot */
  #openFlagged(snapshot) {
    this.#addToHistory();
    this.stash.offer(() => this.#open(snapshot));
    this.#resume();
  }

  #resume() {
    const model = this.#model;
    if (!model) return;
    try {
      const linked = this.#unreadLink && readLink(model);
      if (linked) {
        this.stash.keep();
        this.#open(linked);
      }
    } catch (error) {
      showError("load-error", error);
    }
    this.#unreadLink = false;
    const known = this.view.lenses.filter((name) => name === "logit" || model.lenses.has(name));
    this.view.lenses = known.length ? known : [...model.lenses.keys()].slice(0, 1);
    if (this.#restoring?.shown) this.#run(this.#restoring.shown, "error", { lengths: this.#restoring.lengths });
    this.screen.update();
  }

  /** @param {string} slot Where an error is shown. */
  #send(slot) {
    if (!this.form.valid()) return;
    if (this.#model && this.form.read().chat) this.conversation.send();
    this.#submit(slot, slot === "edit-error");
  }

  /**
   * Run what the form says. A message that is typed but not sent stays in its box.
   * @param {string} slot
   * @param {boolean} keep Whether an unedited run of the same request may stay.
   */
  #submit(slot, keep) {
    if (!this.form.valid()) return;
    if (!this.#model) return showError(slot, "The server has not answered yet.", () => this.load());
    const typed = this.form.read();
    const [first] = this.#model.lenses.keys();
    const lens = this.view.lenses.find((name) => name !== "logit") ?? this.session.base?.lens ?? first;
    const draft = { ...typed, ...(typed.chat && this.conversation.question), lens };
    const { shown } = this.session;
    const newInput = !shown || inputText(shown) !== inputText(draft);
    if (newInput || JSON.stringify(shown.edits) !== JSON.stringify(draft.edits)) this.#addToHistory();
    this.#restoring = null;
    if (draft.chat || draft.prompt !== this.#example?.prompt) this.#example = null;
    if (newInput || this.#example) this.screen.follow(this.#example?.opensAt);
    else this.screen.stay();
    this.#run(draft, slot, { keep, pins: this.#example?.pins });
  }

  /** @param {Draft} draft @param {string} slot @param {{keep?: boolean, lengths?: Lengths, pins?: string[]}} options */
  async #run(draft, slot, options) {
    if (!this.#model) return;
    for (const id of ERRORS) showError(id, null);
    const before = this.session.base;
    try {
      if (!(await this.session.run(draft, this.#model, options))) return;
      this.#restoring = null;
      this.readings.complete();
    } catch (error) {
      const keep = Boolean(options.keep) || this.session.base !== before;
      const aboutEdits = draft.edits.length && !(error instanceof Outage) && !/too long|first/.test(String(error));
      const retry = error instanceof Outage ? () => this.#tryAgain(slot, keep) : undefined;
      showError(aboutEdits ? "edit-error" : slot, error, retry);
    }
    const free = document.activeElement === document.body || document.activeElement?.matches("#run, #stop");
    if (draft.chat && free) $("message").focus({ preventScroll: NARROW.matches });
    this.#rememberSoon();
  }

  /** @param {string} slot @param {boolean} keep */
  #tryAgain(slot, keep) {
    const untouched = JSON.stringify(this.#restoring?.typed) === JSON.stringify(this.form.read());
    if (untouched) this.#resume();
    else this.#submit(slot, keep);
  }

  /** @param {Run} [begun] */
  #sessionChanged(begun) {
    const { base } = this.session;
    if (begun) {
      this.#example = null;
      // A run that is only restored leaves a whole answer as it is.
      const answers = begun === base && !(this.#restoring && this.conversation.answered);
      if (answers && begun.draft?.chat) this.conversation.begin(begun.draft);
      // On a narrow screen the results lie below the form. Someone who is chatting stays with the chat.
      this.screen.begin(NARROW.matches && Boolean(this.#restoring || !begun.request.chat));
      this.#rememberSoon();
    }
    if (base && this.conversation.current.incoming !== null) this.conversation.receive(base.completion, base.outcome);
    this.screen.update();
  }

  #stop() {
    const { busy } = this.session;
    this.session.stop();
    this.#restoring = null;
    $(this.form.read().chat ? "message" : "run").focus({ preventScroll: true });
    this.#rememberSoon();
    if (busy === "running") this.readings.complete();
    else this.readings.reportGaps("Reading them was stopped.");
  }

  #clearEdits() {
    this.session.dropEdits();
    this.#restoring = null;
    this.form.write({ edits: [] });
    showError("edit-error", null);
    if (this.view.selected?.pane === "edited") this.screen.select({ ...this.view.selected, pane: "base" }, null);
    if (!this.session.busy) this.readings.complete();
    $("edit-add").focus();
  }

  /** @param {Example} example */
  #tryExample(example) {
    const [token, other] = example.swap ?? [];
    const edits = token ? [newEdit(this.#model?.sites ?? [], { kind: "swap", token, other })] : [];
    this.session.stop();
    this.stash.offer(() => this.form.write({ chat: false, prompt: example.prompt, edits }));
    this.#example = example;
    this.#submit("error", false);
  }

  #newChat() {
    this.session.stop();
    this.#addToHistory();
    this.session.clear();
    this.stash.offer(() => this.conversation.clear());
    for (const id of [...ERRORS, "ignored"]) showError(id, null);
    $("message").focus();
  }

  async #loadTranscript() {
    /** @type {Transcript} */
    let transcript;
    try {
      transcript = await readTranscript(field("transcript").value);
    } catch (error) {
      return showError("paste-error", error, error instanceof Outage ? () => this.#loadTranscript() : undefined);
    }
    this.session.stop();
    this.stash.keep();
    this.form.load(transcript);
    const { ignored } = transcript;
    showText("ignored", ignored.length ? `These fields of the transcript were not read: ${ignored.join(", ")}.` : "");
    this.#submit("error", false);
  }

  async #copyLink() {
    const { shown, lengths } = this.session;
    const address = linkTo({ shown, lengths, view: this.screen.state });
    try {
      await navigator.clipboard.writeText(address);
      $("notice").textContent = shown ? "Link copied." : "Link copied. It holds no run, since none is on screen.";
      setTimeout(() => $("notice").replaceChildren(), 4000);
    } catch {
      prompt("Copy this link:", address);
    }
  }
}
