// The page's state in the browser's history, where it survives a reload and Back.

import { linkTo } from "./address.js";
import { remembered } from "./dom.js";

/** @import {Snapshot} from "./types.js" */

/**
 * With `keepAddress`, only the entry's state changes. A reload that is under way drops the state if the address moves.
 * @param {Snapshot} snapshot
 * @param {"push" | "replace" | "keepAddress"} how
 */
export function remember(snapshot, how = "replace") {
  const address = how === "keepAddress" || snapshot.unreadLink ? location.href : linkTo(snapshot);
  if (how === "push") history.pushState(snapshot, "", address);
  // Changing an entry cancels a Back or Forward that is under way, so one is changed only if it must be.
  else if (address !== location.href || JSON.stringify(snapshot) !== JSON.stringify(history.state))
    history.replaceState(snapshot, "", address);
  // A reload that fails ends on the browser's error page, which drops the entry's state. The tab's storage outlives it.
  remembered("sessionStorage", "page", JSON.stringify({ address: location.href, snapshot }));
}

/**
 * What this tab last showed, and at which address.
 * @returns {{address: string, snapshot: Snapshot} | null}
 */
export const lastVisit = () => JSON.parse(remembered("sessionStorage", "page") ?? "null");

/**
 * The state that was stored for the present address.
 * @returns {Snapshot | null}
 */
export function recalled() {
  const last = lastVisit();
  return history.state ?? (last?.address === location.href ? last.snapshot : null);
}
