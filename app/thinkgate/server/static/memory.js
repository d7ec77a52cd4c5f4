// Keeps what was typed, and the last result, through a reload. It lasts as long as the tab.
// A reload forgets the key, and whoever comes next may have another. So nothing is kept while there is a key.

import {key} from "./key.js";

const slot = (name) => `keyless:${name}`;

export function remember(name, value) {
  if (key.text) return;
  try {
    sessionStorage.setItem(slot(name), JSON.stringify(value));
  } catch { // it is too large, and an older value must not pass for it
    if (recall(name) !== null) sessionStorage.removeItem(slot(name));
  }
}

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(slot(name)));
  } catch { // the browser allows no storage
    return null;
  }
}

export function forgetAll() {
  try {
    sessionStorage.clear();
  } catch { // the browser allows no storage
  }
}
