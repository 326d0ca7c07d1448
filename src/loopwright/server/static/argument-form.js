// Inputs for a call's arguments, with each error below its input.

import { parseJson } from "./api.js";
import { h, setChildren } from "./dom.js";
import { escapeInvisible } from "./format.js";

let inputCount = 0;

function parseText(kind, text) {
  if (kind === "string") return text;
  const isNumber = /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,2})?$/.test(text.trim());
  if (kind === "number" && !isNumber) throw new Error("Enter a number, such as 12 or 49.5.");
  let value;
  try {
    value = parseJson(`[${text}]`); // `parseJson` preserves large integers only in a container.
    JSON.parse(text);
  } catch (error) {
    throw new Error(`This is not valid JSON: ${error.message}`);
  }
  if (kind === "object" && value[0]?.constructor !== Object)
    throw new Error("The arguments must be a JSON object.");
  return value[0];
}

function createControl({ kind, choices, is_required: isRequired }, text) {
  if (kind === "number") return h("input.code", { value: text });
  if (kind !== "choice") {
    const rows = Math.min(text.split("\n").length + Math.floor(text.length / 80), 16);
    return h("textarea.code", { rows, spellcheck: "false" }, text);
  }
  const options = choices.map((choice) => {
    const value = JSON.stringify(choice);
    const label = escapeInvisible(typeof choice === "string" ? choice : value);
    return h("option", { value, selected: value === text }, label);
  });
  return h("select.code", !isRequired && h("option", { value: "" }, "(default)"), options);
}

/**
 * Create the input for `field`, whose current `value` is undefined if the call omits it.
 * It starts with `draftText`, if there is one, and passes each edit to `onInput`.
 */
export function createField(field, value, draftText, onInput) {
  const id = `argument-${++inputCount}`;
  const isString = field.kind === "string";
  const control = createControl(field, (isString ? value : JSON.stringify(value, null, 2)) ?? "");
  const initialText = control.value;
  control.value = draftText ?? initialText;
  control.id = id;
  control.setAttribute("aria-describedby", `${id}-error`);
  control.addEventListener("input", () => onInput(control.value));
  const errorText = h("p.danger.field-error", { id: `${id}-error` });

  function setError(message) {
    control.ariaInvalid = String(Boolean(message));
    setChildren(errorText, escapeInvisible(message));
  }

  /** Return {value}, or null after showing an error. An undefined value omits the argument. */
  function readValue() {
    setError("");
    // A text area normalises line endings, so an unedited value is passed on as it was.
    if (control.value === initialText) return { value };
    const isOmitted = !control.value && !field.is_required && !isString;
    try {
      return { value: isOmitted ? undefined : parseText(field.kind, control.value) };
    } catch (error) {
      setError(error.message);
      return null;
    }
  }

  const element = h(
    ".field",
    h("label.code", { for: id }, escapeInvisible(field.name)),
    field.description && h("p.muted", escapeInvisible(field.description)),
    control,
    errorText,
  );
  return { name: field.name, element, control, setError, readValue };
}
