// What the heading and the panes show: a recorded trace, or a run. They show one thing at a time.
// Each begins by clearing them and by ending whatever was still on its way, so nothing old passes for something new.

import {KeyProblem, Unreachable, gateway, get, inspect} from "./api.js";
import {$, say} from "./dom.js";
import {showHeading, showStatus} from "./heading.js";
import {oneAtATime} from "./key.js";
import {clearLink, setLink} from "./link.js";
import {recall, remember} from "./memory.js";
import * as panes from "./panes.js";
import {markOpen} from "./traces.js";

const begin = oneAtATime();
const beginLookUp = oneAtATime();
let shown = {}; // as heading.js describes it
let running = null; // the AbortController with which Stop ends the run

// The trace that is shown, or that the run repeats.
export let trace = null;

function start(run, state, repeated = null) {
  const signal = begin();
  shown = run;
  trace = repeated;
  $("trace-actions").hidden = !trace;
  setRunning(null);
  markOpen(null);
  remember("result", null);
  panes.begin("");
  showHeading(run);
  showStatus(run, state);
  return signal;
}

export function clearResult() {
  start({}, "");
}

function showWhole(run) {
  shown = run;
  showHeading(run); // first, since its height decides that of the panes
  showStatus(run);
  panes.begin(run.prompt);
  panes.showReport(run);
}

// On a phone, the panes are far below the button or the row that fills them.
function bringIntoView() {
  const isLow = $("heading").getBoundingClientRect().bottom > innerHeight - 100;
  if (isLow) $("result").scrollIntoView();
}

// Traces

// `id` is a request's, a reply's or a trace's own.
export async function openTrace(id) {
  const signal = start({}, `Opening ${id}…`);
  setLink(id);
  markOpen(id);
  try {
    showTrace(await get(`traces/${encodeURIComponent(id)}`, signal));
  } catch (error) {
    if (signal.aborted) return;
    markOpen(null);
    say("status", error instanceof KeyProblem ? `Enter the API key that made ${id}.` : error.message, true);
  }
}

// As `openTrace`, for a text that may be no id at all. Then the panes stay as they are.
export async function openIfTrace(text) {
  const before = shown;
  const found = await get(`traces/${encodeURIComponent(text)}`, beginLookUp()).catch(() => null);
  if (!found?.trace_id || shown !== before) return;
  start({}, "");
  setLink(found.trace_id);
  showTrace(found);
}

function showTrace(found) {
  trace = found;
  $("trace-actions").hidden = false;
  $("again-model").value = "";
  markOpen(found.trace_id);
  showWhole({...found, source: "trace"});
  bringIntoView();
}

// Runs

export async function run(request, repeated = null) {
  if (running) return;
  const own = {
    source: "new",
    time: Date.now() / 1000,
    route: request.route,
    isRouteGuessed: !request.route,
    model: request.model,
    asked_model: typeof request.ownModel === "string" ? request.ownModel : "",
    repeats: repeated?.trace_id,
  };
  const signal = start(own, "Waiting for the prompt…", repeated);
  const stopping = new AbortController();
  setRunning(stopping);
  clearLink();
  bringIntoView();
  try {
    await follow(own, inspect(request, AbortSignal.any([signal, stopping.signal])));
    remember("result", own);
  } catch (error) {
    if (signal.aborted) return;
    if (stopping.signal.aborted) showStopped(own);
    else showFailure(own, error);
  }
  setRunning(null);
}

export const stop = () => running?.abort();

// Shows the events as they come, and adds what they tell to `own`.
async function follow(own, batches) {
  let failure = null;
  const handlers = {
    Prompt({text, ...facts}) {
      Object.assign(own, facts);
      panes.begin(text);
      showHeading(own);
      showStatus(own, "Waiting for the first token…");
    },
    Raw(event) {
      if (event.by_model && !own.hasText) showStatus(own, "The model is writing…");
      own.hasText ||= event.by_model;
      panes.addEvent(event);
    },
    Finish: (event) => own.finish = event.reason,
    Usage: ({prompt, completion, reasoning}) => own.tokens = {prompt, reasoning, answer: completion - reasoning},
    Error: (event) => failure = event.message,
    Report(report) {
      Object.assign(own, report);
      if (failure) own.problems.push({kind: "error", message: failure});
    },
  };
  for await (const events of batches) {
    panes.keepingScroll(() => events.forEach((event) => (handlers[event.type] ?? panes.addEvent)(event)));
  }
  if (!own.problems) throw new Error(failure ?? "The reply broke off. Check the gateway's log, and send again.");
  panes.showReport(own);
  showStatus(own);
}

function showStopped(own) {
  panes.breakOff("Stopped.");
  showStatus(own, "Stopped.");
}

function showFailure(own, error) {
  const {prompt, ...facts} = error.run ?? {};
  Object.assign(own, facts);
  own.problems = [{kind: "error", message: error.message}];
  own.wasUnanswered = error instanceof Unreachable;
  if (prompt) panes.begin(prompt, "by the template alone, since the engine failed");
  panes.breakOff(error.message);
  showHeading(own);
  showStatus(own);
}

// The buttons are never disabled for real, since that would take the keyboard's focus from them.
function setRunning(controller) {
  running = controller;
  for (const button of document.querySelectorAll(".starts")) button.ariaDisabled = String(Boolean(running));
  $("stop").ariaDisabled = String(!running);
}

// For a run that stays in the panes, although the form has been sent since.
export function markAsEarlier() {
  if (shown.source !== "new" || running) return;
  shown.source = "earlier";
  showHeading(shown);
}

export function restoreResult() {
  const last = recall("result");
  if (last) showWhole({...last, source: "earlier"});
}

gateway.addEventListener("back", () => {
  if (!shown.wasUnanswered) return;
  shown.wasUnanswered = false;
  markAsEarlier();
  panes.dropProblems();
  say("status", "This run was broken off while the gateway was away. It is back, so you can send again.");
});
