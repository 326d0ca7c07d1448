// The session view: a transcript and a timeline with live updates.

import { getSessionPath, postJson, sleep, startPolling, streamEvents } from "./api.js";
import { createCardRenderer, renderQueuedMessages } from "./approval.js";
import { createComposer, startRun } from "./chat.js";
import {
  createButton,
  createSegmentedControl,
  h,
  reconcileChildren,
  setChildren,
  showToast,
} from "./dom.js";
import {
  escapeInvisible,
  formatCacheHitRate,
  formatCost,
  formatDuration,
  formatPlural,
  formatTokenCount,
  getSessionUrl,
  renderBadge,
  renderRelativeTime,
} from "./format.js";
import { getApprovalsUrl } from "./remembered.js";
import { SessionModel } from "./session-model.js";
import { renderTimeline } from "./timeline.js";
import { TranscriptView } from "./transcript.js";

const MIN_REFRESH_INTERVAL_MS = 150;
const MAX_REFRESH_INTERVAL_MS = 1000;
const BOTTOM_TOLERANCE_PX = 60;
const PAGE_KEY_DIRECTIONS = { PageUp: -1, PageDown: 1 };
const PANE_LABELS = { transcript: "Transcript", timeline: "Timeline" };
const UNFINISHED_STATUSES = ["running", "paused", "interrupted"];
const COMPOSER_PLACEHOLDERS = {
  running: "Send a message for the next step",
  paused: "Or cancel the pending calls and reply",
};

const getBottomOffset = (pane) => pane.scrollHeight - pane.scrollTop - pane.clientHeight;

export async function createSessionView({ serverInfo, id, query, signal }) {
  const session = new SessionModel(id);
  const isNew = query.has("new");
  await session.loadAccount(signal).catch(async function retryIfQueued(error) {
    // A fleet accepts a run before its session exists.
    if (!isNew || error.status !== 404) throw error;
    showToast("Waiting for a worker…");
    await sleep(500);
    await session.loadAccount(signal).catch(retryIfQueued);
  });
  return new SessionView(session, serverInfo, signal, isNew).element;
}

class SessionView {
  #summary = h(".session-summary");
  #actions = h(".row");
  #earlierButtons = {
    transcript: createButton("", "", () => this.#showEarlierRows(this.scrollContainer)),
    timeline: createButton(".earlier", "", () => this.#showEarlierRows(this.#timeline)),
  };
  #approvals = h(".stack");
  #timeline = h("section.timeline", { "aria-label": "Timeline", tabindex: -1 });
  #connectionError = h("p.notice.danger", { role: "alert", hidden: true });
  #resumeButton = createButton("", "Resume", () =>
    this.#postAction("/resume", { mode: "background" }),
  );
  #streamController = new AbortController();
  #animationFrameId = 0;
  #hasChangedRows = false;
  #renderedStatus = null;
  #refreshState = "idle";
  #createdAt;

  constructor(session, serverInfo, signal, isNew) {
    Object.assign(this, { session, serverInfo, signal });
    this.renderCard = createCardRenderer(serverInfo, () => this.#handleAction());
    const { agent, parent, created } = session.account.info;
    this.#createdAt = created;
    this.isRunnable = serverInfo.agent === agent && !parent;
    this.transcript = new TranscriptView(session, !parent && ((step) => this.#forkSession(step)));
    const options = { "data-autofocus": isNew, isRunning: () => session.status === "running" };
    const onSend = (draft) => this.#sendMessage(draft);
    this.composer = this.isRunnable && createComposer(session.id, onSend, options);
    const content = [
      this.#earlierButtons.transcript,
      this.transcript.element,
      this.#approvals,
      this.#connectionError,
    ];
    this.scrollContainer = h(".scroll-container", { tabindex: 0 }, h(".content", content));
    this.panes = [this.scrollContainer, this.#timeline];
    const selectPane = (pane) => (this.element.dataset.pane = pane);
    this.tabs = createSegmentedControl("View", PANE_LABELS, "transcript", selectPane);
    this.element = h(
      ".session",
      { "data-pane": "transcript" },
      h("header", this.#summary, this.#actions, this.tabs),
      h(
        "section.conversation",
        { "aria-label": "Transcript" },
        this.scrollContainer,
        this.composer,
      ),
      this.#timeline,
    );
    this.#renderView();
    requestAnimationFrame(() => this.panes.forEach((pane) => (pane.scrollTop = pane.scrollHeight)));
    this.#keepApprovalsInView();
    this.#followStream();
    // The stream does not report queued messages, failed attempts or the steps of sub-agents.
    startPolling(1000, signal, () => this.#refreshAccount());
    document.addEventListener("keydown", (event) => this.#handlePageKey(event), { signal });
    // Browsers limit the connections to one host, so a hidden tab closes its stream.
    document.addEventListener("visibilitychange", () => this.#restartStream(), { signal });
  }

  /** A card loads its context after it is rendered, which would push its buttons out of view. */
  #keepApprovalsInView() {
    const pane = this.scrollContainer;
    let previousHeight = 0;
    const observer = new ResizeObserver(([{ contentRect }]) => {
      const previousOffset = getBottomOffset(pane) - (contentRect.height - previousHeight);
      previousHeight = contentRect.height;
      if (previousOffset < BOTTOM_TOLERANCE_PX && !this.#approvals.matches(":focus-within"))
        pane.scrollTop = pane.scrollHeight;
    });
    observer.observe(this.#approvals);
    this.signal.addEventListener("abort", () => observer.disconnect());
  }

  async #followStream() {
    const { session } = this;
    while (!this.signal.aborted) {
      this.#streamController = new AbortController();
      const signal = AbortSignal.any([this.signal, this.#streamController.signal]);
      try {
        const events = document.hidden ? [] : streamEvents(session.id, session.position, signal);
        for await (const { id, event } of events) {
          if (event.type === "error") throw new Error(event.message);
          this.#connectionError.hidden = true;
          session.applyEvent(id, event);
          if (id || event.type === "result") this.#refreshAccount();
          else this.#scheduleRender(event.type === "progress");
          if (id && event.type === "result") dispatchEvent(new Event("pendingchanged"));
        }
      } catch (error) {
        const message = `Live updates stopped. ${error.message} Retrying…`;
        if (!signal.aborted) setChildren(this.#connectionError, message).hidden = false;
      }
      if (!signal.aborted)
        await Promise.race([sleep(1500), new Promise((resolve) => (signal.onabort = resolve))]);
    }
  }

  #restartStream() {
    this.#streamController.abort();
  }

  /** Reload the account. Calls during a reload are combined into one more. */
  async #refreshAccount() {
    const isIdle = this.#refreshState === "idle";
    this.#refreshState = "requested";
    if (!isIdle) return;
    while (this.#refreshState === "requested" && !this.signal.aborted) {
      this.#refreshState = "loading";
      const startTime = performance.now();
      if (await this.#loadAccount()) this.#scheduleRender(true);
      // A long session is expensive to rebuild, so the server idles for as long as it worked.
      const elapsedMs = Math.min(performance.now() - startTime, MAX_REFRESH_INTERVAL_MS);
      await sleep(Math.max(MIN_REFRESH_INTERVAL_MS, elapsedMs));
    }
    this.#refreshState = "idle";
  }

  /** Load the account, and return whether it changed. Report a deleted session to the router. */
  async #loadAccount() {
    try {
      const hasChanged = await this.session.loadAccount(this.signal);
      // Otherwise another session has taken the id, and the row and event indexes are invalid.
      if (this.session.account.info.created === this.#createdAt) return hasChanged;
    } catch (error) {
      // The stream reports a lost connection, and the next poll tries again.
      if (error.code !== "unknown_session") return false;
    }
    if (!this.signal.aborted) dispatchEvent(new Event("sessiondeleted"));
    return false;
  }

  #handleAction() {
    this.#restartStream();
    this.#refreshAccount();
  }

  /** Scroll the visible pane if the focus is outside both, where the key would do nothing. */
  #handlePageKey(event) {
    const direction = PAGE_KEY_DIRECTIONS[event.key];
    if (!direction || event.ctrlKey || this.panes.some((pane) => pane.contains(event.target)))
      return;
    event.preventDefault();
    const pane = this.panes.find((pane) => pane.clientHeight > 0);
    pane?.scrollBy(0, direction * pane.clientHeight * 0.9);
  }

  async #postAction(path, body) {
    await postJson(getSessionPath(this.session.id, path), body);
    this.#handleAction();
  }

  async #sendMessage(draft) {
    const { text, idempotencyKey, isMessage } = draft;
    if (isMessage) {
      const headers = { "Idempotency-Key": idempotencyKey };
      await postJson(getSessionPath(this.session.id, "/messages"), { text }, headers);
    } else {
      await startRun(draft, this.session.id);
      this.#restartStream();
    }
    this.#refreshAccount();
    this.scrollContainer.scrollTop = this.scrollContainer.scrollHeight;
  }

  async #forkSession(step) {
    const fork = await postJson(getSessionPath(this.session.id, "/fork"), { step });
    location.hash = `${getSessionUrl(fork.id)}?new`;
  }

  #scrollToRow(row) {
    this.tabs.firstChild.click();
    const node = this.transcript.getNode(row);
    const details = node.querySelector(":scope.call > details");
    if (details) details.open = true;
    node.scrollIntoView({ block: "center" });
    (details?.firstChild ?? node).focus({ preventScroll: true });
  }

  #scheduleRender(hasChangedRows) {
    this.#hasChangedRows ||= hasChangedRows;
    this.#animationFrameId ||= requestAnimationFrame(() => {
      const isAtBottom = (pane) => getBottomOffset(pane) < BOTTOM_TOLERANCE_PX;
      const panesAtBottom = this.panes.filter(isAtBottom);
      if (this.#hasChangedRows) this.#renderView();
      else this.transcript.renderPartialReply();
      this.#animationFrameId = 0;
      this.#hasChangedRows = false;
      for (const pane of panesAtBottom) pane.scrollTop = pane.scrollHeight;
    });
  }

  #renderView() {
    const { account, status, rows } = this.session;
    if (status !== this.#renderedStatus) this.#renderActions();
    this.#renderedStatus = status;
    this.transcript.renderRows();
    this.#renderSummary();
    this.#renderApprovals();
    const { start, earlier_step_count: stepCount } = account;
    const count = stepCount ? formatPlural(stepCount, "step") : formatPlural(start, "row");
    const { transcript: transcriptButton, timeline: timelineButton } = this.#earlierButtons;
    transcriptButton.textContent = `Show earlier (${count})`;
    timelineButton.textContent = `Not shown: ${count} before these. Show them`;
    transcriptButton.hidden = timelineButton.hidden = start === 0;
    renderTimeline(this.#timeline, rows, timelineButton, (row) => this.#scrollToRow(row));
  }

  /** Add the previous page of rows without moving the content, and focus `focusedPane`. */
  async #showEarlierRows(focusedPane) {
    await this.session.loadAccount(this.signal, { includeEarlier: true });
    const bottomOffsets = this.panes.map((pane) => pane.scrollHeight - pane.scrollTop);
    focusedPane.focus({ preventScroll: true });
    this.#renderView();
    this.panes.forEach(
      (pane, index) => (pane.scrollTop = pane.scrollHeight - bottomOffsets[index]),
    );
  }

  #renderSummary() {
    const { info, root } = this.session.account;
    const metadata = [
      info.parent && h("a", { href: getSessionUrl(info.parent) }, "Parent session"),
      !info.parent && h("a", { href: getApprovalsUrl(info.id) }, "Approvals"),
      h("code", info.id),
      root.kind === "program" ? "program" : [info.agent, root.model && ` on ${root.model}`],
      info.user && `for ${info.user}`,
      renderRelativeTime(info.updated),
    ].map((field) => field && h("span", field));
    const metrics = Object.entries({
      Steps: root.kind === "program" ? "–" : info.steps.toLocaleString("en"),
      Time: formatDuration(root.ms),
      Tokens: formatTokenCount(root.tokens),
      "Cache hits": formatCacheHitRate([root]),
      [root.is_estimated ? "Cost (est.)" : "Cost"]: formatCost(root.cost),
    }).map(([name, text]) => h("div", h("dt", name), h("dd", text)));
    const title = escapeInvisible(info.title) || info.id;
    const heading = h(".row", h("h1", { title }, title), renderBadge(root.status));
    setChildren(
      this.#summary,
      h(".name", heading, h("p.metadata", metadata)),
      h("dl.metrics", metrics),
    );
  }

  #renderActions() {
    const {
      status,
      account: { info },
    } = this.session;
    const cancelLabel = status === "running" ? "Stop" : "Cancel run";
    const canResume = this.isRunnable && !["running", "done"].includes(status);
    const canCancel = !info.parent && UNFINISHED_STATUSES.includes(status);
    const cancelButton = createButton(".danger", cancelLabel, () => this.#postAction("/cancel"));
    setChildren(this.#actions, canResume && this.#resumeButton, canCancel && cancelButton);
    const keepsPending = status === "paused" && !this.serverInfo.decides;
    if (this.composer)
      this.composer.firstChild.placeholder =
        (!keepsPending && COMPOSER_PLACEHOLDERS[status]) || `Message ${info.agent}`;
  }

  #renderApprovals() {
    const { pending: calls, messages: queuedMessages } = this.session.account;
    const cards = calls.map((call) => this.renderCard(call, queuedMessages));
    reconcileChildren(this.#approvals, cards.length ? cards : renderQueuedMessages(queuedMessages));
    this.#resumeButton.hidden = calls.length > 0;
  }
}
