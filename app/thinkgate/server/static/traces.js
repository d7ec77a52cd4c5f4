// The list of the caller's traces. It changes only when it is asked to, so rows that were loaded stay.
// Tab reaches one of its rows, and the arrow keys the others.

import {get} from "./api.js";
import {$, element, say, timeOf} from "./dom.js";
import {filterQuery} from "./filters.js";
import {oneAtATime} from "./key.js";
import {linkTo} from "./link.js";

const PAGE = 50;
const NO_TRACES = {
  none: "This gateway records no traces. Start it with --traces failures, or set traces: in its config.",
  failures: "None of this key's requests has failed. Only failures are recorded.",
  all: "This key has made no requests yet.",
};
const NO_MATCH = {
  none: NO_TRACES.none,
  failures: "No trace matches. Only failures are recorded.",
  all: "No trace matches.",
};
const rows = $("trace-list").rows;
const begin = oneAtATime();
let listing = null; // what is listed: its query, its signal, its time, and the id at which it goes on
let openId = null;

// Lists the newest traces that pass the filters.
export function listTraces() {
  clearTraces();
  listing = {query: filterQuery(), signal: begin(), time: Date.now() / 1000, after: "", isLoading: false};
  return loadPage(listing);
}

export function listTracesOnce() {
  if (!listing) listTraces();
}

export function clearTraces() {
  listing = null;
  $("trace-list").replaceChildren();
  $("listing").hidden = true;
  say("trace-note", "");
}

export function markOpen(traceId) {
  openId = traceId;
  for (const row of rows) row.ariaCurrent = row.dataset.id === openId ? "true" : null;
  const row = [...rows].find((each) => each.ariaCurrent);
  if (row) makeTabStop(row);
}

// The gateway looks at only so many traces at a time, so one page of a search may take several requests.
async function loadPage(own) {
  if (own.isLoading) return;
  own.isLoading = true;
  say("trace-note", "Searching…");
  const wanted = rows.length + PAGE;
  try {
    let page;
    do {
      const query = new URLSearchParams({...own.query, after: own.after, limit: wanted - rows.length});
      page = await get(`traces?${query}`, own.signal);
      page.data.forEach(addRow);
      own.after = page.last_id;
      $("listing").hidden = !rows.length;
    } while (page.has_more && rows.length < wanted);
    showEnd(page, own);
  } catch (error) {
    if (own.signal.aborted) return;
    say("trace-note", error.message, true);
    if (!rows.length) listing = null; // So the next occasion tries again.
  } finally {
    own.isLoading = false;
  }
}

function showEnd({has_more: hasMore, keep}, {query, time}) {
  if (!hasMore && document.activeElement === $("older")) focusRow(rows[rows.length - 1]);
  $("older").hidden = !hasMore;
  if (!rows.length) {
    say("trace-note", Object.keys(query).length ? NO_MATCH[keep] : NO_TRACES[keep]);
    return;
  }
  let note = rows.length === 1 ? "1 trace" : `${rows.length} traces`;
  if (hasMore) note = `The newest ${note}`;
  if (query.q) note += ` with “${query.q}”`;
  say("trace-note", `${note}, as of ${timeOf(time)}`);
}

function addRow(trace) {
  const row = element($("trace-list"), "tr", "trace");
  row.dataset.id = trace.trace_id;
  row.ariaCurrent = trace.trace_id === openId ? "true" : null;
  const link = element(element(row, "td"), "a", "", timeOf(trace.time));
  link.href = linkTo(trace.trace_id);
  link.tabIndex = rows.length === 1 ? 0 : -1;
  element(row, "td", trace.status >= 400 ? "bad" : "", trace.status);
  addText(row, trace.model ?? trace.asked_model ?? "");
  addText(row, trace.asked ?? "");
  const wrong = addText(row, trace.wrong ?? "");
  const tags = trace.problems.map((kind) => element(wrong, "span", `tag ${kind}`, kind.replaceAll("_", " ")));
  wrong.prepend(...tags);
  element(element(row, "td"), "code", "", trace.id);
}

function addText(row, text) {
  return Object.assign(element(row, "td", "", text), {title: text});
}

function makeTabStop(row) {
  for (const each of rows) each.querySelector("a").tabIndex = each === row ? 0 : -1;
}

function focusRow(row) {
  if (!row) return;
  makeTabStop(row);
  row.querySelector("a").focus();
}

// Calls `open` with the id of a trace whose row is chosen.
export function onRowChosen(open) {
  $("trace-list").addEventListener("click", (event) => {
    const isForNewTab = event.ctrlKey || event.metaKey || event.shiftKey;
    const row = event.target.closest("tr");
    if (!row || isForNewTab || event.target.closest("code")) return; // A click on an id selects it.
    event.preventDefault();
    focusRow(row);
    open(row.dataset.id);
  });
}

$("trace-list").addEventListener("keydown", (event) => {
  const at = event.target.closest("tr").sectionRowIndex;
  const next = {ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: rows.length - 1}[event.key];
  if (next === undefined) return;
  event.preventDefault();
  focusRow(rows[next]);
});
$("older").addEventListener("click", () => loadPage(listing));
$("filters").addEventListener("change", listTraces);
