"""`AgentPlugin` and its activities, which execute a session's stored job and are idempotent."""

import asyncio
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.exceptions import ApplicationErrorCategory as ErrorCategory
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from loopwright import threads
from loopwright.agent import LIVE_EXECUTORS, Agent
from loopwright.context import Context
from loopwright.errors import (
    Error,
    NotPending,
    SessionBusy,
    StoreError,
    Suspended,
    check_iterable,
    check_type,
)
from loopwright.extension import Extension, Order, ProceedModel, ProceedRun
from loopwright.journal.database import Transaction
from loopwright.journal.decisions import build_decisions
from loopwright.journal.entries import Ended, Started
from loopwright.journal.names import check_name, parse_duration
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Prompt, Reply, ToolResult
from loopwright.models import Request
from loopwright.result import Halted, Result
from loopwright.runtime.outcome import RunFailed, describe_error, restore_error
from loopwright.runtime.runner import run_agent
from loopwright.secret_patterns import format_traceback, mask_secrets
from loopwright.store import Store, leases
from loopwright.temporal import heartbeat, jobs
from loopwright.temporal.connection import FleetError, Route, check_store
from loopwright.temporal.jobs import Job, JobStatus
from loopwright.temporal.workflow import SessionWorkflow, format_activity_name

log = logging.getLogger("loopwright")

_DRAIN_RECORD_TIMEOUT_SECONDS = 2.0
_MIN_RELAY_SECONDS, _MAX_RELAY_SECONDS = 1.0, 10.0
_MAX_PAUSE_SECONDS = 3600.0  # A paused workflow then checks whether its session was deleted.
_MAX_CRASH_COUNT = 10  # A run that makes no progress on this many workers probably crashes them.


class AgentPlugin(SimplePlugin):
    """Adds the workflow and an agent's activities: `Worker(..., plugins=[AgentPlugin(agent)])`.

    Use one plugin for each agent.

    Args:
        agent: The agent to run. Its store must be in Postgres.
        deps: A sync or async function of the session and the user that returns `ctx.deps`. It is
            called each time that the worker starts or resumes a run.
        approval_timeout: The time after which a call that is waiting for approval is denied. None
            disables it. It never applies to an `interrupted` write, a question or an external call.
        grace: The time that the current steps have to finish when the worker shuts down.
        previous_names: Earlier names of the agent, whose unfinished jobs this worker takes over. It
            covers this worker's task queue and the default task queues of those names.
        blocked_loop_timeout: The time for which the event loop may be blocked, as by an async tool,
            before other workers take over this worker's runs.

    Worker failures:
        - After 15 s without a heartbeat, another worker takes over a run. A frozen worker that
          continues finds that it has lost the session. `Budget(seconds=)` excludes the time spent
          in an interrupted worker attempt.
        - While the event loop is blocked, the worker's runs stall, but a thread sends their
          heartbeats until `blocked_loop_timeout`. Native code that holds the GIL also stops that
          thread.
        - When `grace` expires, or on a second signal, the runs are treated as if the worker had
          died. While the event loop is blocked, `grace` does not start and cancellations wait, but
          a second signal still ends `loopwright worker`.
        - A run that crashes 10 workers at one step fails. A graceful shutdown or a sub-agent's
          progress resets the count.
    """

    def __init__(
        self,
        agent: Agent[Any],
        *,
        deps: Callable[[str, str | None], Any] | None = None,
        approval_timeout: timedelta | None = None,
        grace: timedelta = timedelta(seconds=25),
        previous_names: Sequence[str] = (),
        blocked_loop_timeout: timedelta = timedelta(minutes=5),
    ) -> None:
        check_store(agent)
        check_type("deps", deps, Callable | None, "a function of (session, user)")
        check_iterable("previous_names", previous_names, "a list of agent names")
        for name in (names := list(previous_names)):
            check_name("Each of previous_names", name or "")
        self._previous_names = set(names) - {agent.name}
        self._agent = agent.replace(extensions=[_WorkerExtension(), *agent.extensions])
        self._store, self._deps_factory = agent.store, deps
        self._open_database = partial(agent.store.prepare_database, jobs.create_table)
        self._grace_seconds = parse_duration("grace", grace)
        self._max_blocked_seconds = parse_duration("blocked_loop_timeout", blocked_loop_timeout)
        self._approval_seconds = math.inf
        if approval_timeout is not None:
            self._approval_seconds = parse_duration("approval_timeout", approval_timeout)

        @activity.defn(name=format_activity_name(agent.name, "advance"))
        async def advance_job(session: str) -> float | None:
            return await self._supervise_activity(self._advance_job, session)

        @activity.defn(name=format_activity_name(agent.name, "cancel"))
        async def cancel_job(session: str) -> float | None:
            return await self._supervise_activity(self._cancel_job, session)

        super().__init__(
            f"loopwright.{agent.name}",
            activities=[advance_job, cancel_job],
            workflows=lambda existing: list(dict.fromkeys([*(existing or ()), SessionWorkflow])),
            workflow_runner=_configure_sandbox,
        )

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """Run `worker` through `next`, and relay store changes to workflows meanwhile."""
        route = Route(worker.client, worker.task_queue, self._agent.name)
        relay_task = asyncio.create_task(self._relay_changes(route))
        try:
            await next(worker)
        finally:
            relay_task.cancel()

    async def _relay_changes(self, route: Route) -> None:
        """Signal the workflows of sessions on `route` changed directly in the store.

        One query covers all paused runs. A timer in each workflow would cost an activity each time.
        """

        def list_jobs(tx: Transaction) -> tuple[list[tuple[str, int, int]], float]:
            start_time = time.monotonic()
            return jobs.list_unnotified_jobs(tx, route.name), time.monotonic() - start_time

        while True:
            query_seconds = 0.0
            try:
                database = await self._open_database()
                await self._transfer_renamed_jobs(route)
                rows, query_seconds = await database.read(list_jobs)
                for session, *_ in rows:
                    await route.signal_workflow(session)
                if rows:
                    await database.write(partial(jobs.mark_notified, rows=rows))
            except Error as error:
                log.warning("Could not poll route %r for new decisions: %s", route.name, error)
            delay = min(max(_MIN_RELAY_SECONDS, 20 * query_seconds), _MAX_RELAY_SECONDS)
            await asyncio.sleep(delay)

    async def _transfer_renamed_jobs(self, route: Route) -> None:
        """Move each previous name's jobs to `route`, from this task queue and its default one."""
        for name in self._previous_names:
            for task_queue in {route.task_queue, f"loopwright-{name}"}:
                old_route = Route(route.client, task_queue, name)
                transfer = partial(jobs.transfer_jobs, source=old_route.name, target=route.name)
                for session in await self._store.database.write(transfer):
                    await old_route.discard_workflow(session)

    async def _supervise_activity(
        self, operation: Callable[[str], Coroutine[Any, Any, float | None]], session: str
    ) -> float | None:
        """Run `operation` on `session` with heartbeats. On shutdown, let the current step end."""
        _current_attempt.set(attempt := _Attempt())

        async def drain_on_shutdown() -> None:
            await activity.wait_for_worker_shutdown()
            attempt.request_drain()
            await asyncio.sleep(self._grace_seconds)
            task.cancel()

        heartbeats = heartbeat.Heartbeat(self._max_blocked_seconds)
        task = asyncio.create_task(heartbeats.run_monitored(partial(operation, session)))
        drain_task = asyncio.create_task(drain_on_shutdown())
        try:
            while not task.done():
                try:
                    await asyncio.wait([task], timeout=heartbeat.INTERVAL_SECONDS)
                except asyncio.CancelledError:  # From Temporal. The lease excludes other workers.
                    attempt.request_drain()
                if not task.done():
                    heartbeats.send()
        finally:
            drain_task.cancel()
        error = None if task.cancelled() else task.exception()
        if task.cancelled() or (attempt.is_draining and isinstance(error, Suspended)):
            with contextlib.suppress(Error, TimeoutError):
                async with asyncio.timeout(_DRAIN_RECORD_TIMEOUT_SECONDS):
                    await self._store.database.write(partial(jobs.mark_drained, session=session))
            return 0
        if error:
            raise _build_retry_error(session, error)
        return task.result()

    async def _cancel_job(self, session: str) -> None:
        database = await self._open_database()
        if self._get_own_job(await database.read(partial(jobs.read_status, session=session))):
            await self._store.cancel(session, by="Temporal")
            await database.write(partial(jobs.finalize_job, session=session))

    async def _advance_job(self, session: str) -> float | None:
        """Return the seconds until the next attempt on `session`, or None if no job remains."""
        database, attempt = await self._open_database(), _current_attempt.get()
        status = await jobs.refresh_status(database, session)
        if (job := self._get_own_job(status)) is None:
            return None
        if status.is_leased:
            raise leases.build_session_busy_error(session)
        timeouts = await self._get_approval_timeouts(session, status)
        expired_ids = [id for id, seconds in timeouts.items() if seconds <= 0]
        end_entry = None
        if expired_ids or not status.is_idle:
            attempt.status = status
            try:
                await self._run_job(session, status, job, expired_ids)
            except SessionBusy, StoreError, Suspended:
                raise
            except Exception as error:
                if attempt.ctx is None:  # Otherwise the run has recorded the error.
                    end_entry = describe_error(error)
                if not isinstance(error, Error):
                    log.error("The run of session %r failed: %s", session, _format_error(error))
                elif attempt.ctx is None and not isinstance(error, Halted):
                    log.warning("Session %r did not start: %s", session, _format_error(error))
        if end_entry:
            status = await database.write(lambda tx: jobs.fail_job(tx, session, job, end_entry))
        else:
            status = await database.write(partial(jobs.finalize_job, session=session))
        if not self._get_own_job(status):
            return None
        if status.phase != "paused":
            return 0
        if end_entry:  # Kept calls may still be expired, and an immediate retry would fail again.
            return _MAX_PAUSE_SECONDS
        timeouts = await self._get_approval_timeouts(session, status)
        return max(min([_MAX_PAUSE_SECONDS, *timeouts.values()]), 0)

    async def _run_job(
        self, session: str, status: JobStatus, job: Job, expired_ids: list[str]
    ) -> None:
        """Start or resume `job` on `session` from `status`, denying the calls in `expired_ids`."""
        await _check_crash_count(self._store, session, status)
        reason = f"The approval timed out after {self._approval_seconds:g} seconds."
        decisions = build_decisions(deny=dict.fromkeys(expired_ids, reason), by="timeout")
        prompt = None if expired_ids else status.prompt
        factory = self._deps_factory
        deps = await threads.call(factory, session, job.user) if factory else None
        key = job.key if prompt else ""
        request = RunRequest(prompt, key, decisions, job.limits, status.last_message_id)
        if prompt:
            read_history = partial(jobs.read_history, session_number=status.session_number)
            history = await self._store.database.read(read_history)
            request = request._replace(history=history, keep_pending=job.keep_pending)
        try:
            await run_agent(self._agent, request, session, LIVE_EXECUTORS, user=job.user, deps=deps)
        except NotPending:  # A person may have decided just before the timeout.
            if not expired_ids:
                raise

    async def _get_approval_timeouts(self, session: str, status: JobStatus) -> dict[str, float]:
        """Return the seconds left by pending id in `session` at `status`, for approvals only."""
        if status.phase != "paused" or self._approval_seconds == math.inf:
            return {}
        return {
            pending.id: pending.at + self._approval_seconds - time.time()
            for pending in (await self._store.load_recent_state(session)).pending
            if pending.reason in ("approval", "tainted")
        }

    def _get_own_job(self, status: JobStatus) -> Job | None:
        route = Route(activity.client(), activity.info().task_queue, self._agent.name)
        return status.job if status.job and status.job.route == route.name else None


class _Attempt:
    """One execution of an activity. `status` is from before the run in `ctx` took its lease."""

    status = JobStatus("finished")
    ctx: Context[Any] | None = None
    is_draining = False
    is_prompt_cleared = False

    def request_drain(self) -> None:
        """Suspend the run at the end of its current step."""
        self.is_draining = True
        if self.ctx:
            self.ctx.suspend()


_current_attempt = ContextVar[_Attempt]("attempt")


class _WorkerExtension(Extension):
    """Connects a run to the activity that executes it."""

    order = Order.INTERFACE

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        attempt = _current_attempt.get()
        if attempt.ctx:  # The agent is its own sub-agent, or a handoff returned to it.
            return await proceed(prompt)
        attempt.ctx = ctx
        try:
            await _verify_job(ctx, attempt.status)
            if attempt.is_draining:
                raise Suspended("The worker is shutting down.")
            return await proceed(prompt)
        except asyncio.CancelledError:  # A shutdown does not end the run.
            ctx.suspend()
            raise
        except (SessionBusy, StoreError) as error:  # These are transient, so Temporal retries.
            raise Suspended(str(error)) from error

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        attempt = _current_attempt.get()
        if not attempt.is_prompt_cleared and (job := attempt.status.job):
            attempt.is_prompt_cleared = True  # The journal is saved before each request.
            number = attempt.status.session_number
            await ctx.store.database.write(lambda tx: jobs.clear_prompt(tx, number, job))
        return await proceed(request)


async def _verify_job(ctx: Context[Any], initial_status: JobStatus) -> None:
    """Raise if the job ended or was replaced between `initial_status` and the lease of `ctx`."""
    job = initial_status.job
    assert job is not None
    status = await ctx.store.database.read(partial(jobs.read_status, session=ctx.session))
    if status.cancelled_by is not None:
        raise Halted("cancelled", f"by {status.cancelled_by}")
    is_replaced = status.job is None or status.job.id != job.id
    if is_replaced and not ctx.state.run.has_prompt:
        raise FleetError("The job was withdrawn before its run started.")
    if is_replaced and status.job and not status.job.is_new_run:
        raise Suspended("The run has a newer job.")
    if status.entry_count != initial_status.entry_count:
        entries = await ctx.store.entries(ctx.session, job.start_index)
        errors = [restore_error(entry) for entry in entries if isinstance(entry, Ended)]
        if jobs.compute_phase(job, entries) == "finished" and errors and errors[-1]:
            raise errors[-1]


async def _check_crash_count(store: Store, session: str, status: JobStatus) -> None:
    """Raise `RunFailed` if `status` and `store` show repeated crashes at one step of `session`."""
    start_times: list[float] = []
    for index, entry in enumerate(status.entries, status.entry_count - len(status.entries)):
        if isinstance(entry, Reply | ToolResult | Ended):
            start_times.clear()
        elif isinstance(entry, Started) and index >= status.drained_length:
            start_times.append(entry.at)
    if len(start_times) < _MAX_CRASH_COUNT:
        return
    if await _find_child_progress_time(store, session) <= start_times[-_MAX_CRASH_COUNT]:
        raise RunFailed(
            "RunFailed",
            f"The run was interrupted {_MAX_CRASH_COUNT} times at the same step. Check the "
            "workers' logs for the cause, such as a tool that exhausts memory, then resume it.",
        )


async def _find_child_progress_time(store: Store, session: str) -> float:
    """Read from `store` when any descendant of `session` last finished a call or a run."""
    timestamps = [0.0]
    for child in await store.sessions(parent=session):
        entries = await store.entries(child.id)
        timestamps += [entry.at for entry in entries if isinstance(entry, ToolResult | Ended)]
        timestamps.append(await _find_child_progress_time(store, child.id))
    return max(timestamps)


def _build_retry_error(session: str, error: BaseException) -> ApplicationError:
    """Log `session`'s `error`. Return a retryable failure without its message (user content)."""
    cause = error.__cause__ if isinstance(error, Suspended) and error.__cause__ else error
    class_name, is_busy = type(cause).__name__, isinstance(cause, SessionBusy)
    if not is_busy:
        log.warning("Session %r will be retried: %s", session, _format_error(cause))
    # Temporal omits benign failures from its failure metrics.
    category = ErrorCategory.BENIGN if isinstance(cause, Error) else ErrorCategory.UNSPECIFIED
    return ApplicationError(
        class_name,
        type=class_name,
        next_retry_delay=timedelta(seconds=1) if is_busy else None,
        category=category,
    )


def _format_error(error: BaseException) -> str:
    """Return the message of `error`, or its traceback if it is unexpected, with secrets masked."""
    is_expected = isinstance(error, Error)
    return mask_secrets(str(error)) if is_expected else format_traceback(error)


def _configure_sandbox(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Pass this package through the sandbox of `runner`, to avoid an import for each workflow."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    restrictions = runner.restrictions.with_passthrough_modules("loopwright")
    return dataclasses.replace(runner, restrictions=restrictions)
