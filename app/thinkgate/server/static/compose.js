// The request that the tab "Write a message" stands for.

import {$} from "./dom.js";
import {parseField} from "./json.js";

export function composedRequest() {
  const limit = $("limit").value.trim();
  if (!$("message").value.trim()) throw new Error("Write a message first.");
  if (!/^([1-9]\d*)?$/.test(limit)) throw new Error("The token limit must be a whole number above 0, or empty.");
  const fields = {messages: [{role: "user", content: $("message").value}], stream: true};
  if ($("thinking").value) fields.enable_thinking = $("thinking").value === "true";
  if (limit) fields.max_tokens = Number(limit);
  return {body: withTools(fields), route: "/v1/chat/completions", model: $("model").value};
}

// The tools go in as they were typed. Parsing and printing them would change large numbers, 1.0 and the order of keys.
function withTools(fields) {
  const tools = $("tools").value.trim();
  if (!tools) return JSON.stringify(fields);
  const isList = Array.isArray(parseField($("tools"), "The tools are"));
  if (!isList) throw new Error("The tools must be a list. Put them between [ and ].");
  const body = JSON.stringify({...fields, tool_choice: $("choice").value});
  return `${body.slice(0, -1)},"tools":${tools}}`;
}
