"""Resolve command-line arguments to a session, its store and its agent."""

import contextlib
import functools
import os
import re
import shlex
import subprocess
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass, field
from typing import Any

import click

from loopwright.agent import Agent
from loopwright.cli.agent_options import (
    AgentOptions,
    build_agent,
    declare_agent_options,
    pop_agent_options,
)
from loopwright.cli.loader import load_agent, resolve_reference
from loopwright.cli.options import NO_LIMIT, select_store, store_option
from loopwright.cli.saved_options import StoreKind, load_options
from loopwright.cli.signals import wrap_async
from loopwright.errors import ConfigError, NotPending, UnknownSession
from loopwright.journal import State
from loopwright.store import Store
from loopwright.tools.toolbox import legal_name


@dataclass(frozen=True)
class StoreLocation:
    """A `store`, its `kind`, and the `flags` that select it in a later command."""

    store: Store
    kind: StoreKind
    flags: tuple[str, ...] = ()

    def format_command(self, *arguments: str) -> str:
        """Return a shell command that runs `loopwright` with `arguments` on this store."""
        argv = ["loopwright", *arguments, *self.flags]
        return subprocess.list2cmdline(argv) if os.name == "nt" else shlex.join(argv)


@dataclass(frozen=True)
class Session:
    """The session `id` at `location`, and the `options` of this command.

    `state` is None for a new session. `saved_options` is None if this OS user never ran it.
    """

    id: str
    location: StoreLocation
    options: AgentOptions
    state: State | None = None
    saved_options: AgentOptions | None = None

    @property
    def is_agent_known(self) -> bool:
        if self.saved_options or self.state is None or self.options.specifies_tools:
            return True
        return bool(self.options.models) and not self.state.open_calls

    def build_agent(self, *, needs_credentials: bool = True) -> tuple[Agent[Any], AgentOptions]:
        """Return the agent, on this session's store, and its resolved options.

        Unless `needs_credentials` is true, saved options may have masked credentials.
        """
        if not self.is_agent_known:
            raise ConfigError(
                f"Session {self.id!r} has no saved options, so its agent is unknown. "
                "Pass --agent FILE.py:NAME, or --model and --tools."
            )
        options = self.options.merge_saved(self.saved_options)
        if needs_credentials:
            options.check_credentials()
        agent, options = build_agent(options)
        if self.state and not (self.saved_options and self.saved_options.agent == options.agent):
            _check_pending_tools(agent, self.state)
        return agent.replace(store=self.location.store), options


def _check_pending_tools(agent: Agent[Any], state: State) -> None:
    """Raise ConfigError, before using an approval, if `agent` lacks a pending tool of `state`."""
    calls = [record.pending for record in state.open_calls if record.pending]
    tool_names = {legal_name(tool.name) for tool in agent.tools}
    missing_tools = {call.tool for call in calls} - tool_names
    if missing_tools and not agent.extensions:  # An extension can provide any tool.
        raise ConfigError(
            f"Session {state.session!r} has a pending call to {min(missing_tools)!r}, "
            "but this agent has no such tool."
        )


@dataclass(frozen=True)
class Resolver:
    """Finds stores and sessions, given a command's `store_url` and its agent `options`."""

    store_url: str | None
    options: AgentOptions = field(default_factory=AgentOptions)

    def replace_agent(self, reference: str | None) -> Resolver:
        """Return this resolver with the agent `reference`, if there is one."""
        if not reference:
            return self
        if self.options.agent:
            raise click.UsageError("The agent was passed both as an argument and with --agent.")
        return replace(self, options=replace(self.options, agent=resolve_reference(reference)))

    def locate_store(self, key: str | None = None) -> StoreLocation:
        """Return the selected store. It defaults to that of the agent saved for the id `key`."""
        url, options = self.store_url, self.options
        records = [] if key is None else load_options(key)
        if not url:
            record = next((record for record in records if record.store_kind != "named"), None)
            if record and record.store_kind == "agent":
                options = options.merge_saved(record.options)
            options.restore_directory()
            agent = load_agent(options.agent) if options.agent else None
            store = select_store(None, agent)
            return StoreLocation(store, "agent" if agent and store is agent.store else "usual")
        if url == os.environ.get("LOOPWRIGHT_STORE"):
            return StoreLocation(select_store(url), "named")
        if "://" not in url:
            url = os.path.abspath(os.path.expanduser(url))
        masked_url = re.sub(r"(://[^:/@]*:).*(?=@)|(password=)[^&]*", r"\1\2PASSWORD", url)
        return StoreLocation(select_store(url), "named", ("--store", masked_url))

    async def find_session(self, session_id: str | None) -> Session:
        """Return the session `session_id`, or for None this OS user's latest with this agent."""
        if session_id == "":  # An unset shell variable must not select the latest session.
            raise ConfigError("The session id must not be empty, got ''.")
        if session_id is not None:
            return await self.load_session(self.locate_store(session_id), session_id)
        for record in load_options(None):
            is_reachable = self.store_url or record.store_kind != "named"
            if is_reachable and self.options.agent in (None, record.options.agent):
                with contextlib.suppress(UnknownSession):
                    session = await self.find_session(record.session)
                    if session.saved_options:
                        return session
        raise UnknownSession("There is no previous session. Start one with: loopwright run")

    async def find_or_create_session(
        self, session_id: str | None, continue_latest: bool = False
    ) -> Session:
        if continue_latest and session_id is not None:
            raise ConfigError("--continue and --session are mutually exclusive.")
        if continue_latest:
            return await self.find_session(None)
        if session_id is not None:
            with contextlib.suppress(UnknownSession):
                return await self.find_session(session_id)
        session_id = session_id or f"run_{os.urandom(8).hex()}"
        return Session(session_id, self.locate_store(), self.options)

    async def find_pending_session(self, pending_ids: tuple[str, ...]) -> Session:
        """Return the session in which every call of `pending_ids` is pending."""
        location = self.locate_store(pending_ids[0])
        sessions = {call.id: call.session for call in await location.store.pending(limit=NO_LIMIT)}
        if missing_ids := [id for id in pending_ids if id not in sessions]:
            raise NotPending(
                f"{missing_ids[0]} is not pending: it was decided or cancelled, "
                f"its session is running, or it is in another store. "
                f"See: {location.format_command('pending')}"
            )
        session_id, *other_ids = {sessions[id] for id in pending_ids}
        if other_ids:
            raise ConfigError(
                f"The calls are in different sessions: {sorted([session_id, *other_ids])}. "
                "Use one command per session."
            )
        return await self.load_session(location, session_id)

    async def load_session(self, location: StoreLocation, session_id: str) -> Session:
        state = await location.store.load_recent_state(session_id)
        records = load_options(session_id)
        matches = (record.options for record in records if record.created == state.created)
        return Session(session_id, location, self.options, state, next(matches, None))


def add_store_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--store` and `--agent` to the async `command`, which receives them as `resolver`."""

    @store_option
    @click.option("--agent", metavar="FILE.py:NAME", help="Use this agent's store.")
    @functools.wraps(command)
    def collect_options(store: str | None, agent: str | None, **kwargs: Any) -> Any:
        return command(resolver=Resolver(store).replace_agent(agent), **kwargs)

    return wrap_async(collect_options)


def add_agent_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Like `add_store_options`, but give `command` all the options that define an agent."""

    @declare_agent_options
    @store_option
    @functools.wraps(command)
    def collect_options(store: str | None, **kwargs: Any) -> Any:
        resolver = Resolver(store, pop_agent_options(kwargs))
        return command(resolver=resolver, **kwargs)

    return wrap_async(collect_options)
