// The tab "Paste a request": the request that it stands for, and the drafts that a trace's request has displaced.

import {API_NAMES} from "./api.js";
import {$} from "./dom.js";
import {setField, showTab} from "./form.js";
import {parseField} from "./json.js";
import {recall, remember} from "./memory.js";

let drafts = recall("drafts") ?? []; // the earliest first
let origin = recall("origin"); // the body and the route of the trace that is being edited, if one is

export function pastedRequest() {
  const body = $("body").value.replace(/^\uFEFF/, "");
  if (!body.trim()) throw new Error("Paste a request's JSON body first.");
  const value = parseField($("body"), "The body is");
  let route = $("route").value;
  if (!route && $("body").value === origin?.body) route = origin.route;
  return {body, route, likelyRoute: origin?.route, model: $("paste-model").value, ownModel: value?.model};
}

// The trace's API only decides where the body suits two, so another API's body may be pasted over it.
export function editRequestOf(trace) {
  const body = $("body").value;
  if (body.trim() && body !== origin?.body) {
    drafts.push({body, route: $("route").value, model: $("paste-model").value, origin});
  }
  setField("body", trace.request_text);
  setField("route", "");
  $("paste-model").value = "";
  origin = {body: $("body").value, route: trace.route}; // as the field has it, which changes CRLF
  showDrafts();
  showTab("paste");
  $("body").focus();
  $("body").setSelectionRange(0, 0);
  $("body").scrollTop = 0;
}

export function clearDrafts() {
  drafts = [];
  origin = null;
  showDrafts();
}

function restoreDraft() {
  const draft = drafts.pop();
  setField("body", draft.body);
  setField("route", draft.route);
  $("paste-model").value = draft.model;
  origin = draft.origin;
  showDrafts();
  $("body").focus();
}

function showDrafts() {
  remember("drafts", drafts);
  remember("origin", origin);
  $("earlier-draft").hidden = !drafts.length;
  $("paste-problem").textContent = "";
}

for (const [route, name] of Object.entries(API_NAMES)) $("route").add(new Option(name, route));
$("earlier-draft").hidden = !drafts.length;
$("earlier-draft").addEventListener("click", restoreDraft);
