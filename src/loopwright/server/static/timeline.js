// A Gantt chart of the rows of a session's account. Its axis is active time, without pauses.

import { h, setChildren } from "./dom.js";
import {
  escapeInvisible,
  formatCacheHitRate,
  formatCost,
  formatDuration,
  formatPlural,
  formatRowMetrics,
  formatTokenCount,
  isSessionRow,
} from "./format.js";

const WAITING_STATUSES = ["waiting", "kept", "interrupted"];
const SUCCESS_STATUSES = ["ok", "done", "running"];

/** For each kind of row on the timeline: its colour class, and its name at a 1-based `number`. */
const SPAN_TYPES = {
  step: ["model", (row) => `Step ${row.step}`],
  attempt: ["model", (row) => `Attempt ${row.attempt}`],
  auxiliary: ["model", (row) => row.title],
  call: ["tool", (row) => row.title],
  try: ["failed", (row, number) => `Try ${number}`],
  session: ["agent", (row) => row.title],
  program: ["agent", () => "program"],
};

function getSpanClass(row) {
  if (WAITING_STATUSES.includes(row.status)) return "waiting";
  if (row.kind !== "step" && !SUCCESS_STATUSES.includes(row.status)) return "failed";
  return row.kind === "call" && row.children?.some(isSessionRow)
    ? "agent"
    : SPAN_TYPES[row.kind][0];
}

/** Yield a span for each timed row. `target` is the row to show in the transcript. */
function* generateSpans(rows = [], depth = 0, parentTarget = null) {
  const counts = {};
  for (const row of rows.filter(({ kind }) => Object.hasOwn(SPAN_TYPES, kind))) {
    const target = parentTarget ?? row;
    const number = (counts[row.kind] = (counts[row.kind] ?? 0) + 1);
    // A call's row already has the figures of its only sub-agent or program.
    const isMerged = depth > 0 && isSessionRow(row) && rows.filter(isSessionRow).length === 1;
    const childDepth = isMerged ? depth : depth + 1;
    if (!isMerged) yield { row, depth, target, name: SPAN_TYPES[row.kind][1](row, number) };
    yield* generateSpans(row.children, childDepth, row.kind === "step" ? parentTarget : target);
    if (row.omitted_count) {
      const name = `${formatPlural(row.omitted_count, "more row")}: open the ${row.kind}`;
      yield { depth: childDepth, target, name };
    }
  }
}

function renderCells(row, origin, range) {
  const left = `${(100 * ((row.start_ms ?? origin) - origin)) / range}%`;
  const width = `${(100 * (row.ms ?? 0)) / range}%`;
  const hasSpend = row.cost !== undefined || ["step", "session"].includes(row.kind);
  const figures = [formatTokenCount(row.tokens), formatCacheHitRate([row]), formatCost(row.cost)];
  return [
    h("span.track", h("span", { style: { left, width } })),
    h("span", row.ms == null && row.kind === "call" ? row.status : formatDuration(row.ms)),
    figures.map((text) => h("span", hasSpend && text)),
  ];
}

function renderSpan({ row, depth, name, target }, index, origin, range, onSelect) {
  const title = [
    name,
    row?.model,
    row && formatRowMetrics(row),
    row?.status === "failed" && row.text,
  ];
  return h(
    `button.span.${row ? getSpanClass(row) : "omission"}${depth ? "" : ".top-level"}`,
    {
      title: escapeInvisible(title.filter(Boolean).join(" · ")),
      "data-index": index,
      tabindex: -1,
      onclick: () => onSelect(target),
    },
    h(
      row ? "span.name" : "span",
      { style: { paddingLeft: `${depth * 9}px` } },
      escapeInvisible(name),
    ),
    row && renderCells(row, origin, range),
  );
}

/** Move the focus between rows. The whole timeline is a single tab stop. */
function handleArrowKey(event) {
  const { nextElementSibling: ArrowDown, previousElementSibling: ArrowUp } = event.target;
  const nextRow = { ArrowDown, ArrowUp }[event.key];
  if (!nextRow) return;
  event.preventDefault();
  nextRow.focus();
}

/** Render `rows` in `element`, below `pagination`, which offers the earlier ones. */
export function renderTimeline(element, rows, pagination, onSelect) {
  const spans = [...generateSpans(rows)];
  if (!spans.length)
    return setChildren(
      element,
      pagination,
      h("p.muted.placeholder", "Steps appear here as they finish."),
    );
  const timedRows = spans.map(({ row }) => row).filter((row) => row?.start_ms != null);
  const origin = timedRows.reduce(
    (min, row) => Math.min(min, row.start_ms),
    timedRows[0]?.start_ms ?? 0,
  );
  const range = timedRows.reduce(
    (max, row) => Math.max(max, row.start_ms + (row.ms ?? 0) - origin),
    1,
  );
  const focusedElement = element.contains(document.activeElement) && document.activeElement;
  const buttons = spans.map((span, index) => renderSpan(span, index, origin, range, onSelect));
  buttons[0].tabIndex = 0;
  const axis = h(
    "span.axis",
    h("span", origin > range / 20 ? formatDuration(origin) : "0"),
    h("span", formatDuration(origin + range)),
  );
  const headerCells = ["Time", "Tokens", "Cache", "Cost"].map((name) => h("span", name));
  const header = h(".span.header-row", h("span.name", "Timeline"), axis, headerCells);
  setChildren(element, header, pagination, h("div", { onkeydown: handleArrowKey }, buttons));
  if (focusedElement)
    (buttons[focusedElement.dataset.index] ?? focusedElement).focus({ preventScroll: true });
}
