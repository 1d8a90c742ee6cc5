// Requests to the server. Whatever goes wrong with one is thrown as a `Failure`.

const BASE = location.origin + location.pathname.replace(/\/?$/, "/"); // a proxy may add a prefix
const KEY_ITEM = `runtime-core key ${BASE}`; // another prefix may be another server

let apiKey = "";
try {
  apiKey = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {} // storage is blocked, so the page asks again

export function useKey(text) {
  apiKey = String.fromCharCode(...new TextEncoder().encode(text.trim())); // a header holds bytes
  try {
    sessionStorage.setItem(KEY_ITEM, apiKey);
  } catch {}
}

export class Failure extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }

  // Whether it is the connection's state that is at fault, and not this request. The next poll tells when that is over.
  get isOutage() {
    return [0, 401, 502, 504].includes(this.status);
  }
}

function unreachable() {
  throw new Failure("the server cannot be reached");
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json", ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const posted = body && { method: "POST", body: JSON.stringify(body, wellFormed) };
  const response = await fetch(BASE + path, { ...posted, headers, signal, cache: "no-store" }).catch(unreachable);
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error; // a proxy's errors are not JSON
  const { status } = response;
  if (!error && [502, 504].includes(status)) throw new Failure("the server cannot be reached by its proxy", status);
  if (status !== 401)
    throw new Failure(error?.message ?? `the server answered with status ${status}`, status, error?.code);
  throw new Failure(apiKey ? "the server did not accept that API key" : "this server needs an API key", status);
}

// The server refuses half a surrogate pair.
const wellFormed = (_, value) => value?.toWellFormed?.() ?? value;

export async function fetchJson(path, body) {
  return (await call(path, body, AbortSignal.timeout(15_000))).json().catch(unreachable);
}

// Yields a stream's events, in the groups in which they arrive.
export async function* fetchEvents(path, body, signal) {
  const reader = (await call(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = "", piece; !(piece = await reader.read().catch(unreachable)).done;) {
    const lines = (held + piece.value).split("\n");
    held = lines.pop();
    const events = lines
      .filter((line) => line.startsWith("data: {"))
      .map((line) => JSON.parse(line.slice("data: ".length)));
    yield events.filter((event) => !event.error);
    const error = events.find((event) => event.error)?.error;
    if (error) throw new Failure(error.message, error.type === "unavailable_error" ? 503 : 500, error.code);
  }
}
