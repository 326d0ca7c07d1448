"""A sub-agent inside a tool call. Its session id derives from the call, so a rerun resumes it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from heapq import heappop, heappush
from typing import Any

from msgspec.structs import replace

from loopwright.budget.meter import BudgetExceeded
from loopwright.config import AgentConfig
from loopwright.errors import InternalToolError, SessionBusy, ToolError
from loopwright.events import ChildEvent, Event
from loopwright.journal import State
from loopwright.journal.entries import Decision, encode, now
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Call, Pending, Prompt, Reply, clean
from loopwright.models.errors import ModelError
from loopwright.result import Halted, Result
from loopwright.runtime.approval import add_pending_call
from loopwright.runtime.decision_guards import guard_decision
from loopwright.runtime.event_stream import EventQueue
from loopwright.runtime.run import Run
from loopwright.runtime.runner import build_run, run_session
from loopwright.runtime.scheduler import AbortRun, CallDeferred, ToolExecution
from loopwright.store.writer import JournalWriter
from loopwright.threads import in_thread

_LEASE_POLL_COUNT = 40
_MAX_SIMULTANEOUS_STARTS = 16

MAX_DEPTH = 16
"""The limit for tools that call `ctx.run_child` themselves. `as_tool` has a lower one."""


class ChildEventQueue(EventQueue):
    """Forwards `agent`'s events in `session` to `parent`, under `call_id`, with backpressure."""

    def __init__(self, parent: Run, agent: str, session: str, call_id: str) -> None:
        super().__init__()
        self.parent, self.wrap_event = parent, partial(ChildEvent, agent, session, call_id)
        self.buffer = parent.events.buffer if parent.events else self.buffer

    def put(self, event: Event) -> None:
        if not (self.parent.middleware.screens_content and _has_content(event)):
            self.parent.emit(self.wrap_event(event))

    async def wait_until_drained(self) -> None:
        if self.parent.events:
            await self.parent.events.wait_until_drained()


def _has_content(event: Event) -> bool:
    if event.type == "child":
        return _has_content(event.event)
    return event.type not in ("pending", "taint")


class _ChildSessionPool:
    """One call's sub-agent sessions, from `first_session`. The ids depend only on start order.

    Attributes:
        sessions: Their ids.
        failed_sessions: Those that are running, or whose latest run ended without an answer.
        answers: Their text outputs.
    """

    def __init__(self, first_session: str) -> None:
        self.sessions: list[str] = []
        self.failed_sessions: set[str] = set()
        self.answers: set[str] = set()
        self._first_session = first_session
        self._idle_indexes: dict[tuple[str, str], list[int]] = {}  # A heap for each agent and task.
        self._active_sessions: dict[str, tuple[list[int], int]] = {}  # Its heap and its index.
        self._is_idle = asyncio.Event()
        self._start_semaphore = asyncio.Semaphore(_MAX_SIMULTANEOUS_STARTS)

    def acquire_session(self, agent: str, task: str) -> str:
        """Return a session id. A retry of the same `agent` and `task` reuses an idle one."""
        idle_indexes = self._idle_indexes.setdefault((agent, task), [])
        index = heappop(idle_indexes) if idle_indexes else len(self.sessions)
        if index == len(self.sessions):
            suffix = f"-{index + 1}" if index else ""
            self.sessions.append(self._first_session + suffix)
        session = self.sessions[index]
        self._active_sessions[session] = idle_indexes, index
        self._is_idle.clear()
        return session

    def release_session(self, session: str) -> None:
        heappush(*self._active_sessions.pop(session))
        if not self._active_sessions:
            self._is_idle.set()

    async def lease_session(self, parent: Run, session: str) -> JournalWriter:
        """Open `session` for `parent`. A large `gather` starts only as fast as the store allows."""
        async with self._start_semaphore:
            if len(self._active_sessions) > _MAX_SIMULTANEOUS_STARTS:
                await asyncio.sleep(0)  # A memory store never suspends.
            return await _lease_child_session(parent, session)

    async def wait_until_idle(self) -> None:
        await asyncio.sleep(0)  # Let the other tasks of a `gather` start.
        await self._is_idle.wait()


async def run_child(parent: Run, call: Call | None, config: AgentConfig[Any], task: str) -> Any:
    """Run the agent `config` on `task` inside `call` of `parent`, and return its output."""
    scheduler = parent.locals.scheduler
    execution = scheduler.find_execution(call)
    if execution is None or not task.strip():
        raise ToolError("A sub-agent requires an active tool call and a non-empty task.")
    if parent.depth >= MAX_DEPTH:
        raise ToolError(f"Sub-agents may nest only {MAX_DEPTH} deep. Do this yourself.")
    await scheduler.wait_until_reply_stored()
    call_id = execution.call.id
    pool = execution.child_pool or _ChildSessionPool(parent.state.get_child_session(call_id))
    execution.child_pool, session = pool, pool.acquire_session(config.name, task)
    execution.child_sessions = pool.sessions
    try:
        try:
            pool.failed_sessions.add(session)
            result = await _run_child_session(parent, execution, session, config, task)
            pool.failed_sessions.remove(session)
        except ToolError:
            raise
        except Exception as error:  # The call stays open, so resuming the parent resumes the child.
            execution.child_signal = AbortRun(error)
            raise execution.child_signal from None
        finally:
            pool.release_session(session)
        if result.done:
            if isinstance(result.output, str):
                pool.answers.add(result.output)
            return result.output
        for pending in result.pending:
            pending = replace(pending, session=parent.state.session, call=call_id)
            add_pending_call(parent, replace(pending, agent=pending.agent or config.name))
        execution.child_signal = execution.child_signal or CallDeferred()
        raise execution.child_signal
    except AbortRun, CallDeferred, ToolError:
        await pool.wait_until_idle()  # Otherwise `gather` would leave the other children running.
        raise


@asynccontextmanager
async def open_child_writer(
    parent: Run, execution: ToolExecution, session: str
) -> AsyncIterator[JournalWriter]:
    """Lease `session` for `execution` of `parent`, to which its taint and private data pass."""
    await parent.writer.save()  # After a crash, the call that names this session must exist.
    pool = execution.child_pool
    writer = await (pool.lease_session if pool else _lease_child_session)(parent, session)
    state = writer.state
    try:
        resolutions = parent.state.resolutions  # Those made while this session was paused.
        writer.extend([resolutions[id] for id in state.unknown_writes if id in resolutions])
        yield writer
    finally:
        parent.inherit_sources(state)  # Even an error message can quote what the child read.
        execution.is_tainted |= bool(state.taint)
        await writer.close(timeout=parent.remaining_seconds)


async def _lease_child_session(parent: Run, session: str) -> JournalWriter:
    """Open `session` for `parent`. After a crash, its lease may expire after the parent's did."""
    user, parent_session = parent.writer.user, parent.state.session
    open_writer = partial(parent.store.open_writer, session, user=user, parent=parent_session)
    for _ in range(_LEASE_POLL_COUNT):
        with suppress(SessionBusy):
            return await open_writer()
        await asyncio.sleep(parent.writer.lease.seconds / _LEASE_POLL_COUNT)
    return await open_writer()


def inherit_trust(child: Run, parent: Run) -> None:
    """Give `child` the taint and private data with which `parent` wrote its task."""
    for source in parent.state.taint:
        child.add_taint(source)
    for source in parent.state.reply_private_sources:
        child.add_private_source(source)


async def _run_child_session(
    parent: Run, execution: ToolExecution, session: str, config: AgentConfig[Any], task: str
) -> Result[Any]:
    async with open_child_writer(parent, execution, session) as writer:
        call_id, state = execution.call.id, writer.state
        decisions_by_id = parent.state.calls[call_id].child_decisions
        decisions = [
            await _guard_in_parent(parent, config.name, pending, decisions_by_id[pending.id])
            for pending in state.pending
            if pending.id in decisions_by_id
        ]
        prompt = None if state.prompted_run else Prompt(clean(task), at=now())
        request = RunRequest(prompt, decisions=decisions)
        events = None
        if parent.has_listeners:
            events = ChildEventQueue(parent, config.name, session, call_id)
        child = build_run(
            config, writer, request, parent.deps, events, parent.executors, parent, call_id
        )
        inherit_trust(child, parent)
        if not (execution.is_public or task in (execution.call.arguments or {}).values()):
            child.add_private_source(execution.call.name)  # The tool can put its data in `task`.
        try:
            result = await run_session(child, request)
        except (Halted, ModelError) as error:
            is_shared_limit = isinstance(error, BudgetExceeded) and error.session != session
            if is_shared_limit or parent.is_cancelled:
                raise
            raise InternalToolError(_describe_failure(state, config.name, error)) from None
        if result.done and state.taint and state.reply:
            links = await find_answer_links(child, state.reply)
            execution.links += links
        return result


async def find_answer_links(child: Run, reply: Reply) -> tuple[str, ...]:
    """Return the URLs in the final `reply` of `child` that its parent may follow as links."""
    answer = " ".join([reply.text, *(encode(call.arguments).decode() for call in reply.calls)])
    if "://" not in answer:
        return ()
    from loopwright.journal.links import find_links

    return await in_thread(find_links, [run.state for run in child.lineage], answer)


async def _guard_in_parent(
    parent: Run, agent: str, pending: Pending, decision: Decision
) -> Decision:
    """Pass the `decision` on the call `pending` of `agent` through the guards of `parent`."""
    decision = await guard_decision(parent, replace(pending, agent=agent), decision)
    # The tool that asked must not take the notice of a block for the answer.
    is_declined = decision.block_reason and pending.continuation
    return replace(decision, is_error=True) if is_declined else decision


def _describe_failure(state: State, agent: str, error: Exception) -> str:
    """Describe `error` of the sub-agent `agent`, and its calls in `state`, for the parent model."""
    text = f"{agent} stopped without an answer. {error}"
    results = state.all_results.values()
    if counts := Counter(result.tool for result in results if result.status in ("ok", "unknown")):
        calls = ", ".join(f"{name} ({count}x)" for name, count in counts.items())
        text += f"\nIt had already called: {calls}. A new task starts afresh, and may repeat these."
    if names := [record.intent.tool for record in state.calls.values() if record.intent]:
        text += f"\nIt was stopped inside {', '.join(names)}."
    return text
