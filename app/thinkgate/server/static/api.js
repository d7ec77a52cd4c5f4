// Asks the gateway. Every failure becomes an Error whose message says what to do.

import {key, showKeyProblem} from "./key.js";

export const API_NAMES = {
  "/v1/chat/completions": "Chat Completions",
  "/v1/responses": "Responses",
  "/v1/responses/compact": "Responses, compact",
  "/v1/messages": "Messages",
};

export class KeyProblem extends Error {}

export class Unreachable extends Error {
  message = "The gateway does not answer. Check that it is running.";
}

// An error of the gateway's own. For a run, `run` has what was known of it by then.
export class Refusal extends Error {
  constructor({error, run}) {
    super(error.message);
    this.code = error.code;
    this.run = run;
  }
}

// It dispatches "unreachable" whenever a request gets no answer from the gateway.
export const gateway = new EventTarget();

async function ask(path, options) {
  const sent = key;
  if (/[^!-~]/.test(sent.text)) refuseKey("A key has only printable ASCII characters, and no spaces.");
  const headers = {"content-type": "application/json"};
  if (sent.text) headers.authorization = `Bearer ${sent.text}`;
  const response = await fetch(path, {...options, headers, cache: "no-store"}).catch(unreachable);
  options.signal.throwIfAborted();
  if (response.status === 401) refuseKey(sent.text ? "This API key is not accepted." : "Enter an API key.");
  sent.wasAccepted = true;
  showKeyProblem("");
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  options.signal.throwIfAborted();
  if (!failure?.error?.message) unreachable(); // A proxy has answered in the gateway's place.
  throw new Refusal(failure);
}

function refuseKey(message) {
  showKeyProblem(message);
  throw new KeyProblem(message);
}

function unreachable(cause) {
  if (cause?.name === "AbortError") throw cause;
  gateway.dispatchEvent(new Event("unreachable"));
  throw new Unreachable();
}

// A signal that is given to either function has to follow the key's.

export async function get(path, signal = key.signal) {
  const response = await ask(path, {signal});
  const answer = await response.json().catch(unreachable);
  signal.throwIfAborted(); // It may have arrived whole just before it was no longer wanted.
  return answer;
}

// Runs a request, and yields its events in the batches in which they arrive.
export async function* inspect({body, route = "", likelyRoute = "", model}, signal) {
  const query = new URLSearchParams({route, likely_route: likelyRoute, model});
  const response = await ask(`inspect?${query}`, {method: "POST", body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const {done, value} = await reader.read().catch(unreachable);
    signal.throwIfAborted();
    if (done) return;
    const frames = (unread + value).split("\n\n");
    unread = frames.pop();
    yield frames.map((frame) => JSON.parse(frame.slice("data: ".length)));
  }
}
