"""`Fleet`: submits an agent's runs to Temporal workers, and reads their outcomes from the store."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from msgspec import UNSET
from temporalio.client import Client

from loopwright.agent import Agent
from loopwright.arguments import Input, build_resume_request, build_start_request
from loopwright.backoff import compute_backoff
from loopwright.budget import Budget
from loopwright.errors import (
    ConfigError,
    Error,
    UnknownSession,
    check_options,
    check_seconds,
    check_type,
)
from loopwright.events import Event, ResultEvent
from loopwright.history.follower import MAX_POLL_SECONDS, MIN_POLL_SECONDS, Follower
from loopwright.history.transcript import build_events
from loopwright.journal import State
from loopwright.journal.database import Transaction, batch_parameters
from loopwright.journal.decisions import Approvals, Denials
from loopwright.journal.entries import Decision, Ended, Entry, Started, generate_id
from loopwright.journal.names import check_name
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Message
from loopwright.result import Result
from loopwright.runtime.outcome import get_outcome
from loopwright.runtime.runner import trial_run_function
from loopwright.store import Store, inbox
from loopwright.store.leases import UserFilter
from loopwright.temporal import connection, jobs
from loopwright.temporal.connection import FleetError, Route, check_store
from loopwright.temporal.jobs import JobStatus
from loopwright.threads import in_thread

_IDLE_POLL_SECONDS = 0.2
_GENERATED_KEY = re.compile(r"key_[0-9a-f]{20}")  # The server generates these too.


class SubmitOptions(TypedDict, total=False):
    session: str | None
    user: str | None
    key: str | None
    budget: Budget | None
    history: Iterable[Message] | None
    keep_pending: bool


class Fleet[Output = str]:
    """A client of the workers that run `agent`.

    Errors such as `Halted` and `ModelError` are raised as by `Agent.run`. An exception from a hook
    or a deps factory becomes `RunFailed`, and the worker logs its traceback with secrets masked.
    `FleetError` means that Temporal is unreachable, that the workers use another database, or that
    the run is waiting for another agent or task queue.

    Args:
        client: A Temporal client.
        agent: Provides the name, store, prices and output type. The client never runs it.
        task_queue: Defaults to `LOOPWRIGHT_TASK_QUEUE`, or else `loopwright-` and the agent's name.
        check_interval: The seconds between a waiting client's checks that a worker has the job.

    Changes to a waiting run:
        - Workers poll the store every 1 to 10 s for decisions that were recorded outside the fleet.
        - If a run ends while calls are kept, its workflow stays open, and a decision restarts the
          work. `result` returns the answer without waiting for that decision.
        - `Store.rewind` on a paused session ends its workflow, unless a call was kept before the
          removed turns. Submit the returned prompt to regenerate.
        - `Store.cancel` on a queued run is stored. A worker or a waiting client records it, and the
          run never starts.
        - Cancelling the workflow in Temporal cancels the run. Terminating it leaves the job in
          place, so cancel instead.
    """

    def __init__(
        self,
        client: Client,
        agent: Agent[Output],
        *,
        task_queue: str | None = None,
        check_interval: float = 10.0,
    ) -> None:
        check_type("client", client, Client, "a Temporal client (see Fleet.connect)")
        check_store(agent)
        check_type("task_queue", task_queue, str | None, "a string")
        check_name("task_queue", task_queue or None)
        check_seconds("check_interval", check_interval)
        self.client = client
        self.agent = agent
        self.task_queue = task_queue or connection.get_default_task_queue(agent)
        self._route = Route(client, self.task_queue, agent.name)
        self._check_interval = check_interval
        self._open_database = partial(agent.store.prepare_database, jobs.create_table)
        self._poller = _SessionPoller(agent.store)

    @classmethod
    async def connect(
        cls, agent: Agent[Output], *, task_queue: str | None = None, **settings: Any
    ) -> Self:
        """Return a fleet for `agent` and `task_queue`, with the client `connect(**settings)`."""
        check_store(agent)
        return cls(await connection.connect(**settings), agent, task_queue=task_queue)

    def workflow_id(self, session: str) -> str:
        """Return the id of the workflow of `session`."""
        check_name("session", session or "")
        return self._route.get_workflow_id(session)

    async def submit(
        self, prompt: Input, *, decisions: Sequence[Decision] = (), **options: Unpack[SubmitOptions]
    ) -> str:
        """Queue a run of `prompt` and return its session. `options` are as for `Agent.run`.

        `decisions` are recorded in the same transaction, so no worker resumes the paused run first.

        That parameter is for the server's use. Raise `SessionBusy` if the session has another
        queued or running run.

        Submitting a `key` again with the same prompt joins its run, returns its stored answer, or
        resumes it if it halted or failed. A different prompt raises `ConfigError`, and the key of a
        cancelled run raises `Halted`.

        A new session belongs to `user` as soon as its first run is queued. If a new prompt for a
        paused run is rejected, or its submission fails without a key, the paused run is unchanged.
        If the client dies during this call and does not retry, the workers find the job after 30 s.
        """
        return (await self._submit_prompt(prompt, options, decisions))[0]

    async def run(self, prompt: Input, **options: Unpack[SubmitOptions]) -> Result[Output]:
        """Call `submit(prompt, **options)` and wait. Cancelling the wait does not stop the run."""
        session, key = await self._submit_prompt(prompt, options)
        async for status in self._watch_session(session):
            if status.job is None or status.job.key != key:
                break
        return await self._read_result(session, key)

    async def result(self, session: str) -> Result[Output]:
        """Wait for an answer or a pause in `session`. Raise the run's error, such as `Halted`."""
        async for _ in self._watch_session(session):
            pass
        return await self._read_result(session)

    async def stream(self, session: str) -> AsyncGenerator[Event[Output]]:
        """Yield the events of `session` since the latest `submit` or `resume`, then the result.

        They are read from the journal, so each reply is one `step` event, with no text deltas.
        """
        store, follower = self.agent.store, None
        async for status in self._watch_session(session, watch_entries=True):
            if follower is None:
                follower = Follower(store, session, await self._find_stream_start(session, status))
            if status.entry_count > follower.position:
                for entry in await follower.read_entries():
                    for event in build_events(entry, follower.state, self.agent.output):
                        yield event
        yield ResultEvent(await self._read_result(session))

    async def resume(
        self,
        session: str,
        *,
        approve: Approvals = (),
        deny: Denials = (),
        results: Mapping[str, Any] | None = None,
        remember: bool = False,
        by: str | None = None,
        user: UserFilter = UNSET,
        budget: Budget | None = None,
    ) -> None:
        """Queue the run of `session` for this fleet's workers, and return without waiting.

        `approve`, `deny`, `results`, `remember`, `by`, `user` and `budget` are as for
        `Agent.resume`.

        This also transfers a queued or paused run from another agent name or task queue.
        """
        options = {"approve": approve, "deny": deny, "results": results, "by": by, "budget": budget}
        request = build_resume_request(session, {**options, "remember": remember})
        await self._send_request(session, request, user)

    async def cancel(self, session: str, *, by: str | None = None) -> None:
        """Cancel the queued, running or paused run of `session`, and record `by`."""
        check_name("session", session or "")
        database = await self._open_database()
        job = (await database.read(partial(jobs.read_status, session=session))).job
        await self.agent.store.cancel(session, by=by)
        status = await database.write(partial(jobs.finalize_job, session=session))
        if job and job.route == self._route.name:
            with contextlib.suppress(FleetError):  # The workflow also has a timer.
                await self._route.signal_workflow(session)
        elif job and not status.job:
            await Route.from_name(self.client, job.route).discard_workflow(session)

    async def _submit_prompt(
        self, prompt: Input, options: SubmitOptions, decisions: Sequence[Decision] = ()
    ) -> tuple[str, str]:
        """Queue a run of `prompt` with `options` and `decisions`. Return its session and key."""
        check_options("A run on a fleet", options, SubmitOptions.__annotations__)
        check_name("session", options.get("session"))
        request = build_start_request(prompt, options)._replace(decisions=decisions)
        # Every run has a key, so that a worker can safely retry it.
        key = request.key or generate_id("key")
        session = options.get("session") or generate_id("run")
        await self._send_request(session, request._replace(key=key), options.get("user", UNSET))
        return session, key

    async def _send_request(self, session: str, request: RunRequest, user: UserFilter) -> None:
        if trial_run_function.get():
            raise ConfigError(
                "An evaluation cannot queue a run on a fleet, because the workers would execute "
                "write tools. Stub the tool that uses the fleet."
            )
        check_name("user", None if user is UNSET else user)
        database, route = await self._open_database(), self._route
        outcome, previous_job = await database.write(
            lambda tx: jobs.accept_request(tx, route.name, session, request, user), sync=True
        )
        if outcome == "cancelled":
            await self._read_result(session, request.key)  # Raises the stored `Halted`.
        elif outcome == "queued":
            try:
                await route.signal_workflow(session)
            except FleetError:
                # A retry cannot repeat a generated key, so it would start a second run.
                if _GENERATED_KEY.fullmatch(request.key):
                    await database.write(lambda tx: jobs.withdraw_job(tx, session, request.key))
                else:
                    await database.write(lambda tx: jobs.mark_job_due(tx, session))
                raise
            if previous_job and previous_job.route != route.name:
                await Route.from_name(self.client, previous_job.route).discard_workflow(session)

    async def _watch_session(
        self, session: str, *, watch_entries: bool = False
    ) -> AsyncGenerator[JobStatus]:
        """Yield `session`'s status on each change, or entry if `watch_entries`, until idle."""
        check_name("session", session or "")
        database = await self._open_database()
        was_restarted, check_time = False, time.monotonic() + self._check_interval
        checked_status = status = await jobs.refresh_status(database, session)
        while True:
            yield status
            if status.is_idle:
                return
            if time.monotonic() >= check_time:
                if status.job is None or status.is_leased:
                    was_restarted = False
                elif status.job.route == self._route.name:
                    was_restarted = await self._restart_workflow(session, was_restarted)
                elif status == checked_status:
                    route = Route.from_name(self.client, status.job.route)
                    raise FleetError(
                        f"Session {session!r} is waiting for the agent {route.agent!r} on the task "
                        f"queue {route.task_queue!r}, and no worker has advanced it. If either was "
                        f"renamed, call resume({session!r}) on this fleet to transfer the run."
                    )
                checked_status, check_time = status, time.monotonic() + self._check_interval
            timeout = check_time - time.monotonic()
            await self._poller.wait_for_change(session, status, timeout, watch_entries)
            status = await jobs.refresh_status(database, session)

    async def _restart_workflow(self, session: str, was_restarted: bool) -> bool:
        """Start `session`'s workflow if it is stopped, and return whether it did.

        `was_restarted` is whether an earlier call restarted it.
        """
        try:
            if await self._route.is_workflow_running(session):
                return False
            if not was_restarted:
                await self._route.signal_workflow(session)
                return True
        except FleetError:  # The workflow continues when Temporal is available again.
            return False
        raise FleetError(
            f"The workers on the task queue {self.task_queue!r} find no job for session "
            f"{session!r}. Check that they use the same Postgres database as this client."
        )

    async def _find_stream_start(self, session: str, status: JobStatus) -> int:
        """Return the index of `session`'s latest submit or resume, given its `status`."""
        if status.job:  # A restored job starts before the rejected prompt that followed it.
            start_indexes = [
                index
                for index, entry in enumerate(status.entries, status.job.start_index)
                if isinstance(entry, Started) and not entry.resumed
            ]
            return max(start_indexes, default=status.job.start_index)
        entries = await self.agent.store.entries(session)
        boundaries = [0, *(i + 1 for i, entry in enumerate(entries) if isinstance(entry, Ended))]
        has_ended = status.is_idle and boundaries[-1] == len(entries) > 0
        return boundaries[-2 if has_ended else -1]

    async def _read_result(self, session: str, key: str = "") -> Result[Output]:
        """Return or raise the outcome of `session`'s run with `key`, or else of its latest run."""
        store = self.agent.store
        state = await store.load_recent_state(session)
        is_latest = state.run.started.key == key and state.run.end_index == state.entry_count - 1
        if key and not (is_latest and state.run.ended):
            state = await in_thread(_fold_run, session, await store.entries(session), key)
        outcome = await in_thread(get_outcome, state, self.agent)
        if isinstance(outcome, Error):
            raise outcome
        return outcome


def _fold_run(session: str, entries: Sequence[Entry], key: str) -> State:
    """Fold `session`'s `entries` to the end of the run with `key`. Another run may follow it."""
    state, end_index = State(session), 0
    for index, entry in enumerate(entries, 1):
        previous_run = state.run
        state.apply(entry)
        run = previous_run if isinstance(entry, Ended) else state.run
        if isinstance(entry, Started | Ended) and run.started.key == key:
            end_index = index
    if not end_index:
        raise UnknownSession(f"Session {session!r} was deleted, or now belongs to another user.")
    return state if end_index == len(entries) else State(session, entries[:end_index])


class _SessionVersion(NamedTuple):
    entry_count: int
    is_leased: bool
    job_key: str | None
    is_cancelled: bool


type _Waiters = dict[asyncio.Future[None], tuple[str, _SessionVersion, bool]]


class _SessionPoller:
    """Waits for changes to many sessions in `store`, with one query for each event loop."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._pollers: dict[asyncio.AbstractEventLoop, tuple[_Waiters, asyncio.Task[None]]] = {}

    async def wait_for_change(
        self, session: str, status: JobStatus, timeout: float, watch_entries: bool
    ) -> None:
        """Wait up to `timeout` for `session` to leave `status`, or to grow if `watch_entries`."""
        loop = asyncio.get_running_loop()
        if loop not in self._pollers:
            waiters: _Waiters = {}
            self._pollers[loop] = waiters, loop.create_task(self._poll_sessions(waiters))
        waiters, future = self._pollers[loop][0], loop.create_future()
        key, is_cancelled = status.job.key if status.job else None, status.cancelled_by is not None
        version = _SessionVersion(status.entry_count, status.is_leased, key, is_cancelled)
        waiters[future] = session, version, watch_entries
        try:
            await asyncio.wait([future], timeout=timeout)
        finally:
            waiters.pop(future, None)

    async def _poll_sessions(self, waiters: _Waiters) -> None:
        idle_count, query_seconds = 0, 0.0
        try:
            while waiters:
                delay = compute_backoff(
                    idle_count, initial=MIN_POLL_SECONDS, maximum=_IDLE_POLL_SECONDS
                )
                await asyncio.sleep(min(max(delay, 10 * query_seconds), MAX_POLL_SECONDS))
                polled_waiters, start_time = waiters.copy(), time.monotonic()
                sessions = [session for session, _, _ in polled_waiters.values()]
                try:
                    read_versions = partial(_read_versions, sessions=sessions)
                    versions = await self._store.database.read(read_versions)
                except Error:  # Each waiter then reads its own status, and gets the error.
                    versions = {}
                idle_count, query_seconds = idle_count + 1, time.monotonic() - start_time
                for future, (session, old_version, watch_entries) in polled_waiters.items():
                    new_version = versions.get(session)
                    is_still_leased = (
                        new_version and new_version.is_leased and old_version.is_leased
                    )
                    if new_version != old_version and (watch_entries or not is_still_leased):
                        idle_count = 0
                        if waiters.pop(future, None):
                            future.set_result(None)
        finally:
            del self._pollers[asyncio.get_running_loop()]


def _read_versions(tx: Transaction, sessions: list[str]) -> dict[str, _SessionVersion]:
    cursors = [
        tx.execute(
            f"SELECT s.id, s.length, s.lease > {tx.now}, j.key, i.id IS NOT NULL"
            " FROM lw_sessions s LEFT JOIN lw_jobs j ON j.session = s.num"
            f" LEFT JOIN lw_inbox i ON i.session = s.num AND i.{inbox.IS_CANCELLATION_SQL}"
            f" WHERE s.id IN ({placeholders})",
            batch,
        )
        for placeholders, batch in batch_parameters(sessions)
    ]
    return {row[0]: _SessionVersion(*row[1:]) for cursor in cursors for row in cursor.fetchall()}
