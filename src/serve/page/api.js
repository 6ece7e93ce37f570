// Calls the server. Paths are relative, so that a proxy may put the page under a prefix.

/**
 * @typedef {{content?: string, reasoning_content?: string}} Delta
 * @typedef {{completion_tokens: number}} Usage
 * @typedef {{choices: {delta: Delta, finish_reason: string | null}[], usage?: Usage}} Chunk
 */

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
export async function fetchJob() {
  return (await call("ranks")).json();
}

/**
 * The data of each server-sent event, until the connection ends in any way.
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
    for (const line of lines) {
      if (line.startsWith("data:")) yield line.slice("data:".length).trim();
    }
  }
}

/**
 * Throws unless the reply is whole.
 * @param {object} request
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* streamChat(request, signal) {
  const body = JSON.stringify({
    ...request,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  for await (const data of eventsOf(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ServerError(chunk.error.message);
    yield chunk;
  }
  throw new ServerError("the connection to the server was lost before the reply ended");
}
