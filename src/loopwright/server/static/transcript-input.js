// The dialog that shows what the model received at one step.

import { getJson } from "./api.js";
import { createButton, createDetails, h, setChildren } from "./dom.js";
import { escapeInvisible, formatPlural, renderArguments, renderText } from "./format.js";
import { renderFiles } from "./transcript-files.js";

const PAGE_SIZE = 100;

const renderWarning = (text) => h("p.notice.warning", escapeInvisible(text));

function renderTools(tools) {
  const definitions = tools.map(({ name, description, parameters }) =>
    parameters
      ? createDetails(".notice", h("code", escapeInvisible(name)), () => [
          description && renderText(description),
          renderText(JSON.stringify(parameters, null, 2)),
        ])
      : h("code", escapeInvisible(name)),
  );
  const notice = "The journal has only the names, and this server lacks the same definitions.";
  return [
    h("h3", formatPlural(tools.length, "tool")),
    definitions,
    tools.some((tool) => !tool.parameters) && h("p.notice", notice),
  ];
}

const renderMessage = (session, { role, name, text, changes, files, calls, thinking }) =>
  h(
    "section.sent-message",
    h("h4", escapeInvisible(name && name !== role ? `${role} (${name})` : role)),
    changes.map(renderWarning),
    thinking &&
      createDetails(".thinking", "Reasoning, sent only if the provider accepts it back", () =>
        renderText(thinking),
      ),
    text && renderText(text),
    calls.map((call) => [h("code", escapeInvisible(call.name)), renderArguments(call.arguments)]),
    renderFiles(session, files),
  );

export const formatInputTitle = ({ step, attempt }) =>
  `Input of step ${step}${attempt ? `, attempt ${attempt}` : ""}`;

/** Open the request of the step or attempt `row` of `session` as a dialog in `container`. */
export async function showModelInput(container, session, row) {
  const query = { session, step: row.step, attempt: row.attempt };
  const input = await getJson("model-input", query);
  const renderPage = (page) => page.messages.map((message) => renderMessage(session, message));
  const messages = h(".stack", { tabindex: -1 }, renderPage(input));
  let { start } = input;
  const updateButton = () => {
    setChildren(earlierButton, `Show earlier (${formatPlural(start, "message")})`);
    earlierButton.hidden = start === 0;
  };
  const earlierButton = createButton("", "", async () => {
    const limit = Math.min(start, PAGE_SIZE);
    const page = await getJson("model-input", { ...query, start: start - limit, limit });
    start = page.start;
    messages.prepend(...renderPage(page));
    messages.focus();
    updateButton();
  });
  updateButton();
  const title = formatInputTitle(row);
  const dialog = h(
    "dialog.model-input",
    {
      "aria-label": title,
      onclose: () => dialog.remove(),
      onkeydown: (event) => event.stopPropagation(), // The page's shortcuts would navigate away.
    },
    h("header", h("h2", title), h("button", { onclick: () => dialog.close() }, "Close")),
    h(
      ".stack",
      h("p.notice", `Sent to ${escapeInvisible(input.model)}. Shown before it was encoded.`),
      input.warnings.map(renderWarning),
      input.tools
        ? [
            h("h3", "Instructions"),
            renderText(input.instructions || "None."),
            renderTools(input.tools),
          ]
        : h("p.notice", "Only operators can read the instructions and tools."),
      h("h3", formatPlural(input.message_count, "message")),
      earlierButton,
      messages,
    ),
  );
  container.append(dialog);
  dialog.showModal();
}
