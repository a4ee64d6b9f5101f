// The viewer starts here. A draft (form.js) is run by a session (session.js), whose runs a screen (screen.js) draws.

import { $ } from "./dom.js";
import { Live } from "./live.js";
import { openSaved } from "./saved.js";

// On a phone, all the blocks at once would leave no room for any token.
const compact = matchMedia("(min-width: 700px)").matches;
/** @type {import("./types.js").View} */
const view = { lenses: [], pins: [], active: null, selected: null, why: null, compact };
const saved = JSON.parse($("saved").textContent ?? "null");

if (saved) openSaved(saved, view);
else new Live(view).load();
