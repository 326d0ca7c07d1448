"""The tool calls of a stored run, including those of its sub-agents and programs."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from loopwright.history.transcript import (
    CallTranscript,
    RunTranscript,
    StepTranscript,
    build_transcript,
)
from loopwright.journal.entries import Intent
from loopwright.output import FINAL_ANSWER
from loopwright.store import Store

_STARTED_REASONS = (
    *("", "tool_error", "exception", "timeout"),
    *("unreadable_result", "withheld", "supplied"),
)


class ToolCall(Struct, frozen=True):
    """A call of `tool` with `arguments`, and the text of its `result`.

    Attributes:
        status: The status of the result, such as `ok`, `error` or `denied`.
        was_accepted: Whether it passed validation and approval, so that it ran or was stubbed.
        is_write: Whether it is a write that started no sub-agent or program.
    """

    tool: str
    arguments: dict[str, Any]
    result: str = ""
    status: str = "ok"
    was_accepted: bool = True
    is_write: bool = False


async def load_tool_calls(store: Store, run: RunTranscript) -> list[ToolCall]:
    """Return the finished calls of `run` in `store`, each followed by the calls nested in it."""
    calls = []
    for item in iter_calls(run):
        if (result := item.result) is None or result.tool == FINAL_ANSWER:
            continue
        arguments = item.call.arguments or {}
        if item.call.name == "call_tool" != result.tool:  # Tool search routed the call.
            nested_arguments = arguments.get("arguments")
            if isinstance(nested_arguments, str):
                nested_arguments = parse_json(nested_arguments)
            arguments = nested_arguments if isinstance(nested_arguments, dict) else {}
        intents = [entry for entry in item.entries if isinstance(entry, Intent)]
        if intents and intents[-1].arguments is not None:  # A person or an extension edited them.
            arguments = intents[-1].arguments
        was_accepted = result.reason in _STARTED_REASONS or bool(intents)
        is_write = bool(intents) and not result.child_sessions
        calls.append(
            ToolCall(result.tool, arguments, result.text, result.status, was_accepted, is_write)
        )
        for session in result.child_sessions:
            for child_run in build_transcript(await store.entries(session)):
                calls += await load_tool_calls(store, child_run)
    return calls


def iter_calls(run: RunTranscript) -> Iterator[CallTranscript]:
    """Yield the calls of every step of `run`."""
    for step in run.items:
        if isinstance(step, StepTranscript):
            yield from step.calls


def parse_json(text: str) -> Any:
    """Return the value that the JSON `text` encodes, or `text` itself if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except ValueError, msgspec.DecodeError, RecursionError:
        return text
