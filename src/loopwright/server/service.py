"""The state that all requests to one server share: its agents, runners and limits."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from starlette.requests import Request

from loopwright.agent import Agent
from loopwright.errors import ConfigError, Error, check_type
from loopwright.extension import Extension
from loopwright.history.account_outline import OutlineCache
from loopwright.server.errors import RequestError
from loopwright.server.runner import ActiveRuns, LocalRunner, Runner
from loopwright.store import Store
from loopwright.store.sessions import PendingCallCache
from loopwright.threads import call

type AgentFactory = Callable[[Request], Agent[Any] | Awaitable[Agent[Any]]]
type DepsFactory = Callable[[Request], Any]
type FleetSource = Runner | Callable[[], Awaitable[Runner]]


@dataclass(eq=False)
class Service:
    """One server of `agent` or `agent_factory`, with `app`'s options. Shared state is in `store`.

    If `store` is None, it becomes the store of the first agent from `agent_factory`.
    """

    store: Store | None
    agent: Agent[Any] | None
    agent_factory: AgentFactory | None
    deps_factory: DepsFactory | None
    fleet: FleetSource | None
    max_runs: int
    max_subscribers: int
    max_unnamed_sessions: int
    heartbeat_interval: float
    send_timeout: float

    def __post_init__(self) -> None:
        self._replaces_store = self.store is not None
        self.has_fleet = self.fleet is not None
        self.subscriber_count = 0
        self.pending_call_cache = PendingCallCache()
        self.outline_cache = OutlineCache()
        self.is_draining = self.is_closed = False
        self._connect_lock = asyncio.Lock()
        self.active_runs = ActiveRuns(self.max_runs, self.max_unnamed_sessions)
        self._extended_agent = self.agent and self.active_runs.extend_agent(self.agent)

    async def create_agent(self, factory: AgentFactory, request: Request) -> Agent[Any]:
        """Return the agent that `factory` selects for `request`, with this server's store."""
        agent = await call_hook("agent", factory, request)
        if not isinstance(agent, Agent):
            raise Error(f"The agent function must return an Agent, got {type(agent).__name__}.")
        self.store = self.store or agent.store
        if agent.store is self.store:
            return agent
        if not self._replaces_store:
            raise Error(
                "The agent function returned agents with different stores. Give them one store, "
                "or pass app(get_agent, store=...)."
            )
        return agent.replace(store=self.store)

    def create_runner(
        self, agent: Agent[Any], extensions: Sequence[Extension], deps: Any
    ) -> LocalRunner:
        """Return a runner of `agent` with `extensions` and `deps`, in this process."""
        cached_agent = self._extended_agent if not extensions else None
        extended_agent = cached_agent or self.active_runs.extend_agent(agent, extensions)
        return LocalRunner(self.active_runs, extended_agent, deps)

    async def connect_fleet(self) -> Runner:
        async with self._connect_lock:
            runner: Any = await call(self.fleet) if callable(self.fleet) else self.fleet
            check_type("The result of fleet", runner, Runner, "a Fleet")
            self.fleet = runner
        return cast(Runner, runner)

    def check_capacity(self) -> None:
        """Raise a 429 at `max_subscribers`. Call it before a run starts, never after."""
        if self.subscriber_count >= (limit := self.max_subscribers):
            message = f"The server is at its limit of max_subscribers={limit}. Retry later."
            raise RequestError(429, "too_many_readers", message)

    def check_not_draining(self) -> None:
        if self.is_draining:
            raise RequestError(503, "shutting_down", "This server is shutting down. Retry later.")

    async def shut_down(self, timeout: float) -> None:
        self.is_draining = True
        await self.active_runs.drain_runs(timeout)
        self.is_closed = True


async def call_hook(name: str, hook: Callable[[Request], Any], request: Request) -> Any:
    """Return the result of the application's `hook` for `request`. Errors report its `name`."""
    try:
        return await call(hook, request)
    except ConfigError as error:  # It describes the application, and not the request.
        raise Error(f"The {name} function failed: {error}") from error
