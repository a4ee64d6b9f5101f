// Elements, and tokens as text. Nothing in the viewer ever parses a string as markup.

const $ = (id) => document.getElementById(id);
const LENS_NAMES = { jacobian: "Jacobian lens", logit: "Logit lens" };

/** `make("div.a.b", {attribute: value, "--variable": value, onevent: handler}, ...children)` */
function make(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const drawn = ["svg", "path", "line", "text"].includes(tag);
  const element = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

/** A token with its spaces, line breaks, control characters and stray bytes spelled out. */
function visible(token) {
  if (token.text.includes("\ufffd") && token.bytes_base64 && token.bytes_base64 !== "77+9") {
    const hex = (byte) => `‹${byte.charCodeAt(0).toString(16).toUpperCase()}›`;
    return [...atob(token.bytes_base64)].map((byte) => (byte < "\x80" ? visible({ text: byte }) : hex(byte))).join("");
  }
  const marks = { " ": "·", "\n": "↵", "\t": "⇥", "\r": "␍" };
  return token.text.replace(/[\p{C}\p{Z}]/gu, (c) => marks[c] ?? `‹U+${c.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}›`);
}

const tokenSpan = (token) => make("span.token", {}, visible(token));
const blockOf = (site) => site.replace(/^block\.0*(\d+)\.post$/, "$1");
const probabilityOf = (entry) => (entry.logprob === undefined ? null : Math.exp(entry.logprob));
const pinColour = (index) => `var(--pin-${index % 5})`;
