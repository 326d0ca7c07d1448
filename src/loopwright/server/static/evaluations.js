// The stored evaluation reports, and one report beside its baseline.

import { getJson } from "./api.js";
import { createButton, h, renderEmptyState } from "./dom.js";
import {
  escapeInvisible,
  formatCost,
  formatDuration,
  formatPlural,
  getSessionUrl,
  renderBadge,
  renderRelativeTime,
} from "./format.js";

const CASE_PAGE_SIZE = 100;
const MAX_OUTPUT_CHARS = 500;

const formatRate = (rate) => `${(100 * rate).toFixed(1)}%`;
const formatSeconds = (seconds) => (seconds == null ? "–" : formatDuration(seconds * 1000));
const formatTitle = ({ name, report }) =>
  escapeInvisible(name ? `${report.agent} · ${name}` : report.agent);
const getReportUrl = (id, baseline) =>
  `#/evaluations/${id}${baseline === undefined ? "" : `?baseline=${baseline}`}`;

const METRICS = {
  "Pass rate": (report) => formatRate(report.pass_rate),
  "95% interval": (report) => report.interval.map(formatRate).join(" to "),
  "Passed every repeat": (report) => `${formatRate(report.pass_all_rate)} (k = ${report.repeats})`,
  Cost: (report) => formatCost(report.cost),
  "Judge cost": (report) => formatCost(report.judge_cost),
  "Median latency": (report) => formatSeconds(report.median_seconds),
  "p95 latency": (report) => formatSeconds(report.p95_seconds),
};

const renderTable = (selector, headers, body) =>
  h(".card", h(`table${selector}`, h("thead", h("tr", headers.map((name) => h("th", name)))), body));

function renderReportList(summaries) {
  const hint = [h("code", "loopwright eval"), " records its reports here."];
  if (!summaries.length) return h(".card", renderEmptyState("No evaluations yet", hint));
  const renderRow = (summary) => {
    const { id, created, report, case_count: caseCount } = summary;
    const link = h("a", { href: getReportUrl(id), "data-nav-item": true }, formatTitle(summary));
    const details = [formatPlural(caseCount, "case"), !report.is_complete && " · incomplete"];
    return h(
      "tr",
      h("td", link, h("p.muted", details, " · ", renderRelativeTime(created))),
      h("td", formatRate(report.pass_rate)),
      h("td", formatCost(report.cost)),
    );
  };
  const headers = ["Evaluation", "Pass rate", "Cost"];
  return renderTable(".totals", headers, h("tbody", summaries.map(renderRow)));
}

function renderTrial({ status, session, cause, output }) {
  const text = typeof output === "string" ? output : output != null && JSON.stringify(output);
  const isLong = text.length > MAX_OUTPUT_CHARS;
  const excerpt = isLong ? `${text.slice(0, MAX_OUTPUT_CHARS)}…` : text;
  return h(
    ".trial",
    h("a", { href: getSessionUrl(session), title: "Open the session" }, renderBadge(status)),
    excerpt && h("p", escapeInvisible(excerpt)),
    cause && h("p.muted", escapeInvisible(cause)),
  );
}

function renderComparison({ comparison, comparison_error: error }) {
  if (!comparison) return error && h("p.notice.danger", error);
  const { verdict, difference, p_value: pValue, unpaired_count: unpairedCount } = comparison;
  const parts = [
    `${difference >= 0 ? "+" : ""}${(100 * difference).toFixed(1)} points`,
    `${verdict} (${pValue < 0.001 ? "p < 0.001" : `p = ${pValue.toPrecision(2)}`})`,
    formatPlural(comparison.paired_count, "paired case"),
    unpairedCount > 0 && `${unpairedCount} in only one report`,
  ];
  const selector = verdict === "regression" ? "p.verdict.danger" : "p.verdict";
  return h(selector, parts.filter(Boolean).join(" · "));
}

/** Render a row for each case of `reports`. Those that changed or failed come first. */
function renderCases(reports, columnNames, comparison) {
  const changes = new Map([
    ...(comparison?.regressions ?? []).map((id) => [id, "Worse"]),
    ...(comparison?.improvements ?? []).map((id) => [id, "Better"]),
  ]);
  const casesByKey = reports.map(({ cases }) => new Map(cases.map((item) => [item.key, item])));
  const rows = [...new Set(casesByKey.flatMap((cases) => [...cases.keys()]))].map((key) => {
    const results = casesByKey.map((cases) => cases.get(key));
    const change = results.every(Boolean) && changes.get(results[0].id);
    const hasFailure = results[0]?.trials.some(({ status }) => status !== "passed");
    return { results, change, rank: { Worse: 0, Better: 1 }[change] ?? (hasFailure ? 2 : 3) };
  });
  rows.sort((a, b) => a.rank - b.rank);
  const renderRow = ({ results, change }) => {
    const label = change && h(change === "Worse" ? "p.danger" : "p.success", change);
    return h(
      "tr",
      { tabindex: -1, "data-nav-item": true },
      h("th", { scope: "row" }, escapeInvisible(results.find(Boolean).id), label),
      results.map((result) => h("td", result?.trials.map(renderTrial) ?? "–")),
    );
  };
  const body = h("tbody");
  const appendPage = () => {
    const elements = rows.splice(0, CASE_PAGE_SIZE).map(renderRow);
    body.append(...elements);
    footer.hidden = !rows.length;
    return elements[0];
  };
  const footer = h(".more", createButton("", "Show more cases", () => appendPage().focus()));
  appendPage();
  return [renderTable(".comparison", ["Case", ...columnNames], body), footer];
}

function renderEvaluation(evaluation) {
  const { current, baseline, comparison } = evaluation;
  const reports = [current, baseline].filter(Boolean).map(({ report }) => report);
  const columnNames = ["This report", "Baseline"].slice(0, reports.length);
  const metricRows = Object.entries(METRICS).map(([name, formatMetric]) => {
    const cells = reports.map((report) => h("td", formatMetric(report)));
    return h("tr", h("th", { scope: "row" }, name), cells);
  });
  const incompleteText = "A cost limit stopped this evaluation. Unfinished trials count as failed.";
  return [
    !current.report.is_complete && h("p.notice.danger", incompleteText),
    renderComparison(evaluation),
    renderTable(".comparison", ["Metric", ...columnNames], h("tbody", metricRows)),
    renderCases(reports, columnNames, comparison),
  ];
}

/** Return the id of the latest complete report of the same agent before the report `id`. */
function findDefaultBaseline(summaries, id) {
  const [current, ...earlier] = summaries.slice(summaries.findIndex((item) => item.id === id));
  const isCandidate = ({ report }) => report.is_complete && report.agent === current.report.agent;
  return earlier.find(isCandidate)?.id ?? "";
}

export async function createEvaluationsView({ id, query, signal }) {
  const summaries = await getJson("evaluations", {}, signal);
  if (!id) return h(".page", h(".heading", h("h1", "Evaluations")), renderReportList(summaries));

  const baseline = query.get("baseline") ?? findDefaultBaseline(summaries, id);
  const evaluation = await getJson("evaluations/report", { id, baseline }, signal);
  const renderOption = (summary) => {
    const time = renderRelativeTime(summary.created).title;
    const label = `${formatTitle(summary)} · ${formatRate(summary.report.pass_rate)} · ${time}`;
    return h("option", { value: summary.id, selected: summary.id === baseline }, label);
  };
  const select = h(
    "select",
    {
      "data-autofocus": query.has("baseline"),
      onchange: () => location.replace(getReportUrl(id, select.value)),
    },
    h("option", { value: "" }, "None"),
    summaries.filter((summary) => summary.id !== id).map(renderOption),
  );
  const title = h("h1", formatTitle(evaluation.current));
  const heading = h(".heading", title, h("label.row.baseline", "Baseline", select));
  return h(".page", heading, h(".stack", renderEvaluation(evaluation)));
}
