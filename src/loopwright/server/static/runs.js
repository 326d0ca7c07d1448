// The searchable list of runs.

import { getJson, startPolling } from "./api.js";
import {
  createButton,
  createSegmentedControl,
  h,
  reconcileChildren,
  renderEmptyState,
  renderError,
  setChildren,
} from "./dom.js";
import {
  escapeInvisible,
  formatCost,
  formatCount,
  getSessionUrl,
  renderBadge,
  renderRelativeTime,
} from "./format.js";

const PAGE_SIZE = 50;
const STATUS_LABELS = {
  "": "All",
  running: "Running",
  paused: "Paused",
  done: "Done",
  halted: "Halted",
  failed: "Failed",
  interrupted: "Interrupted",
};
const COLUMN_NAMES = ["Status", "Run", "User", "Steps", "Tokens", "Cost", "Active"];

function renderRow(run) {
  const title = h("span.title", escapeInvisible(run.title) || "(no text)");
  return h(
    "a.run",
    { href: getSessionUrl(run.id), "data-nav-item": true },
    renderBadge(run.status),
    h("span.description", title, h("span.id", `${run.agent} · ${run.id}`)),
    h("span.user", run.user ?? "–"),
    h("span.metric", run.steps.toLocaleString("en")),
    h("span.metric", formatCount(run.tokens)),
    h("span.metric.cost", formatCost(run.cost)),
    h("span.metric.updated", renderRelativeTime(run.updated)),
  );
}

export async function createRunsView({ serverInfo, query, signal }) {
  const filters = { search: query.get("search") ?? "", status: query.get("status") ?? "" };
  const headerCells = COLUMN_NAMES.map((name) => h("span", name));
  const header = h(".run.header-row", { "aria-hidden": "true" }, headerCells);
  const rows = h(".rows");
  const footer = h(".footer");
  const moreButton = createButton("", "Show older runs", async () => {
    const firstIndex = runs.length;
    await loadRuns(runs);
    (rows.children[firstIndex] ?? rows.lastChild)?.focus();
  });
  // It is saved in the history entry when a run is opened, so Back restores it.
  const position = history.state?.runListPosition;
  let runs = [];
  let rowCache = new Map();
  let latestRequestId = 0;

  function renderRuns(hasMore) {
    // Unchanged rows reuse their elements, which preserves keyboard focus.
    const keys = runs.map(
      (run) => JSON.stringify(run) + renderRelativeTime(run.updated).textContent,
    );
    rowCache = new Map(
      keys.map((key, index) => [key, rowCache.get(key) ?? renderRow(runs[index])]),
    );
    reconcileChildren(rows, [...rowCache.values()]);
    header.hidden = !runs.length;
    reconcileChildren(footer, hasMore ? [moreButton] : runs.length ? [] : [renderNoResults()]);
  }

  function renderNoResults() {
    if (filters.search || filters.status)
      return renderEmptyState("No runs match", "Try another search term or status.");
    const hint = serverInfo.agent
      ? [h("a", { href: "#/chat" }, "Start a chat"), " and it will appear here."]
      : [h("code", 'loopwright run "…"'), " records its runs here."];
    return renderEmptyState("No runs yet", hint);
  }

  async function loadRuns(previousRuns = []) {
    const requestId = ++latestRequestId;
    const params = { ...filters, before: previousRuns.at(-1)?.updated, limit: PAGE_SIZE };
    const page = await getJson("sessions", params, signal);
    if (requestId !== latestRequestId) return;
    runs = [...previousRuns, ...page];
    renderRuns(page.length === PAGE_SIZE);
  }

  function updateFilters(changes) {
    Object.assign(filters, changes);
    if (signal.aborted) return;
    history.replaceState(null, "", `#/?${new URLSearchParams(filters)}`);
    loadRuns().catch((error) => {
      setChildren(rows);
      setChildren(footer, renderError(error, loadRuns));
    });
  }

  let debounceTimer;
  const searchInput = h("input", {
    type: "search",
    value: filters.search,
    maxlength: 256,
    placeholder: "Search prompts, users and ids",
    "aria-label": "Search runs",
    oninput: () => {
      clearTimeout(debounceTimer);
      debounceTimer = setTimeout(() => updateFilters({ search: searchInput.value.trim() }), 150);
    },
  });

  function savePosition({ target }) {
    const row = target.closest("a.run");
    if (!row) return;
    const { top } = row.getBoundingClientRect();
    history.replaceState({ runListPosition: { url: row.hash, top, runCount: runs.length } }, "");
  }

  function restorePosition() {
    const row = [...rows.children].find(({ hash }) => hash === position?.url);
    row?.closest("main").scrollBy(0, row.getBoundingClientRect().top - position.top);
    row?.focus({ preventScroll: true });
  }

  await loadRuns();
  while (moreButton.parentNode && runs.length < position?.runCount) await loadRuns(runs);
  rows.addEventListener("click", savePosition);
  startPolling(3000, signal, async () => runs.length <= PAGE_SIZE && loadRuns());
  const selectStatus = (status) => updateFilters({ status });
  const statusControl = createSegmentedControl(
    "Status",
    STATUS_LABELS,
    filters.status,
    selectStatus,
  );
  const heading = h(".heading", h("h1", "Runs"), searchInput, statusControl);
  return h(".page", { onmounted: restorePosition }, heading, h(".card", header, rows, footer));
}
