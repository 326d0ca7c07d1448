// Formatting of numbers, times, statuses and tool arguments.

import { h } from "./dom.js";

const COUNT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, {
  dateStyle: "medium",
  timeStyle: "medium",
});
const INVISIBLE_CHARACTERS =
  /[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;

export const sumBy = (items, getValue) => items.reduce((total, item) => total + getValue(item), 0);
export const formatCount = (count) => COUNT_FORMAT.format(count).replace("K", "k");
export const formatPercent = (value, total) => `${Math.round((100 * value) / (total || 1))}%`;
export const formatPlural = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Format the share of input tokens that were cache reads, over account rows or usage rows. */
export function formatCacheHitRate(items) {
  const inputCount = sumBy(items, ({ tokens }) => tokens?.input ?? 0);
  const cachedCount = sumBy(items, ({ tokens }) => tokens?.cache_read ?? 0);
  return inputCount ? formatPercent(cachedCount, inputCount) : "–";
}

export const formatTokenCount = (tokens) =>
  tokens ? formatCount(tokens.input + tokens.output) : "–";

/** Format a cost in USD. An unknown cost (null) is a dash, to distinguish it from zero. */
export function formatCost(usd) {
  if (usd == null) return "–";
  if (usd > 0 && usd < 0.0001) return "<$0.0001";
  if (usd > 0 && usd < 1) return `$${usd.toFixed(4)}`;
  return usd.toLocaleString("en", { style: "currency", currency: "USD" });
}

export function formatDuration(ms) {
  if (ms == null) return "–";
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms < 60e3) return `${(ms / 1000).toFixed(1)} s`;
  if (ms < 3600e3) return `${Math.floor(ms / 60e3)} min ${Math.floor(ms / 1000) % 60} s`;
  return `${(ms / 3600e3).toFixed(1)} h`;
}

/** Format the tokens, cost and duration of an account's `row`. */
export function formatRowMetrics(row) {
  const { tokens, cost, ms, status } = row;
  const cacheText = tokens?.cache_read ? ` (${formatCacheHitRate([row])} cached)` : "";
  const metrics = [
    tokens && `${formatCount(tokens.input)} in${cacheText}`,
    tokens && `${formatCount(tokens.output)} out`,
    cost !== undefined && formatCost(cost),
    row.is_estimated && "estimated",
    row.is_inherited && "billed to the original",
    ms != null && status !== "running" && formatDuration(ms),
  ].filter(Boolean);
  // Non-breaking spaces make a narrow screen wrap only between metrics.
  return metrics.map((metric) => metric.replaceAll(" ", "\xa0")).join(" · ");
}

export const isSessionRow = ({ kind }) => kind === "session" || kind === "program";

export function renderRelativeTime(timestamp) {
  const minutes = Math.floor((Date.now() / 1000 - timestamp) / 60);
  let text = DATE_FORMAT.format(timestamp * 1000);
  if (minutes < 24 * 60) text = `${Math.floor(minutes / 60)} h ago`;
  if (minutes < 60) text = minutes < 1 ? "just now" : `${minutes} min ago`;
  return h("time", { title: TIME_FORMAT.format(timestamp * 1000) }, text);
}

export const renderBadge = (status) => h(`span.badge.${status}`, status.replace("_", " "));
export const getSessionUrl = (id) => `#/sessions/${encodeURIComponent(id)}`;

/** Replace control, zero-width and bidirectional characters in `text` with escape sequences. */
export const escapeInvisible = (text) =>
  text.replace(INVISIBLE_CHARACTERS, (char) => `\\u{${char.codePointAt(0).toString(16)}}`);

export const renderText = (text) => h("pre", escapeInvisible(text));

/** Render a tool call's `args` without truncation. */
export function renderArguments(args) {
  if (typeof args === "string") return renderText(args);
  const rows = Object.entries(args).map(([name, value]) => [
    h("dt", escapeInvisible(name)),
    h("dd", escapeInvisible(typeof value === "string" ? value : JSON.stringify(value, null, 2))),
  ]);
  return rows.length ? h("dl.arguments", rows) : h("p.muted", "No arguments.");
}

/** Format a tool call's `args` as one line of at most 200 characters. */
export function formatArguments(args) {
  const formatEntry = ([name, value]) => `${name}: ${JSON.stringify(value)}`;
  const line = typeof args === "string" ? args : Object.entries(args).map(formatEntry).join(", ");
  return escapeInvisible(line.slice(0, 200));
}
