"""Conversion of journal entries to API events, without provider-specific blocks or file data."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, cast

from pydantic_core import to_jsonable_python

from loopwright.agent import Agent
from loopwright.errors import ToolError
from loopwright.history.follower import Follower
from loopwright.journal import State, entries
from loopwright.journal.rewind import count_turns
from loopwright.messages import (
    Call,
    Media,
    Message,
    Pending,
    Prompt,
    Reply,
    Text,
    ToolResult,
    Usage,
)
from loopwright.output import FINAL_ANSWER
from loopwright.result import NO_OUTPUT
from loopwright.runtime.outcome import build_result, read_output
from loopwright.server import schemas
from loopwright.server.auth import Identity
from loopwright.store import SessionInfo

_INTERRUPTED_MESSAGE = "The run's process exited. Resume the session."
REDACTED_TEXT = "An error occurred. Its details are visible only to operators."
# These halts quote a provider's error, or an exception from an output type's validator.
_REDACTED_HALT_REASONS = ("context", "invalid_output")
_REDACTED_PROMPT_SOURCES = ("call", "output")


class Presenter:
    """Convert entries to events. With an `agent`, outputs are parsed as its `output_type`."""

    def __init__(self, agent: Agent[Any] | None) -> None:
        self._models = {model.name: model for model in agent.models} if agent else {}
        self._output_type = agent.output if agent else None

    def convert_entry(
        self,
        entry: entries.Entry,
        follower: Follower,
        *,
        is_operator: bool,
        max_chars: int | None = None,
    ) -> schemas.StoredEvent | None:
        """Return any event for `entry`, which `follower` has just read.

        `is_operator` includes operator-only content, and `max_chars` truncates a tool result.
        """
        if not is_operator:
            entry = _redact_program_output(redact_exception_text(entry), follower.state)
        match entry:
            case Reply() | ToolResult() | Prompt():
                return _convert_message(entry, _generate_media_ids(follower), max_chars)
            case entries.Imported():
                media_ids = _generate_media_ids(follower)
                messages: Any = entry.messages
                messages = messages if is_operator else map(redact_exception_text, messages)
                events = [_convert_message(item, media_ids, max_chars) for item in messages]
                visible_events = (item for item in events if is_operator or not _is_system(item))
                return schemas.ImportedEvent(list(visible_events))
            case entries.Rewound():
                return schemas.RewoundEvent(count_turns(follower.state), entry.by, entry.at)
            case entries.Ended():
                return self.build_result(follower, entry)
            # Other charges are already reported in a step, here or in a sub-agent's session.
            case entries.Charge() if entry.purpose and not entry.child:
                # An auxiliary call's reply has passed no guardrail, and may quote blocked text.
                return copy.replace(entry, reply_text="")
            case entries.Setup() if is_operator:  # `Setup` contains the agent's instructions.
                return entry
            case entries.Started():
                return copy.replace(entry, prompt_digest="")
            case entries.Decision():
                return copy.replace(entry, media=())
            case (
                entries.Pending()
                | entries.RememberedApproval()
                | entries.Revoked()
                | entries.Tainted()
                | entries.Cleared()
                | entries.Compacted()
                | entries.Note()
            ):
                return entry
        return None

    def build_result(
        self, follower: Follower, end_entry: entries.Ended | None
    ) -> schemas.ResultEvent:
        """Return the outcome of `follower`'s run, closed by `end_entry` or, if None, by a crash."""
        state = copy.copy(follower.state)
        state.run = follower.run if end_entry else state.run
        result = build_result(state, self._models)
        session_status = (end_entry.session_status or end_entry.status) if end_entry else "running"
        return schemas.ResultEvent(
            session=state.session,
            status=end_entry.status if end_entry else "interrupted",
            session_status="interrupted" if session_status == "running" else session_status,
            output=self._get_output(state) if end_entry and end_entry.status == "done" else None,
            pending=result.pending,
            reason=end_entry.reason if end_entry else "",
            message=end_entry.message if end_entry else _INTERRUPTED_MESSAGE,
            steps=result.steps,
            tokens=convert_usage(result.usage),
            cost=result.cost,
            at=end_entry.at if end_entry else entries.now(),
        )

    def decode_answer(self, reply: Reply) -> Any:
        """Return the unvalidated typed answer in `reply`, or `NO_OUTPUT`."""
        return self._output_type.decode_reply(reply) if self._output_type else NO_OUTPUT

    def _get_output(self, state: State) -> Any:
        if state.run.started.is_program:  # Its output is in its last step, which may be redacted.
            return None
        with contextlib.suppress(ToolError):  # Another agent's session may have another type.
            output = read_output(state, self._output_type)
            return to_jsonable_python(output, serialize_unknown=True)
        return read_output(state, None)


def adapt_to_caller(value: Any, identity: Identity) -> Any:
    """Return the event or summary `value` as `identity` may see it."""
    if not (identity.decides or identity.operator):
        value = _remove_approver_fields(value)
    return _localize_names(value, identity)


def _remove_approver_fields(value: Any) -> Any:
    """Return `value` without schemas and previews, which can quote files that no tool returned."""
    match value:
        case Pending():
            return copy.replace(value, preview="", continuation=None, parameters=None)
        case schemas.ResultEvent():
            return copy.replace(value, pending=list(map(_remove_approver_fields, value.pending)))
    return value


def _localize_names(value: Any, identity: Identity) -> Any:
    """Return the event or summary `value` with the names that `identity` has in its tenant."""
    if identity.tenant is None:
        return value
    localize = identity.localize_name
    match value:
        case SessionInfo():
            user, parent = (localize(name or "") or None for name in (value.user, value.parent))
            return copy.replace(value, id=localize(value.id), user=user, parent=parent)
        case schemas.ResultEvent():
            pending = [_localize_names(call, identity) for call in value.pending]
            return copy.replace(value, session=localize(value.session), pending=pending)
        case Pending():
            return copy.replace(value, session=localize(value.session))
        case entries.Charge():
            other_pools = tuple(map(localize, value.other_pools))
            return copy.replace(value, pool=localize(value.pool), other_pools=other_pools)
        case entries.Note(name="fork", data={"session": str(session)}):
            return copy.replace(value, data=value.data | {"session": localize(session)})
    return value


def find_media(entry: entries.Entry, index: int, *, is_operator: bool) -> Media | None:
    """Return the file at `index` in `entry`, if its event for `is_operator` lists it with an id."""
    files = [
        file if not file.url and (is_operator or not _is_system(message)) else None
        for message, file in _iter_media(entry)
    ]
    return files[index] if index < len(files) else None


def list_attachments(
    message: Prompt | ToolResult, ids: Iterable[str | None]
) -> list[schemas.Attachment]:
    """Describe the files of `message`, which `/api/media` serves under `ids`."""
    return [
        schemas.Attachment(file.name, file.type, len(file.data), None if file.url else id)
        for file, id in zip(message.media, ids, strict=False)
    ]


def index_media(indexed_entries: Iterable[tuple[int, entries.Entry]]) -> dict[int, str]:
    """Return the `/api/media` id of each file in `indexed_entries`, by the `id()` of its object."""
    return {
        id(file): f"{entry_index}-{file_index}"
        for entry_index, entry in indexed_entries
        for file_index, (_, file) in enumerate(_iter_media(entry))
    }


def _iter_media(entry: entries.Entry) -> Iterator[tuple[Message, Media]]:
    for message in entry.messages if type(entry) is entries.Imported else [entry]:
        if isinstance(message, Prompt | ToolResult):  # A decision's files have passed no guardrail.
            yield from ((message, file) for file in message.media)


def _is_system(message: object) -> bool:
    """Return whether `message` is an imported system message, which is as private as `Setup`."""
    return isinstance(message, Prompt | schemas.PromptEvent) and message.source == "system"


def _generate_media_ids(follower: Follower) -> Iterator[str]:
    """Yield the ids of the files in `follower`'s last entry: its index and a `find_media` index."""
    return (f"{follower.position - 1}-{index}" for index in count())


def redact_exception_text(entry: entries.Entry) -> entries.Entry:
    """Return `entry` without any text that can come from an unexpected exception."""
    match entry:
        # Format 1 stored no reason, so any of its errors may quote an exception.
        case (
            ToolResult(has_exception_text=True) | ToolResult(status="error" | "unknown", reason="")
        ):
            return copy.replace(entry, text=REDACTED_TEXT)
        case ToolResult(status="error") if entry.tool == FINAL_ANSWER:
            return copy.replace(entry, text=REDACTED_TEXT)
        case Prompt() if entry.source in _REDACTED_PROMPT_SOURCES:
            return copy.replace(entry, text=REDACTED_TEXT)
        case entries.Ended() if entry.status == "failed" or entry.reason in _REDACTED_HALT_REASONS:
            return copy.replace(entry, message=REDACTED_TEXT, exception_text="")
        case entries.Charge() if entry.error:
            return copy.replace(entry, error=REDACTED_TEXT)
        case entries.Decision() if entry.result:  # The tool result has it after the guardrails.
            return copy.replace(entry, result="")
        case entries.Compacted():  # A summary can quote any tool result.
            return copy.replace(entry, summary="")
        case entries.Note(name="model_error"):
            return copy.replace(entry, data=None)
        case entries.Note(name="reflection", data={"passed": None}):  # The review call failed.
            return copy.replace(entry, data=entry.data | {"feedback": REDACTED_TEXT})
    return entry


def _redact_program_output(entry: entries.Entry, state: State) -> entries.Entry:
    """Return `entry` of `state` without a program's output, if that can quote an exception."""
    is_output = type(entry) is Reply and not entry.calls and state.run.started.is_program
    if is_output and any(result.has_exception_text for result in state.all_results.values()):
        return copy.replace(cast(Reply, entry), parts=(Text(REDACTED_TEXT),))
    return entry


def convert_usage(usage: Usage) -> schemas.TokenCounts:
    return schemas.TokenCounts(
        usage.input_tokens, usage.output_tokens, usage.cache_read, usage.cache_write
    )


def _convert_message(
    message: Message, media_ids: Iterator[str], max_chars: int | None
) -> schemas.PromptEvent | schemas.StepEvent | schemas.ToolResultEvent:
    """Convert `message`. Its files take `media_ids`, and `max_chars` truncates a tool result."""
    if isinstance(message, Reply):
        return _convert_reply(message)
    files = list_attachments(message, media_ids)
    if isinstance(message, Prompt):
        return schemas.PromptEvent(message.text, message.source, files, message.at)
    text = message.text[:max_chars]
    content = text, len(message.text) - len(text), files
    return schemas.ToolResultEvent(
        message.call, message.tool, message.status, *content, message.at, message.ms, message.reason
    )


def convert_call(call: Call) -> schemas.ToolCallBody:
    arguments = call.raw if call.arguments is None else call.arguments
    return schemas.ToolCallBody(call.id, call.name, arguments, call.restores)


def _convert_reply(reply: Reply) -> schemas.StepEvent:
    calls = list(map(convert_call, reply.calls))
    metrics = convert_usage(reply.usage), reply.cost, reply.at, reply.ms
    return schemas.StepEvent(reply.text, reply.thinking, calls, reply.stop, reply.model, *metrics)
