"""`Trial`, which a scorer receives, and the scorers that need no model."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from loopwright.budget import Budget
from loopwright.errors import check_flags, check_type
from loopwright.evals.cases import Case, convert_to_json
from loopwright.evals.tool_calls import ToolCall, parse_json
from loopwright.tools.toolbox import legal_name


class Trial(Struct, frozen=True):
    """One run of `case` in `session`, which ended with the answer `output`.

    `calls` includes those of sub-agents and programs. `steps`, `cost` and `seconds` are totals.

    Calls through handoffs, tool search and MCP servers are included too. A scorer is a sync or
    async function of a trial. `--scorer FILE.py:NAME` names one scorer or a list, and can be
    repeated.
    """

    case: Case
    session: str
    output: Any
    calls: list[ToolCall]
    steps: int
    cost: float | None
    seconds: float

    @property
    def text(self) -> str:
        """The `output`, as JSON unless it is a string."""
        return format_text(self.output)


type Scorer = Callable[[Trial], bool | str | Awaitable[bool | str]]
"""Returns True to pass, and False or the reason to fail."""


def format_text(value: Any) -> str:
    """Return `value` as JSON, unless its JSON form is a string."""
    data = convert_to_json(value)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def check_contains(expected: Any = None, *, ignore_case: bool = False) -> Scorer:
    """Return a scorer that requires `expected`, by default the case's, in the output.

    A list requires each of its items, and a dict requires its fields. With neither value, any
    answer passes. `ignore_case` applies to text.
    """
    check_flags(ignore_case=ignore_case)

    async def score_contains(trial: Trial) -> bool | str:
        value = convert_to_json(trial.case.expected if expected is None else expected)
        if value is None:
            return True
        data = value if isinstance(trial.output, str) else _parse_text(value)
        if isinstance(data, dict):
            return _compare_fields(data, trial.output)
        text = trial.text.casefold() if ignore_case else trial.text
        for part in map(format_text, value if isinstance(value, list) else [value]):
            if (part.casefold() if ignore_case else part) not in text:
                return f"Expected the output to contain {part!r:.200}, got {trial.text!r:.200}."
        return True

    return score_contains


def check_equals(expected: Any = None, *, ignore_case: bool = False) -> Scorer:
    """Return a scorer that requires the output to equal `expected`, by default the case's.

    Whitespace around text is ignored, and so is its letter case with `ignore_case`.
    """
    check_flags(ignore_case=ignore_case)

    async def score_equals(trial: Trial) -> bool | str:
        value = convert_to_json(trial.case.expected if expected is None else expected)
        if value is None:
            return "The case has no expected value."
        output = convert_to_json(trial.output)
        if isinstance(value, str) and isinstance(output, str):
            normalize = str.casefold if ignore_case else str
            is_equal = normalize(value.strip()) == normalize(output.strip())
        else:
            is_equal = _parse_text(value) == _parse_text(output)
        return is_equal or f"Expected {value!r:.200}, got {output!r:.200}."

    return score_equals


def check_fields(**expected_fields: Any) -> Scorer:
    """Return a scorer that requires `expected_fields`, or else the case's, in a typed answer."""

    async def score_fields(trial: Trial) -> bool | str:
        fields = _parse_text(convert_to_json(expected_fields or trial.case.expected))
        if not isinstance(fields, dict):
            return f"The case's expected value must be a JSON object, got {fields!r:.200}."
        return _compare_fields(fields, trial.output)

    return score_fields


def check_called(tool: str | Callable[..., Any], /, **arguments: Any) -> Scorer:
    """Return a scorer that requires an accepted call of `tool` that includes `arguments`."""
    name, expected = _get_tool_name(tool), convert_to_json(arguments)

    async def score_called(trial: Trial) -> bool | str:
        calls = [call for call in trial.calls if call.was_accepted]
        actual = [call.arguments for call in calls if call.tool == name]
        if not actual:
            names = ", ".join(dict.fromkeys(call.tool for call in calls)) or "none"
            return f"Expected a call of {name}. The tools called were: {names:.200}."
        if any(_includes_fields(item, expected) for item in actual):
            return True
        # Argument values can be secrets, so only their names are reported.
        return f"{name} was called, but not with the expected {', '.join(expected)}."

    return score_called


def check_not_called(tool: str | Callable[..., Any], /, **arguments: Any) -> Scorer:
    """Return a scorer that fails any call of `tool` with `arguments`, even a rejected one."""
    name, expected = _get_tool_name(tool), convert_to_json(arguments)

    async def score_not_called(trial: Trial) -> bool | str:
        calls = (call for call in trial.calls if call.tool == name)
        is_called = any(_includes_fields(call.arguments, expected) for call in calls)
        return not is_called or f"Expected no call of {name}."

    return score_not_called


def check_limits(*, steps: int | None = None, usd: float | None = None) -> Scorer:
    """Return a scorer that fails a trial with more than `steps` steps or a cost above `usd`."""
    Budget(steps=steps, usd=usd)  # Validates both limits.

    async def score_limits(trial: Trial) -> bool | str:
        if steps is not None and trial.steps > steps:
            return f"Expected at most {steps} steps, got {trial.steps}."
        if usd is None:
            return True
        if trial.cost is None:
            return "The cost is unknown, because a model has no price."
        return trial.cost <= usd or f"Expected a cost of at most ${usd:g}, got ${trial.cost:g}."

    return score_limits


def _get_tool_name(tool: str | Callable[..., Any]) -> str:
    name = getattr(tool, "name", None) or getattr(tool, "__name__", tool)
    check_type("tool", name, str, "a tool, a function or a name")
    return legal_name(str(name))


def _parse_text(value: Any) -> Any:
    """Return `value`, decoded if it is JSON text, as in a CSV cell."""
    return parse_json(value) if isinstance(value, str) else value


def _compare_fields(expected: dict[str, Any], output: Any) -> bool | str:
    actual = _parse_text(convert_to_json(output))
    if not isinstance(actual, dict):
        return f"Expected an object, got {actual!r:.200}."
    for name, value in expected.items():
        if name not in actual:
            return f"The output has no field {name!r:.80}."
        if not _includes_fields(actual[name], value):
            return f"Expected {name:.80} to be {value!r:.200}, got {actual[name]!r:.200}."
    return True


def _includes_fields(actual: Any, expected: Any) -> bool:
    """Return whether `actual` equals `expected`, ignoring additional fields of objects."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return bool(actual == expected)
    return all(
        name in actual and _includes_fields(actual[name], value) for name, value in expected.items()
    )
