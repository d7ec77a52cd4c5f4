// Asks the gateway. Every failure becomes an Error whose message says what to do.

import {key} from "./key.js";

const UNREACHABLE = "The gateway does not answer. Check that it is running, and send again.";

export class KeyProblem extends Error {}

async function ask(path, options) {
  const sent = key;
  if (/[^!-~]/.test(sent.text)) throw new KeyProblem("A key has only printable ASCII characters, and no spaces.");
  const headers = {"content-type": "application/json", ...(sent.text && {authorization: `Bearer ${sent.text}`})};
  const response = await fetch(path, {...options, headers, cache: "no-store"}).catch(unreachable);
  if (response.status === 401) throw new KeyProblem(sent.text ? "This API key is not accepted." : "Enter an API key.");
  sent.wasAccepted = true;
  if (response.ok) return response;
  const failure = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Error(failure?.error?.message ?? `${UNREACHABLE} (HTTP ${response.status})`);
}

function unreachable(error) {
  throw error.name === "AbortError" ? error : new Error(UNREACHABLE);
}

export async function get(path) {
  const {signal} = key;
  const answer = await (await ask(path, {signal})).json().catch(unreachable);
  signal.throwIfAborted(); // it may have arrived whole just before the key changed
  return answer;
}

// Runs a request, and yields its events in the batches in which they arrive. `signal` has to follow the key's.
export async function* inspect({body, route, model}, signal) {
  const response = await ask(`inspect?${new URLSearchParams({route, model})}`, {method: "POST", body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = "", read; !(read = await reader.read().catch(unreachable)).done;) {
    signal.throwIfAborted();
    const frames = (unread + read.value).split("\n\n");
    unread = frames.pop();
    yield frames.map((frame) => JSON.parse(frame.slice("data: ".length)));
  }
}
