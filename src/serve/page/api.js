// Calls the server. Paths are relative, so that a proxy may put the page under a prefix.

/**
 * @typedef {{content?: string, reasoning_content?: string}} Delta
 * @typedef {{completion_tokens: number, total_tokens: number}} Usage
 * @typedef {{total: number, cache: number, processed: number, time_ms: number}} Progress
 * @typedef {object} Chunk
 * @property {{delta: Delta, finish_reason: string | null}[]} choices
 * @property {Usage} [usage]
 * @property {Progress} [prompt_progress]
 */

/** A server that says nothing for this long is frozen or cut off. A stream has keep-alives. */
export const silenceMs = 8000;

export class ServerError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if no response tells of it.
   * @param {string} [code]
   */
  constructor(message, status = 0, code = undefined) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

const authorization = new Headers();

/** @param {string} key */
export function useKey(key) {
  // A header holds bytes, and the server compares those of UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key));
  authorization.set("Authorization", `Bearer ${bytes}`);
}

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function call(path, options = {}) {
  const headers = new Headers(authorization);
  if (options.body) headers.set("Content-Type", "application/json");
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ServerError("the server cannot be reached; see whether it is still running");
  });
  if (response.ok) return response;
  // A proxy's error has no JSON.
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `the server answered with status ${response.status}`;
  throw new ServerError(message, response.status, error?.code);
}

/** @returns {Promise<import("./ranks.js").Job>} */
export async function fetchJob(signal = AbortSignal.timeout(silenceMs)) {
  return (await call("ranks", { signal })).json();
}

export async function fetchServed() {
  const signal = AbortSignal.timeout(silenceMs);
  const job = await fetchJob(signal);
  /** @type {{data: {id: string, parent?: string}[]}} */
  const { data } = await (await call("v1/models", { signal })).json();
  return { job, adapters: data.filter(({ parent }) => parent).map(({ id }) => id) };
}

/**
 * The data of the server-sent events in each read, until the connection ends in any way.
 * @param {Response} response
 */
async function* eventsOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const read = await reader?.read().catch(() => undefined);
    if (!read || read.done) return;
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop() ?? "";
    const events = lines.filter((line) => line.startsWith("data:"));
    yield events.map((line) => line.slice("data:".length).trim());
  }
}

/**
 * Yields the chunks that came together, which for a keep-alive are none. Throws unless the reply
 * is whole.
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk[]>}
 */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({
    ...request,
    stream: true,
    stream_options: { include_usage: true },
    return_progress: true,
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  for await (const events of eventsOf(response)) {
    const chunks = events.filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
    yield chunks.filter(({ error }) => !error);
    const error = chunks.at(-1)?.error;
    if (error) throw new ServerError(error.message, response.status);
    if (events.includes("[DONE]")) return;
  }
  throw new ServerError("the connection to the server was lost before the reply ended");
}
