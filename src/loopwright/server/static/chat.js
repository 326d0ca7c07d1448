// The message composer, and the view that starts a new chat.

import { postJson } from "./api.js";
import { createButton, h, renderEmptyState } from "./dom.js";
import { loadDraft, saveDraft } from "./drafts.js";
import { getSessionUrl } from "./format.js";

const createDraft = (text) => ({
  text,
  idempotencyKey: crypto.getRandomValues(new Uint32Array(4)).join("-"),
});

/** Start a run. A retry with the same `idempotencyKey` does not start a second one. */
export const startRun = ({ text, idempotencyKey }, session = undefined) =>
  postJson(
    "runs",
    { prompt: text, session, mode: "background" },
    { "Idempotency-Key": idempotencyKey },
  );

/**
 * Create a message input whose draft survives a reload under `name`.
 *
 * If `onSend(draft)` throws, the draft is kept. Its `isMessage` is the value of `isRunning()` at
 * the first try that may have reached the server, so that a retry repeats the same request.
 */
export function createComposer(name, onSend, { isRunning = () => false, ...attributes } = {}) {
  const draftId = `message:${name}`;
  let draft = { ...createDraft(""), ...loadDraft(draftId) };
  const setDraft = (value) => saveDraft(draftId, (draft = value));
  const button = createButton(".primary", "Send", async () => {
    input.focus();
    if (!draft.text.trim()) return;
    setDraft({ isMessage: isRunning(), ...draft });
    const sentDraft = draft;
    try {
      await onSend(sentDraft);
    } catch (error) {
      if (error.status < 500 && draft === sentDraft) setDraft(createDraft(draft.text));
      throw error;
    }
    if (draft === sentDraft) setDraft(createDraft((input.value = "")));
  });
  const input = h("textarea", {
    rows: 1,
    "aria-label": "Message",
    oninput: () => setDraft(createDraft(input.value)),
    onkeydown: (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      button.click();
    },
    ...attributes,
  });
  input.value = draft.text;
  return h(".composer", input, button);
}

export function createChatView({ serverInfo: { agent } }) {
  if (!agent)
    return renderEmptyState(
      "This server has no agent",
      "To chat, use ",
      h("code", "loopwright serve"),
      ".",
    );
  const startChat = async (draft) => {
    const { session } = await startRun(draft);
    location.hash = `${getSessionUrl(session)}?new`;
  };
  return h(
    ".page.narrow.new-chat",
    h("h1", `Chat with ${agent}`),
    h("p.muted", "Enter sends. Shift+Enter starts a new line."),
    createComposer("", startChat, { "data-autofocus": true, placeholder: "What do you need?" }),
  );
}
