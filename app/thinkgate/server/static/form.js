// The tabs, and the fields that are kept through a reload.

import {$} from "./dom.js";
import {recall, remember} from "./memory.js";

export const tabs = [...document.getElementsByName("tab")];
const keptFields = document.querySelectorAll(".kept");

export const currentTab = () => tabs.find((tab) => tab.checked).value;

export function showTab(name) {
  for (const tab of tabs) {
    tab.checked = tab.value === name;
    $(tab.value).hidden = !tab.checked;
  }
  remember("tab", name);
}

export function setField(id, value) {
  $(id).value = value;
  remember(id, value);
}

export function restoreForm() {
  for (const field of keptFields) {
    field.value = recall(field.id) ?? field.value;
    field.addEventListener("input", () => remember(field.id, field.value));
  }
  showTab(recall("tab") ?? "compose");
}

// Puts the fields back as the page first had them.
export function clearForm() {
  for (const form of ["compose", "paste", "search-form"]) $(form).reset();
}
