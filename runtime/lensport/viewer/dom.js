// Elements are only ever built from nodes and strings, so no token or message can become markup.

/** @typedef {Node | string | false | null | undefined} Child */

/** @param {string} id */
export const $ = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * A form's control: an input, a text area, a select or a button.
 * @param {string} id
 */
export const field = (id) => /** @type {HTMLInputElement} */ ($(id));

/**
 * @template {Element} E
 * @param {E} element
 * @param {Record<string, unknown>} attributes A function is a listener, and false or undefined is left out.
 * @param {Child[]} children
 */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, /** @type {EventListener} */ (value));
    else if (value !== false && value !== undefined) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/** @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.filter((child) => typeof child === "string" || child instanceof Node));
}

/**
 * @param {string} name Such as "div.row.head".
 * @param {Record<string, unknown>} attributes
 * @param {Child[]} children
 */
export function make(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  return filled(document.createElement(tag), { class: classes.join(" ") || undefined, ...attributes }, children);
}

/** @param {string} tag @param {Record<string, unknown>} attributes @param {Child[]} children */
export function shape(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * The page's policy forbids style attributes, but not this.
 * @template {HTMLElement | SVGElement} E
 * @param {E} element
 * @param {Record<string, string>} properties
 */
export function styled(element, properties) {
  for (const [name, value] of Object.entries(properties)) element.style.setProperty(name, value);
  return element;
}

/**
 * @param {string} label
 * @param {string[]} values
 * @param {string} chosen
 * @param {(value: string) => string} name
 */
export function select(label, values, chosen, name = (value) => value) {
  const options = values.map((value) => make("option", { value, selected: value === chosen }, name(value)));
  return make("select", { "aria-label": label }, ...options);
}

/** @type {WeakMap<Element, unknown[]>} */
const drawnFrom = new WeakMap();

/**
 * Refill an element only if its `inputs` have changed. The focus returns to the control with the same `data-key`.
 * @param {Element} element
 * @param {unknown[]} inputs
 * @param {() => Child[]} children
 */
export function redraw(element, inputs, children) {
  const before = drawnFrom.get(element);
  if (before?.length === inputs.length && inputs.every((input, index) => input === before[index])) return;
  drawnFrom.set(element, inputs);
  const key = element.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  fill(element, ...children());
  if (key)
    /** @type {HTMLElement | null} */ (element.querySelector(`[data-key="${key}"]`))?.focus({ preventScroll: true });
}

/**
 * Let a box that is scrolled to its end stay there as its text grows. One that someone has scrolled up stays put.
 * @param {Element} box
 * @param {() => void} change
 */
export function keepingTheEnd(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 4;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}

/** @param {string} id @param {string} text With none, the element is hidden. */
export function showText(id, text) {
  $(id).hidden = !text;
  $(id).textContent = text;
}

/** @param {string} id @param {() => unknown} action */
export function onSubmit(id, action) {
  // By its button, which Enter clicks too: a notebook's frame lets no form be submitted.
  const form = /** @type {HTMLFormElement} */ ($(id));
  form.querySelector("button:not([type])")?.addEventListener("click", (event) => {
    event.preventDefault();
    if (form.reportValidity()) action();
  });
}

/** @param {string} id @param {unknown} error Null clears it. @param {() => void} [retry] */
export function showError(id, error, retry) {
  $(id).hidden = !error;
  if (!error) return;
  const again = retry && make("button", { type: "button", click: retry }, "Try again");
  fill($(id), error instanceof Error ? error.message : String(error), again);
  $(id).scrollIntoView({ block: "nearest" });
}

/** @param {string} name @param {BlobPart[]} parts @param {string} type */
export function saveFile(name, parts, type) {
  const href = URL.createObjectURL(new Blob(parts, { type }));
  make("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/**
 * A value that the browser keeps, where it allows that: a notebook's frame does not.
 * @param {"localStorage" | "sessionStorage"} store
 * @param {string} key
 * @param {string} [value]
 */
export function remembered(store, key, value) {
  try {
    if (value !== undefined) window[store].setItem(`lensport.${key}`, value);
    return window[store].getItem(`lensport.${key}`);
  } catch {
    return null;
  }
}
