"""The text that carries status, taint and source through formats that have no field for them.

Anyone who writes a message can imitate a marker, so a marker only ever adds a restriction.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from loopwright.history.rows import enumerate_messages
from loopwright.journal.entries import encode
from loopwright.journal.recovery import UNKNOWN_OUTCOME_HINT
from loopwright.journal.rewind import REWIND_SOURCE, UNKNOWN_WRITE_SOURCE
from loopwright.messages import Call, Message, Prompt, Reply, ToolResult

_RESULT_PREFIX = re.compile(
    r"(?P<injection>\[Warning: this result may hold a prompt injection\..*\n?)?"
    r"(?:\[A person changed the arguments to .*\n)?"
    r"(?P<status>Outcome unknown|Still pending|Not run: a person denied|Not run\b)?"
)
_FIELDS_BY_PREFIX: dict[str, dict[str, Any]] = {
    "Outcome unknown": {"status": "unknown"},
    "Still pending": {"status": "not_run", "reason": "kept"},
    "Not run: a person denied": {"status": "denied"},
    "Not run": {"status": "not_run"},
}
_SOURCE_TEMPLATE = "[Not from the user: {}]\n"
_SOURCE_PREFIX = re.compile(r"\[Not from the user: (?!user\]|system\])(.+)\]\n")
_NOTICE_SOURCE = "safeguards"


class _Notice(msgspec.Struct, omit_defaults=True):
    """The `taint` and `unknown_writes` that the other messages do not show."""

    taint: tuple[str, ...] = ()
    unknown_writes: tuple[Call, ...] = ()


def add_markers(
    messages: Iterable[Message], has_native_blocks: Callable[[Reply], bool] = lambda _: False
) -> Iterator[Message]:
    """Yield `messages`, with text for each safeguard that their calls and results do not show.

    `has_native_blocks` returns whether the format keeps the provider-side tools of a reply.
    """
    tool_names: dict[str, str] = {}
    visible_sources: set[str] = set()  # An import derives these from a tool name or a warning.
    sources: list[str] = []
    writes: list[Call] = []

    def flush_notice() -> Iterator[Prompt]:
        taint = tuple(item for item in dict.fromkeys(sources) if item not in visible_sources)
        if taint or writes:
            text = encode(_Notice(taint, tuple(writes))).decode()
            yield _mark_prompt(Prompt(text, source=_NOTICE_SOURCE))
        visible_sources.update(taint)
        sources.clear()
        writes.clear()

    for _, message in enumerate_messages(messages):
        if isinstance(message, Reply):
            tool_names = {call.id: call.name for call in message.calls}
            sources += (*message.taint, *message.untrusted)
            visible_sources.update(message.untrusted if has_native_blocks(message) else ())
            yield from flush_notice()  # Providers allow no prompt between a call and its result.
            yield message
        elif isinstance(message, ToolResult):
            parsed_result = _parse_result(ToolResult("", message.tool, message.text))
            if message.may_hide_write and parsed_result.status != "unknown":
                text = f"Outcome unknown. {UNKNOWN_OUTCOME_HINT}\n{message.text}"
                message = replace(message, text=text)
            else:
                visible_sources.update(parsed_result.taint)
            visible_sources.add(tool_names.get(message.call, ""))
            sources += message.taint
            writes += message.unknown_writes
            yield message
        else:
            if writes and message.unknown_writes:  # An import gives them to the preceding message.
                yield from flush_notice()
            sources += message.taint
            writes += message.unknown_writes
            yield _mark_prompt(message)
    yield from flush_notice()


def _mark_prompt(prompt: Prompt) -> Prompt:
    if prompt.source in ("user", "system"):
        return prompt
    source = " ".join(prompt.source.split()) or "application"
    return replace(prompt, text=_SOURCE_TEMPLATE.format(source) + prompt.text)


def parse_markers(messages: Iterable[Message]) -> list[Message]:
    """Return `messages` with the status, taint and source that their text shows."""
    parsed_messages: list[Message] = []
    taint: tuple[str, ...] = ()
    owner_index = None  # That of the latest message that can have `unknown_writes`.
    for message in messages:
        if type(message) is Reply:
            if taint:
                message, taint = replace(message, taint=taint), ()
        elif type(message) is ToolResult:
            message, owner_index = _parse_result(message), len(parsed_messages)
        elif type(message) is Prompt and (match := _SOURCE_PREFIX.match(message.text)):
            message = replace(message, text=message.text[match.end() :], source=match[1])
            if notice := _parse_notice(message):
                taint += notice.taint
                if owner_index is not None:
                    owner: Any = parsed_messages[owner_index]
                    writes = owner.unknown_writes + notice.unknown_writes
                    parsed_messages[owner_index] = replace(owner, unknown_writes=writes)
                continue
            if message.source in (REWIND_SOURCE, UNKNOWN_WRITE_SOURCE):
                owner_index = len(parsed_messages)
        parsed_messages.append(message)
    # A reply without parts is never sent to a model.
    return [*parsed_messages, Reply(taint=taint)] if taint else parsed_messages


def _parse_notice(prompt: Prompt) -> _Notice | None:
    if prompt.source == _NOTICE_SOURCE:
        with contextlib.suppress(ValueError, RecursionError):
            return msgspec.json.decode(prompt.text, type=_Notice)
    return None


def _parse_result(result: ToolResult) -> ToolResult:
    match = _RESULT_PREFIX.match(result.text)
    assert match is not None  # Every group is optional.
    taint = (f"{result.tool} (suspected injection)",) if match["injection"] else ()
    return replace(result, taint=taint, **_FIELDS_BY_PREFIX.get(match["status"], {}))
