// Text from a model or a request enters the page only through these, and so only as text nodes.

export const $ = (id) => document.getElementById(id);

export function element(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {className, textContent: text}));
}

export function say(id, text, isBad = false) {
  $(id).textContent = text;
  $(id).classList.toggle("bad", isBad);
}

// A time as the reader's own clock has it. Today's has no date.
export function timeOf(seconds) {
  const time = new Date(seconds * 1000);
  if (time.toDateString() === new Date().toDateString()) return time.toLocaleTimeString();
  return time.toLocaleString(undefined, {dateStyle: "short", timeStyle: "medium"});
}

export function onSubmit(id, handle) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handle();
  });
}
