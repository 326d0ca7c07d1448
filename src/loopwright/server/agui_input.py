"""Conversion of the fields of an AG-UI request to prompts, decisions and tools."""

import mimetypes
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import msgspec
from ag_ui import core as ag

from loopwright.errors import ConfigError, ToolError
from loopwright.journal.attachments import CONTEXT_PREFIX, LATE_ANSWER_PREFIX, STATE_PREFIX
from loopwright.messages import Media, Pending, clean
from loopwright.server.agui_tools import build_front_end_tool
from loopwright.server.schemas import DecisionsRequest
from loopwright.tools import Tool
from loopwright.tools.decoding import resolve_pointer
from loopwright.tools.json_schema import Schema, map_schemas
from loopwright.tools.toolbox import legal_name

MAX_TOOLS = 64
MAX_JSON_BYTES = 256 * 2**10
"""The limit for `tools`, and for `state`."""

_MAX_FILE_NAME_LENGTH = 255
_REMOVED_KEYWORDS = {"$defs", "definitions", "$dynamicRef", "$recursiveRef"}
_REMOVED_KEYWORDS |= {"unevaluatedItems", "unevaluatedProperties"}


class Approval(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """Whether a pending call is `approved`, or a `reason`. `editedArgs` replaces all arguments."""

    approved: bool
    edited_args: dict[str, Any] | None = None
    reason: str | None = None


class Answer(msgspec.Struct, forbid_unknown_fields=True):
    """The `answer` to a question."""

    answer: str


def encode_json(name: str, value: object) -> str:
    """Return `value` as JSON. Raise a ConfigError that names `name` if it is invalid or large."""
    try:
        data = msgspec.json.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} must be JSON data: {error}") from None
    if len(data) > MAX_JSON_BYTES:
        raise ConfigError(
            f"{name} may have at most {MAX_JSON_BYTES:,} bytes of JSON, got {len(data):,}."
        )
    return data.decode()


def parse_tools(declarations: Sequence[ag.Tool]) -> dict[str, Tool]:
    """Return an external tool for each of `declarations`, by its legal name."""
    if len(declarations) > MAX_TOOLS:
        raise ConfigError(f"tools may have at most {MAX_TOOLS} items, got {len(declarations)}.")
    tools: dict[str, Tool] = {}
    byte_count = 0

    def count_bytes(value: object) -> None:
        nonlocal byte_count
        if (byte_count := byte_count + len(msgspec.json.encode(value))) > MAX_JSON_BYTES:
            raise ConfigError(
                f"tools may have at most {MAX_JSON_BYTES:,} bytes of JSON, including each "
                "expansion of a $ref."
            )

    for index, item in enumerate(declarations):
        name, schema = legal_name(item.name), item.parameters or {"properties": {}}
        if not item.name or name in tools:
            raise ConfigError(f"tools[{index}].name must be set and unique, got {item.name!r:.80}.")
        count_bytes((item.name, item.description, schema))
        try:
            schema = _inline_references(schema, schema, ("#",), count_bytes)
        except RecursionError:
            raise ConfigError(f"tools[{index}].parameters is nested too deeply.") from None
        tools[name] = build_front_end_tool(item.name, item.description, schema)
    return tools


def _inline_references(
    node: Any, root: Schema, visited: tuple[str, ...], on_inline: Callable[[object], None]
) -> Any:
    """Return `node` without the keywords with which validation can take exponential time.

    A `$ref` becomes its target in `root`, which is passed to `on_inline`. If it is in `visited`,
    it is recursive, and allows any value.
    """

    def convert_schema(schema: Schema) -> Schema:
        schema = {key: value for key, value in schema.items() if key not in _REMOVED_KEYWORDS}
        reference = schema.pop("$ref", None)
        if not isinstance(reference, str) or reference in visited:
            return schema
        on_inline(target := resolve_pointer(reference, root))
        target = _inline_references(target, root, (*visited, reference), on_inline)
        return target | schema if isinstance(target, dict) else schema

    return map_schemas(node, convert_schema)


def format_context(params: ag.RunAgentInput) -> list[str]:
    """Return a section of a prompt for each context item in `params`, and for its state."""
    sections = [
        f"{CONTEXT_PREFIX}{item.description}]\n{item.value}" for item in params.context or ()
    ]
    if params.state not in (None, {}):
        sections.append(f"{STATE_PREFIX}{encode_json('state', params.state)}")
    return list(map(clean, sections))


def parse_content(content: str | list[Any]) -> tuple[list[str], list[Media], list[str]]:
    """Return the texts and the files in `content`, and a notice for each omitted attachment."""
    texts, files, omissions = [], [], []
    for part in [ag.TextPart(text=content)] if isinstance(content, str) else content:
        if isinstance(part, ag.TextPart):
            texts.append(part.text)
            continue
        try:
            files.append(_parse_attachment(part.source, part.metadata))
        except ConfigError as error:  # AG-UI forbids failing a run for this.
            omissions.append(f"An attachment ({part.type}) was omitted. {error}")
    return [*texts, *(f"[{omission}]" for omission in omissions)], files, omissions


def _parse_attachment(source: object, metadata: object) -> Media:
    if not isinstance(source, ag.DataSource):
        raise ConfigError("Only inline data is accepted. The server fetches no URL or file.")
    name = metadata.get("filename") if isinstance(metadata, dict) else None
    name = name[-_MAX_FILE_NAME_LENGTH:] if name and isinstance(name, str) else "attachment"
    if "." not in name:  # `Media` recognises text by its extension.
        name += mimetypes.guess_extension(source.mime_type.partition(";")[0]) or ".txt"
    return Media(_convert_field("source.value", source.value, bytes), clean(name))


def parse_result(message: ag.ToolMessage) -> object:
    """Return the value that `message` supplies as the result of its call."""
    texts, files, _ = parse_content(message.content)
    if message.error:
        return ToolError("\n\n".join(filter(None, [message.error, *texts])))
    text = "\n\n".join(texts)
    return [text, *files] if files else text


def parse_resume(
    entries: Sequence[ag.ResumeEntry], pending_calls: Mapping[str, Pending], ids: Container[str]
) -> DecisionsRequest:
    """Return the decisions on `ids` in `entries`. `pending_calls` shows which take an answer."""
    approve: dict[str, dict[str, Any] | None] = {}
    deny: dict[str, str | None] = {}
    results: dict[str, Any] = {}
    for index, entry in enumerate(entries):
        id, name = entry.interrupt_id, f"resume[{index}].payload"
        if id not in ids:
            continue
        if entry.status != "resolved":
            deny[id] = None
        elif (pending := pending_calls.get(id)) and pending.reason == "question":
            answer = _convert_field(name, entry.payload, Answer | str)
            results[id] = answer if isinstance(answer, str) else answer.answer
        elif (approval := _convert_field(name, entry.payload, Approval)).approved:
            approve[id] = approval.edited_args
        else:
            deny[id] = approval.reason
    return DecisionsRequest(approve, deny, results)


def format_late_answer(question: Pending, answer: object) -> str:
    """Return a section of a prompt that has the `answer` to the closed `question`."""
    # A sub-agent's question has not passed the checks on its results.
    text = "" if question.agent else f": {question.arguments.get('question', question.tool)}"
    return clean(f"{LATE_ANSWER_PREFIX}{text}]\n{answer}")


def _convert_field(name: str, value: object, expected_type: Any) -> Any:
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{name} is not valid: {error}") from None
