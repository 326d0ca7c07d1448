// The client for the JSON API. Paths are relative, so the page works under any mount prefix.

const TOKEN_STORAGE_KEY = `loopwright.token:${location.pathname}`;
const READ_TIMEOUT_MS = 30_000;
const GATEWAY_STATUSES = [502, 503, 504];

export const hasToken = () => localStorage.getItem(TOKEN_STORAGE_KEY) !== null;
export const clearToken = () => localStorage.removeItem(TOKEN_STORAGE_KEY);
export const saveToken = (token) => localStorage.setItem(TOKEN_STORAGE_KEY, token);
export const getSessionPath = (id, suffix = "") => `sessions/${encodeURIComponent(id)}${suffix}`;

/** Parse JSON without rounding integers above 2^53, which may be arguments under approval. */
export function parseJson(text) {
  if (!JSON.rawJSON || !/[:,[]\s*-?\d{16}/.test(text)) return JSON.parse(text);
  const preserveInteger = (_, value, { source }) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(source) : value;
  return JSON.parse(text, preserveInteger);
}

const reportConnection = (isConnected) =>
  dispatchEvent(new CustomEvent("connectionchanged", { detail: isConnected }));

async function sendRequest(path, { headers, ...options }) {
  const token = localStorage.getItem(TOKEN_STORAGE_KEY);
  // `fetch` throws on a header with other characters. Without one, the server answers 401.
  if (/^[ -~]+$/.test(token ?? "")) headers = { ...headers, Authorization: `Bearer ${token}` };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch((error) => {
    if (error.name === "AbortError") throw error;
    reportConnection(false);
    throw new Error("The server is unreachable.");
  });
  reportConnection(!GATEWAY_STATUSES.includes(response.status));
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  const message = body.message ?? `The server returned ${response.status} ${response.statusText}.`;
  throw Object.assign(new Error(message), { status: response.status, code: body.code });
}

export async function getJson(path, query = {}, signal = undefined) {
  const params = Object.entries(query).filter(([, value]) => value != null && value !== "");
  signal = AbortSignal.any([signal, AbortSignal.timeout(READ_TIMEOUT_MS)].filter(Boolean));
  const response = await sendRequest(`${path}?${new URLSearchParams(params)}`, { signal });
  return response.status === 204 ? null : parseJson(await response.text());
}

export const getBlob = async (path, query) =>
  (await sendRequest(`${path}?${new URLSearchParams(query)}`, {})).blob();

export async function postJson(path, body = {}, extraHeaders = {}) {
  const headers = { "Content-Type": "application/json", ...extraHeaders };
  const response = await sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) });
  return response.status === 204 ? null : parseJson(await response.text());
}

/** Yield the events of `session` as {id, event}. EventSource cannot send a bearer token. */
export async function* streamEvents(session, lastEventId, signal) {
  const headers = { "Last-Event-ID": String(lastEventId) };
  // Firefox locks a URL's cache entry until its response ends, which blocks a second tab's stream.
  const options = { headers, signal, cache: "no-store" };
  const response = await sendRequest(getSessionPath(session, "/events"), options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk; !(chunk = await reader.read()).done;) {
    const frames = (buffer + chunk.value).split("\n\n");
    buffer = frames.pop();
    for (const frame of frames) {
      const lines = frame.split("\n");
      const getField = (name) => lines.find((line) => line.startsWith(name))?.slice(name.length);
      const [id, data] = [getField("id: "), getField("data: ")];
      if (data) yield { id: id && Number(id), event: parseJson(data) };
    }
  }
}

export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Call `callback` every `intervalMs` while the page is visible. Errors are ignored. */
export async function startPolling(intervalMs, signal, callback) {
  while (await sleep(intervalMs).then(() => !signal.aborted)) {
    if (!document.hidden) await callback().catch(() => {});
  }
}
