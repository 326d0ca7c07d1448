"""A context for calling one tool directly, with no model and no loop."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loopwright.agent import LIVE_EXECUTORS, Agent
from loopwright.background import block_on
from loopwright.config import AgentConfig
from loopwright.content import Content
from loopwright.context import Context, Program
from loopwright.errors import ConfigError, check_type
from loopwright.events import Event, TaintEvent
from loopwright.journal.entries import Private, Tainted, generate_id, now
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Call, Prompt, Reply
from loopwright.models import Model, Request, call_models
from loopwright.result import Result
from loopwright.runtime.middleware import get_middleware
from loopwright.runtime.runner import run_agent
from loopwright.store import Store
from loopwright.store.writer import JournalWriter
from loopwright.testing.scripted_model import ScriptedModel
from loopwright.tools.result_limits import compute_max_result_chars


@dataclass
class _StandaloneRun:
    """A `RunHandle` whose entries change the state of `writer` at once, and are never saved."""

    config: AgentConfig[Any]
    store: Store
    writer: JournalWriter
    deps: Any
    depth: int = 0
    parent: None = None
    scratch: dict[Any, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    is_suspended: bool = False
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def extensions(self) -> tuple[Any, ...]:
        return get_middleware(self.config).extensions

    @property
    def conversation(self) -> _StandaloneRun:
        return self

    @property
    def root(self) -> _StandaloneRun:
        return self

    @property
    def max_result_chars(self) -> int:
        windows = [model.context_window or 10**9 for model in self.config.models]
        return compute_max_result_chars(min(windows))

    def call_on_loop[T](self, function: Callable[[T], object], value: T) -> None:
        with self.lock:
            function(value)

    def emit(self, event: Event) -> None:
        self.events.append(event)

    def add_taint(self, source: str) -> None:
        if source not in self.writer.state.taint:
            self.writer.add(Tainted(source, now()))
            self.emit(TaintEvent(source))

    def add_private_source(self, source: str) -> None:
        self.writer.add(Private(source, now()))

    def request_suspension(self) -> None:
        self.is_suspended = True

    async def ask_model(self, request: Request, model: Model | None, purpose: str) -> Reply:
        return await call_models([model] if model else self.config.models, request)

    async def run_child(self, call: Call | None, agent: AgentConfig[Any], task: str) -> Any:
        child, request = agent.replace(store=self.store), RunRequest(Prompt(task))
        result = await run_agent(
            child, request, None, LIVE_EXECUTORS, user=self.writer.user, deps=self.deps
        )
        child_state = await self.store.state(result.session)
        for source in child_state.taint:
            self.add_taint(source)
        for source in child_state.private_sources:
            self.add_private_source(source)
        return result.output

    async def run_program(self, call: Call | None, source: str, execute: Program) -> Content:
        raise ConfigError("ctx.run_program needs a real run. Run the agent with a ScriptedModel.")

    async def delegate(self, agent: AgentConfig[Any], prompt: Prompt | None) -> Result[Any]:
        raise ConfigError("ctx.delegate needs a real run. Run the agent with a ScriptedModel.")


class RecordingContext[Deps = Any](Context[Deps]):
    """The context that `build_context` returns. It also shows what the tool did with it."""

    __slots__ = ()
    _run: _StandaloneRun

    @property
    def events(self) -> list[Event]:
        """The events that were emitted, oldest first."""
        return self._run.events

    @property
    def is_suspended(self) -> bool:
        """Whether `suspend` was called."""
        return self._run.is_suspended


def build_context[Deps = Any](
    *, deps: Deps | None = None, user: str | None = None, agent: Agent[Any] | None = None
) -> RecordingContext[Deps]:
    """Return the context of one tool call in a new session, in a new memory store.

    `ctx.events`, `ctx.notes(name)`, `ctx.state.taint` and `ctx.is_suspended` show what the tool
    did.

    Args:
        deps: The value of `ctx.deps`.
        user: The value of `ctx.user`.
        agent: The value of `ctx.agent`, whose model answers `ctx.ask`.
    """
    check_type("agent", agent, Agent | None, "an Agent or None")
    config, store = agent or Agent(ScriptedModel()), Store()

    async def create_session() -> JournalWriter:
        writer = await store.open_writer(generate_id("test"), user=user)
        writer.add(RunRequest().build_started(config.name, "start"))
        await writer.close()
        return writer

    run = _StandaloneRun(config, store, block_on(create_session()), deps)
    return RecordingContext(run, Call(generate_id("call"), "tool", {}))
