// Starts the page, and connects its parts.

import {gateway} from "./api.js";
import {composedRequest} from "./compose.js";
import {$, onSubmit} from "./dom.js";
import {clearFilters} from "./filters.js";
import {clearForm, currentTab, restoreForm, showTab, tabs} from "./form.js";
import {onKeyChange, showKeyProblem} from "./key.js";
import {clearLink, linkedId, mayBeId} from "./link.js";
import {forgetAll} from "./memory.js";
import {clearModels, listModels} from "./models.js";
import {clearDrafts, editRequestOf, pastedRequest} from "./paste.js";
import * as result from "./result.js";
import {clearTraces, listTraces, listTracesOnce, onRowChosen} from "./traces.js";

// Sends what a tab stands for. A mistake in its fields is shown there.
function send(tab, makeRequest) {
  let request;
  try {
    request = makeRequest();
  } catch (error) {
    $(`${tab}-problem`).textContent = error.message;
    result.markAsEarlier();
    return;
  }
  $(`${tab}-problem`).textContent = "";
  if (!$("model").value) listModels(); // The engine may have been down, or the key wrong.
  result.run(request);
}

function runAgain() {
  const {request_text: body, route, request} = result.trace;
  result.run({body, route, model: $("again-model").value, ownModel: request?.model}, result.trace);
}

// An id opens its trace, whatever the filters say.
function search() {
  const text = $("search").value.trim();
  showTab("traces");
  listTraces();
  if (mayBeId(text)) result.openIfTrace(text);
}

function followLink() {
  const id = linkedId();
  if (!id) return;
  showTab("traces");
  listTracesOnce();
  result.openTrace(id);
}

// Fetches what the page still lacks: at the start, under a new key, and when the gateway is back.
function catchUp() {
  if (currentTab() === "traces") listTracesOnce();
  if (!result.trace) followLink();
}

function connect() {
  listModels();
  catchUp();
}

onKeyChange((old) => {
  result.clearResult();
  if (old.wasAccepted) clearLink(); // Until then, a link waits for its key.
  clearTraces();
  clearFilters();
  showKeyProblem("");
  for (const id of ["compose-problem", "paste-problem"]) $(id).textContent = "";
  if (old.text && old.wasAccepted) { // What was typed before a key, or beside a wrong one, stays.
    clearForm();
    clearDrafts();
    clearModels();
  }
  forgetAll();
});
$("key").addEventListener("change", connect);
onSubmit("key-form", connect);
onSubmit("compose", () => send("compose", composedRequest));
onSubmit("paste", () => send("paste", pastedRequest));
onSubmit("search-form", search);
onSubmit("filters", listTraces);
$("search").addEventListener("input", () => {
  if (!$("search").value && currentTab() === "traces") listTraces();
});
onRowChosen(result.openTrace);
$("again").addEventListener("click", runAgain);
$("edit").addEventListener("click", () => editRequestOf(result.trace));
$("stop").addEventListener("click", result.stop);
for (const tab of tabs) {
  tab.addEventListener("change", () => {
    showTab(tab.value);
    if (tab.value === "traces") listTracesOnce();
  });
}
addEventListener("hashchange", followLink);
gateway.addEventListener("back", catchUp);

restoreForm();
result.restoreResult();
connect();
