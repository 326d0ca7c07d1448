"""When a tool call may run: its order in the reply, its lock key, and writes that timed out."""

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

from loopwright.messages import Call, ToolResult
from loopwright.threads import KeyedSemaphore

EXIT_TIMEOUT_SECONDS = 5
"""How long a normal exit waits for writes that are still running."""

_lock_keys = KeyedSemaphore()
_registry_lock = threading.Lock()
_abandoned_writes: dict[Hashable, dict[ToolLock, Future[None]]] = {}
"""By session, the writes whose functions still run although the run stopped waiting for them."""


class CallDeferred(BaseException):
    """A call waits for a decision, or for an earlier call that does.

    Like `AbortRun`, it is not an `Exception`, so that it passes through tools and hooks.
    """


class AbortRun(BaseException):
    """An `error` inside a tool must end the run, and not only fail the call."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class ToolExecution:
    """The in-process `task` and `lock_key` of one call. `CallRecord` is its journaled state.

    An extension may change the call, so it counts as an exclusive write until it is validated.

    Attributes:
        call: The call as the model wrote it, at `index` among the reply's calls.
        is_ready: Whether all earlier calls that it depends on have finished.
        is_deferred: Whether it ended without a result.
        is_external: Whether the caller executes its tool.
        awaits_external_result: Whether it waits for the caller's result.
        has_started: Whether its function was called.
        has_unknown_attempt: Whether an attempt may have taken effect, and none has succeeded since.
        inner_result: The latest result that the extensions received from the runtime.
        child_sessions: The sessions of the sub-agents that it ran, allocated by `child_pool`.
        child_signal: The pause or error of a sub-agent, which applies even if the tool catches it.
        is_tainted: Whether one of those sub-agents had read untrusted text.
        has_exception_text: Whether its program received the text of an unexpected exception.
        links: The URLs in their answers that they had not composed.
        is_public: Whether the runtime passed it to a tool that is `public`.
    """

    is_write = True
    lock_key: Hashable = None
    has_access_mode = is_ready = is_done = is_deferred = False
    is_external = awaits_external_result = False
    has_started = has_unknown_attempt = is_tainted = is_public = has_exception_text = False
    inner_result: ToolResult | None = None
    child_sessions: Sequence[str] = ()
    links: tuple[str, ...] = ()
    child_signal: AbortRun | CallDeferred | None = None
    child_pool: Any = None
    task: asyncio.Task[None] | None = None
    _change_event: asyncio.Event | None = None

    def __init__(self, call: Call, index: int) -> None:
        self.call = call
        self.index = index

    def set_access_mode(self, *, is_write: bool, lock_key: Hashable) -> None:
        self.is_write, self.lock_key = is_write, lock_key
        self.has_access_mode, self.is_ready = True, False
        self._notify_waiters()

    def mark_done(self, *, is_deferred: bool) -> None:
        self.is_deferred, self.has_access_mode, self.is_done = is_deferred, True, True
        self.child_signal = None  # Its traceback would keep the sub-agent's state in a cycle.
        self.task = self.child_pool = None  # Thousands of these would slow garbage collection.
        self._notify_waiters()

    def depends_on(self, earlier_call: ToolExecution) -> bool:
        if self.is_write:
            return _has_key_conflict(self.lock_key, earlier_call.lock_key)
        return earlier_call.is_write or (
            self.lock_key is not None and self.lock_key == earlier_call.lock_key
        )

    async def wait_for_change(self) -> None:
        self._change_event = self._change_event or asyncio.Event()
        await self._change_event.wait()

    def _notify_waiters(self) -> None:
        if self._change_event:
            self._change_event.set()
            self._change_event = None


class _DeferredCalls:
    """Finds in constant time whether a call `depends_on` any of a set of deferred calls."""

    def __init__(self) -> None:
        # The earliest call of each group. The groups are the cases of `depends_on`.
        self._first_calls: dict[Hashable, ToolExecution] = {}

    def add_call(self, execution: ToolExecution) -> None:
        groups: list[Hashable] = ["all", ("key", execution.lock_key)]
        for group in [*groups, "writes"] if execution.is_write else groups:
            if self._first_calls.setdefault(group, execution).index > execution.index:
                self._first_calls[group] = execution

    def has_dependency(self, execution: ToolExecution) -> bool:
        groups = "all", "writes", ("key", None), ("key", execution.lock_key)
        return any(
            first_call.index < execution.index and execution.depends_on(first_call)
            for first_call in filter(None, map(self._first_calls.get, groups))
        )


class Scheduler:
    """The executions of the current reply's calls.

    Attributes:
        executions: Those that were added, by call id and in the model's order.
        unfinished: Those that have neither a result nor a deferral yet, by index.
        error: The first exception that must end the run. No call starts after it.
        is_reply_stored: Whether the reply ended and is in the journal. Until then, only reads run.
        accepts_early_calls: Whether all calls of the streaming reply so far could start early.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.executions: dict[str, ToolExecution] = {}
        self.unfinished: dict[int, ToolExecution] = {}
        self.error: BaseException | None = None
        self.is_reply_stored = False
        self.accepts_early_calls = True
        self.semaphore: asyncio.Semaphore | None = None
        self._reply_stored: asyncio.Event | None = None
        self._call_finished: asyncio.Event | None = None
        self._deferred_calls: dict[bool, _DeferredCalls] = {}  # By `awaits_external_result`.

    def mark_reply_stored(self) -> None:
        self.is_reply_stored = True
        if self._reply_stored:
            self._reply_stored.set()

    async def wait_until_reply_stored(self) -> None:
        if not self.is_reply_stored:
            self._reply_stored = self._reply_stored or asyncio.Event()
            await self._reply_stored.wait()

    def add_call(self, call: Call) -> ToolExecution:
        execution = ToolExecution(call, len(self.executions))
        self.executions[call.id] = self.unfinished[execution.index] = execution
        return execution

    def finish_call(self, execution: ToolExecution, *, is_deferred: bool) -> None:
        """Record that `execution` ended, with a result unless it `is_deferred`."""
        self.unfinished.pop(execution.index, None)
        if is_deferred:
            key = execution.awaits_external_result
            self._deferred_calls.setdefault(key, _DeferredCalls()).add_call(execution)
        execution.mark_done(is_deferred=is_deferred)
        if self._call_finished:
            self._call_finished.set()

    def find_execution(self, call: Call | None) -> ToolExecution | None:
        return self.executions.get(call.id) if call else None

    async def wait_for_capacity(self, max_count: int) -> None:
        """Yield to the event loop, and wait until at most `max_count` calls are unfinished."""
        await asyncio.sleep(0)
        while len(self.unfinished) > max_count:
            self._call_finished = asyncio.Event()
            await self._call_finished.wait()

    async def wait_for_dependencies(self, execution: ToolExecution) -> None:
        """Wait for the earlier calls that `execution` depends on, and set its `is_ready`.

        If one of them is deferred, `is_ready` remains False.
        """
        access_mode = execution.is_write, execution.lock_key
        for earlier_call in reversed(list(self.unfinished.values())):
            if earlier_call.index >= execution.index:
                continue
            while not earlier_call.has_access_mode:
                await earlier_call.wait_for_change()
            if execution.depends_on(earlier_call):
                while not earlier_call.is_done:
                    await earlier_call.wait_for_change()
                if earlier_call.is_deferred and self._has_deferred_dependency(execution):
                    return
            has_same_mode = (earlier_call.is_write, earlier_call.lock_key) == access_mode
            if earlier_call.is_ready and has_same_mode:
                break  # It has waited for all that this one would wait for.
        execution.is_ready = not (self._deferred_calls and self._has_deferred_dependency(execution))

    def _has_deferred_dependency(self, execution: ToolExecution) -> bool:
        # The caller receives consecutive external calls together, in the model's order.
        return any(
            calls.has_dependency(execution)
            for awaits_external_result, calls in self._deferred_calls.items()
            if not (awaits_external_result and execution.is_external)
        )

    def list_tasks(self) -> list[asyncio.Task[None]]:
        """Return the tasks of the unfinished calls."""
        return [execution.task for execution in self.unfinished.values() if execution.task]

    async def cancel_calls(self) -> None:
        """Cancel every running call, wait until it has stopped, and reset."""
        if tasks := self.list_tasks():
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        self.reset()


class ToolLock:
    """The lock `key` of a `tool_name` call, and exclusive access to `session` (None for a read).

    Both are held until the function ends. Python cannot stop a thread, so that may be long after
    the call timed out or was cancelled. If `key` is None, `fallback_key` is held, which excludes
    only calls with an equal one.
    """

    def __init__(
        self, tool_name: str, key: Hashable, session: Hashable, fallback_key: Hashable
    ) -> None:
        self.tool_name = tool_name
        self._key = key
        self._held_key = fallback_key if key is None else key
        self._session = session
        self._reference_count = 1

    async def acquire(self, timeout: float | None) -> str:
        """Wait up to `timeout` seconds. Return an empty string, or what prevented it."""
        reason = ""
        try:
            async with asyncio.timeout(timeout):
                while abandoned_write := self._find_abandoned_write():
                    name, completion = abandoned_write
                    reason = f"an earlier {name} is still running, and may yet take effect."
                    await asyncio.shield(asyncio.wrap_future(completion))
                if self._held_key is not None:
                    reason = f"it held the lock for {timeout} s."
                    await _lock_keys.acquire(self._held_key)
        except TimeoutError:
            return reason
        return ""

    @property
    def may_wait(self) -> bool:
        """Whether `acquire` must be called."""
        return self._held_key is not None or self._session in _abandoned_writes

    def add_reference(self) -> None:
        """Keep the lock for a function that starts now, and calls `release` when it ends."""
        with _registry_lock:
            self._reference_count += 1

    def mark_abandoned(self) -> None:
        """Make later writes wait for the function, because the run continues without it."""
        _register_exit_handler(os.getpid())
        with _registry_lock:
            if self._session is not None:
                writes = _abandoned_writes.setdefault(self._session, {})
                writes.setdefault(self, Future())

    def release(self) -> None:
        with _registry_lock:
            self._reference_count -= 1
            if self._reference_count:
                return
            writes = _abandoned_writes.get(self._session)
            if writes and self in writes:
                writes.pop(self).set_result(None)
                if not writes:
                    del _abandoned_writes[self._session]
        if self._held_key is not None:
            _lock_keys.release(self._held_key)

    def _find_abandoned_write(self) -> tuple[str, Future[None]] | None:
        with _registry_lock:
            for lock, completion in _abandoned_writes.get(self._session, {}).items():
                if _has_key_conflict(self._key, lock._key):
                    return lock.tool_name, completion
        return None


def _has_key_conflict(key: Hashable, other_key: Hashable) -> bool:
    """Return whether writes with `key` and `other_key` conflict. None conflicts with every key."""
    return key is None or other_key is None or key == other_key


@cache
def _register_exit_handler(pid: int) -> None:
    """Register once for each `pid`, because multiprocessing clears the handlers of a child."""
    atexit.register(_wait_for_abandoned_writes)


def _wait_for_abandoned_writes() -> None:
    with _registry_lock:
        writes = [item for writes in _abandoned_writes.values() for item in writes.items()]
    try:
        wait([completion for _, completion in writes], EXIT_TIMEOUT_SECONDS)
    finally:
        names = {lock.tool_name for lock, completion in writes if not completion.done()}
        if names:
            print(  # The logger has no handler by default, so write to stderr.
                f"loopwright: exiting while a write is still running ({', '.join(sorted(names))}). "
                "It may be incomplete, and its outcome is unknown.",
                file=sys.stderr,
            )


def _reset_after_fork() -> None:
    global _registry_lock
    _registry_lock = threading.Lock()
    _abandoned_writes.clear()


_register_exit_handler(os.getpid())
if hasattr(os, "register_at_fork"):  # A child process has none of its parent's threads.
    os.register_at_fork(after_in_child=_reset_after_fork)
