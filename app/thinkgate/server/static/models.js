// The lists of models. Asking for them is also how the page learns that a gateway which was away is back.

import {KeyProblem, Unreachable, gateway, get} from "./api.js";
import {$} from "./dom.js";
import {key} from "./key.js";
import {recall, remember} from "./memory.js";

const RETRY_MS = 2000;
const lists = [...document.querySelectorAll("select.models")];
const ownOptions = new Map(lists.map((list) => [list, [...list.options]])); // such as "any model"
let names = [];
let retry = null; // the timer, from a request that got no answer until one gets an answer

// The gateway dispatches "back" when it answers again.
export async function listModels() {
  const {signal} = key;
  let problem = "";
  try {
    fill((await get("v1/models")).data.map((model) => model.id));
  } catch (error) {
    if (signal.aborted || error instanceof Unreachable) return;
    if (!(error instanceof KeyProblem)) problem = `The models cannot be listed. ${error.message}`;
  }
  $("notice").textContent = problem;
  if (retry === null) return;
  clearInterval(retry);
  retry = null;
  gateway.dispatchEvent(new Event("back"));
}

export function clearModels() {
  fill([]);
  if (retry === null) $("notice").textContent = "";
}

function fill(found) {
  if (found.join("\n") === names.join("\n")) return; // A list that is open would close.
  names = found;
  for (const list of lists) {
    const chosen = list.value || recall(list.id);
    list.replaceChildren(...ownOptions.get(list), ...names.map((name) => new Option(name, name)));
    list.selectedIndex = 0;
    if (names.includes(chosen)) list.value = chosen;
  }
}

gateway.addEventListener("unreachable", () => {
  $("notice").textContent = "The gateway does not answer. The page keeps trying.";
  retry ??= setInterval(listModels, RETRY_MS);
});
for (const list of lists) list.addEventListener("focus", listModels);
$("model").addEventListener("input", () => remember("model", $("model").value));
