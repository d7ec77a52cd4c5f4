// The heading above the panes. It says what they show: which run, in which API, on which model, and how it ended.
//
// A `run` has the fields of a trace, as far as they are known, and a `source`: "trace", "new" or "earlier".

import {API_NAMES} from "./api.js";
import {$, element, say, timeOf} from "./dom.js";
import {linkTo} from "./link.js";

const BADGES = {trace: "Recorded trace", new: "New run", earlier: "Earlier run"};

export function showHeading(run) {
  $("result").dataset.source = run.source ?? "";
  $("badge").textContent = BADGES[run.source] ?? "";
  $("title").textContent = joined(run.time && timeOf(run.time), API_NAMES[run.route], modelOf(run));
  $("api-note").textContent = apiNote(run);
  $("ids").replaceChildren();
  addId("request", run.id);
  addId("reply", run.reply_id);
  if (run.source === "trace") addLink("Link to this trace", run.trace_id);
  if (run.repeats) addLink("Back to the trace that this repeats", run.repeats);
}

// `state` is what the run is doing, while it has not ended.
export function showStatus(run, state = "") {
  const error = run.problems?.find((problem) => problem.kind === "error");
  const served = run.engine ? [`${run.engine} engine`, `${run.format} format`, `thinking ${run.thinking}`] : [];
  const tokens = run.tokens;
  const counts = run.finish && tokens && `${tokens.prompt} tokens in, ${tokens.reasoning + tokens.answer} out`;
  const status = run.status >= 400 && `status ${run.status}`;
  say("status", joined(...served, run.finish && `finish ${run.finish}`, counts, status, state, error?.message), !!error);
}

const joined = (...words) => words.filter(Boolean).join(" · ");

function modelOf({model, asked_model: asked}) {
  if (model && asked && model !== asked) return `${model}, in place of ${asked}`;
  return model || asked;
}

function apiNote({isRouteGuessed, route, other_route: other}) {
  if (!isRouteGuessed || !route) return "";
  const taken = `The body was read as ${API_NAMES[route]}.`;
  return other ? `${taken} It would suit ${API_NAMES[other]} too, which you can choose under API.` : taken;
}

function addId(label, id) {
  if (id) element(element($("ids"), "span", "", `${label} `), "code", "", id);
}

function addLink(text, traceId) {
  element($("ids"), "a", "", text).href = linkTo(traceId);
}
