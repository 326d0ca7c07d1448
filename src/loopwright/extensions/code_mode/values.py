"""Conversion between a program's values and the JSON of tool calls."""

import math
from typing import Any

import msgspec
from pydantic_monty import ExternalSettledResult, MontyClassProxy, MontyNamedTuple

from loopwright.content import EMPTY_TEXT
from loopwright.messages import ToolResult

_MAX_DEPTH = 100  # The same as for a model's arguments.


def convert_to_json(value: Any, depth: int = 0) -> Any:
    """Return the program's `value` as JSON data that is the same in every process."""
    kind = type(value)
    if kind is str or kind is int or kind is bool or value is None:
        return value
    if depth > _MAX_DEPTH:
        raise ValueError(f"The value is nested more than {_MAX_DEPTH} levels deep.")
    if kind is float and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number.")
    if isinstance(value, MontyClassProxy):
        value = value.attributes
    if isinstance(value, dict):
        return {_convert_key(key): convert_to_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, set | frozenset):  # The host's order depends on its hash seed.
        value = sorted(value, key=lambda item: (type(item).__name__, _get_sort_key(item)))
    if isinstance(value, list | tuple | MontyNamedTuple):
        return [convert_to_json(item, depth + 1) for item in value]
    return msgspec.to_builtins(value)  # Such as a date or a Decimal.


def _convert_key(key: Any) -> str:
    data = convert_to_json(key)
    return data if isinstance(data, str) else msgspec.json.encode(data).decode()


def _get_sort_key(item: Any) -> Any:
    return item if isinstance(item, str | int | float) else str(convert_to_json(item))


def format_value(value: Any) -> str:
    """Return the program's final `value` as the model receives it."""
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return msgspec.json.encode(convert_to_json(value)).decode()
    except TypeError, ValueError:
        pass
    try:
        return repr(value)
    except (ValueError, RecursionError) as error:  # Such as an integer with too many digits.
        return f"[The last expression cannot be shown: {error}]"


def convert_result(result: ToolResult) -> ExternalSettledResult:
    """Return the value or exception that the call with `result` has in a program."""
    if result.failed:
        kind: Any = "PermissionError" if result.status == "denied" else "RuntimeError"
        return {"exc_type": kind, "message": f"{result.tool}: {result.text}"}
    if result.text == EMPTY_TEXT:
        return {"return_value": "" if result.is_text else None}
    if not result.is_text:
        try:
            return {"return_value": msgspec.json.decode(result.text)}
        except ValueError, msgspec.DecodeError, RecursionError:
            pass  # An object without a JSON form, or a result that an extension has rewritten.
    return {"return_value": result.text}
