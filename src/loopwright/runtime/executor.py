"""Invocation of a tool's function, with its timeout, its retries, and a thread if it blocks."""

import asyncio
import contextlib
import errno
import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from datetime import date
from enum import Enum
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

from loopwright.backoff import compute_backoff
from loopwright.content import JSON_SCALAR_TYPES, Content, content_of
from loopwright.context import Context
from loopwright.errors import InternalToolError, OutcomeUnknown, ToolError
from loopwright.journal.entries import compute_elapsed_ms, now
from loopwright.journal.recovery import UNKNOWN_OUTCOME_HINT
from loopwright.messages import Media, ResultReason, Status, ToolAttempt, clean
from loopwright.runtime.scheduler import AbortRun, CallDeferred, ToolLock
from loopwright.secret_patterns import mask_secrets
from loopwright.threads import in_thread
from loopwright.tools import Tool
from loopwright.tools.predicates import copy_containers

log = logging.getLogger("loopwright")

_CANCEL_TIMEOUT_SECONDS = 5
"""How long a cancelled async tool may clean up before the run continues without it."""

_MAX_INLINE_VALUE_COUNT = 5000
_MAX_INLINE_ERROR_CHARS = 20_000  # Masking its secrets takes about 8 ms.
_INLINE_TYPES = (Media, date, Enum, Number)
_RECORD_ATTRIBUTES = ("__pydantic_serializer__", "__dataclass_fields__")

_TRANSPORT_ERROR_CLASS = re.compile(
    r"(Timeout|TimedOut|DeadlineExceeded|Connection|ConnectError|Disconnect|NetworkError|SSLError"
    r"|TransportError|ProtocolError|IncompleteRead|ChunkedEncoding|ClientPayload|BadStatusLine)\w*$"
    r"|^psycopg2?\.OperationalError$"
)
"""Matches the classes of the standard library and common clients, without importing them."""
_NETWORK_ERRNOS = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN, errno.ENETRESET)

type _Completion = tuple[Any, BaseException | None]
"""What a function returned, and what it raised."""


class ToolOutput(NamedTuple):
    """The fields that a function, and its `failed_attempts`, give a `ToolResult`."""

    status: Status
    text: str
    reason: ResultReason = ""
    media: tuple[Media, ...] = ()
    is_text: bool = False
    failed_attempts: tuple[ToolAttempt, ...] = ()


async def invoke_tool(
    tool: Tool, ctx: Context[Any], values: dict[str, Any], lock: ToolLock | None
) -> ToolOutput:
    """Call `tool` with `ctx` and `values` under `lock`, and convert what it returns or raises."""
    unknown_attempt: ToolOutput | None = None
    attempts: tuple[ToolAttempt, ...] = ()
    while True:
        attempt_values, start_time = values, 0.0
        if may_retry := len(attempts) < tool.retries:
            # An attempt may mutate its arguments, and a retry needs the original ones.
            attempt_values, start_time = copy_containers(values), now()
        call_function = _bind_arguments(tool, ctx, attempt_values)
        if tool.is_async:
            completion = await _run_in_task(call_function, tool.timeout, lock)
        else:
            call_function = partial(_call_and_convert, tool, call_function)
            completion = await _run_in_thread(call_function, tool.timeout, lock)
        value, error = completion or (None, None)
        if type(value) is not str and inspect.isawaitable(value):
            completion = await _run_in_task(partial(_await_value, value), tool.timeout, lock)
            value, error = completion or (None, None)
        if completion and error is None:
            if type(value) is ToolOutput:
                output = value
            elif type(value) is not str and _may_block(value):
                output = await in_thread(_convert_value, tool, value)
            else:
                output = _convert_value(tool, value)
            return output._replace(failed_attempts=attempts) if attempts else output
        propagate_assertion(ctx, error)
        if _has_long_message(error):
            failure = await in_thread(_convert_error, tool, error)
        else:
            failure = _convert_error(tool, error)
        if not tool.read_only and (error is None or _may_have_taken_effect(error)):
            unknown_attempt = failure
        if not may_retry or isinstance(error, ToolError):
            break
        error_text = failure.text[:_MAX_INLINE_ERROR_CHARS]  # The journal stores less than this.
        attempts += (ToolAttempt(error_text, start_time, compute_elapsed_ms(start_time)),)
        await asyncio.sleep(compute_backoff(len(attempts) - 1, initial=0.2, maximum=8))
    if unknown_attempt is None:
        return failure._replace(failed_attempts=attempts)
    text, reason = failure.text, failure.reason
    if unknown_attempt != failure:
        text = f"{unknown_attempt.text} Another try failed: {text}"
        reason = "exception" if unknown_attempt.reason == "exception" else reason
    text = f"Outcome unknown: {text} {UNKNOWN_OUTCOME_HINT}"
    return ToolOutput("unknown", text, reason, failed_attempts=attempts)


def propagate_assertion(ctx: Context[Any], error: BaseException | None) -> None:
    """End the run `ctx` with `error` if it is a failed `assert` under a `ScriptedModel`."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            propagate_assertion(ctx, member)
    run: Any = ctx._run
    while run and isinstance(error, AssertionError):
        if any(getattr(model, "raises_assertions", False) for model in run.config.models):
            raise AbortRun(error)
        run = run.parent


def format_exception(error: BaseException) -> str:
    """Return the message of `error`, prefixed with its type unless it is a `ToolError`."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    name = type(error).__name__
    try:
        message = mask_secrets(clean(str(error)))
    except Exception:  # Its __str__ raised.
        return name
    if isinstance(error, ToolError):
        return message or "The tool failed."
    return f"{name}: {message}" if message else name


def format_frames(error: BaseException) -> str:
    """Return the traceback of `error` without its message, which no guardrail has checked."""
    return mask_secrets("".join(traceback.format_tb(error.__traceback__)))


def _bind_arguments(tool: Tool, ctx: Context[Any], values: dict[str, Any]) -> Callable[[], Any]:
    signature = tool.signature
    keywords = signature.defaults | values if signature.positional_names else dict(values)
    if signature.context_name:
        keywords[signature.context_name] = ctx
    positional = [keywords.pop(name) for name in signature.positional_names]
    if aliases := signature.keyword_aliases:
        keywords = {aliases.get(name, name): value for name, value in keywords.items()}
    return partial(tool.function, *positional, **keywords)


async def _run_in_task(
    function: Callable[[], Any], timeout: float | None, lock: ToolLock | None
) -> _Completion | None:
    """Run `function` under `lock`, isolated from the run's cancellation. None means `timeout`."""
    task = asyncio.Task(_capture_async(function), loop=asyncio.get_running_loop(), eager_start=True)
    if task.done():
        return (None, asyncio.CancelledError()) if task.cancelled() else task.result()
    if lock:
        lock.add_reference()
        task.add_done_callback(lambda _: lock.release())
    try:
        await asyncio.wait([task], timeout=timeout)
        return task.result() if task.done() else None
    finally:
        if task.cancel():
            if lock:
                lock.mark_abandoned()
            await asyncio.wait([task], timeout=_CANCEL_TIMEOUT_SECONDS)


async def _run_in_thread(
    function: Callable[[], Any], timeout: float | None, lock: ToolLock | None
) -> _Completion | None:
    """Run `function` on a thread under `lock`. Return None after `timeout` seconds."""
    if lock:
        lock.add_reference()
    future = in_thread(_capture_sync, function, lock)
    try:
        async with asyncio.timeout(timeout):
            return await future
    except TimeoutError:
        return None if future.cancelled() else future.result()
    finally:
        if lock and future.cancelled():
            lock.mark_abandoned()


async def _await_value(awaitable: Any) -> Any:
    return await awaitable


async def _capture_async(function: Callable[[], Any]) -> _Completion:
    try:
        return await function(), None
    except BaseException as error:
        return None, error


def _capture_sync(function: Callable[[], Any], lock: ToolLock | None) -> _Completion:
    try:
        return function(), None
    except BaseException as error:
        return None, error
    finally:
        if lock:
            lock.release()


def _call_and_convert(tool: Tool, function: Callable[[], Any]) -> Any:
    """Call `tool`'s `function` and convert the result on one thread, as database cursors need."""
    value = function()
    return value if inspect.isawaitable(value) else _convert_value(tool, value)


def _convert_value(tool: Tool, value: Any) -> ToolOutput:
    try:
        text, media = content_of(value)
    except Exception as error:
        text = f"{tool.name} ran, but its result is unreadable: {format_exception(error)}"
        if not tool.read_only:
            text += "\nThe call itself completed and its effects remain, so do not repeat it."
        return ToolOutput("error", text, "unreadable_result")
    if type(value) is str and value.isspace():  # A program receives it unchanged.
        text = clean(value)
    return ToolOutput("ok", text, "", media, isinstance(value, str | bytes | Content))


def _may_block(value: Any) -> bool:
    """Return whether `value` is large, or contains an object that may be slow to convert.

    Return False if it contains an SQLite cursor, which by default no other thread can read.
    """
    values, has_slow_object = [value], False
    cursor_type = getattr(sys.modules.get("sqlite3"), "Cursor", ())
    for item in values:
        if type(item) in JSON_SCALAR_TYPES:
            continue
        if isinstance(item, dict):
            values += item.values()
        elif isinstance(item, list | tuple):
            values += item
        elif any(hasattr(type(item), name) for name in _RECORD_ATTRIBUTES):
            values += getattr(item, "__dict__", {}).values()
        elif isinstance(item, cursor_type):
            return False
        elif not isinstance(item, _INLINE_TYPES):
            has_slow_object = True
        if len(values) > _MAX_INLINE_VALUE_COUNT:
            return True
    return has_slow_object


def _has_long_message(error: BaseException | None) -> bool:
    with contextlib.suppress(Exception):  # Its __str__ raised.
        return isinstance(error, Exception) and len(str(error)) > _MAX_INLINE_ERROR_CHARS
    return False


def _convert_error(tool: Tool, error: BaseException | None) -> ToolOutput:
    """Return the failure of `tool` for `error`, or for a timeout if it is None."""
    if error is None:
        return ToolOutput("error", f"{tool.name} timed out after {tool.timeout:g} s.", "timeout")
    if isinstance(error, ToolError):
        reason: ResultReason = "exception" if isinstance(error, InternalToolError) else "tool_error"
        return ToolOutput("error", format_exception(error), reason)
    if isinstance(error, Exception | SystemExit | asyncio.CancelledError):
        log.warning("Tool %s raised %s\n%s", tool.name, type(error).__name__, format_frames(error))
        return ToolOutput("error", format_exception(error), "exception")
    # A TaskGroup wraps the signals of the sub-agents that it runs.
    signals = [item for item in _walk_chain(error) if isinstance(item, AbortRun | CallDeferred)]
    raise min(signals, key=lambda signal: isinstance(signal, CallDeferred), default=error)


def _may_have_taken_effect(error: BaseException) -> bool:
    """Return whether the chain of `error` has a timeout, a cancellation or a connection error."""
    for cause in _walk_chain(error):
        class_paths = [f"{cls.__module__}.{cls.__name__}" for cls in type(cause).__mro__]
        if (
            isinstance(cause, OutcomeUnknown | asyncio.CancelledError)
            or (isinstance(cause, OSError) and cause.errno in _NETWORK_ERRNOS)
            or any(_TRANSPORT_ERROR_CLASS.search(path) for path in class_paths)
        ):
            return True
    return False


def _walk_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, its causes and contexts, and the exceptions that it groups or wraps."""
    # An exception that the run's caller is handling becomes a context, but is not the tool's.
    stack, visited_ids = [error], {id(sys.exception())}
    while stack:
        if id(exception := stack.pop()) not in visited_ids:
            visited_ids.add(id(exception))
            yield exception
            members = exception.args
            if isinstance(exception, BaseExceptionGroup):
                members = exception.exceptions
            linked_errors = (exception.__cause__, exception.__context__, *members)
            stack += [item for item in linked_errors if isinstance(item, BaseException)]
