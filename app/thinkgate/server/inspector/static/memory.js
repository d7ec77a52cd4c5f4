// Keeps what was typed, and the last result, through a reload. It lasts as long as the tab, and never holds the key.

export function remember(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch { // it is too large, and an older value must not pass for it
    forget(name);
  }
}

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch { // the browser allows no storage
    return null;
  }
}

function forget(name) {
  if (recall(name) !== null) sessionStorage.removeItem(name);
}
