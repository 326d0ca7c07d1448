"""The messages of `run(history=)`: their validation, and the safeguards that follow from them."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

import msgspec
from msgspec.structs import replace

from loopwright.context import Context
from loopwright.errors import ConfigError, check_iterable
from loopwright.journal.calls import ensure_unique_id
from loopwright.journal.entries import Imported, Write, encode
from loopwright.journal.kept_calls import RESTORED_SUFFIX
from loopwright.journal.recovery import UNKNOWN_OUTCOME_HINT
from loopwright.journal.rewind import UNKNOWN_WRITE_SOURCE
from loopwright.messages import Call, Message, Prompt, Reply, ToolResult, clean, is_system_prompt
from loopwright.result import Halted
from loopwright.runtime.middleware import admit_prompt
from loopwright.runtime.run import Run
from loopwright.tools import Tool
from loopwright.tools.toolbox import legal_name

MAX_HISTORY_BYTES = 256 * 2**20
_UNANSWERED_TEXT = f"Outcome unknown: the history has no result. {UNKNOWN_OUTCOME_HINT}"
_BLOCKED_TEXT = "[A guardrail blocked this message.]"
_MESSAGE_TYPES = {Prompt, Reply, ToolResult}
_HISTORY_DECODER = msgspec.json.Decoder(list[Prompt | Reply | ToolResult])


def parse_history(history: Iterable[Message]) -> tuple[Message, ...]:
    """Return `history` with unique call ids, and exactly one result directly after each call."""
    check_iterable("history", history, "a list of messages")
    copies = _copy_messages(list(history))
    if _is_text_only(copies):
        return tuple(copies)
    messages: list[Message] = []
    used_ids: set[str] = set()
    open_calls: list[tuple[str, int]] = []  # The original id, and the index of its result.
    for index, message in enumerate(copies):
        if type(message) is ToolResult:
            slot = next((item for item in open_calls if item[0] == message.call), None)
            if slot is None:
                raise ConfigError(
                    f"history[{index}] is a result for the call {message.call!r:.80}, but the "
                    "reply before it has no unanswered call with that id."
                )
            open_calls.remove(slot)
            placeholder: Any = messages[slot[1]]
            tool = message.tool or placeholder.tool
            messages[slot[1]] = replace(message, call=placeholder.call, tool=tool)
        elif type(message) is Reply and message.calls:
            reply = replace(
                message, parts=tuple(_rename_part(part, used_ids) for part in message.parts)
            )
            messages.append(reply)
            open_calls = []
            for original_call, call in zip(message.calls, reply.calls, strict=True):
                open_calls.append((original_call.id, len(messages)))
                messages.append(ToolResult(call.id, call.name, _UNANSWERED_TEXT, "unknown"))
        else:
            messages.append(message)
            open_calls = [] if type(message) is Reply else open_calls
    return tuple(messages)


def _is_text_only(messages: Sequence[Message]) -> bool:
    """Return whether `messages` have no calls, results, taint or unknown writes."""
    for message in messages:
        if type(message) is Reply:
            if message.taint or message.untrusted:
                return False
            for part in message.parts:
                if type(part) is Call:
                    return False
        elif type(message) is not Prompt or message.unknown_writes or message.taint:
            return False
    return True


def _copy_messages(history: list[Any]) -> list[Message]:
    """Return the messages of `history` as another process would load them."""
    try:
        data = encode(history) if _MESSAGE_TYPES.issuperset(map(type, history)) else b""
        if len(data) <= MAX_HISTORY_BYTES and b"\\u0000" not in data:
            return _HISTORY_DECODER.decode(data)
    except TypeError, ValueError, RecursionError:
        pass  # A message is invalid, or its text must be cleaned.
    messages = [_copy_message(index, message) for index, message in enumerate(history)]
    if (byte_count := len(encode(messages))) > MAX_HISTORY_BYTES:
        limit = f"{MAX_HISTORY_BYTES >> 20} MB"
        raise ConfigError(f"history may have at most {limit} as JSON, got {byte_count:,} bytes.")
    return messages


def _copy_message(index: int, message: object) -> Message:
    """Return `message`, the item `index` of a history, as another process would load it."""
    if not isinstance(message, Message):
        hint = " Convert it with loopwright.history." if isinstance(message, Mapping) else ""
        raise ConfigError(
            f"history[{index}] must be a Prompt, Reply or ToolResult, "
            f"got {type(message).__name__}.{hint}"
        )
    try:
        if not isinstance(message, Reply) and isinstance(message.text, str):
            message = replace(message, text=clean(message.text))
        return msgspec.json.decode(encode(message), type=type(message))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"history[{index}] is not valid: {error}") from None


def _rename_part[P](part: P, used_ids: set[str]) -> P | Call:
    if not isinstance(part, Call):
        return part
    call = ensure_unique_id(part, is_used=part.id in used_ids)
    used_ids.add(call.id)
    return replace(call, restores="")


async def build_import_entry(run: Run, messages: Sequence[Message]) -> Imported:
    """Return the entry for `messages`. The instructions of `run` replace leading system rows."""
    if run.config.instructions:
        messages = list(dropwhile(is_system_prompt, messages))
    if not (run.middleware.admit or ToolResult in map(type, messages)):
        return Imported(tuple(messages))
    checked_types = (Prompt, ToolResult) if run.middleware.admit else ToolResult
    admitted_messages = [
        await _admit_message(run, message) if isinstance(message, checked_types) else message
        for message in messages
    ]
    return Imported(tuple(admitted_messages))


async def _admit_message(run: Run, message: Prompt | ToolResult) -> Message:
    """Apply the input guards and the result limit of `run` to `message`, unless a run stored it."""
    if message.at or is_system_prompt(message):
        return message
    if isinstance(message, ToolResult):
        tool = run.request_config.toolbox.tools.get(message.tool)
        max_chars = tool.max_chars if tool and tool.max_chars is not None else run.max_result_chars
        is_too_long = message.shown is None and len(message.text) > max_chars
        return replace(message, shown=max_chars) if is_too_long else message
    try:
        return await admit_prompt(run.middleware.admit, Context(run), message)
    except Halted as halt:
        if halt.reason != "guardrail":
            raise
        return replace(message, text=_BLOCKED_TEXT, media=())  # A halt would recur in every run.


def restore_safeguards(run: Run) -> None:
    """Record the taint and the unknown writes that the imported history of `run` shows."""
    tools, messages = run.request_config.toolbox.tools, run.state.log.imported_messages
    if _is_text_only(messages):
        return
    calls: dict[str, Call] = {}
    writes: dict[bytes, Write] = {}
    recent_identities: set[bytes] = set()
    for message in messages:
        sources: Sequence[str] = message.taint
        if isinstance(message, Reply):
            sources = (*sources, *message.untrusted)
            calls = {call.id: call for call in message.calls}
        elif isinstance(message, ToolResult):
            call = _resolve_call(calls[message.call], tools)
            tool = tools.get(call.name)
            # A result with `child_sessions` is loopwright's own record, so its taint is exact.
            may_forward = tool and tool.forwards_untrusted and not message.child_sessions
            if tool is None or tool.untrusted or may_forward or message.is_tainted:
                sources = (*sources, call.name)
            # A converted result has no timestamp, and its format may show a failure as a success.
            if message.status == "ok" and message.at:
                writes.pop(_encode_identity(call), None)
            if message.status == "ok" and tool and not tool.read_only:  # A rewind must report it.
                write = _describe_call(run, call)
                run.writer.add(replace(write, status="succeeded", call=call.id))
            # The original session may still run a kept call, unless it has already reopened it.
            is_reopened = message.call + RESTORED_SUFFIX in run.state.all_results
            is_unknown = message.may_hide_write or (message.reason == "kept" and not is_reopened)
            own_calls = [call] if is_unknown and not (tool and tool.read_only) else []
            if tool and tool.runs_program and message.unknown_writes:  # Those are its only effects.
                own_calls = []
            for item in (*own_calls, *message.unknown_writes):
                recent_identities.add(identity := _encode_identity(item))
                writes[identity] = _describe_call(run, item)
        elif message.source == "user":  # From the next turn on, only the same arguments repeat it.
            recent_identities.clear()
        else:
            for call in message.unknown_writes:
                writes[identity := _encode_identity(call)] = _describe_call(run, call)
                if message.source == UNKNOWN_WRITE_SOURCE:
                    recent_identities.add(identity)
        for source in sources:
            run.add_taint(source)
    for identity, write in writes.items():
        run.writer.add(
            write if identity in recent_identities else replace(write, status="withheld")
        )


def _describe_call(run: Run, call: Call) -> Write:
    key = run.state.get_idempotency_key(call.id)
    return Write(call.id, "unknown", call.name, call.arguments or {}, key)


def _resolve_call(call: Call, tools: Mapping[str, Tool]) -> Call:
    """Return `call` as one of `tools` received it, if it was made through `ToolSearch`."""
    tool, fields = tools.get(call.name), call.arguments or {}
    is_proxy = call.name == "call_tool" and tool and tool.forwards_untrusted
    if is_proxy and isinstance(name := fields.get("name"), str):
        arguments = fields.get("arguments")
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = msgspec.json.decode(arguments)
        call = Call(call.id, name, arguments if isinstance(arguments, dict) else {})
    return replace(call, name=legal_name(call.name))


def _encode_identity(call: Call) -> bytes:
    return msgspec.json.encode((call.name, call.arguments), order="sorted")
