// Connects the form, the traces and the panes.

import {KeyProblem, get, inspect} from "./api.js";
import {$, say} from "./dom.js";
import * as form from "./form.js";
import {key, onKeyChange} from "./key.js";
import {forgetAll, recall, remember} from "./memory.js";
import * as panes from "./panes.js";
import {clearTraces, listTraces, markOpen} from "./traces.js";

let running = null; // the AbortController of the request that is being answered
let opened = null; // the trace that "Run again" sends

// Wraps a handler, so that its failure is shown: at the key's field if it is about the key.
// One that began under an earlier key shows nothing.
const reporting = (work) => async (...given) => {
  const {signal} = key;
  try {
    await work(...given);
    showKeyProblem("");
  } catch (error) {
    if (signal.aborted) return;
    showKeyProblem(error instanceof KeyProblem ? error.message : "");
    say(error.message, true);
  }
};

function showKeyProblem(message) {
  if (!message && $("status").textContent === $("key-problem").textContent) say("");
  $("key-problem").textContent = message;
  $("key").ariaInvalid = message ? "true" : null;
}

function describe({model, engine, format, thinking, finish, tokens}) {
  const counts = tokens && `${tokens.prompt} tokens in, ${tokens.reasoning + tokens.answer} out`;
  const found = engine ? [`${engine} engine`, `${format} format`, `thinking ${thinking}`] : [];
  return [model, ...found, finish && `finish ${finish}`, counts].filter(Boolean).join(" · ");
}

function showStatus(result) {
  const error = result.problems.find((problem) => problem.kind === "error");
  say([describe(result), error?.message].filter(Boolean).join(" · "), Boolean(error));
}

function show(result) {
  panes.begin(result.prompt);
  panes.keepingScroll(() => panes.showReport(result));
  showStatus(result);
}

async function run(request, signal) {
  const sent = key;
  let result = null, failure = null; // until the prompt comes, the panes keep the last result
  const handlers = {
    Prompt(event) {
      panes.begin(event.text);
      remember("result", null);
      say(describe(result = event));
    },
    Finish: (event) => result.finish = event.reason,
    Usage: ({prompt, completion, reasoning}) => result.tokens = {prompt, reasoning, answer: completion - reasoning},
    Error: (event) => failure = event.message,
    Report(report) {
      result = {...result, ...report, text: undefined};
      if (failure) result.problems.push({kind: "error", message: failure});
      panes.showReport(result);
      showStatus(result);
      remember("result", result);
    },
  };
  try {
    for await (const events of inspect(request, signal)) {
      panes.keepingScroll(() => events.forEach((event) => (handlers[event.type] ?? panes.addEvent)(event)));
    }
    if (!result?.problems) throw new Error(failure ?? "The reply broke off. Check the gateway's log, and send again.");
  } catch (error) {
    if (sent !== key) throw error;
    const message = signal.aborted ? "Stopped." : error.message;
    if (result) panes.keepingScroll(() => panes.breakOff(message));
    if (!signal.aborted) throw error;
    say(message);
  }
}

function tracedRequest() {
  if (!opened) throw new Error("Open a trace first.");
  return {body: opened.request_text, route: opened.route};
}

async function send() {
  const request = {compose: form.composedRequest, paste: form.pastedRequest, traces: tracedRequest}[form.currentTab()]();
  setRunning(new AbortController());
  try {
    say("Waiting for the engine…");
    if (!$("model").value) await form.listModels(); // the engine may have been down, or the key wrong
    await run({...request, model: $("model").value}, AbortSignal.any([running.signal, key.signal]));
  } finally {
    setRunning(null);
  }
}

function setRunning(controller) {
  running = controller;
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
}

const openTrace = reporting(async (traceId) => {
  if (running) throw new Error("Stop the running request first.");
  opened = await get(`traces/${traceId}`);
  markOpen(traceId);
  form.chooseModel(opened.model);
  $("edit").disabled = false;
  show(opened);
  remember("result", {...opened, request: undefined});
});

const refresh = reporting(async () => {
  await Promise.all([form.listModels(), form.currentTab() === "traces" && listTraces(openTrace)]);
  markOpen(opened?.trace_id);
});

onKeyChange((old) => {
  forgetAll();
  panes.begin("");
  clearTraces();
  opened = null;
  $("edit").disabled = true;
  showKeyProblem("");
  say("");
  if (old.text && old.wasAccepted) form.clearForm(); // what was typed before a key, or beside a wrong one, stays
});
$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running) reporting(send)();
});
$("stop").addEventListener("click", () => running?.abort());
$("key").addEventListener("change", refresh);
$("model").addEventListener("focus", refresh);
$("refresh").addEventListener("click", refresh);
$("older").addEventListener("click", reporting(() => listTraces(openTrace, {older: true})));
$("edit").addEventListener("click", () => {
  form.setField("body", opened.request_text);
  form.setField("route", opened.route);
  form.showTab("paste");
});
for (const tab of $("form").elements.tab) {
  tab.addEventListener("change", () => {
    form.showTab(tab.value);
    if (tab.value === "traces") refresh();
  });
}

form.restoreForm();
const last = recall("result");
if (last) show(last);
if (last?.trace_id) [opened, $("edit").disabled] = [last, false];
refresh();
