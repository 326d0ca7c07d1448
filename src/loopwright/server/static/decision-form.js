// The controls that decide a pending call. The open form and its input are kept as a draft.

import { createField } from "./argument-form.js";
import { renderEffectiveArguments } from "./call-context.js";
import { createButton, h, setChildren } from "./dom.js";
import { loadDraft, saveDraft } from "./drafts.js";
import { escapeInvisible, renderArguments } from "./format.js";

const JSON_FIELD = { name: "Arguments, as JSON", kind: "object", is_required: true };
const MAX_SCOPE_CHARS = 40;

/** Create the form for the call in `context`. `onSubmit` receives the body of a decision. */
export function createDecisionForm(context, serverInfo, onSubmit) {
  const { call, fields } = context;
  const isInterrupted = call.reason === "interrupted";
  const needsResult = ["question", "external"].includes(call.reason);
  const canDecide = serverInfo.decides || (needsResult && !call.unknown_writes?.length);
  const draft = { mode: "actions", texts: {}, ...loadDraft(call.id) };
  const element = h(".decision");
  let inputs = [];
  let renderedKey;

  function saveText(key, text) {
    draft.texts[key] = text;
    saveDraft(call.id, draft);
  }

  /** `getValue` returns undefined if the input is invalid. */
  const createSubmitButton = (selector, label, action, getValue = () => null, options = {}) =>
    createButton(selector, label, async () => {
      const value = getValue();
      if (value !== undefined) await onSubmit({ [action]: { [call.id]: value }, ...options });
    });

  function createModeButton(selector, label, mode) {
    const onclick = () => {
      saveDraft(call.id, Object.assign(draft, { mode }));
      renderMode();
      (element.querySelector("input, textarea, select") ?? element.querySelector("button")).focus();
    };
    return h(`button${selector}`, { onclick }, label);
  }

  const createBackButton = () => createModeButton(".text-button", "Back", "actions");

  function createTextInput(tag, key, attributes) {
    const input = h(tag, { ...attributes, oninput: () => saveText(key, input.value) });
    return Object.assign(input, { value: draft.texts[key] ?? "" });
  }

  function renderResultInput(label, buttonLabel, otherButton) {
    const input = createTextInput("textarea", "result", { rows: 2, "aria-label": label });
    const errorText = h("p.danger.field-error", { role: "alert" });
    const getResult = () => {
      const isEmpty = !input.value.trim();
      setChildren(errorText, isEmpty && `The ${label.toLowerCase()} is empty.`);
      return isEmpty ? undefined : input.value;
    };
    const button = createSubmitButton(".primary", buttonLabel, "results", getResult);
    return [h(".field", input, errorText), h(".row", button, otherButton)];
  }

  function renderAnswerForm() {
    const isQuestion = call.reason === "question";
    const { question, choices } = isQuestion ? call.arguments : {};
    const label = isQuestion ? "Answer" : "Result";
    const choiceButtons = (Array.isArray(choices) ? choices : []).map((choice) =>
      createSubmitButton("", escapeInvisible(`${choice}`), "results", () => choice),
    );
    const denyButton = createModeButton(".danger", "Deny", "deny");
    return [
      question ? h("p.question", escapeInvisible(`${question}`)) : renderEffectiveArguments(call),
      h(".row", choiceButtons),
      renderResultInput(label, `Send ${label.toLowerCase()}`, denyButton),
    ];
  }

  function createRememberButton(scope) {
    const ellipsis = scope.length > MAX_SCOPE_CHARS ? "…" : "";
    const name = scope ? escapeInvisible(scope.slice(0, MAX_SCOPE_CHARS)) + ellipsis : "this tool";
    return createSubmitButton("", `Always allow ${name}`, "approve", undefined, { remember: true });
  }

  function renderActions() {
    if (needsResult) return renderAnswerForm();
    const buttons = isInterrupted
      ? [
          createModeButton("", "It went through", "result"),
          createSubmitButton("", "Run again", "approve"),
        ]
      : [
          createSubmitButton(".primary", "Approve", "approve"),
          call.remember_scope != null && createRememberButton(call.remember_scope),
          createModeButton("", "Edit", "fields"),
        ];
    const denyButton = createModeButton(".danger", "Deny", "deny");
    return [renderEffectiveArguments(call), h(".row", buttons, denyButton)];
  }

  function renderEditor(editorFields, getValue, buildArguments, modeButton) {
    inputs = editorFields.map((field) => {
      const key = `${draft.mode}:${field.name}`;
      return createField(field, getValue(field), draft.texts[key], (text) => saveText(key, text));
    });
    const getArguments = () => {
      const results = inputs.map((input) => input.readValue());
      if (results.includes(null)) return void inputs[results.indexOf(null)].control.focus();
      return buildArguments(results.map(({ value }, index) => [inputs[index].name, value]));
    };
    const button = createSubmitButton(".primary", "Approve with changes", "approve", getArguments);
    return [inputs.map((input) => input.element), h(".row", button, modeButton, createBackButton())];
  }

  function renderDenyForm() {
    const button = createSubmitButton(".danger", "Deny call", "deny", () => input.value);
    const input = createTextInput("input", "reason", {
      placeholder: "Reason for the model (optional)",
      "aria-label": "Reason",
      onkeydown: (event) => event.key === "Enter" && !event.isComposing && button.click(),
    });
    return [
      renderEffectiveArguments(call),
      isInterrupted && h("p.muted", "The call will not run, and the outcome stays unknown."),
      h(".row", input, button, createBackButton()),
    ];
  }

  const getArgument = ({ name }) =>
    Object.hasOwn(call.arguments, name) ? call.arguments[name] : undefined;
  const renderers = {
    actions: renderActions,
    deny: renderDenyForm,
    result: () => [
      renderEffectiveArguments(call),
      h("p.muted", "The call will not run. Enter the result that the model should receive."),
      renderResultInput("Result", "Record result", createBackButton()),
    ],
    fields: () => {
      const modeButton = createModeButton(".text-button", "Edit as JSON", "json");
      return renderEditor(fields, getArgument, Object.fromEntries, modeButton);
    },
    json: () => {
      const buildArguments = ([[, value]]) => value;
      return renderEditor([JSON_FIELD], () => call.arguments, buildArguments);
    },
  };

  function renderMode() {
    inputs = [];
    const renderWaiting = () => [
      renderEffectiveArguments(call),
      h("p.muted", "Waiting for an approver."),
    ];
    setChildren(element, (canDecide ? renderers[draft.mode] : renderWaiting)());
  }

  /** Show the form with the errors in a newer context, or the arguments if not `isPending`. */
  function updateForm({ history, fields: newFields }, isPending) {
    const edit = history.decision?.arguments;
    const key = JSON.stringify([isPending, history.decision_count]);
    if (key === renderedKey) return;
    renderedKey = key;
    if (!isPending) return setChildren(element, renderArguments(edit ?? call.arguments));
    renderMode();
    for (const input of inputs)
      input.setError(newFields.find(({ name }) => name === input.name)?.error ?? "");
  }

  return { element, updateForm };
}
