"""How a typed answer is requested from the model and parsed."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec

from loopwright.errors import ConfigError, ToolError
from loopwright.messages import FINAL_ANSWER as FINAL_ANSWER
from loopwright.messages import Reply
from loopwright.models import Model
from loopwright.result import NO_OUTPUT
from loopwright.tools import Tool

_TEXT_BEFORE_JSON = re.compile(
    r"\A\s*(<think>.*?</think>\s*)?(```(?:json)?\s*)?", re.DOTALL | re.IGNORECASE
)
_JSON_START = re.compile(r'\{\s*["}]|\[\s*["{\[]|\[[^\]]*\]\s*\Z')
# An incomplete reply that may become either JSON or plain text.
_AMBIGUOUS_PREFIX = r"""(?xsi)
    <think>.* | <[a-z]{0,5} | ``?               # A think block or a code fence.
    | (?-i:[a-z]{1,5})                          # A JSON keyword, or the language of a fence.
    | \{\s* | \[(?!\s*["{\[])[^\]]*+\]?\s*      # Brackets, as in "[1] is the source".
    | "(?:[^"\\]++|\\.?)*+"?\s* | [\d.e+-]*+\s* # A string or a number.
"""
_USER_CODE_IN_SCHEMA = re.compile(r"'type': 'function-|'post_init': ['T]|'custom_init': True")


class OutputType:
    """The schema and parser for `annotation`.

    Providers require an object at the top level, so any other type is sent as `{"value": ...}`.
    """

    def __init__(self, annotation: Any) -> None:
        from loopwright.tools.decoding import iter_branches
        from loopwright.tools.schema import compile_type

        if isinstance(annotation, dict):
            raise ConfigError(
                "output_type must be a Python type, such as a pydantic model, got a dict."
            )
        schema, self._validate = compile_type(annotation, "output_type")
        self.value_schema, self._annotation = schema, annotation
        self._accepts_text = any(
            branch.get("type") == "string" and "format" not in branch
            for branch in iter_branches(schema, schema)
        )
        definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
        if "$ref" in schema:  # A recursive type.
            schema = definitions["$defs"][schema["$ref"].rpartition("/")[2]] | definitions
        self._is_wrapped = "properties" not in schema
        if self._is_wrapped:
            value = {key: item for key, item in schema.items() if key != "$defs"}
            wrapper = {"properties": {"value": value}, "required": ["value"], **definitions}
            schema = {"type": "object", "additionalProperties": False, **wrapper}
        self.schema = schema
        self.tool = Tool(
            _accept_answer,
            name=FINAL_ANSWER,
            description="Give your final answer. Call this once, when the work is done.",
            read_only=True,
            public=True,
            polling=True,
            eager=False,
        )
        signature = replace(self.tool.signature, schema=schema, validate=self._check_arguments)
        vars(self.tool)["signature"] = signature

    @cached_property
    def has_validators(self) -> bool:
        """Whether validation runs the application's code, whose errors can quote private data."""
        from pydantic import TypeAdapter

        from loopwright.tools.msgspec_meta import convert_meta

        core_schema = TypeAdapter(convert_meta(self._annotation)).core_schema
        return _USER_CODE_IN_SCHEMA.search(repr(core_schema)) is not None

    def is_native(self, models: Sequence[Model], has_tools: bool) -> bool:
        """Return whether all `models`, even fallbacks, enforce the schema, given `has_tools`."""
        return all(model.supports_native_output(self.schema, has_tools) for model in models)

    def unwrap_value(self, value: Any) -> Any:
        """Return the decoded JSON `value` without the wrapper of a type that is not an object."""
        is_wrapper = self._is_wrapped and isinstance(value, dict) and value.keys() == {"value"}
        return value["value"] if is_wrapper else value

    def parse_json(self, value: Any) -> Any:
        """Return the answer in the decoded JSON `value`, or raise `ToolError`."""
        try:
            return self._validate(self.unwrap_value(value))
        except ToolError:
            raise
        except Exception as error:  # The type's own validator raised it.
            raise ToolError(f"- {type(error).__name__}: {error}") from error

    def parse_text(self, text: str) -> Any:
        """Return the answer in the reply `text`, or raise `ToolError`."""
        json_text = split_reply(text)[1]
        try:
            return self.parse_json(_decode_json(json_text))
        except ToolError:
            # A reply that starts as JSON is an invalid structured answer, and must be corrected.
            if not self._may_be_text(json_text):
                raise
        return self.parse_json(text.strip())

    def decode_text(self, text: str) -> Any:
        """Return the JSON data that `parse_text` validates for `text`, or `NO_OUTPUT`."""
        json_text = split_reply(text)[1]
        may_be_text = self._may_be_text(json_text)
        try:
            value = _decode_json(json_text)
            if may_be_text:  # `42` is a number for `int | str`, and text for `City | str`.
                self.parse_json(value)
        except ToolError:
            return (may_be_text and text.strip()) or NO_OUTPUT
        return self.unwrap_value(value)

    def decode_reply(self, reply: Reply) -> Any:
        """Return the unvalidated JSON data of the complete answer in `reply`, or `NO_OUTPUT`."""
        answers = [call for call in reply.calls if call.name == FINAL_ANSWER]
        if answers and answers[-1].arguments is not None:
            # A copy, because a consumer that mutates it must not change the stored call.
            arguments = msgspec.json.decode(msgspec.json.encode(answers[-1].arguments))
            return self.unwrap_value(arguments)
        is_text_answer = reply.stop == "end" and not reply.calls
        return self.decode_text(reply.text) if is_text_answer else NO_OUTPUT

    def decode_prefix(self, text: str) -> Any:
        """Return the JSON data in the incomplete reply or arguments `text`, or `NO_OUTPUT`."""
        json_text = split_reply(text, is_complete=False)[1]
        if self._accepts_text and re.fullmatch(_AMBIGUOUS_PREFIX, json_text):
            return NO_OUTPUT
        if self._may_be_text(json_text):
            return text.strip()
        if not json_text.startswith(("{", "[") if self._is_wrapped else "{"):
            return NO_OUTPUT
        value = _decode_json_prefix(json_text)
        return NO_OUTPUT if self._is_wrapped and value == {} else self.unwrap_value(value)

    def _may_be_text(self, json_text: str) -> bool:
        return self._accepts_text and not _JSON_START.match(json_text)

    def _check_arguments(self, arguments: Any) -> dict[str, Any]:
        self.parse_json(arguments)
        return {}


def split_reply(text: str, *, is_complete: bool = True) -> tuple[str, str]:
    """Return the leading think block of the reply `text`, and the rest without its code fence.

    Unless `is_complete`, the end is kept, because it may be inside a string.
    """
    match = _TEXT_BEFORE_JSON.match(text)
    assert match  # Every part of the pattern is optional.
    json_text = text[match.end() :]
    return match[1] or "", json_text.rstrip().removesuffix("```") if is_complete else json_text


def _decode_json_prefix(text: str) -> Any:
    """Return the data in the truncated JSON `text`, or `NO_OUTPUT` if it is malformed."""
    from pydantic_core import from_json

    if text[-1].isdigit():  # `from_json` would accept a number that may have more digits.
        quote_count = text.replace("\\\\", "").replace('\\"', "").count('"')
        text = text if quote_count % 2 else text.rstrip("0123456789+-.eE")
    try:
        return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError, TypeError:  # A lone surrogate raises TypeError.
        return NO_OUTPUT


def _decode_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ToolError(f"- not JSON: {error}") from None


async def _accept_answer() -> str:
    return "Answer received."
