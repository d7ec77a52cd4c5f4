// Text from a model or a request enters the page only through these, and so only as text nodes.

export const $ = (id) => document.getElementById(id);

export function element(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), {className, textContent: text}));
}

export function say(text, isBad = false) {
  $("status").textContent = text;
  $("status").className = isBad ? "bad" : "";
}
