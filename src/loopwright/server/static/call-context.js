// The read-only parts of a call's card: why it waits, what led to it, and its outcome.

import { h } from "./dom.js";
import {
  escapeInvisible,
  formatPlural,
  getSessionUrl,
  renderArguments,
  renderRelativeTime,
} from "./format.js";

const MESSAGE_LABELS = { prompt: "Later prompt", message: "Message", answer: "Answer" };
const RESULT_LABELS = {
  ok: "Result",
  error: "The call failed",
  unknown: "The call's outcome is unknown",
};
const DIFF_LINE_SELECTORS = { "+": "span.added", "-": "span.removed" };

export function describeReason({ reason, sources = [], unknown_writes: unknownWrites = [] }) {
  if (reason === "question") return "The agent asks a question.";
  if (reason === "external") return "The application executes this call, and supplies its result.";
  if (reason === "tainted")
    return `The session has read untrusted text from ${escapeInvisible(sources.join(", "))}. Check that the user intended this call.`;
  if (reason === "interrupted" && unknownWrites.length)
    return `This call has not run, but an earlier call to this tool has an unknown outcome (${escapeInvisible(unknownWrites.join(", "))}). Check first: running this call may repeat its effect.`;
  if (reason === "interrupted")
    return "This call was interrupted and may have taken effect. Check first: running it again may repeat its effect.";
  return "This call needs approval.";
}

/** Render `content` in a region that the keyboard can scroll. */
const renderScrollable = (selector, label, content) =>
  h(`pre${selector}`, { tabindex: 0, role: "group", "aria-label": label }, content);

export function renderQueuedMessages(messages = []) {
  return messages.map(({ sender, text }) => {
    const label = `Message from ${escapeInvisible(sender)}, not yet read by the model`;
    return h(".queued-message", h("strong", label), h("p", escapeInvisible(text)));
  });
}

function renderMessage({ kind, sender, text, file_count: fileCount, at }, index) {
  const name = index === 0 && kind === "prompt" ? "Prompt" : MESSAGE_LABELS[kind];
  const label = [
    h("strong", sender ? `${name} from ${escapeInvisible(sender)}` : name),
    at > 0 && [" · ", renderRelativeTime(at)],
    fileCount > 0 && ` · ${formatPlural(fileCount, "file")}`,
  ];
  return h("blockquote.user-message", h("span.muted", label), h("p", escapeInvisible(text)));
}

const renderResultText = ({ text, clipped }) =>
  text && [
    renderScrollable(".excerpt", "Result text", escapeInvisible(text)),
    clipped > 0 && h("p.muted", `The session has ${formatPlural(clipped, "more character")}.`),
  ];

const renderRelatedCall = (label, call, isOpen) =>
  h(
    "details.related-call",
    { open: isOpen },
    h("summary", `${label} `, h("code", escapeInvisible(call.tool))),
    h(".stack", renderArguments(call.arguments), renderResultText(call)),
  );

export function renderContext({ call, session, history, messages }) {
  const link = h("a", { href: getSessionUrl(session.id) }, escapeInvisible(session.id));
  const user = session.user ? ["For ", h("strong", escapeInvisible(session.user)), " in "] : "In ";
  const sources = call.reason !== "tainted" && call.sources?.join(", ");
  return [
    h("p.muted.session-link", user, link),
    history.messages.map(renderMessage),
    renderQueuedMessages(messages),
    sources && h("p", `The session has read untrusted text from ${escapeInvisible(sources)}.`),
    history.untrusted_results.map((item) => renderRelatedCall("Untrusted text from", item, false)),
    history.unknown_writes.map((item) => renderRelatedCall("Earlier call to", item, true)),
  ];
}

function renderPreview(preview) {
  const isDiff = /^@@ -/m.test(preview);
  const renderLine = (line) => {
    const selector = isDiff && DIFF_LINE_SELECTORS[line[0]];
    return selector ? h(selector, line) : line;
  };
  const lines = escapeInvisible(preview).split(/(?<=\n)/);
  return renderScrollable(".preview", "Preview", lines.map(renderLine));
}

/** Render everything that an approval of the call covers. */
export function renderEffectiveArguments({ arguments: args, defaults, preview }) {
  const hasDefaults = Object.keys(defaults ?? {}).length > 0;
  const defaultList = hasDefaults && [h("p.muted", "Default values:"), renderArguments(defaults)];
  const label = h("p.muted", "Arguments of this call:");
  return [label, renderArguments(args), defaultList, preview && renderPreview(preview)];
}

function describeDecision({ action, by, reason, arguments: edit, is_covered: isCovered }, call) {
  const verbs = {
    approve: edit ? "Edited and approved" : "Approved",
    deny: "Denied",
    supply: call.reason === "interrupted" ? "Marked as completed" : "Answered",
  };
  const author = isCovered ? `a remembered approval from ${by}` : by;
  return escapeInvisible(`${verbs[action]} by ${author}${reason ? `: ${reason}` : "."}`);
}

function describeProgress({ call, session, history: { decision } }, status) {
  if (status === "sent") return "The decision was sent, and waits for a worker.";
  if (status === "replaced") return "The call needs a new decision, on another card.";
  if (status === "ended") return decision ? "" : "This call was closed without a decision.";
  if (session.status === "running") return "The run has resumed.";
  if (session.status === "interrupted") return "The run's process exited before it had a result.";
  if (call.agent || call.from_program) return "The session shows whether the call has run.";
  return "The call continues when the run resumes and its earlier calls are decided.";
}

/** Render what happened to a call whose card has `status`, which is not "pending". */
export function renderOutcome(context, status) {
  const { decision, result } = context.history;
  const resultLabel = RESULT_LABELS[result?.status];
  const progress = describeProgress(context, status);
  return h(
    ".outcome.stack",
    { "aria-live": "polite" },
    decision && h("p", h("strong", describeDecision(decision, context.call))),
    progress && h("p", progress),
    resultLabel && h("p.muted", resultLabel),
    result && (resultLabel || !decision) && renderResultText(result),
  );
}
