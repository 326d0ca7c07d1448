// The transcript: the rows of a session's account, as prompts, steps, calls and notices.

import { getJson, getSessionPath } from "./api.js";
import { createButton, createDetails, h, reconcileChildren, setChildren } from "./dom.js";
import {
  escapeInvisible,
  formatArguments,
  formatCount,
  formatDuration,
  formatPlural,
  formatRowMetrics,
  getSessionUrl,
  isSessionRow,
  renderArguments,
  renderBadge,
  renderText,
} from "./format.js";
import { renderMarkdown } from "./markdown.js";
import { renderFiles } from "./transcript-files.js";
import { formatInputTitle, showModelInput } from "./transcript-input.js";

const NOTICE_CLASSES = { warning: ".warning", failed: ".danger" };

const listChildren = (row, kind) => (row.children ?? []).filter((child) => child.kind === kind);
const createAction = (label, title, callback) =>
  createButton(".text-button", label, callback, { "aria-label": title, title });
const renderCollapsed = (summary, text) =>
  createDetails(".notice", escapeInvisible(summary), () => renderText(text));

function renderNotice({ title, text, status, session }) {
  if (text) return renderCollapsed(title, text);
  const link = session && [" ", h("a", { href: getSessionUrl(session) }, escapeInvisible(session))];
  return h(`p.notice${NOTICE_CLASSES[status] ?? ""}`, escapeInvisible(title), link);
}

function renderImportedMessage(row, session) {
  const label = { prompt: "User", step: "Model" }[row.kind] ?? `Result of ${row.title}`;
  const isCall = row.kind === "call";
  return [
    renderText(
      isCall ? `${row.title}(${formatArguments(row.arguments)})` : `${label}: ${row.text ?? ""}`,
    ),
    renderFiles(session, row.files),
    (row.children ?? []).map((child) => renderImportedMessage(child, session)),
  ];
}

function renderPrompt({ title: source, text = "", author, files, is_removed }, session) {
  if (source !== "user") return renderCollapsed(`Message from the runtime (${source})`, text);
  const caption = [author && `Sent by ${escapeInvisible(author)}`, is_removed && "Rewound"];
  return h(
    ".turn",
    caption.some(Boolean) && h("span.author", caption.filter(Boolean).join(" · ")),
    h(".prompt", escapeInvisible(text), renderFiles(session, files)),
  );
}

function renderAttempt(row, inputButton) {
  const { kind, title, attempt } = row;
  const label =
    kind === "auxiliary" ? `Auxiliary request (${title})` : `Attempt ${attempt ?? ""}`.trim();
  const outcome = { failed: " failed", no_reply: " without a stored reply" }[row.status] ?? "";
  const others = (row.children ?? []).map((child) => `, with ${child.model}`).join("");
  return h(
    `.attempt${row.status === "failed" ? ".failed" : ""}`,
    { tabindex: -1 },
    inputButton,
    h("strong", escapeInvisible(label + outcome)),
    ` · ${escapeInvisible(row.model + others)} · ${formatRowMetrics(row)}`,
    row.text && h("p", escapeInvisible(row.text)),
  );
}

const renderTry = (row, index) =>
  h(
    ".attempt.failed",
    h("strong", `Try ${index + 1} failed`),
    ` · ${formatDuration(row.ms)}`,
    h("p", escapeInvisible(row.text ?? "")),
  );

function renderResult(result, session) {
  const textElement = renderText(result.text ?? "");
  const label = `Show ${formatCount(result.clipped ?? 0)} more characters`;
  const moreButton = createButton(".text-button", label, async () => {
    const { events } = await getJson(getSessionPath(session), { after: result.index, limit: 1 });
    textElement.textContent = escapeInvisible(events[0].event.text);
    textElement.focus({ preventScroll: true });
    moreButton.remove();
  });
  textElement.tabIndex = 0;
  return [
    h("h4", "Result"),
    textElement,
    result.clipped > 0 && moreButton,
    renderFiles(session, result.files),
  ];
}

function renderSessionLine(row) {
  const callCount = listChildren(row, "call").length + (row.omitted_count ?? 0);
  const name = row.kind === "program" ? "program" : `session of ${escapeInvisible(row.title)}`;
  const suffix = row.kind === "program" ? ` (${formatPlural(callCount, "call")})` : "";
  return h(
    ".child-session",
    row.session
      ? h("a", { href: getSessionUrl(row.session) }, `Open the ${name}${suffix}`)
      : h("span", `A ${name}`),
    row.status !== "done" && renderBadge(row.status),
    h("span", formatRowMetrics(row)),
  );
}

/** Renders a row again only if it has changed, which preserves focus and open elements. */
export class TranscriptView {
  element = h(".transcript");
  #cache = new Map();
  #nodesByRow = new WeakMap();
  #partialReplyElement = h("article.step.partial-reply", { "aria-busy": "true" });
  #rowNodes = [];

  constructor(session, onFork) {
    Object.assign(this, { session, onFork });
  }

  getNode(row) {
    return this.#nodesByRow.get(row);
  }

  renderRows() {
    const { account, rows, id } = this.session;
    const { kind, text } = account.root;
    const source = kind === "program" ? [{ kind: "source", id: "source", text }] : [];
    this.#rowNodes = this.#getNodes([...source, ...rows], id, "");
    this.renderPartialReply();
  }

  renderPartialReply() {
    const { partialReply: reply, account } = this.session;
    if (!reply || account.root.kind === "program")
      return reconcileChildren(this.element, this.#rowNodes);
    const placeholder = escapeInvisible(reply.thinking.slice(-300)) || "Working…";
    const content = reply.text ? renderMarkdown(reply.text) : h("p.muted.pulse", placeholder);
    setChildren(this.#partialReplyElement, content);
    reconcileChildren(this.element, [...this.#rowNodes, this.#partialReplyElement]);
  }

  #getNodes(rows, session, parentKey) {
    return rows.map((row, position) => {
      const key = `${parentKey}/${row.index ?? row.id ?? `#${position}`}`;
      const node = this.#getNode(row, session, key);
      if (row.kind === "step") {
        const attempts = listChildren(row, "attempt");
        const others = (row.children ?? []).filter((child) => child.kind !== "attempt");
        reconcileChildren(node.children[1], this.#getNodes(attempts, session, key));
        reconcileChildren(node.lastChild, this.#getNodes(others, session, key));
      }
      this.#nodesByRow.set(row, node);
      return node;
    });
  }

  #getNode(row, session, key) {
    const { progress, stoppedTexts } = this.session;
    // The duration of a running call changes with every response, and is only on the timeline.
    const signature = JSON.stringify(
      [row, progress.get(row.id), stoppedTexts.get(row.index)],
      function omitVolatileFields(name, value) {
        if (name === "children" && this === row && row.kind === "step") return undefined;
        return name === "ms" && this.status === "running" ? undefined : value;
      },
    );
    const cached = this.#cache.get(key);
    if (cached?.signature === signature) return cached.node;
    const node = this.#renderRow(row, session, key);
    if (cached && row.kind === "call") {
      const details = cached.node.firstChild;
      node.firstChild.open = details?.open;
      if (details?.firstChild === document.activeElement)
        queueMicrotask(() => node.querySelector("summary").focus({ preventScroll: true }));
    }
    this.#cache.set(key, { signature, node });
    return node;
  }

  #renderRow(row, session, key) {
    switch (row.kind) {
      case "prompt":
        return renderPrompt(row, session);
      case "step":
        return this.#renderStep(row);
      case "call":
        return this.#renderCall(row, session, key);
      case "attempt":
      case "auxiliary":
        return renderAttempt(row, row.status !== "ok" && this.#createInputButton(row));
      case "session":
      case "program":
        return renderSessionLine(row);
      case "halt":
        return this.#renderHalt(row);
      case "source":
        return renderText(row.text);
      case "plan":
        return h("p.plan", escapeInvisible(row.text ?? ""));
    }
    if (!row.children) return renderNotice(row);
    return createDetails(".notice", row.title, () =>
      row.children.map((child) => renderImportedMessage(child, session)),
    );
  }

  #renderHalt({ title, text = "", index }) {
    const stoppedText = this.session.stoppedTexts.get(index);
    const caption = "This reply was stopped. It is not stored, and the model will not see it.";
    return h(
      ".stack",
      { tabindex: -1 },
      stoppedText && h(".stopped-reply", renderMarkdown(stoppedText), h("p.notice", caption)),
      h("p.notice.danger", h("strong", escapeInvisible(title)), " ", escapeInvisible(text)),
    );
  }

  #createInputButton(row) {
    const showInput = () => showModelInput(this.element.parentElement, this.session.id, row);
    return row.has_input && createAction("Input", formatInputTitle(row), showInput);
  }

  #renderStep(row) {
    const { step, status, thinking, text } = row;
    return h(
      "article.step",
      { tabindex: -1, "data-nav-item": true },
      h(
        "header",
        h("strong", { title: row.model }, `Step ${step}`),
        h("span.step-metrics", formatRowMetrics(row)),
        status && renderBadge(status),
        row.is_removed && renderBadge("rewound"),
        this.#createInputButton(row),
        this.onFork && createAction("Fork", `Fork from step ${step}`, () => this.onFork(step)),
      ),
      h(".calls"),
      thinking && createDetails(".thinking", "Reasoning", () => renderText(thinking)),
      text && renderMarkdown(text),
      h(".calls"),
    );
  }

  #renderCall(row, session, key) {
    const [decision, result] = ["decision", "result"].map((kind) => listChildren(row, kind).at(-1));
    const [tries, childSessions] = [
      listChildren(row, "try"),
      (row.children ?? []).filter(isSessionRow),
    ];
    const program = childSessions.find((child) => child.kind === "program" && child.session);
    const progressText = !result && escapeInvisible(this.session.progress.get(row.id) ?? "");
    const summary = [
      h("code", escapeInvisible(row.title)),
      h("span.preview", progressText || formatArguments(decision?.arguments ?? row.arguments)),
      tries.length > 0 && h("span.muted", `${tries.length + 1} tries`),
      row.status === "ok" ? h("span.muted", formatDuration(row.ms)) : renderBadge(row.status),
    ];
    const details = createDetails("", summary, () => [
      h("h4", "Arguments"),
      renderArguments(row.arguments),
      decision?.arguments && [h("h4", "Edited arguments"), renderArguments(decision.arguments)],
      tries.map(renderTry),
      program && this.#renderInnerCalls(program, key),
      result && renderResult(result, session),
    ]);
    const footer = [
      decision && h("span", escapeInvisible(decision.title)),
      result?.warning && h("span.truncation", result.warning),
      childSessions.map(renderSessionLine),
      childSessions.length > 1 && h("strong", `Total: ${formatRowMetrics(row)}`),
    ];
    const hasFooter = footer.flat().some(Boolean);
    return h(
      `.call${childSessions.length ? ".agent" : ""}`,
      details,
      hasFooter && h(".footer", footer),
    );
  }

  #renderInnerCalls({ children = [], session, omitted_count: omittedCount }, key) {
    const omission = omittedCount > 0 && h("p.notice", formatPlural(omittedCount, "more call"));
    return [h("h4", "Calls"), h(".calls", this.#getNodes(children, session, key), omission)];
  }
}
