// The list of the caller's traces.

import {get} from "./api.js";
import {$, element} from "./dom.js";

const EMPTY = {
  none: "This gateway records no traces. Start it with --traces failures, or set traces: in its config.",
  failures: "None of this key's requests has failed. Only failures are recorded.",
  all: "This key has made no requests yet.",
};
let lastId = null;

// Shows the newest, or with `older` the next page. `open` is given the id of one that is clicked.
export async function listTraces(open, {older = false} = {}) {
  const page = await get(`traces?${new URLSearchParams({limit: 50, ...(older && {after: lastId})})}`);
  if (!older) $("trace-list").replaceChildren();
  for (const trace of page.data) addRow(trace).addEventListener("click", () => open(trace.trace_id));
  lastId = page.last_id;
  $("older").disabled = !page.has_more;
  $("trace-note").textContent = $("trace-list").children.length ? "" : EMPTY[page.keep];
}

export function clearTraces() {
  for (const id of ["trace-list", "trace-note"]) $(id).replaceChildren();
  $("older").disabled = true;
  lastId = null;
}

export function markOpen(traceId) {
  for (const row of $("trace-list").children) row.ariaCurrent = row.dataset.id === traceId ? "true" : null;
}

function addRow(trace) {
  const row = Object.assign(element($("trace-list"), "button", "plain trace"), {type: "button"});
  row.dataset.id = trace.trace_id;
  const time = new Date(trace.time * 1000).toLocaleString(undefined, {dateStyle: "short", timeStyle: "medium"});
  element(row, "span", "", time);
  element(row, "span", trace.status >= 400 ? "bad" : "", trace.status);
  element(row, "span", "", trace.model ?? "");
  const problems = trace.problems.join(", ").replaceAll("_", " ");
  element(row, "span", problems && "bad", problems || trace.finish || "");
  element(row, "code", "", trace.id);
  return row;
}
