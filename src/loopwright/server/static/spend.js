// The spend report: a daily chart stacked by user or model, and tables of totals.

import { getJson } from "./api.js";
import { createSegmentedControl, h, renderEmptyState, renderError, setChildren } from "./dom.js";
import {
  escapeInvisible,
  formatCacheHitRate,
  formatCost,
  formatCount,
  formatPlural,
  sumBy,
} from "./format.js";

const MAX_SERIES_INDEX = 5;
const MAX_TABLE_ROWS = 100;
const MAX_DAY_GROUPS = 5;
const MS_PER_DAY = 86400e3;
const DAY_FORMAT = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  timeZone: "UTC",
});
const GROUP_LABELS = { user: "By user", model: "By model" };
const PERIOD_LABELS = { 7: "7 days", 30: "30 days", 90: "90 days" };

const sumCost = (rows) => sumBy(rows, (row) => row.usd);
const sumTokens = (rows) => sumBy(rows, (row) => row.tokens.input + row.tokens.output);

/** Format the cost of `rows`: a dash if no request has a price, and a lower bound if some do. */
function formatKnownCost(rows) {
  const unpricedCount = sumBy(rows, (row) => row.unpriced);
  if (!unpricedCount) return formatCost(sumCost(rows));
  return sumCost(rows) ? `≥\xa0${formatCost(sumCost(rows))}` : formatCost(null);
}

const formatGroupName = (name) => escapeInvisible(name) || "(no user)";
const formatTotals = (rows) => ({
  Requests: sumBy(rows, (row) => row.requests).toLocaleString("en"),
  Tokens: formatCount(sumTokens(rows)),
  "Cache hits": formatCacheHitRate(rows),
  Cost: formatKnownCost(rows),
});

/** Return the smallest round tick interval for which four intervals cover `maxValue`. */
function computeTickInterval(maxValue) {
  const scale = 10 ** Math.floor(Math.log10(maxValue / 4));
  return (
    [1, 1.5, 2, 2.5, 3, 4, 5, 7.5, 10].find((factor) => factor * scale * 4 >= maxValue) * scale
  );
}

function renderChart(days, rows, getSeriesIndex, sumValues, formatValue) {
  const rowsByDay = Map.groupBy(rows, (row) => row.day);
  const tickInterval = computeTickInterval(
    Math.max(...[...rowsByDay.values()].map(sumValues)) || 1,
  );
  const labelInterval = Math.ceil(days.length / 6);
  const columns = days.map((day, index) => {
    const dayRows = rowsByDay.get(day) ?? [];
    const label = DAY_FORMAT.format(new Date(day));
    const series = [...Map.groupBy(dayRows, getSeriesIndex)].sort(([a], [b]) => a - b);
    const bars = series.map(([seriesIndex, seriesRows]) => {
      const height = `${(25 * sumValues(seriesRows)) / tickInterval}%`;
      return h(`span.series-${seriesIndex}`, { style: { height } });
    });
    const title = `${label}: ${sumValues === sumCost ? formatKnownCost(dayRows) : formatValue(sumValues(dayRows))}`;
    const tick = (days.length - 1 - index) % labelInterval === 0 && h("span.tick", label);
    return h(".column", { role: "img", "aria-label": title, title }, bars, tick);
  });
  const gridLines = [4, 3, 2, 1, 0].map((index) =>
    h("div", h("span", formatValue(index * tickInterval))),
  );
  return h(".chart", h(".grid", { "aria-hidden": "true" }, gridLines), h(".columns", columns));
}

/** Group `rows` by their field `groupBy`, as [name, rows] in descending order of `sumValues`. */
const groupRows = (rows, groupBy, sumValues) =>
  [...Map.groupBy(rows, (row) => row[groupBy])].sort(([, a], [, b]) => sumValues(b) - sumValues(a));

/** Return the first `maxCount` of `groups`, and then one group with all others. */
function limitGroups(groups, maxCount) {
  const overflow = groups.slice(maxCount);
  const others = [formatPlural(overflow.length, "other"), overflow.flatMap(([, rows]) => rows)];
  return overflow.length ? [...groups.slice(0, maxCount), others] : groups;
}

function renderDailyTable(rows, groupBy, sumValues) {
  const formatShare = sumValues === sumCost ? formatKnownCost : (rows) => formatTotals(rows).Tokens;
  const days = [...Map.groupBy(rows, (row) => row.day)].sort(([a], [b]) => b.localeCompare(a));
  const renderRow = ([day, dayRows]) => {
    const shares = limitGroups(groupRows(dayRows, groupBy, sumValues), MAX_DAY_GROUPS).map(
      ([name, rows]) => `${formatGroupName(name)} ${formatShare(rows)}`,
    );
    const { Tokens, Cost } = formatTotals(dayRows);
    const dayCell = h("td", DAY_FORMAT.format(new Date(day)), h("p", shares.join(" · ")));
    return h("tr", dayCell, h("td", Tokens), h("td", Cost));
  };
  const headerCells = ["Day", "Tokens", "Cost"].map((name) => h("th", name));
  return h("table.totals.daily", h("tr", headerCells), days.map(renderRow));
}

function renderTable(groupBy, groups) {
  const headerCells = [groupBy, ...Object.keys(formatTotals([]))].map((name) => h("th", name));
  const renderRow = ([name, rows], index) => {
    const swatch = h(`span.legend-swatch.series-${Math.min(index, MAX_SERIES_INDEX)}`);
    const cells = Object.values(formatTotals(rows)).map((text) => h("td", text));
    return h("tr", h("td", swatch, formatGroupName(name)), cells);
  };
  return h("table.totals", h("tr", headerCells), limitGroups(groups, MAX_TABLE_ROWS).map(renderRow));
}

function renderReport(days, rows, groupBy) {
  if (!rows.length)
    return h(".card", renderEmptyState("No spend", `No requests in the last ${days.length} days.`));
  // If the total cost is zero, as with local models, the chart shows tokens.
  const [sumValues, formatValue] = sumCost(rows) ? [sumCost, formatCost] : [sumTokens, formatCount];
  const groups = groupRows(rows, groupBy, sumValues);
  const seriesIndexes = new Map(
    groups.map(([name], index) => [name, Math.min(index, MAX_SERIES_INDEX)]),
  );
  const getSeriesIndex = (row) => seriesIndexes.get(row[groupBy]);
  const unpricedCount = sumBy(rows, (row) => row.unpriced);
  const estimatedUsd = sumBy(rows, (row) => row.estimated);
  const caption = [
    `${sumValues === sumCost ? "Cost" : "Tokens"} by UTC day.`,
    unpricedCount
      ? `The cost excludes ${formatPlural(unpricedCount, "request")} with no known price.`
      : "",
    estimatedUsd ? `${formatCost(estimatedUsd)} is an estimate.` : "",
  ].join(" ");
  const { Cost, ...otherTotals } = formatTotals(rows);
  const metricCards = Object.entries({ Cost, ...otherTotals }).map(([name, text]) =>
    h(".card", h("dt", name), h("dd", text)),
  );
  const chart = renderChart(days, rows, getSeriesIndex, sumValues, formatValue);
  return [
    h("dl.metric-cards", metricCards),
    h(".card.padded", h("p.muted", caption), chart),
    h(".card", renderTable(groupBy, groups)),
    h(".card", renderDailyTable(rows, groupBy, sumValues)),
  ];
}

export async function createSpendView({ serverInfo, query, signal }) {
  const getOption = (name, labels, defaultValue) =>
    Object.hasOwn(labels, query.get(name)) ? query.get(name) : defaultValue;
  const options = {
    dayCount: getOption("dayCount", PERIOD_LABELS, "30"),
    groupBy: serverInfo.operator ? getOption("groupBy", GROUP_LABELS, "user") : "model",
  };
  const body = h(".stack");
  let latestRequestId = 0;

  async function loadReport() {
    const requestId = ++latestRequestId;
    const { dayCount, groupBy } = options;
    const days = Array.from({ length: dayCount }, (_, index) =>
      new Date(Date.now() - (dayCount - 1 - index) * MS_PER_DAY).toISOString().slice(0, 10),
    );
    const rows = await getJson("usage", { by: `day,${groupBy}`, since: days[0] }, signal);
    if (requestId === latestRequestId) setChildren(body, renderReport(days, rows, groupBy));
  }

  const createControl = (label, name, valueLabels) =>
    createSegmentedControl(label, valueLabels, options[name], (value) => {
      options[name] = value;
      history.replaceState(null, "", `#/spend?${new URLSearchParams(options)}`);
      loadReport().catch((error) => setChildren(body, renderError(error, loadReport)));
    });
  await loadReport();
  const controls = [
    serverInfo.operator && createControl("Group", "groupBy", GROUP_LABELS),
    createControl("Period", "dayCount", PERIOD_LABELS),
  ];
  return h(".page", h(".heading", h("h1", "Spend"), controls), body);
}
