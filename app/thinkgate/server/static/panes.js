// The three panes. They show a reply's events as they come, and then its report, which has the fields of a trace.

import {$, element} from "./dom.js";

const ENDINGS = {cut: "cut by the token limit", malformed: "malformed", unfinished: "never finished"};
const SPANS = {...ENDINGS, reasoning: "Reasoning", content: "Content", call: "A call", markup: "Markup, which is dropped"};
let open = null; // the part that events are being added to

// Runs a change. A pane follows new text only if it was at its end, so one that was scrolled up stays there.
export function keepingScroll(change) {
  const panes = [$("raw"), $("parsed")];
  const places = panes.map((pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8 ? null : pane.scrollTop);
  change();
  panes.forEach((pane, at) => pane.scrollTop = places[at] ?? pane.scrollHeight);
}

export function begin(prompt, note = "") {
  for (const id of ["raw", "parsed"]) $(id).replaceChildren();
  $("prompt").textContent = prompt;
  $("prompt-note").textContent = note;
  $("prompt").scrollTop = $("prompt").scrollHeight;
  open = null;
}

export function addEvent(event) {
  switch (event.type) {
    case "Raw": return addSpan({kind: "", ...event});
    case "Reasoning": return addText("reasoning", event.text);
    case "Text": case "MessageStart": return addText("content", event.text);
    case "CallStart": return void (open = addPart({type: "call", name: event.name, text: ""}));
    case "CallArguments": return open.text.append(event.text);
    case "CallEnd": return void (open = null);
    case "CallAbort": return endCall(event.cut ? "cut" : "malformed");
  }
}

// For a reply that ended with no report, as when it was stopped.
export function breakOff(message) {
  keepingScroll(() => {
    endCall("unfinished");
    element($("parsed"), "p", "problem error", message);
  });
}

export function dropProblems() {
  for (const problem of $("parsed").querySelectorAll(".problem")) problem.remove();
}

// A malformed call's place is brought into view. Otherwise a pane is at its end, where the problems are.
export function showReport(report) {
  keepingScroll(() => fill(report));
  const fault = $("raw").querySelector(".fault");
  if (fault) $("raw").scrollTop = fault.offsetTop - $("raw").clientHeight / 2;
}

function fill({reply, problems, engine_requests: requests, request_text: body}) {
  for (const id of ["raw", "parsed"]) $(id).replaceChildren();
  if (!reply) $("prompt-note").textContent = "none, since the request ended before it was rendered";
  const choices = reply?.choices ?? [];
  for (const [index, choice] of choices.entries()) {
    for (const id of choices.length > 1 ? ["raw", "parsed"] : []) element($(id), "h3", "", `Choice ${index}`);
    choice.spans.forEach(addSpan);
    choice.parts.forEach(addPart);
  }
  for (const problem of problems) element($("parsed"), "p", `problem ${problem.kind}`, problem.message);
  const hasLeft = problems.some((problem) => problem.kind === "left");
  requests.forEach((request, index) => addEngineRequest(request, index, hasLeft && index === requests.length - 1));
  if (body) addDetails("The client's request", [body]);
  open = null;
}

function addSpan({kind, text, by_model: byModel, slip, reason}) {
  if (!kind && byModel) return $("raw").append(text);
  const span = element($("raw"), "span", byModel === false ? `${kind} prefill` : kind, text);
  if (reason) span.dataset.reason = reason;
  if (slip) span.dataset.slip = `recovered: ${slip.replaceAll("_", " ")}`;
  const meaning = kind in ENDINGS ? `A call that was ${SPANS[kind]}` : SPANS[kind];
  span.title = [meaning, byModel === false && "Written for the model, not by it"].filter(Boolean).join(". ");
}

function addText(type, text) {
  if (open?.type !== type) open = addPart({type, text: ""});
  open.text.append(text);
}

function addPart({type, name, text, status}) {
  const box = element($("parsed"), "div", `part ${type}`);
  const part = {type, box, title: element(box, "h3", "", name ? `call: ${name}` : type), text: element(box, "pre", "", text)};
  if (status in ENDINGS) markEnding(part, status);
  return part;
}

function endCall(ending) {
  if (open?.type === "call") markEnding(open, ending);
  open = null;
}

function markEnding(part, ending) {
  part.box.classList.add(ending);
  part.title.append(` (${ENDINGS[ending]})`);
}

function addEngineRequest(request, index, hasClientLeft) {
  let ending = request.finish ?? "closed by the gateway";
  if (hasClientLeft && !request.finish) ending = "closed because the client left";
  if (request.error) ending = "failed";
  const texts = [`${request.path}: ${JSON.stringify(request.fields, null, 1)}`];
  if (request.continues) texts.push(`continues: ${request.continues}`);
  if (request.raw) texts.push(`gave: ${request.raw}`);
  addDetails(`Engine request ${index + 1}: ${ending}`, texts);
}

function addDetails(summary, texts) {
  const box = element($("parsed"), "details");
  element(box, "summary", "", summary);
  for (const text of texts) element(box, "pre", "", text);
}
