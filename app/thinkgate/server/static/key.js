// The API key in use. All that the page fetches or shows belongs to one key, and goes when that key does.

import {$} from "./dom.js";

const typed = () => $("key").value.trim();

function newKey() {
  const ending = new AbortController();
  return {text: typed(), wasAccepted: false, ending, signal: ending.signal}; // its signal ends all its requests
}

export let key = newKey();

// Calls `forget` with the old key as soon as the field holds another, and so before anything is sent with that one.
export function onKeyChange(forget) {
  function compare() {
    if (typed() === key.text) return;
    const old = key;
    key = newKey();
    old.ending.abort();
    forget(old);
  }
  for (const type of ["input", "change"]) $("key").addEventListener(type, compare);
}

export function showKeyProblem(message) {
  $("key-problem").textContent = message;
  $("key").ariaInvalid = message ? "true" : null;
}

// Gives a function that begins a task, and ends the one before it. So of two clicks, the last one wins.
// It returns the task's signal, which a change of key aborts too.
export function oneAtATime() {
  let latest = null;
  return () => {
    latest?.abort();
    latest = new AbortController();
    return AbortSignal.any([latest.signal, key.signal]);
  };
}
