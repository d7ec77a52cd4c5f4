// The form: its tabs, its list of models, and the request that it stands for.

import {get} from "./api.js";
import {$} from "./dom.js";
import {recall, remember} from "./memory.js";

const tabs = $("form").elements.tab;

export const currentTab = () => tabs.value;

export function showTab(name) {
  tabs.value = name;
  for (const {value} of tabs) $(value).hidden = value !== name;
  $("send").textContent = name === "traces" ? "Run again" : "Send";
  remember("tab", name);
}

export function setField(id, value) {
  $(id).value = value;
  remember(id, value);
}

export function restoreForm() {
  for (const field of document.querySelectorAll(".kept")) {
    field.value = recall(field.id) ?? field.value;
    field.addEventListener("input", () => remember(field.id, field.value));
  }
  $("model").addEventListener("input", () => remember("model", $("model").value));
  showTab(recall("tab") ?? "compose");
}

// Puts every field but the key back as the page first had it.
export function clearForm() {
  for (const field of document.querySelectorAll(".kept")) field.value = field.defaultValue ?? field.options[0].value;
  $("model").replaceChildren();
}

export function chooseModel(name) {
  if ([...$("model").options].some((option) => option.value === name)) setField("model", name);
}

export async function listModels() {
  const names = (await get("v1/models")).data.map((model) => model.id);
  const chosen = $("model").value || recall("model");
  if (names.join("\n") !== [...$("model").options].map((option) => option.value).join("\n")) {
    $("model").replaceChildren(...names.map((name) => new Option(name, name)));
  }
  chooseModel(chosen);
}

export function pastedRequest() {
  const body = $("body").value.replace(/^\uFEFF/, "");
  if (!body.trim()) throw new Error("Paste a request's JSON body first.");
  return {body, route: $("route").value};
}

// The tools go in as they were typed. Parsing and printing them would change large numbers, 1.0 and the order of keys.
export function composedRequest() {
  const tools = $("tools").value.trim(), limit = $("limit").value.trim();
  if (!$("message").value.trim()) throw new Error("Write a message first.");
  if (!/^([1-9]\d*)?$/.test(limit)) throw new Error("The token limit must be a whole number above 0, or empty.");
  const fields = {messages: [{role: "user", content: $("message").value}], stream: true};
  if ($("thinking").value) fields.enable_thinking = $("thinking").value === "true";
  if (limit) fields.max_tokens = Number(limit);
  if (tools) {
    checkTools(tools);
    fields.tool_choice = $("choice").value;
  }
  const body = JSON.stringify(fields);
  return {body: tools ? `${body.slice(0, -1)},"tools":${tools}}` : body, route: "/v1/chat/completions"};
}

function checkTools(text) {
  let tools;
  try {
    tools = JSON.parse(text);
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
  if (!Array.isArray(tools)) throw new Error("The tools must be a list. Put them between [ and ].");
}
