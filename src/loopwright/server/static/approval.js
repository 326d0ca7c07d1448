// The card for a pending call. It loads the call's context, and follows the call to its outcome.

import { getJson, getSessionPath, postJson } from "./api.js";
import { describeReason, renderContext, renderOutcome } from "./call-context.js";
import { createDecisionForm } from "./decision-form.js";
import { h, setChildren, showToast } from "./dom.js";
import { clearDraft } from "./drafts.js";
import { escapeInvisible, renderRelativeTime } from "./format.js";
import { renderApprovalList } from "./remembered.js";

export { renderQueuedMessages } from "./call-context.js";

const MIN_POLL_MS = 250;
const MAX_POLL_MS = 5000;

/** Return a function that creates or updates a call's card. Updates preserve an open form. */
export function createCardRenderer(serverInfo, onDecided) {
  const cards = new Map();
  return (pending, messages) => {
    const card = cards.get(pending.id) ?? new CallCard(pending, serverInfo, onDecided);
    cards.set(pending.id, card);
    card.setVersion([pending.error, messages]);
    return card.element;
  };
}

/** Record `decision`, and resume the run if this server has the session's agent. */
async function postDecision(session, decision) {
  try {
    await postJson(getSessionPath(session, "/resume"), { ...decision, mode: "background" });
  } catch (error) {
    if (!["no_agent", "other_agent"].includes(error.code)) throw error;
    await postJson(getSessionPath(session, "/decisions"), decision);
    showToast("Decision recorded. It takes effect when the run is resumed.");
  }
}

export class CallCard {
  #slots = Object.fromEntries(
    ["summary", "context", "notices", "body", "approvals"].map((name) => [name, h(".stack")]),
  );
  #slotKeys = {};
  #context = null;
  #form = null;
  #errors = { load: "", submit: "" };
  #expectedDecisionCount = 0; // A fleet accepts a decision before a worker records it.
  #latestRequestId = 0;
  #pollMs = MIN_POLL_MS;
  #pollTimer;
  #version;

  constructor(pending, serverInfo, onDecided) {
    Object.assign(this, { pending, serverInfo, onDecided });
    this.element = h(
      "section.approval",
      { tabindex: -1, "data-nav-item": true, "aria-label": `Call to ${pending.tool}` },
      h(
        "header",
        h("code", escapeInvisible(pending.tool)),
        pending.agent && h("span.muted", `from ${escapeInvisible(pending.agent)}`),
        pending.from_program && h("span.muted", "from a program"),
        h("span.muted.timestamp", renderRelativeTime(pending.at)),
      ),
      Object.values(this.#slots),
    );
  }

  /** Reload the context if `version`, which is any JSON value, differs from the last one. */
  setVersion(version) {
    const json = JSON.stringify(version);
    if (json === this.#version) return;
    this.#version = json;
    this.#pollMs = MIN_POLL_MS;
    this.#loadContext();
  }

  get #status() {
    if (!this.#context) return "loading";
    const { status, decision_count: decisionCount } = this.#context.history;
    return status === "pending" && decisionCount < this.#expectedDecisionCount ? "sent" : status;
  }

  async #loadContext() {
    const requestId = ++this.#latestRequestId;
    const { session, id } = this.pending;
    const { context, error } = await getJson("pending/context", { session, id }).then(
      (context) => ({ context }),
      (error) => ({ error }),
    );
    if (requestId !== this.#latestRequestId) return;
    this.#context = error?.status === 404 ? null : (context ?? this.#context);
    this.#errors.load = error ? `This card could not be updated. ${error.message}` : "";
    this.#renderCard();
    clearTimeout(this.#pollTimer);
    const isSettled = error
      ? error.status < 500
      : context.session.status !== "running" && !["sent", "decided"].includes(this.#status);
    if (isSettled) return;
    this.#pollTimer = setTimeout(() => {
      if (this.element.isConnected) this.#loadContext();
      else this.#version = undefined; // The next `setVersion` reloads the context.
    }, this.#pollMs);
    this.#pollMs = Math.min(this.#pollMs * 1.5, MAX_POLL_MS);
  }

  async #submitDecision(decision) {
    const decisionCount = this.#context.history.decision_count;
    this.#errors.submit = "";
    try {
      await postDecision(this.pending.session, decision);
      this.#expectedDecisionCount = decisionCount + 1;
    } catch (error) {
      this.#errors.submit = error.message;
      if (error.code === "session_busy")
        this.#errors.submit = "The session is running. Try again when it pauses.";
    }
    this.#pollMs = MIN_POLL_MS;
    await this.#loadContext();
    if (this.#status !== "pending") {
      this.element.focus({ preventScroll: true });
      // The run view removes the card of a decided call.
      const { decision: earlierDecision } = this.#context?.history ?? {};
      if (this.#errors.submit && earlierDecision)
        showToast(`This call was already decided by ${escapeInvisible(earlierDecision.by)}.`);
    }
    dispatchEvent(new Event("pendingchanged"));
    await this.onDecided();
  }

  /** Render the slot `name` only if `key` has changed, which preserves focus and open details. */
  #renderSlot(name, key, renderContent) {
    const json = JSON.stringify(key);
    if (json !== this.#slotKeys[name]) setChildren(this.#slots[name], renderContent());
    this.#slotKeys[name] = json;
  }

  #renderCard() {
    const [context, status] = [this.#context, this.#status];
    const isPending = status === "pending";
    const previousHeight = this.element.offsetHeight;
    // A card that shrank would move the next card's buttons under the pointer.
    if (!isPending && this.element.dataset.status === "pending")
      this.element.style.minHeight = `${previousHeight}px`;
    if (isPending) this.element.style.minHeight = "";
    this.element.dataset.status = status;
    this.#renderNotices(isPending);
    this.#slots.body.hidden = !context;
    if (!context) return;

    const { call, session, history, messages, approvals } = context;
    const isRunning = session.status === "running";
    this.#renderSlot("summary", isPending || [status, history, isRunning], () =>
      isPending ? h("p", describeReason(call)) : renderOutcome(context, status),
    );
    this.#renderSlot("context", [history.messages, messages], () => renderContext(context));
    if (["ended", "replaced"].includes(status)) clearDraft(call.id);
    this.#form ??= createDecisionForm(context, this.serverInfo, (decision) =>
      this.#submitDecision(decision),
    );
    this.#form.updateForm(context, isPending);
    this.#renderSlot("body", true, () => this.#form.element);
    this.#renderSlot("approvals", approvals, () => {
      const onRevoked = () => this.#loadContext();
      return renderApprovalList(session.id, approvals, this.serverInfo, onRevoked);
    });
  }

  #renderNotices(isPending) {
    const { call, session } = this.#context ?? {};
    const editError = call?.error && `The last edit was rejected: ${call.error}`;
    const errors = [this.#errors.load, ...(isPending ? [editError, this.#errors.submit] : [])];
    const isBusy = isPending && session.status === "running";
    this.#renderSlot("notices", [errors, isBusy], () => [
      errors.map((text) => text && h("p.notice.danger", { role: "alert" }, escapeInvisible(text))),
      isBusy && h("p.muted", "The session is running. This call can be decided when it pauses."),
    ]);
  }
}
