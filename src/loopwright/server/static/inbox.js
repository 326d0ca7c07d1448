// The list of pending calls in all accessible sessions.

import { getJson, startPolling } from "./api.js";
import { CallCard } from "./approval.js";
import { createButton, h, reconcileChildren, renderEmptyState, setChildren } from "./dom.js";

const PAGE_SESSION_COUNT = 25;

/** Fetch the calls of the sessions that were active since `oldestTime`, and at least one page. */
async function fetchCalls(oldestTime, signal) {
  const calls = [];
  for (let before; ;) {
    const query = { limit: PAGE_SESSION_COUNT, before, include_running: !before };
    const page = await getJson("pending", query, signal);
    const idleCalls = page.filter((call) => !call.is_running);
    const isFull = new Set(idleCalls.map((call) => call.session)).size === PAGE_SESSION_COUNT;
    const newerCalls = before ? page.filter((call) => call.updated >= oldestTime) : page;
    calls.push(...newerCalls);
    if (newerCalls.length < page.length) return { calls, hasMore: true };
    if (!isFull) return { calls, hasMore: false };
    before = idleCalls.at(-1).updated;
  }
}

export async function createInboxView({ serverInfo, signal }) {
  const [list, statusArea] = [h(".stack"), h(".stack")];
  const emptyState = h(
    ".card",
    renderEmptyState("No pending calls", "Calls that need a decision appear here."),
  );
  const staleNotice = h("p.notice.danger", { role: "alert" });
  const moreButton = createButton("", "Show older calls", loadOlderCalls);
  const footer = h(".more", h("p.muted", "More calls are pending."), moreButton);
  const cards = new Map();
  let oldestTime = Infinity;
  let latestRequestId = 0;
  let focusCallId; // A poll can supersede the request that loads this call's card.

  // To avoid layout shifts under the pointer, decided cards stay and new cards go last.
  async function loadCalls() {
    const requestId = ++latestRequestId;
    const { calls, hasMore } = await fetchCalls(oldestTime, signal);
    if (requestId !== latestRequestId) return;
    const callsById = new Map(calls.map((call) => [call.id, call]));
    for (const call of calls) {
      if (!cards.has(call.id)) cards.set(call.id, new CallCard(call, serverInfo, refreshCalls));
      if (!call.is_running) oldestTime = Math.min(oldestTime, call.updated);
    }
    for (const [id, card] of cards) {
      const call = callsById.get(id);
      card.setVersion(call ? [call.updated, call.is_running, call.error, call.messages] : null);
    }
    const elements = [...cards.values()].map((card) => card.element);
    reconcileChildren(list, elements);
    reconcileChildren(statusArea, hasMore ? [footer] : calls.length ? [] : [emptyState]);
    staleNotice.hidden = true;
    if (cards.has(focusCallId)) {
      cards.get(focusCallId).element.focus();
      focusCallId = undefined;
    }
  }

  async function refreshCalls() {
    await loadCalls().catch((error) => {
      setChildren(staleNotice, `This list may be out of date. ${error.message}`).hidden = false;
      emptyState.remove();
    });
  }

  async function loadOlderCalls() {
    const query = { limit: PAGE_SESSION_COUNT, before: oldestTime };
    const page = await getJson("pending", query, signal);
    oldestTime = page.at(-1)?.updated ?? oldestTime;
    focusCallId = page[0]?.id;
    await loadCalls();
  }

  await loadCalls();
  startPolling(2000, signal, refreshCalls);
  const body = h(".stack", staleNotice, list, statusArea);
  return h(".page.narrow", h(".heading", h("h1", "Inbox")), body);
}
