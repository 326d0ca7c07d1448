// A session's remembered approvals, as a part of a card and as a view.

import { getJson, getSessionPath, postJson } from "./api.js";
import { createButton, h, renderEmptyState, setChildren, showToast } from "./dom.js";
import { escapeInvisible, getSessionUrl, renderRelativeTime } from "./format.js";

export const getApprovalsUrl = (session) => `#/approvals/${encodeURIComponent(session)}`;

export function renderApprovalList(session, approvals, serverInfo, onRevoked) {
  const renderItem = ({ id, tool, scope, by, at }) => {
    const revokeApproval = async () => {
      await postJson(getSessionPath(session, "/revoke"), { id });
      showToast(`Later calls to ${escapeInvisible(tool)} need approval again.`);
      await onRevoked();
    };
    const description = [
      h("code", escapeInvisible(tool)),
      scope ? [" for ", h("code", escapeInvisible(scope))] : " with any arguments",
      h("span.muted", ` · ${escapeInvisible(by)} · `, renderRelativeTime(at)),
    ];
    const button = serverInfo.decides && createButton(".danger", "Revoke", revokeApproval);
    return h("li.row", h("span", description), button);
  };
  const title = h("a", { href: getApprovalsUrl(session) }, "Always allowed in this session");
  return approvals.length > 0 && h(".remembered", title, h("ul", approvals.map(renderItem)));
}

export async function createApprovalsView({ serverInfo, id, signal }) {
  const body = h(".card.padded");
  async function loadApprovals() {
    const approvals = await getJson("approvals", { session: id }, signal);
    const list = renderApprovalList(id, approvals, serverInfo, loadApprovals);
    setChildren(body, list || renderEmptyState("No remembered approvals"));
  }
  await loadApprovals();
  const link = h("a", { href: getSessionUrl(id) }, "Open the session");
  return h(".page.narrow", h(".heading", h("h1", "Remembered approvals"), link), body);
}
