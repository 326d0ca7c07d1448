"""`Run`: the fixed dependencies of one run of the loop."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from loopwright.budget import Budget
from loopwright.budget.meter import Account, Meter
from loopwright.config import AgentConfig
from loopwright.content import Content
from loopwright.context import Context, Program
from loopwright.events import Event, RetryEvent, TaintEvent
from loopwright.extension import Extension
from loopwright.journal import State
from loopwright.journal.entries import Private, Tainted, Write, now
from loopwright.messages import Call, Message, Prompt, Reply, clean
from loopwright.models import Model, Request
from loopwright.result import NO_OUTPUT, Halted, Result
from loopwright.runtime.event_stream import EventQueue
from loopwright.runtime.executor import ToolOutput
from loopwright.runtime.middleware import Middleware, RequestConfig
from loopwright.runtime.outcome import build_result, find_final_call
from loopwright.runtime.scheduler import Scheduler, ToolLock
from loopwright.secret_patterns import format_traceback
from loopwright.store import Store
from loopwright.store.writer import JournalWriter
from loopwright.tools import Tool
from loopwright.tools.result_limits import compute_max_result_chars

log = logging.getLogger("loopwright")


class Executors(NamedTuple):
    """A run's external effects: `send_request`, `invoke_tool`, `run_child` and others.

    Replay replaces the first two, and clears `is_live`.
    """

    send_request: Callable[[Run, Sequence[Model], str | None, Request], Awaitable[Reply]]
    invoke_tool: Callable[
        [Tool, Context[Any], dict[str, Any], ToolLock | None], Awaitable[ToolOutput]
    ]
    run_child: Callable[[Run, Call | None, AgentConfig[Any], str], Awaitable[Any]]
    run_program: Callable[[Run, Call | None, str, Program], Awaitable[Content]]
    delegate: Callable[[Run, AgentConfig[Any], Prompt | None], Awaitable[Result[Any]]]
    is_live: bool = True  # False in a replay, which calls no approver and takes no locks.
    is_trial: bool = False  # True in an evaluation, whose `invoke_tool` stubs writes.


class RunLocals:
    """The in-process state of a run. No guarantee depends on it.

    Attributes:
        output_limit_error: The budget limit that lowered the latest reply's `max_tokens`.
        journaled_request: The current step's request as the journal implies it, before any hook.
        earlier_message_ids: The inbox messages that were sent before the run's prompt.
        history: The messages to import before that prompt.
    """

    is_suspending = False
    invalid_output_count = 0
    output_limit_error: Halted | None = None
    journaled_request: Request | None = None
    earlier_message_ids: frozenset[int] = frozenset()
    history: tuple[Message, ...] = ()

    def __init__(self) -> None:
        self.event_loop = asyncio.get_running_loop()
        self.thread_id = threading.get_ident()
        self.start_time = self.event_loop.time()
        self.scheduler = Scheduler()
        self.scratch: dict[Any, Any] = {}
        self.request_cache: dict[Any, Any] = {}
        self.approver_call_counts: dict[str, int] = {}


class Run(Struct, frozen=True):
    """One agent's `middleware` and `request_config`, applied to the `state` of one session.

    A handoff builds another `Run` with the same `store`, `writer` and `locals`. `executors`
    performs the calls, `meter` charges them, tools receive `deps`, and `events` queues the events.

    Attributes:
        scopes: Each budget that applies and the account that it limits, this session's first.
        deadline: The event loop time at which `budget.seconds` is reached.
        parent: The run whose call `parent_call_id` started this sub-agent or program.
        is_program: Whether a program makes its calls, for the agent of `parent`.
    """

    middleware: Middleware
    request_config: RequestConfig
    store: Store
    writer: JournalWriter
    state: State
    budget: Budget
    scopes: tuple[tuple[Account, Budget], ...]
    meter: Meter
    deadline: float | None
    deps: Any
    events: EventQueue | None
    executors: Executors
    locals: RunLocals
    parent: Run | None = None
    parent_call_id: str = ""
    is_program: bool = False

    @property
    def config(self) -> AgentConfig[Any]:
        return self.middleware.config

    @property
    def account(self) -> Account:
        return self.scopes[0][0]

    @property
    def extensions(self) -> tuple[Extension, ...]:
        return self.middleware.extensions

    @property
    def scratch(self) -> dict[Any, Any]:
        return self.locals.scratch

    @property
    def depth(self) -> int:
        return self.parent.depth + (not self.is_program) if self.parent else 0

    @property
    def conversation(self) -> Run:
        """The run that has the model's messages, which is not this one for a program."""
        return self.parent if self.parent and self.is_program else self

    @property
    def root(self) -> Run:
        return self.parent.root if self.parent else self

    @property
    def lineage(self) -> list[Run]:
        """This run, followed by its ancestors up to the root."""
        return [self, *self.parent.lineage] if self.parent else [self]

    @property
    def remaining_seconds(self) -> float | None:
        return None if self.deadline is None else self.deadline - self.locals.event_loop.time()

    @property
    def has_listeners(self) -> bool:
        return self.events is not None or bool(self.middleware.watch)

    @property
    def is_cancelled(self) -> bool:
        return self.writer.is_cancelled or (self.parent is not None and self.parent.is_cancelled)

    @property
    def is_suspending(self) -> bool:
        return self.locals.is_suspending or (self.parent is not None and self.parent.is_suspending)

    @property
    def unknown_writes(self) -> Mapping[str, Write]:
        """The unknown writes of this session, its ancestors and all their descendants."""
        own_writes = self.state.unknown_writes
        return {**self.parent.unknown_writes, **own_writes} if self.parent else own_writes

    @property
    def max_result_chars(self) -> int:
        windows = [model.context_window or 10**9 for model in self.config.models]
        return compute_max_result_chars(self.middleware.context_window or min(windows))

    @property
    def has_final_reply(self) -> bool:
        """Whether the latest reply is meant as the answer, valid or not."""
        reply = self.state.reply
        if reply is None:
            return False
        if reply.stop in ("refusal", "unknown"):
            return True
        if self.state.results:
            return self.config.output is not None and find_final_call(self.state) is not None
        return reply.stop != "pause"

    def build_result(self, output: Any = NO_OUTPUT) -> Result[Any]:
        return build_result(self.state, self.account.models, output)

    def request_retry(self, text: str, source: str) -> None:
        """Reject the model's latest reply with a prompt of `text` from `source`."""
        log.info("Session %s rejected a reply (%s)", self.state.session, source)
        self.emit(RetryEvent(text))
        self.writer.add(Prompt(clean(text), source=source, at=now()))

    def emit(self, event: Event) -> None:
        if self.events:
            self.events.put(event)
        self.notify_watchers(event)

    def notify_watchers(self, event: Event) -> None:
        for watch in self.middleware.watch:
            try:
                watch(Context(self), event)
            except Exception as error:
                log.error("The watch hook of an extension raised\n%s", format_traceback(error))

    def add_taint(self, source: str) -> None:
        if source not in self.state.taint:
            self.writer.add(Tainted(source, now()))
            self.emit(TaintEvent(source))

    def add_private_source(self, source: str) -> None:
        if source not in self.state.private_sources:
            self.writer.add(Private(source, now()))

    def inherit_sources(self, state: State) -> None:
        """Add the sources of untrusted text and of private data that `state` has."""
        for source in state.taint:
            self.add_taint(source)
        for source in state.private_sources:
            self.add_private_source(source)

    def request_suspension(self) -> None:
        self.locals.is_suspending = True

    def call_on_loop[T](self, function: Callable[[T], object], value: T) -> None:
        """Call `function(value)` on the run's thread, before the calling tool's result arrives."""
        if not self.writer.is_open:  # A tool that timed out may outlive the run.
            return
        if threading.get_ident() == self.locals.thread_id:
            function(value)
        else:
            self.locals.event_loop.call_soon_threadsafe(self.call_on_loop, function, value)

    async def ask_model(self, request: Request, model: Model | None, purpose: str) -> Reply:
        models = [model] if model else self.config.models
        reply = await self.executors.send_request(self.conversation, models, purpose, request)
        for source in reply.untrusted:
            self.add_taint(source)
        return reply

    async def run_child(self, call: Call | None, agent: AgentConfig[Any], task: str) -> Any:
        return await self.executors.run_child(self, call, agent, task)

    async def run_program(self, call: Call | None, source: str, execute: Program) -> Content:
        return await self.executors.run_program(self, call, source, execute)

    async def delegate(self, agent: AgentConfig[Any], prompt: Prompt | None) -> Result[Any]:
        return await self.executors.delegate(self, agent, prompt)
