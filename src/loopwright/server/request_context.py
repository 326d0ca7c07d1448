"""Authorised and idempotent start, resume and cancellation, shared by the JSON API and AG-UI.

Duplicate requests are detected from the journal, so detection works across servers and restarts.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request

from loopwright.agent import Agent
from loopwright.arguments import Input, build_start_request
from loopwright.errors import (
    ConfigError,
    NotPending,
    SessionBusy,
    ToolError,
    UnknownSession,
    check_count,
)
from loopwright.extension import Extension, with_includes
from loopwright.history.follower import compute_poll_delay
from loopwright.journal import State
from loopwright.journal.decisions import build_decisions
from loopwright.journal.entries import Decision, Ended, Entry, Started, generate_id
from loopwright.journal.names import MAX_NAME_LENGTH, get_tenant, qualify_name, split_name
from loopwright.journal.rewind import find_rewind_index, list_removed_kept_calls
from loopwright.journal.run_request import RunAction, RunRequest, check_run_request
from loopwright.messages import Pending, Prompt
from loopwright.result import Halted
from loopwright.server.auth import Identity
from loopwright.server.errors import RequestError
from loopwright.server.presenter import Presenter
from loopwright.server.runner import GENERATED_SESSION_ID, LiveRunState, Runner
from loopwright.server.schemas import DecisionsRequest, QueuedMessage, StartRequest
from loopwright.server.service import Service, call_hook
from loopwright.store import SessionInfo, Store, inbox, leases
from loopwright.store.rewind import rewind_turns
from loopwright.threads import in_thread

type _FindIndex = Callable[[list[Entry]], int | None]

_MAX_DUPLICATE_POLLS = 9
"""The number of polls, with exponential backoff, for the run of a concurrent duplicate request."""


class StreamCursor(NamedTuple):
    """The journal index of the stored id `session` at which a subscriber starts to read.

    Attributes:
        key: The key of the run to follow. By default it is the session's run at `after`.
        live_run: The run's state, if the request started the run in this process.
    """

    session: str
    after: int
    key: str = ""
    live_run: LiveRunState | None = None


@dataclass(frozen=True)
class RequestContext:
    """An authenticated `request` to `service`, and the operations that check its `identity`.

    A `name` is the client's name for a session. A `session` is its id in the store.
    """

    service: Service
    request: Request
    identity: Identity
    _agents: dict[str | None, Agent[Any]] = field(default_factory=dict)  # By stored user name.

    @property
    def store(self) -> Store:
        assert self.service.store is not None  # `build_route` has called `get_agent` if needed.
        return self.service.store

    @property
    def session_name(self) -> str:
        """The session name in the request's path."""
        return str(self.request.path_params["session"])

    def qualify_session(self, name: str) -> str:
        """Return the stored id of the session that the caller calls `name`."""
        if get_tenant(name) and not (self.identity.tenant or self.identity.operator):
            raise leases.build_unknown_session_error(name)
        return qualify_name(self.identity.tenant, name)

    async def get_agent(
        self, session: str | None = None, user: str | None = None
    ) -> Agent[Any] | None:
        """Return the agent for the stored `user`'s `session`, or else for the caller, if any."""
        if (factory := self.service.agent_factory) is None:
            return self.service.agent
        user = user if session else self.identity.qualify_user()
        if get_tenant(user) != self.identity.tenant:  # The factory sees the caller's identity.
            return None
        if user not in self._agents:
            self._set_request_state(session, user)
            agent = await self.service.create_agent(factory, self.request)
            if session is None:
                return agent
            self._agents[user] = agent
        return self._agents[user]

    def _set_request_state(self, session: str | None, user: str | None) -> None:
        state = self.request.state
        state.identity, state.tenant = self.identity, get_tenant(user)
        state.session, state.user = (split_name(name or "")[1] or None for name in (session, user))

    async def get_presenter(self, session: str) -> Presenter:
        """Return a presenter that knows the output type and prices of the agent of `session`."""
        if self.service.agent_factory is None:
            return Presenter(self.service.agent)
        row = await self.store.database.read(lambda tx: inbox.get_session_row(tx, session))
        return Presenter(await self.get_agent(session, row.user))

    async def authorize_decisions(self, session: str, body: DecisionsRequest) -> dict[str, Any]:
        """Return `body` as arguments of `decide` on `session`, or raise a 403."""
        approve, deny, results = body.build_approvals(), body.deny, body.build_results()
        if not self.identity.decides and (approve or deny or results):
            state = await self.store.load_recent_state(session)
            calls = state.pending
            # Decided calls count too, so that a repeated request gets the same result.
            for start in dict.fromkeys([state.checkpoint_index, 0]):
                if not {call.id for call in calls}.issuperset([*deny, *results]):
                    entries = await self.store.entries(session, start)
                    calls += [entry for entry in entries if type(entry) is Pending]
            allowed_ids = {call.id for call in calls if self.identity.can_decide(call)}
            if approve or not allowed_ids.issuperset([*deny, *results]):
                raise RequestError(
                    403,
                    "forbidden",
                    f"User {self.identity.name!r} is not permitted to decide pending calls, "
                    "except to answer or deny a question or an external call.",
                )
            if isinstance(deny, dict):  # Unlike a denial, a result passes guardrails and taints.
                reasons = {id: text for id, text in deny.items() if text and id not in results}
                results |= {id: ToolError(f"Declined: {text}") for id, text in reasons.items()}
                deny = [id for id in deny if id not in reasons]
        return {"approve": approve, "deny": deny, "results": results, "by": self.identity.name}

    async def get_session(self, name: str) -> SessionInfo:
        """Return the session `name`. Raise one UnknownSession if it is missing or inaccessible."""
        if info := await self.find_session(name):
            return info
        raise leases.build_unknown_session_error(name)

    async def find_session(self, name: str) -> SessionInfo | None:
        """Return the session `name` with its stored id, or None. Raise if it is inaccessible."""
        session = self.qualify_session(name)
        try:
            info = await self.store.info(session)
        except UnknownSession:
            return None
        if not self.identity.can_access(info.user) or (
            info.parent and not await self.can_read_children(info.parent, info.user)
        ):
            raise leases.build_unknown_session_error(name)
        return info

    async def is_orphaned(self, session: str, entry_count: int) -> bool:
        """Return whether `session`'s process exited at `entry_count` and no worker resumes it."""
        if self.service.has_fleet:
            return False
        info = await self.store.info(session)
        return info.status == "interrupted" and info.length == entry_count

    async def authorize_inbox(self, name: str) -> str:
        """Return the id of the session `name`, which may be queued, or raise UnknownSession."""
        session = self.qualify_session(name)
        if not await self.find_session(name):
            row = await self.store.database.read(lambda tx: inbox.get_session_row(tx, session))
            if row.parent or not self.identity.can_access(row.user):
                raise leases.build_unknown_session_error(name)
        return session

    async def authorize_continuation(self, session: str) -> None:
        """Raise a 403 if someone else cancelled the run of `session`, except for an operator."""
        if await self._find_canceller(session) not in (None, self.identity.name):
            message = f"The run of session {session!r} was cancelled. Send a new prompt."
            raise RequestError(403, "forbidden", message)

    async def cancel_run(self, name: str) -> None:
        """Cancel the run of the session `name`. Only an operator replaces an earlier canceller."""
        session = await self.authorize_inbox(name)
        await self._cancel_run(session, await self._find_canceller(session) or self.identity.name)

    async def _cancel_run(self, session: str, by: str) -> None:
        runner = await self.service.connect_fleet() if self.service.has_fleet else self.store
        await runner.cancel(session, by=by)

    async def _find_canceller(self, session: str) -> str | None:
        if self.identity.operator:
            return None
        return await self.store.database.read(lambda tx: inbox.find_canceller(tx, session))

    async def read_queued_messages(self, name: str) -> tuple[QueuedMessage, ...]:
        try:
            messages = await self.store.inbox(self.qualify_session(name))
        except UnknownSession:  # The session was deleted after it was listed.
            return ()
        return tuple(QueuedMessage(*message) for message in messages)

    async def can_read_children(self, session: str, user: str | None) -> bool:
        """Return whether the caller can read the unfiltered children of `user`'s `session`."""
        if self.identity.operator or (agent := await self.get_agent(session, user)) is None:
            return self.identity.operator
        return not any(extension.screens_content for extension in with_includes(agent.extensions))

    def find_live_run(self, session: str) -> LiveRunState | None:
        """Return the state of the local run of `session`, if the caller can access one."""
        run = self.service.active_runs.states.get(session)
        return run if run and run.writer and self.identity.can_access(run.writer.user) else None

    async def rewind_session(self, name: str, turn_count: int) -> Prompt:
        """Remove the last `turn_count` turns of the session `name`, and return their first prompt.

        Raise a 409 if that would close a call that the caller cannot decide.
        """
        check_count("turn_count", turn_count)
        async with self.store.edit((await self.get_session(name)).id) as writer:
            return await rewind_turns(writer, turn_count, self.identity.name, self.authorize_rewind)

    def authorize_rewind(self, state: State, turn_count: int) -> int:
        """Return the history index of the last `turn_count` turns of `state`, or raise a 409."""
        index = find_rewind_index(state, turn_count)
        for record in [*list_removed_kept_calls(state, index), *state.calls.values()]:
            calls = [record.pending, *record.child_pending.values()]
            is_allowed = all(self.identity.can_decide(call) for call in calls if call)
            if not is_allowed or (record.child_decisions and not self.identity.decides):
                message = (
                    f"The rewind would close a call of {record.call.name} that only an "
                    "approver can decide. Wait for it to finish, or cancel it first."
                )
                raise RequestError(409, "pending", message)
        return index

    def _check_new_session(self, name: str, user: str | None) -> None:
        """Reject a `name` that no route can match, was evicted, or is outside `user`'s tenant."""
        session = self.qualify_session(name)
        if name in (".", "..") or "\n" in name or name.endswith("/events"):
            rule = "session cannot be '.' or '..', contain a newline or end in /events"
            raise ConfigError(f"{rule}, got {name!r}.")
        if len(session) > MAX_NAME_LENGTH:
            limit = MAX_NAME_LENGTH - len(session) + len(name)
            raise ConfigError(f"session must have at most {limit} characters, got {len(name)}.")
        if get_tenant(session) != get_tenant(user):
            raise ConfigError("A new session and its user must belong to the same tenant.")
        if GENERATED_SESSION_ID.fullmatch(session) and not self.store.database.durable:
            raise UnknownSession(
                f"The store has no session {name!r}. An in-memory store keeps the latest "
                f"{self.service.max_unnamed_sessions:,} unnamed sessions. "
                "Set `session` in the first run to keep one."
            )

    async def start_run(
        self,
        body: StartRequest,
        idempotency_key: str | None,
        *,
        keep_pending: bool | None = None,
        decisions: Sequence[Decision] = (),
        extensions: Sequence[Extension] = (),
    ) -> StreamCursor:
        """Start the run in `body`, or find the run that `idempotency_key` already started.

        Args:
            keep_pending: Whether pending calls stay open. By default they do if the caller cannot
                approve.
            decisions: Authorised decisions that are recorded together with the prompt.
            extensions: Added to the agent for this run.
        """
        if body.user not in (None, self.identity.user) and not self.identity.operator:
            message = f"Only an operator can start a run for another user, got user={body.user!r}."
            raise RequestError(403, "forbidden", message)
        self.service.check_capacity()
        user = self.identity.qualify_user(body.user)
        name = body.session or self.identity.localize_name(
            qualify_name(get_tenant(user), _generate_session_id(user, idempotency_key))
        )
        session, may_exist = self.qualify_session(name), body.session or idempotency_key
        info = await self.find_session(name) if may_exist else None
        if body.session and not info:
            self._check_new_session(name, user)
        may_be_retry = info and idempotency_key
        state = await self.store.load_recent_state(session) if may_be_retry else State(session)
        author = self.identity.name if self.identity.operator and not body.user else ""
        prompt: Input = Prompt(body.prompt, body.files, author=author)
        key = _build_run_key(idempotency_key, body, state)
        if state.is_earlier_id(key):
            await in_thread(state.merge_earlier_entries)
        request = build_start_request(prompt, {"session": session, "key": key})
        action = _get_start_action(state, request)
        # A run that is starting may have no prompt yet.
        is_starting = state.run.started.key == key and not state.ended
        is_retry = action != "start" or is_starting
        start_index, find_index = None, partial(_find_run_start, request)
        if is_retry and info:
            start_index = await self._find_entry(session, find_index, state.checkpoint_index)
        # Only a crashed run is resumed. A run that is active, or has ended, is only read.
        must_resume = info and info.status == "interrupted" and action != "return"
        if start_index is not None and not must_resume:
            return StreamCursor(session, start_index, key)

        user = info.user if info and not body.user else user
        runner = await self._get_runner(session, user, info, extensions)
        if keep_pending is None:
            keep_pending = not self.identity.decides
        if keep_pending and self.service.has_fleet:  # A `Runner` need not have this parameter.
            keep_pending = bool(info and await self.store.pending(session))
        options: dict[str, Any] = {"keep_pending": True} if keep_pending else {}
        options |= {"decisions": decisions} if decisions else {}
        try:
            await runner.submit(prompt, session=session, user=user, key=key, **options)
        except SessionBusy:
            if not idempotency_key:
                raise
            index = await self._wait_for_duplicate(name, find_index, state.checkpoint_index)
            if index is None:
                raise
            return StreamCursor(session, index, key)
        if start_index is None:
            start_index = info.length if info else 0
        return StreamCursor(session, start_index, key, self.find_live_run(session))

    async def resume_run(
        self,
        name: str,
        body: DecisionsRequest,
        *,
        extensions: Sequence[Extension] = (),
        retry_count: int = 0,
    ) -> StreamCursor:
        """Resume the session `name` with the decisions in `body`, and with `extensions` added."""
        self.service.check_capacity()
        info = await self.get_session(name)
        session, decisions = info.id, await self.authorize_decisions(info.id, body)
        requested_decisions = build_decisions(**decisions)
        state = await self.store.load_recent_state(session)
        entry_count, start = state.entry_count, state.checkpoint_index
        find_index = partial(_find_decisions, requested_decisions)
        try:
            action = check_run_request(state, RunRequest(decisions=requested_decisions))
        except NotPending:
            if (index := await self._find_entry(session, find_index, start)) is None and start:
                index = await self._find_entry(session, find_index, start := 0)
            if index is None:
                raise
            entries = await self.store.entries(session, index)
            # The end of a rejected prompt has a `session_status`, and is not the end of this run.
            has_ended = any(type(entry) is Ended and not entry.session_status for entry in entries)
            if has_ended or info.status == "running":
                return StreamCursor(session, index)
            # The decisions are recorded, but not yet applied.
            decisions = await self.authorize_decisions(session, DecisionsRequest())
        else:
            agent = await self.get_agent(session, info.user)
            if agent and (run := state.prompted_run) and run.ended and not requested_decisions:
                is_undecided = run.ended.status == "paused" and run.end_index == entry_count - 1
                if action == "return" or (is_undecided and not agent.approver):
                    return StreamCursor(session, run.end_index)
        runner = await self._get_runner(session, info.user, info, extensions)
        await self.authorize_continuation(session)
        try:
            await runner.resume(session, **decisions, user=info.user)
        except SessionBusy, NotPending:
            if not requested_decisions:
                raise
            if (index := await self._wait_for_duplicate(name, find_index, start)) is None:
                raise
            entries = await self.store.entries(session, index)
            if any(type(entry) is Started and entry.resumed for entry in entries):
                return StreamCursor(session, entry_count)
            # The duplicate only recorded the decisions, and may still hold the lease.
            if retry_count == _MAX_DUPLICATE_POLLS:
                raise
            await asyncio.sleep(compute_poll_delay(retry_count))
            return await self.resume_run(
                name, body, extensions=extensions, retry_count=retry_count + 1
            )
        cursor = StreamCursor(session, entry_count, live_run=self.find_live_run(session))
        # The resume may have overtaken a cancellation that was recorded after the check.
        new_entries = await self.store.entries(session, entry_count)
        if any(type(entry) is Ended and entry.is_requested_cancellation for entry in new_entries):
            await self._cancel_run(session, "operator")
        return cursor

    async def _find_entry(self, session: str, find_index: _FindIndex, start: int) -> int | None:
        """Return the journal index that `find_index` finds in `session`, from index `start` on."""
        offset = find_index(await self.store.entries(session, start))
        return None if offset is None else start + offset

    async def _wait_for_duplicate(
        self, name: str, find_index: _FindIndex, start: int
    ) -> int | None:
        """Poll the session `name` from `start` until `find_index` finds a concurrent duplicate."""
        for attempt in range(_MAX_DUPLICATE_POLLS):
            await asyncio.sleep(compute_poll_delay(attempt))
            if info := await self.find_session(name):
                index = await self._find_entry(info.id, find_index, start)
                if index is not None or info.status == "running":
                    return index
        return None

    async def _get_runner(
        self,
        session: str,
        user: str | None,
        info: SessionInfo | None,
        extensions: Sequence[Extension],
    ) -> Runner:
        service, agent = self.service, await self.get_agent(session, user)
        if agent is None and service.agent_factory:
            message = f"Only a caller in the tenant {get_tenant(user)!r} can run its agent."
            raise RequestError(403, "forbidden", message)
        if agent is None:
            raise RequestError(409, "no_agent", "This server has no agent. Use 'loopwright serve'.")
        if info and (info.parent or info.agent != agent.name):
            role = "sub-agent" if info.parent else "agent"
            message = f"This server does not run the {role} {info.agent!r}."
            raise RequestError(409, "other_agent", message)
        if not service.has_fleet:
            self._set_request_state(session, user)
            factory = service.deps_factory
            deps = factory and await call_hook("deps", factory, self.request)
            runner: Runner = service.create_runner(agent, extensions, deps)
        elif extensions:
            raise ConfigError(
                "This server uses fleet=, whose workers cannot receive a request's tools, context "
                "or state."
            )
        else:
            runner = await service.connect_fleet()
        service.check_not_draining()
        return runner


def compute_digest(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:24]


def _generate_session_id(user: str | None, idempotency_key: str | None) -> str:
    """Return a session id for `user`. It is deterministic if `idempotency_key` is set."""
    if not idempotency_key:
        return generate_id("ses")
    return f"ses_{compute_digest(user, idempotency_key)}"


def _build_run_key(idempotency_key: str | None, body: StartRequest, state: State) -> str:
    """Return the run key for `body` in `state`. It is random unless `idempotency_key` is set."""
    if not idempotency_key:
        return generate_id("key")
    key = compute_digest(idempotency_key)
    format_1_key = f"{key}:{compute_digest(body.prompt, body.files)}"
    is_format_1 = state.is_earlier_id(format_1_key) or state.get_keyed_run(format_1_key)
    return format_1_key if is_format_1 else key


def _get_start_action(state: State, request: RunRequest) -> RunAction:
    try:
        return check_run_request(state, request)
    except ConfigError, Halted:  # The key belongs to a run that this request cannot continue.
        return "return"


def _find_run_start(request: RunRequest, entries: list[Entry]) -> int | None:
    """Return the index of the last `Started` in `entries` with the key of `request`."""
    for index, entry in reversed(list(enumerate(entries))):
        if type(entry) is Started and entry.key == request.key:
            if entry.prompt_digest not in ("", request.prompt_digest):
                raise ConfigError("The key was used with a different prompt.", parameter="key")
            return index
    return None


def _find_decisions(requested_decisions: list[Decision], entries: list[Entry]) -> int | None:
    """Return the first index of `requested_decisions` in `entries`, if all are recorded."""
    stored_decisions = {
        entry.id: (index, entry) for index, entry in enumerate(entries) if type(entry) is Decision
    }
    indexes = []
    for decision in requested_decisions:
        index, entry = stored_decisions.get(decision.id, (0, None))
        if not decision.is_repeat_of(entry):
            return None
        indexes.append(index)
    return min(indexes, default=None)
