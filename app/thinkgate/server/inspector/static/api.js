// Asks the gateway. Every failure becomes an Error whose message says what to do.

import {$} from "./dom.js";

const UNREACHABLE = "The gateway does not answer. Check that it is running, and send again.";

export class KeyProblem extends Error {}

async function ask(path, options = {}) {
  const key = $("key").value.trim();
  if (/[^!-~]/.test(key)) throw new KeyProblem("A key has only printable ASCII characters, and no spaces.");
  const headers = {"content-type": "application/json", ...(key && {authorization: `Bearer ${key}`})};
  const response = await fetch(path, {...options, headers}).catch(unreachable);
  if (response.status === 401) throw new KeyProblem(key ? "This API key is not accepted." : "Enter an API key.");
  if (response.ok) return response;
  const failure = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Error(failure?.error?.message ?? `${UNREACHABLE} (HTTP ${response.status})`);
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

export async function get(path) {
  return (await ask(path)).json().catch(unreachable);
}

// Runs a request, and yields its events in the batches in which they arrive.
export async function* inspect({body, route, model}, signal) {
  const response = await ask(`inspect?${new URLSearchParams({route, model})}`, {method: "POST", body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", read; !(read = await reader.read().catch(unreachable)).done;) {
    const frames = (unread + read.value).split("\n\n");
    unread = frames.pop();
    yield frames.map((frame) => JSON.parse(frame.slice("data: ".length)));
  }
}
