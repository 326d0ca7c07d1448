"""Compares each stored `Setup` with the instructions and tools that an agent loads now."""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from msgspec.structs import replace

from loopwright.agent import LIVE_EXECUTORS
from loopwright.changes.fingerprint import list_agents
from loopwright.config import AgentConfig
from loopwright.context import Context
from loopwright.errors import Error, UnknownSession
from loopwright.extension import with_includes
from loopwright.extensions.handoff import Handoff
from loopwright.journal import State
from loopwright.journal.entries import Entry, Setup
from loopwright.journal.run_request import RunRequest
from loopwright.runtime.run import Run
from loopwright.runtime.runner import build_run
from loopwright.store import Store
from loopwright.threads import in_thread

log = logging.getLogger("loopwright")


async def describe_setup_change(
    agent: AgentConfig[Any], sessions: Iterable[str], deps: Any
) -> str | None:
    """Describe the first `Setup` in `sessions` that `agent`, with `deps`, no longer has, if any.

    It calls the `instructions` and `tools` hooks on an in-memory copy of each session, and of its
    sub-agents' sessions. It sends no model request. A session that does not exist is skipped.
    """
    sub_agents = [item for item in await in_thread(list_agents, agent) if item is not agent]
    checker = _SetupChecker(agent.store, deps, _add_specialists(sub_agents))
    root_agents = _add_specialists([agent])
    for session in sessions:
        if change := await checker.describe_change(session, root_agents, None):
            return change
    return None


def _format_change(session: str, stored: Setup, current: Setup | None) -> str:
    """Describe how `current` differs from the setup `stored` in `session`, without their text."""
    if current is None:
        return f"The instructions or tools of {stored.agent!r} failed to load for {session}."
    if current.instructions == stored.instructions:
        return f"The tools of {stored.agent!r} differ from those in {session}."
    return (
        f"The instructions of {stored.agent!r} differ from those in {session}. If they include "
        "the current time, they differ on every run, so pass a fixed time in deps."
    )


def _add_specialists(agents: Iterable[AgentConfig[Any]]) -> list[AgentConfig[Any]]:
    """Return `agents`, and the specialists to which they can hand off a session."""
    configs = []
    for agent in agents:
        configs.append(agent)
        for extension in with_includes(agent.extensions):
            if isinstance(extension, Handoff):
                configs += _add_specialists(extension.list_specialists(agent))
    return configs


async def _reject_request(*arguments: Any) -> NoReturn:
    raise RuntimeError("A model request is not allowed while a stored setup is checked.")


class _SetupChecker(NamedTuple):
    """Checks sessions in `store` with `deps`. `sub_agents` may have run their child sessions."""

    store: Store
    deps: Any
    sub_agents: Sequence[AgentConfig[Any]]

    async def describe_change(
        self, session: str, agents: Sequence[AgentConfig[Any]], parent: Run | None
    ) -> str | None:
        """Describe how `agents` differ from those that ran `session` under `parent`, if they do."""
        try:
            entries = await self.store.entries(session)
            user = (await self.store.info(session)).user
        except UnknownSession:
            return None
        # The setup of a program has no digest.
        setups = {
            entry.agent: (index, entry)
            for index, entry in enumerate(entries)
            if isinstance(entry, Setup) and entry.digest
        }
        for name, (index, setup) in setups.items():
            candidates = [agent for agent in agents if agent.name == name]
            for agent in candidates:
                async with self._open_run(agent, session, user, entries[:index], parent) as run:
                    if current_setup := await _load_setup(run):  # The fingerprint covers guards.
                        current_setup = replace(current_setup, secret_stages=setup.secret_stages)
                    if current_setup == setup:
                        break
            else:
                if candidates:  # An agent that a tool creates is not known.
                    return _format_change(session, setup, current_setup)
        if not self.sub_agents:
            return None
        state = State(session, entries)
        children = [id for result in state.all_results.values() for id in result.child_sessions]
        children += [state.get_child_session(record.call.id) for record in state.open_calls]
        if not children:
            return None
        agent_name = state.setup.agent if state.setup else ""
        owner = next((agent for agent in agents if agent.name == agent_name), None)
        if owner is None:  # A program's calls are those of its parent's agent.
            return await self._describe_child_change(children, parent)
        async with self._open_run(owner, session, user, entries, parent) as run:
            return await self._describe_child_change(children, run)

    async def _describe_child_change(self, sessions: list[str], parent: Run | None) -> str | None:
        for session in sessions:
            if change := await self.describe_change(session, self.sub_agents, parent):
                return change
        return None

    @contextlib.asynccontextmanager
    async def _open_run(
        self,
        agent: AgentConfig[Any],
        session: str,
        user: str | None,
        entries: list[Entry],
        parent: Run | None,
    ) -> AsyncIterator[Run]:
        """Yield a run of `agent` under `parent`, on a copy of `user`'s `session` with `entries`."""
        executors = LIVE_EXECUTORS._replace(send_request=_reject_request, is_live=False)
        with contextlib.closing(Store()) as scratch_store:
            await scratch_store.create(session, entries, user=user)
            writer = await scratch_store.open_writer(session, user=user)
            try:
                yield build_run(agent, writer, RunRequest(), self.deps, None, executors, parent)
            finally:
                await writer.close()


async def _load_setup(run: Run) -> Setup | None:
    """Return the current setup of `run`, or None if a hook works only inside a real run."""
    try:
        return (await run.middleware.build_request_config(Context(run))).setup
    except Error:  # An outage, such as that of an MCP server, must not discard stored answers.
        raise
    except Exception as error:
        session, name = run.state.session, type(error).__name__
        log.warning("Loading the instructions and tools of session %s raised %s", session, name)
        return None
