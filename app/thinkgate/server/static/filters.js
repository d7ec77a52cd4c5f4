// The search field and the filters, as the query of a listing.

import {$} from "./dom.js";

const MINUTE = 60;

export function filterQuery() {
  const query = {q: $("search").value.trim(), problem: $("filter-problem").value, model: $("filter-model").value};
  const time = $("filter-time").value;
  if (time === "between") {
    query.since = secondsIn("filter-from");
    if ($("filter-to").value) query.until = secondsIn("filter-to") + MINUTE; // through the end of that minute
  } else if (time) {
    query.since = Date.now() / 1000 - time * MINUTE;
  }
  return Object.fromEntries(Object.entries(query).filter(([, value]) => value));
}

export function clearFilters() {
  $("filters").reset();
  showTimeFields();
}

const secondsIn = (id) => new Date($(id).value).getTime() / 1000;

// They begin with the time around an hour ago.
function showTimeFields() {
  const isBetween = $("filter-time").value === "between";
  for (const label of document.querySelectorAll(".between")) label.hidden = !isBetween;
  if (!isBetween) return;
  $("filter-from").value ||= localTime(90);
  $("filter-to").value ||= localTime(30);
}

function localTime(minutesAgo) {
  const minutes = minutesAgo + new Date().getTimezoneOffset();
  return new Date(Date.now() - minutes * MINUTE * 1000).toISOString().slice(0, "2000-01-01T00:00".length);
}

$("filter-time").addEventListener("change", showTimeFields);
