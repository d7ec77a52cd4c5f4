// The page's address. It names the trace that is shown, in the fragment, which no server or proxy is sent.

export const linkTo = (id) => `#trace=${encodeURIComponent(id)}`;

// Dots alone would lead to another path.
export const mayBeId = (text) => /^[\w.:-]+$/.test(text) && /[^.]/.test(text);

export function linkedId() {
  const id = new URLSearchParams(location.hash.slice(1)).get("trace") ?? "";
  return mayBeId(id) ? id : "";
}

export function setLink(id) {
  if (id !== linkedId()) history.pushState(null, "", linkTo(id));
}

export function clearLink() {
  if (location.hash) history.replaceState(null, "", location.pathname + location.search);
}
