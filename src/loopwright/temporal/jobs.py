"""The `lw_jobs` table, which has at most one unfinished job for each session.

A row stores the prompt, the history and the limits, so that Temporal never receives them. A job's
phase is derived from the journal, so a crash cannot make the two inconsistent.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from loopwright.journal.database import Database, Transaction
from loopwright.journal.decisions import mask_decisions
from loopwright.journal.entries import Decision, Ended, Entry, Started, encode, generate_id, now
from loopwright.journal.run_request import RunRequest, check_run_request
from loopwright.journal.state import State
from loopwright.messages import Message, Prompt, Reply, ToolResult
from loopwright.result import Halted
from loopwright.store import checkpoints, entry_rows, inbox, leases
from loopwright.store.leases import Lease, UserFilter

_NOT_STARTED = -1
_CLIENT_TIMEOUT_SECONDS = 30  # After this, a new job's client may have exited before signaling.

# The cascade makes `delete`, `delete_user` and `prune` delete the job too. `seen` is the journal's
# length while the run is paused, _NOT_STARTED before it starts, and otherwise NULL.
_CREATE_TABLE = """
CREATE TABLE IF NOT EXISTS lw_jobs (
    session BIGINT PRIMARY KEY REFERENCES lw_sessions (num) ON DELETE CASCADE,
    route TEXT NOT NULL, owner TEXT, key TEXT NOT NULL, fresh BOOLEAN NOT NULL,
    start BIGINT NOT NULL, budget BYTEA NOT NULL, prompt BYTEA, seen BIGINT, at FLOAT8 NOT NULL)
"""
_ADD_COLUMNS = """
ALTER TABLE lw_jobs ADD IF NOT EXISTS previous BYTEA,
    ADD IF NOT EXISTS drained BIGINT NOT NULL DEFAULT 0, ADD IF NOT EXISTS last_message BIGINT,
    ADD keep_pending BOOLEAN NOT NULL DEFAULT FALSE, ADD kept_calls BYTEA, ADD history BYTEA
"""
_SET_ROUTE = f"UPDATE lw_jobs SET route = ?, seen = {_NOT_STARTED}, at = 0"

type Phase = Literal["queued", "running", "paused", "finished"]


class Job(Struct, frozen=True):
    """A request to start (`is_new_run`) or resume the run with `key`, under `limits`."""

    route: str  # The task queue and the agent's name, separated by a slash.
    user: str | None  # The session's owner when the job was accepted. It runs only for that owner.
    key: str
    is_new_run: bool
    start_index: int  # The journal's length when the job was accepted.
    limits: dict[str, Any]
    previous: Job | None = None  # The paused job to restore if this job's prompt is never stored.
    keep_pending: bool = False
    kept_call_ids: tuple[str, ...] = ()  # The session's kept calls at `start_index`.

    @property
    def id(self) -> tuple[str, int]:
        return self.key, self.start_index

    def needs_start(self, state: State) -> bool:
        """Return whether it is a new run whose prompt is not in `state` yet."""
        run = state.get_keyed_run(self.key)
        return self.is_new_run and not (run and run.has_prompt)


class JobStatus(NamedTuple):
    """A session's `job` and `phase`. The phase `running` includes waiting for a worker."""

    phase: Phase
    job: Job | None = None
    session_number: int = 0
    entry_count: int = 0
    is_leased: bool = False
    entries: Sequence[Entry] = ()  # From the job's `start_index`. Empty while it is leased.
    prompt: Prompt | None = None  # As it was submitted, until the run's first step.
    cancelled_by: str | None = None  # Who cancelled the session since the job was accepted.
    has_cancellation_request: bool = False  # Whether that cancellation is still outstanding.
    drained_length: int = 0  # The journal's length when a worker last released it at shutdown.
    last_message_id: int | None = None  # The last inbox message sent before the job was accepted.

    @property
    def is_idle(self) -> bool:
        return self.phase in ("paused", "finished")

    @property
    def has_unapplied_cancellation(self) -> bool:
        is_cancelled_in_queue = self.phase == "queued" and self.cancelled_by is not None
        return not self.is_leased and (self.has_cancellation_request or is_cancelled_in_queue)


def create_table(tx: Transaction) -> None:
    """Create `lw_jobs` in `tx`, or add the columns that it lacks."""
    tx.lock("lw_jobs")
    sql = "SELECT 1 FROM pg_attribute WHERE attrelid = to_regclass('lw_jobs') AND attname = ?"
    if not tx.execute(sql, ("history",)).fetchone():
        tx.execute(_CREATE_TABLE)
        tx.execute(_ADD_COLUMNS)


def read_status(tx: Transaction, session: str) -> JobStatus:
    row = tx.execute(
        f"SELECT s.num, s.length, s.lease > {tx.now}, i.sender, i.kind, j.drained, j.prompt,"
        " j.last_message, j.route, j.owner, j.key, j.fresh, j.start, j.budget, j.previous,"
        " j.keep_pending, j.kept_calls"
        " FROM lw_sessions s LEFT JOIN lw_jobs j ON j.session = s.num"
        f" LEFT JOIN lw_inbox i ON i.session = s.num AND i.{inbox.IS_CANCELLATION_SQL}"
        " WHERE s.id = ?",
        (session,),
    ).fetchone()
    if row is None:
        return JobStatus("finished")
    number, length, is_leased, sender, kind, drained_length, prompt, last_message_id = row[:8]
    route, user, key, is_new_run, start_index, limits, previous_job = row[8:15]
    keep_pending, kept_ids = row[15:]
    job, entries = None, []
    if route is not None:
        previous_job = previous_job and msgspec.json.decode(previous_job, type=Job)
        limits = msgspec.json.decode(limits)
        kept_ids = tuple(msgspec.json.decode(kept_ids or b"[]"))
        job = Job(
            route, user, key, is_new_run, start_index, limits, previous_job, keep_pending, kept_ids
        )
        if length > start_index and not is_leased:
            entries = entry_rows.read_entries(tx, number, start_index)
    phase: Phase = "running" if is_leased else compute_phase(job, entries) if job else "finished"
    return JobStatus(
        phase,
        job,
        number,
        length,
        is_leased,
        entries,
        prompt=prompt and msgspec.json.decode(prompt, type=Prompt),
        cancelled_by=sender,
        has_cancellation_request=kind == inbox.CANCELLATION_REQUEST,
        drained_length=drained_length or 0,
        last_message_id=last_message_id,
    )


def read_history(tx: Transaction, session_number: int) -> tuple[Message, ...]:
    """Read in `tx` the `history` that was submitted with the job of `session_number`."""
    row = tx.execute("SELECT history FROM lw_jobs WHERE session = ?", (session_number,)).fetchone()
    return msgspec.json.decode(row[0], type=tuple[Message, ...]) if row and row[0] else ()


async def refresh_status(database: Database, session: str) -> JobStatus:
    """Read `session`'s status in `database`, after applying a cancellation or restoring a job."""
    status = await database.read(partial(read_status, session=session))
    must_restore = status.job and status.job.previous and status.phase == "finished"
    if must_restore or (status.job and status.has_unapplied_cancellation):
        return await database.write(partial(finalize_job, session=session))
    return status


def compute_phase(job: Job, entries: Sequence[Entry]) -> Phase:
    """Return the phase of `job`, given the `entries` from its `start_index`.

    A job whose run has ended is paused while calls are kept, so that a decision restarts it.
    """
    phase: Phase = "queued"
    kept_ids, has_prompt = set(job.kept_call_ids), not job.is_new_run
    is_other_run = False  # Another run replaces this one only when its prompt is stored.
    for entry in entries:
        _update_kept_ids(kept_ids, entry)
        if isinstance(entry, Started):
            is_other_run = not entry.resumed and not (job.is_new_run and entry.key == job.key)
        if phase == "queued" and job.is_new_run:  # A run outside the fleet may precede it.
            phase = "running" if isinstance(entry, Started) and entry.key == job.key else phase
        elif isinstance(entry, Started) and not is_other_run:
            phase = "running"
        elif isinstance(entry, Prompt):
            if is_other_run:
                return "finished"
            has_prompt = True
        elif isinstance(entry, Ended):
            if entry.is_requested_cancellation:
                return "finished"
            has_kept_calls = has_prompt and bool(kept_ids)
            # A rewind does not apply a decision on a kept call, so the job still has to.
            if not (is_other_run or (has_kept_calls and entry.reason == "rewound")):
                phase = "paused" if entry.status == "paused" or has_kept_calls else "finished"
            is_other_run = False
        elif isinstance(entry, Decision) and phase == "paused":
            phase = "running"
    return phase


def _update_kept_ids(kept_ids: set[str], entry: Entry) -> None:
    if isinstance(entry, Reply):
        kept_ids.difference_update(call.restores for call in entry.calls)
    elif isinstance(entry, ToolResult):
        (kept_ids.add if entry.reason == "kept" else kept_ids.discard)(entry.call)


def accept_request(
    tx: Transaction, route: str, session: str, request: RunRequest, user: UserFilter
) -> tuple[Literal["queued", "done", "cancelled"], Job | None]:
    """In `tx`, queue `request` on `route` for `session` and `user`, or raise as the agent would.

    Also return any preceding job.
    """
    initial_status, status = _lock_job(tx, session)
    job, number = status.job, status.session_number
    if job and user not in (UNSET, job.user):
        raise leases.build_unknown_session_error(session, user)
    is_retry = job and request.prompt and request.key == job.key
    is_transfer = job and job.route != route and not (request.prompt or request.decisions)
    if is_retry or (is_transfer and status.prompt):
        state = checkpoints.load_state(tx, session, number)
        if status.prompt:  # The journal may not bind the key yet.
            state.apply(RunRequest(status.prompt, request.key).build_started("", "start"))
            state.apply(status.prompt)
        try:
            if is_retry:  # The first request recorded the decisions.
                check_run_request(state, request._replace(decisions=()))
        except Halted:
            return "cancelled", None
        tx.execute(f"{_SET_ROUTE} WHERE session = ? AND route <> ?", (route, number, route))
        return "queued", job
    if job and request.prompt and status.phase != "paused":
        raise leases.build_session_busy_error(session)

    lease, state = _acquire_session(tx, session, status, user, create=bool(request.prompt or job))
    if job and job.needs_start(state):
        raise leases.build_session_busy_error(session)
    is_cancelled = initial_status.has_cancellation_request and not request.prompt
    try:
        if is_cancelled and lease.entry_count > initial_status.entry_count:
            raise Halted("cancelled")
        action = check_run_request(state, request)
    except Halted:  # Raising would roll back the cancellation.
        _release_session(tx, lease, state)
        return "cancelled", None
    _release_session(tx, lease, state, mask_decisions(state, request.decisions))
    if action == "return":
        return "done", None
    new_job = Job(route, lease.user, request.key, True, lease.entry_count, dict(request.limits))
    new_job = replace(new_job, kept_call_ids=tuple(state.kept_calls))
    if action == "start":
        previous_job = job and replace(job, previous=None)
        new_job = replace(new_job, previous=previous_job, keep_pending=request.keep_pending)
    else:
        limits = {**(job.limits if job else {}), **request.limits}
        key = state.prompted_run.started.key if state.prompted_run else ""
        new_job = replace(new_job, key=key, is_new_run=False, limits=limits)
    number = lease.session_number
    _write_job(tx, number, new_job, request if action == "start" else RunRequest(), _NOT_STARTED)
    # From here on, a cancellation row applies to this job.
    tx.execute(f"DELETE FROM lw_inbox WHERE session = ? AND {inbox.IS_CANCELLATION_SQL}", (number,))
    # This prevents `prune` from deleting an old session whose job is queued.
    timestamp = entry_rows.add_tiebreaker(now(), number)
    sql = "UPDATE lw_sessions SET updated = ?, status = coalesce(nullif(status, ''), ?)"
    tx.execute(f"{sql} WHERE num = ?", (timestamp, leases.QUEUED_STATUS, number))
    return "queued", job


def withdraw_job(tx: Transaction, session: str, key: str) -> None:
    """In `tx`, remove `session`'s job with `key` unless it started, and restore its predecessor."""
    _, status = _lock_job(tx, session)
    if status.job and status.job.key == key and status.phase == "queued":
        _remove_job(tx, session, status)
        sql = "UPDATE lw_sessions SET status = '' WHERE num = ? AND length = 0"
        tx.execute(sql, (status.session_number,))


def mark_job_due(tx: Transaction, session: str) -> None:
    """In `tx`, mark `session` for a worker to signal now, because its client could not."""
    sql = "UPDATE lw_jobs SET at = 0 FROM lw_sessions WHERE session = num AND id = ?"
    tx.execute(sql, (session,))


def fail_job(tx: Transaction, session: str, job: Job, end_entry: Ended) -> JobStatus:
    """In `tx`, record `end_entry` for `session`, whose run could not, and finalize `job`."""
    _, status = _lock_job(tx, session)
    if status.job and status.job.id == job.id:
        _record_end(tx, session, status, job, end_entry)
    return finalize_job(tx, session)


def finalize_job(tx: Transaction, session: str) -> JobStatus:
    """In `tx`, apply a cancellation, then remove `session`'s finished job or record its pause."""
    initial_status, status = _lock_job(tx, session)
    if status.job and status.job == initial_status.job and status.phase == "paused":
        clear_prompt(tx, status.session_number, status.job, paused_length=status.entry_count)
    return status


def _lock_job(tx: Transaction, session: str) -> tuple[JobStatus, JobStatus]:
    """Lock `session` in `tx`, and apply a cancellation or job end. Return old and new status."""
    tx.lock(f"lw_jobs {session}")  # The session may have no row to lock yet.
    tx.execute(f"SELECT 1 FROM lw_sessions WHERE id = ? {tx.for_update}", (session,))
    initial_status = status = read_status(tx, session)
    if (job := status.job) and status.has_unapplied_cancellation:
        end_entry = Ended("halted", "cancelled", f"by {status.cancelled_by}", at=now())
        _record_end(tx, session, status, job, end_entry)
        status = read_status(tx, session)
    while status.job and status.phase == "finished":
        status = _remove_job(tx, session, status)
    return initial_status, status


def _remove_job(tx: Transaction, session: str, status: JobStatus) -> JobStatus:
    """In `tx`, delete `session`'s job in `status`, restoring its predecessor if it has one."""
    if status.job and status.job.previous:
        # 0 differs from the journal's length, so a worker signals the restored job's workflow.
        _write_job(tx, status.session_number, status.job.previous, RunRequest(), seen_length=0)
        return read_status(tx, session)
    tx.execute("DELETE FROM lw_jobs WHERE session = ?", (status.session_number,))
    return status._replace(job=None, phase="finished", prompt=None)


def _record_end(
    tx: Transaction, session: str, status: JobStatus, job: Job, end_entry: Ended
) -> None:
    """In `tx`, append `job`'s `end_entry` to `session`, unless `status` has a cancellation."""
    user = UNSET if status.entry_count else job.user
    lease, state = _acquire_session(tx, session, status, user, create=True)
    entries: list[Entry] = []
    job_entries = entry_rows.read_entries(tx, lease.session_number, job.start_index)
    if lease.user != job.user:  # Release 0.1.0 let another user take a queued session.
        tx.execute("DELETE FROM lw_jobs WHERE session = ?", (lease.session_number,))
    elif compute_phase(job, job_entries) != "finished":
        is_start = job.needs_start(state)
        if is_start and (previous_run := state.prompted_run):
            previous_status = previous_run.ended.status if previous_run.ended else "running"
            end_entry = replace(end_entry, session_status=previous_status)
        request = RunRequest(status.prompt, job.key, limits=job.limits)
        agent = job.route.partition("/")[2]
        entries = [request.build_started(agent, "start" if is_start else "resume"), end_entry]
    _release_session(tx, lease, state, entries)


def _acquire_session(
    tx: Transaction, session: str, status: JobStatus, user: UserFilter, *, create: bool
) -> tuple[Lease, State]:
    """Lease (or `create`) `session` for `user` in `tx`, and apply any cancellation in `status`."""
    lease = leases.acquire_lease(tx, session, generate_id("fleet"), user=user, create=create)
    number = lease.session_number
    state = checkpoints.load_state(tx, session, number) if lease.entry_count else State(session)
    if status.has_cancellation_request:
        lease = inbox.apply_cancellation(tx, lease, state, status.cancelled_by or "")
    return lease, state


def _release_session(
    tx: Transaction, lease: Lease, state: State, entries: Sequence[Entry] = ()
) -> None:
    entry_rows.record_entries(tx, lease, state, entries)
    leases.release_lease(tx, lease, state.unresolved_call_count)


def _write_job(
    tx: Transaction, session_number: int, job: Job, request: RunRequest, seen_length: int
) -> None:
    fields = job.route, job.user, job.key, job.is_new_run, job.start_index, encode(job.limits)
    optional_values = request.prompt, request.history, job.previous, job.kept_call_ids
    optional_fields = [encode(value) if value else None for value in optional_values]
    tx.execute("DELETE FROM lw_jobs WHERE session = ?", (session_number,))
    tx.execute(
        "INSERT INTO lw_jobs (session, route, owner, key, fresh, start, budget, prompt, history,"
        " previous, kept_calls, keep_pending, seen, at, last_message)"
        f" VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {tx.now},"
        " (SELECT coalesce(max(id), 0) FROM lw_inbox WHERE session = ?))",
        (session_number, *fields, *optional_fields, job.keep_pending, seen_length, session_number),
    )


def clear_prompt(
    tx: Transaction, session_number: int, job: Job, paused_length: int | None = None
) -> None:
    """Delete `job`'s prompt and history in `tx`, once the journal has what guardrails admitted.

    Also set the `seen` column of `session_number` to `paused_length`.
    """
    tx.execute(
        "UPDATE lw_jobs SET prompt = NULL, history = NULL, seen = ?"
        " WHERE session = ? AND key = ? AND start = ?",
        (paused_length, session_number, *job.id),
    )


def mark_drained(tx: Transaction, session: str) -> None:
    """Record in `tx` that a worker released `session` at shutdown, which is not a crash."""
    sql = "UPDATE lw_jobs SET drained = length FROM lw_sessions WHERE session = num AND id = ?"
    tx.execute(sql, (session,))


def transfer_jobs(tx: Transaction, source: str, target: str) -> list[str]:
    """In `tx`, move every job from the route `source` to `target`, and return their sessions."""
    sql = f"{_SET_ROUTE} FROM lw_sessions WHERE session = num AND route = ? RETURNING id"
    return [row[0] for row in tx.execute(sql, (target, source)).fetchall()]


def list_unnotified_jobs(tx: Transaction, route: str) -> list[tuple[str, int, int]]:
    """Read in `tx` the id, number and `seen` of `route`'s sessions with an unsignaled change."""
    return tx.execute(
        "SELECT s.id, s.num, j.seen FROM lw_jobs j JOIN lw_sessions s ON s.num = j.session"
        f" WHERE j.route = ? AND j.seen IS NOT NULL AND CASE j.seen WHEN {_NOT_STARTED}"
        f" THEN j.at < {tx.now} - {_CLIENT_TIMEOUT_SECONDS} ELSE j.seen <> s.length OR s.num IN"
        f" (SELECT session FROM lw_inbox WHERE kind = {inbox.CANCELLATION_REQUEST}) END"
        f" ORDER BY j.seen = {_NOT_STARTED}, random() LIMIT 100",
        (route,),
    ).fetchall()


def mark_notified(tx: Transaction, rows: Sequence[tuple[str, int, int]]) -> None:
    sql = "UPDATE lw_jobs SET seen = NULL WHERE session = ? AND seen = ?"
    tx.executemany(sql, sorted((number, seen_length) for _, number, seen_length in rows))
