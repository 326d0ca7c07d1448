"""The `Runner` protocol, and the runner that executes runs in the server's own process."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, runtime_checkable

from loopwright.agent import Agent
from loopwright.arguments import Input, build_start_request
from loopwright.context import Context
from loopwright.errors import Error, StoreError
from loopwright.events import Event, PartialOutputEvent, ProgressEvent
from loopwright.extension import Extension, Order, ProceedRun
from loopwright.journal.decisions import Approvals, Denials
from loopwright.journal.entries import Decision
from loopwright.journal.names import TENANT_MARKER
from loopwright.messages import Prompt
from loopwright.result import Halted, Result
from loopwright.secret_patterns import format_traceback
from loopwright.server.agui_tools import FrontEndTools
from loopwright.server.errors import RequestError, logger
from loopwright.store import leases
from loopwright.store.sessions import EvictionQueue
from loopwright.store.writer import JournalWriter, on_writer_open

type RunFunction = Callable[[], Awaitable[object]]

GENERATED_SESSION_ID = re.compile(rf"({TENANT_MARKER}[^/]+/)?ses_[0-9a-f]{{20,24}}")
"""The id of a session that the server named."""


@runtime_checkable
class Runner(Protocol):
    """Executes runs for the server, which reads their events and results from the store.

    Each method returns as soon as the request is accepted, or raises `SessionBusy`,
    `UnknownSession`, `NotPending` or `ConfigError`. A submitted run must write a `Started` entry
    with its key. Every accepted run must write an `Ended` entry, because subscribers wait for it.
    """

    async def submit(
        self, prompt: Input, *, session: str, user: str | None, key: str | None
    ) -> object:
        """Start a run of `prompt` for `user`, unless `session` already has a run with `key`.

        The server also passes `keep_pending=True` if the session's pending calls must stay open.
        It passes any `decisions` that must be recorded together with the prompt.
        """

    async def resume(
        self,
        session: str,
        *,
        approve: Approvals,
        deny: Denials,
        results: Mapping[str, Any] | None,
        by: str | None,
        user: str | None,
    ) -> object:
        """Record `approve`, `deny` and `results` as made by `by`, and resume `user`'s `session`."""

    async def cancel(self, session: str, *, by: str | None) -> object:
        """Cancel the run of `session` on behalf of `by`, or its pending calls if it is paused."""


@dataclass(eq=False)
class PartialReply:
    """The `text` and `thinking` deltas of one model attempt, and its latest partial `output`."""

    text: list[str] = field(default_factory=list)
    thinking: list[str] = field(default_factory=list)
    output: PartialOutputEvent | None = None


class LiveRunState:
    """The state of a local run that is not in the journal, shared by all of its subscribers.

    It stores the current reply and no queue, so a slow subscriber causes no backpressure.

    Attributes:
        writer: The run's writer, once it has leased the session.
        commit_count: The number of times that new entries of the run have become readable.
    """

    def __init__(self) -> None:
        self.writer: JournalWriter | None = None
        self.partial_reply: PartialReply | None = None
        self.progress: dict[str, ProgressEvent] = {}
        self.commit_count = 0
        self.finished_event = asyncio.Event()
        self._change_event: asyncio.Event | None = None

    @property
    def change_event(self) -> asyncio.Event:
        """An event that is set at the next state change."""
        self._change_event = self._change_event or asyncio.Event()
        return self._change_event

    def notify_subscribers(self) -> None:
        change_event, self._change_event = self._change_event, None
        if change_event:
            change_event.set()

    def handle_event(self, event: Event) -> None:
        if event.type == "text" or event.type == "thinking":
            reply = self.partial_reply = self.partial_reply or PartialReply()
            (reply.text if event.type == "text" else reply.thinking).append(event.text)
        elif event.type == "partial_output":
            self.partial_reply = self.partial_reply or PartialReply()
            self.partial_reply.output = event
        elif event.type == "progress":
            self.progress[event.call] = event
        elif event.type in ("step", "retry"):
            self.partial_reply = None
        elif event.type == "tool_result":
            self.progress.pop(event.result.call, None)
        else:
            return
        self.notify_subscribers()

    def attach_writer(self, writer: JournalWriter) -> None:
        if self.writer is None:  # Later writers belong to sub-agents and tools.
            self.writer, writer.on_commit = writer, self._count_commit

    def _count_commit(self) -> None:
        self.commit_count += 1
        self.notify_subscribers()


class ActiveRuns(Extension):
    """Up to `max_runs` runs, as tasks that outlive requests. Hooks update `states`.

    An in-memory store keeps the latest `max_unnamed_sessions`.
    """

    order = Order.INTERFACE

    def __init__(self, max_runs: int, max_unnamed_sessions: int) -> None:
        self.states: dict[str, LiveRunState] = {}
        self._max_runs = max_runs
        self._evictions = EvictionQueue(max_unnamed_sessions, GENERATED_SESSION_ID)
        self._tasks: set[asyncio.Task[Exception | None]] = set()

    def extend_agent(self, agent: Agent[Any], extensions: Sequence[Extension] = ()) -> Agent[Any]:
        """Return a copy of `agent` that reports to this object, and also has `extensions`."""
        if not any(isinstance(extension, FrontEndTools) for extension in extensions):
            extensions = [*extensions, FrontEndTools()]
        return agent.replace(extensions=[self, *agent.extensions, *extensions])

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        if (live_run := self.states.get(ctx.session)) and live_run.writer:
            live_run.writer.schedule_save()  # The response must not wait for a slow extension.
        return await proceed(prompt)

    def watch(self, ctx: Context[Any], event: Event) -> None:
        if live_run := self.states.get(ctx.session):
            live_run.handle_event(event)

    async def start_run(self, session: str, run: RunFunction) -> None:
        """Start `run` on `session` and wait for its first stored entry, or raise its error."""
        if session in self.states:
            raise leases.build_session_busy_error(session)
        if len(self.states) >= self._max_runs:
            message = f"The server is at its limit of max_runs={self._max_runs}. Retry later."
            raise RequestError(429, "too_many_runs", message)
        live_run = self.states[session] = LiveRunState()
        task = asyncio.create_task(self._execute_run(session, live_run, run))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        while not (live_run.commit_count or live_run.finished_event.is_set()):
            await live_run.change_event.wait()
        error = task.result() if task.done() and not task.cancelled() else None
        if error and (not live_run.commit_count or isinstance(error, StoreError)):
            raise error  # Subscribers read only the journal, which lacks this error.

    async def _execute_run(
        self, session: str, live_run: LiveRunState, run: RunFunction
    ) -> Exception | None:
        on_writer_open.set(live_run.attach_writer)
        try:
            try:
                await run()
            finally:
                del self.states[session]
                if live_run.writer and live_run.commit_count:
                    await self._evictions.add_session(live_run.writer, None)
        except Halted as halt:  # The journal has the reason, unless the session never opened.
            return None if live_run.writer else halt
        except Exception as error:
            if live_run.commit_count and not isinstance(error, Error):
                logger.error("The run of session %r failed\n%s", session, format_traceback(error))
            return error
        finally:
            live_run.finished_event.set()
            live_run.notify_subscribers()
        return None

    async def drain_runs(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the runs, then cancel the rest. They can be resumed."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        if cancelled_tasks := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(cancelled_tasks)


@dataclass(frozen=True)
class LocalRunner:
    """The in-process `Runner` for one request. It adds `agent`'s runs with `deps` to `runs`."""

    runs: ActiveRuns
    agent: Agent[Any]
    deps: Any = None

    async def submit(
        self, prompt: Input, *, decisions: Sequence[Decision] = (), **options: Any
    ) -> None:
        session, options = options["session"], options | {"deps": self.deps}
        run: RunFunction = partial(self.agent.run, prompt, **options)
        if decisions:  # The agent's guards check them before they are stored.
            request = build_start_request(prompt, options)._replace(decisions=decisions)
            run = partial(self.agent._execute_request, request, session, options)
        await self.runs.start_run(session, run)

    async def resume(self, session: str, **options: Any) -> None:
        run = partial(self.agent.resume, session, deps=self.deps, **options)
        await self.runs.start_run(session, run)

    async def cancel(self, session: str, *, by: str | None) -> None:
        await self.agent.store.cancel(session, by=by)
