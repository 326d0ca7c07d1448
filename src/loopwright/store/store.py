"""`Store` and `open_store`: every operation on sessions other than running an agent."""

import asyncio
import contextlib
import os
import re
import threading
import time
import weakref
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Mapping,
    Sequence,
)
from datetime import date, timedelta
from functools import partial, update_wrapper
from pathlib import Path
from typing import Any, Concatenate, get_args

from msgspec import UNSET

from loopwright.background import block_on
from loopwright.errors import (
    ConfigError,
    NotPending,
    UnknownSession,
    check_count,
    check_iterable,
    check_seconds,
    check_type,
    extra,
)
from loopwright.journal import decisions
from loopwright.journal.database import Database, Transaction
from loopwright.journal.decisions import Approvals, Denials, get_actor_name
from loopwright.journal.entries import (
    FORMAT,
    Cleared,
    Entry,
    RememberedApproval,
    Resolved,
    Revoked,
    generate_id,
    now,
)
from loopwright.journal.names import check_name, parse_duration, sanitize_query
from loopwright.journal.state import State
from loopwright.messages import Pending, Prompt
from loopwright.session_directories import remove_session_directories
from loopwright.store import archive, inbox, search_index, sessions, spend
from loopwright.store.backends import Backend
from loopwright.store.backends.memory import MemoryBackend
from loopwright.store.backends.sqlite import SqliteBackend
from loopwright.store.checkpoints import detach_state, read_since_checkpoint
from loopwright.store.entry_rows import read_entries
from loopwright.store.inbox import InboxMessage
from loopwright.store.leases import DEFAULT_LEASE_SECONDS, UserFilter, build_unknown_session_error
from loopwright.store.rewind import rewind_turns
from loopwright.store.schema import MAX_SESSION_ENTRIES
from loopwright.store.sessions import (
    Deletion,
    EvictionQueue,
    SessionInfo,
    SessionStatus,
    get_session_number,
)
from loopwright.store.writer import JournalWriter, WriterRegistry
from loopwright.threads import check_native_threads, in_thread

MEMORY_STORE_HINT = (
    "This store is in memory: it belongs to one agent in one process, and keeps the last "
    f"{sessions.MAX_UNNAMED_SESSIONS} finished sessions that have generated ids. "
    "Pass session= from the first run, or set store='sqlite:///runs.db'."
)


class RuntimeStore:
    """The methods that only the runtime calls. Each process calls `create_backend` on first use.

    A lease expires after `lease_seconds` unless it is renewed. A cancelled or timed-out run waits
    `abort_timeout` seconds to release its lease.
    """

    def __init__(
        self,
        create_backend: Callable[[], Backend] = MemoryBackend,
        *,
        lease_seconds: float = DEFAULT_LEASE_SECONDS,
        abort_timeout: float = 2.0,
    ) -> None:
        check_type("create_backend", create_backend, Callable, "a function (see open_store)")
        check_seconds("lease_seconds", lease_seconds)
        check_seconds("abort_timeout", abort_timeout, allow_zero=True)
        self._create_backend = create_backend
        self._timeouts = lease_seconds, abort_timeout
        self._registry: WriterRegistry | None = None
        self._lock, self._pid, self._evictions = threading.Lock(), os.getpid(), EvictionQueue()

    @property
    def database(self) -> Database:
        """The database, for extensions that have their own tables."""
        return self._get_registry().backend

    def _get_registry(self) -> WriterRegistry:
        check_native_threads()
        if self._pid != os.getpid():  # A forked child has none of its parent's threads or leases.
            self._lock, self._pid, self._evictions = threading.Lock(), os.getpid(), EvictionQueue()
            if self._registry and self._registry.backend.durable:
                self._registry = None
        with self._lock:
            if self._registry is None:
                self._registry = WriterRegistry(self._create_backend(), *self._timeouts)
            return self._registry

    async def prepare_database(self, create_tables: Callable[[Transaction], object]) -> Database:
        """Return the database, after committing `create_tables` once in this process."""
        registry = self._get_registry()
        if create_tables not in registry.completed_setups:
            await registry.backend.write(create_tables)
            registry.completed_setups.add(create_tables)
        return registry.backend

    def close(self) -> None:
        """Close the connections. A later call opens new ones, and a memory store starts empty."""
        with self._lock:
            if self._registry:
                self._registry.backend.close()
            self._registry = None

    async def open_writer(
        self,
        session: str | None,
        *,
        user: UserFilter = UNSET,
        parent: str | None = None,
        create: bool = True,
    ) -> JournalWriter:
        """Lease `session` until the returned writer is closed. None generates a session id.

        Raise SessionBusy if it has another writer. Raise UnknownSession if it does not match `user`
        or `parent`, or if it does not exist and `create` is False.
        """
        check_name("user", None if user is UNSET else user)
        check_name("session", None if parent else session)
        writer = JournalWriter(self._get_registry(), session or generate_id("run"))
        may_be_evicted = session and sessions.is_evictable(writer)
        try:
            await writer.open(user=user, parent=parent, create=create and not may_be_evicted)
        except UnknownSession as error:
            if writer.database.durable:
                raise
            raise UnknownSession(f"{error} {MEMORY_STORE_HINT}") from None
        return writer

    @contextlib.asynccontextmanager
    async def edit(self, session: str) -> AsyncIterator[JournalWriter]:
        """Open a writer for the existing `session`, and sync its entries when the block exits."""
        writer = await self.open_writer(sanitize_query("session", session), create=False)
        try:
            yield writer
            await writer.save(sync=True)
        finally:
            await writer.close()

    async def create(
        self,
        session: str,
        entries: Sequence[Entry],
        *,
        user: str | None,
        children: Mapping[str, list[Entry]] | None = None,
    ) -> None:
        """Store a new `session` of `user` with `entries`, and the journals of its `children`."""
        check_name("session", session or "")
        check_iterable("entries", entries, "a list of entries")
        check_type("children", children, Mapping | None, "a dict of journals by session id")
        rows = [archive.ArchivedSession(FORMAT, session, user, None, list(entries))]
        for id, journal in (children or {}).items():
            rows.append(archive.ArchivedSession(FORMAT, id, user, session, journal))
        validated_sessions = await in_thread(lambda: list(map(archive.validate_session, rows)))
        await self._run_synced_write(
            archive.insert_sessions, validated_sessions, self.database.durable
        )

    async def load_checkpoint(
        self, session: str, max_index: int = MAX_SESSION_ENTRIES
    ) -> tuple[State, list[Entry]]:
        """Return the state of `session` at a checkpoint up to `max_index`, and later entries."""
        session = sanitize_query("session", session)
        state, entries = await self.database.read(
            lambda tx: read_since_checkpoint(
                tx, session, get_session_number(tx, session), max_index
            )
        )
        detach_state(state, self.database, entries)
        return state, entries

    async def load_recent_state(self, session: str) -> State:
        """Return the state of `session`, without loading the entries before its checkpoint."""
        state, entries = await self.load_checkpoint(session)
        await in_thread(state.apply_all, entries)
        return state

    def schedule_eviction(self, writer: JournalWriter, result: object) -> Awaitable[None]:
        """Let a memory store evict the session of `writer` after `result` is garbage-collected."""
        return self._evictions.add_session(writer, result)

    async def _run_read[*Args, T](self, work: Callable[[Transaction, *Args], T], *args: *Args) -> T:
        return await self.database.read(lambda tx: work(tx, *args))

    async def _run_synced_write[*Args, T](
        self, work: Callable[[Transaction, *Args], T], *args: *Args
    ) -> T:
        return await self.database.write(lambda tx: work(tx, *args), sync=True)


class Store(RuntimeStore):
    """Sessions and spend. Get one from `open_store` or `agent.store`.

    Where a method takes `user`, a name selects that user's data, None selects data with no owner,
    and omitting it selects everything. `tenant` selects the data of one tenant's users. `by` is the
    name to record, by default the OS user's.

    A database failure raises `StoreError`.

    Leases:
        A run leases its session before its first request. Until it releases the lease, another run,
        `decide` and `delete` raise `SessionBusy`. A lease lasts 10 s. Each save and a background
        thread renew it, so a slow tool or a blocked event loop does not lose it. If gevent has
        patched any module, before or after the import, runs and store methods raise `ConfigError`.

        The lease of a dead process is free immediately on SQLite, and within 10 s on Postgres. That
        of a suspended process is free within 10 s. A process that is suspended inside a transaction
        blocks all SQLite writers until it continues or is killed. Postgres ends that transaction
        after 5 s, and the lease is free within 15 s.

        A process whose lease was taken over gets `SessionBusy`, and cannot append entries, reserve
        spend or start a write tool. The exception is a write whose intent it had stored and
        confirmed just before it was suspended. The new owner reports that write as `interrupted`.

    Timeouts:
        A transaction raises `StoreError` after 20 s on a locked SQLite file, or after 30 s without
        a Postgres lock, response or reconnection. A run that is cancelled or exceeds
        `Budget(seconds=)` waits 2 s for its last save, plus 2 s for each level of running
        sub-agents, and then logs a warning and ends. If that save never succeeds, the lease expires
        and the session is `interrupted`.

    Durability:
        Every save survives a killed process. On Postgres it also survives a crash of the server,
        even if `synchronous_commit` is off. On SQLite, a crash of the machine preserves everything
        up to the latest write intent, `decide`, `send`, import or deletion. Later replies, results
        and charges may be lost.
    """

    @property
    def sync(self) -> BlockingStore:
        """The blocking form of each method, as in `store.sync.pending()`."""
        return BlockingStore(self)

    async def sessions(
        self,
        *,
        user: UserFilter = UNSET,
        tenant: str | None = None,
        agent: str | None = None,
        status: SessionStatus | None = None,
        search: str | None = None,
        parent: str | None = None,
        before: float | None = None,
        limit: int = 50,
    ) -> list[SessionInfo]:
        """Return the latest `limit` sessions of `user`, `tenant`, `agent` and `status`.

        Args:
            search: Words that must all occur in a session's prompts, answers and tool arguments,
                or a substring of its id, its user or the start of its first prompt.
            parent: List this session's sub-agent sessions, which are otherwise omitted.
            before: The `updated` value of the last session on the previous page.

        Search matching:
            - Words match whole, in any order, without regard to case or accents, and are not
              stemmed. Quotes, `*` and `OR` are not operators.
            - `48213` matches `#48213`, `ORD-48213` and, having at least four digits, `ORD48213`,
              but not `482130`. A whole email address matches only that address, and each word in it
              also matches. Scripts without spaces match by pairs of adjacent characters.
            - The substring match ignores case, and covers the first 200 characters of the first
              prompt.
            - Imported history, arguments that an approver edited, and rewound turns are indexed.
            - Instructions, system and extension messages, reasoning, tool results, attachments and
              undelivered messages are not indexed, so a search reveals nothing that the server
              hides from a user. Sub-agents and programs are searched only with `parent`.

        Search index:
            - It is FTS5 on SQLite and in memory, and a `tsvector` with GIN on Postgres. It holds a
              6-byte hash of each distinct word. Deleting a session removes its hashes, also from
              the bytes of an SQLite file.
            - A session is indexed when its run ends or pauses, and when it is imported or forked.
              Above 500 entries, it is indexed each time that it grows by a tenth.
            - A search first indexes whatever is missing, including running and crashed sessions,
              those of sub-agents, those of a memory store, and those from format 1. If it cannot
              write, as on a replica, it logs a warning and uses the existing index.
            - The index takes the first 20,000 distinct words in the first 1,000,000 characters of a
              message, and 80,000 words of a run. Postgres omits a run that would take its session
              past 80,000. Only the first 256 words of a query count.
        """
        if status is not None and status not in (statuses := get_args(SessionStatus)):
            raise ConfigError(f"status must be one of {', '.join(statuses)}, got {status!r:.80}.")
        check_count("limit", limit, 0)
        if before is not None:
            check_seconds("before", before, allow_zero=True)
        parent = sanitize_query("parent", parent or "")
        conditions = {
            "parent = ?" if parent else "parent IS NULL": parent,
            "agent = ?": _sanitize_filter("agent", agent),
            "live_status = ?": status,
            "updated < ?": before and float(before),
        }
        user, search = _sanitize_filter("user", user), _sanitize_filter("search", search)
        if search:
            await search_index.update_index(self.database, parent)
        filters = user, search or "", tenant
        return await self._run_read(sessions.list_sessions, conditions, limit, *filters)

    async def info(self, session: str) -> SessionInfo:
        """Return the summary of `session`."""
        conditions = {"id = ?": sanitize_query("session", session)}
        if not (matches := await self._run_read(sessions.list_sessions, conditions, 1, UNSET)):
            raise build_unknown_session_error(session)
        return matches[0]

    async def entries(self, session: str, start: int = 0) -> list[Entry]:
        """Return the journal of `session` from index `start`."""
        check_type("start", start, int, "an integer")
        session = sanitize_query("session", session)
        return await self.database.read(
            lambda tx: read_entries(tx, get_session_number(tx, session), max(start, 0))
        )

    async def state(self, session: str) -> State:
        """Return the state folded from the journal of `session`."""
        return await in_thread(State, session, await self.entries(session))

    async def pending(
        self,
        session: str | None = None,
        *,
        user: UserFilter = UNSET,
        tenant: str | None = None,
        limit: int = 1000,
    ) -> list[Pending]:
        """Return the pending calls of `session`, or of `limit` sessions of `user` or `tenant`.

        Writes that a crash interrupted are included. A sub-agent's interrupted write is listed once
        its session is resumed.

        Calls kept by keep_pending:
            The model receives a provisional result that says that the call is still pending, and a
            repeat with the same arguments is refused. After a decision, `resume` continues the
            latest run. It adds a reply that repeats the call under a new id, at no cost, and then
            the real result. The `steps` limit counts again from that reply, and the other limits
            cover the whole run.

            A prompt without `keep_pending`, `cancel` and a fork each close the kept calls, and the
            model is told. A result that was already supplied still reaches the model after such a
            prompt.
        """
        check_count("limit", limit, 0)
        session, user = _sanitize_filter("session", session), _sanitize_filter("user", user)
        return await self._run_read(sessions.list_pending_calls, session, user, limit, tenant)

    async def decide(
        self,
        session: str,
        *,
        approve: Approvals = (),
        deny: Denials = (),
        results: Mapping[str, Any] | None = None,
        remember: bool = False,
        by: str | None = None,
    ) -> list[Pending]:
        """Record decisions for the next `resume` of `session`, and return the calls still pending.

        `approve`, `deny`, `results`, `remember` and `by` are as for `Agent.resume`.

        Either all of the decisions are recorded, or none is.

        External calls and questions:
            - A call whose `needs_result` is true cannot be approved, and is not passed to an
              `approver`. An external call that also needs approval is pending twice: for the
              approval, and then for its result.
            - A result is any value that a tool may return, including media, and passes result
              guardrails. Supply a `ToolError` for a failure, or deny a call that was not executed.
            - A supplied `OutcomeUnknown`, a new prompt or a cancellation leaves the outcome
              unknown, unless the tool is `read_only`. Any other supplied exception raises
              `ConfigError`.
            - Consecutive external calls of one reply are listed together, in the order in which to
              execute them. `Pending.id` can serve as an idempotency key.
        """
        entries = decisions.build_decisions(approve, deny, results, by, remember)
        async with self.edit(session) as writer:
            decisions.check_decisions(writer.state, entries)
            writer.extend(decisions.mask_decisions(writer.state, entries))
        return writer.state.pending

    async def list_approvals(self, session: str) -> list[RememberedApproval]:
        """Return the remembered approvals of `session` and its sub-agents, oldest first."""
        return list((await self.load_recent_state(session)).remembered_approvals.values())

    async def revoke_approval(self, session: str, id: str, *, by: str | None = None) -> None:
        """Record that `by` revoked the remembered approval `id` of `session`."""
        check_type("id", id, str, "the id of a remembered approval")
        async with self.edit(session) as writer:
            if id not in writer.state.remembered_approvals:
                raise NotPending(f"Session {session!r} has no remembered approval {id!r:.80}.")
            writer.add(Revoked(id, get_actor_name(by), now()))

    async def clear_taint(self, session: str, *, by: str | None = None, reason: str = "") -> None:
        """Record that `by` trusts all the text that `session` has read so far, for `reason`."""
        reason = sanitize_query("reason", reason)
        async with self.edit(session) as writer:
            writer.add(Cleared(get_actor_name(by), reason, now()))

    async def resolve_write(self, session: str, write: str, *, by: str | None = None) -> None:
        """Record that `by` has checked the unknown write whose id is `write`, in `session`.

        Later calls of its tool then need no decision. `State.unknown_writes` lists the ids.
        """
        check_type("write", write, str, "the id of an unknown write")
        async with self.edit(session) as writer:
            if write not in writer.state.unknown_writes:
                raise NotPending(f"Session {session!r} has no unknown write with id {write!r}.")
            writer.add(Resolved(write, get_actor_name(by), now()))

    async def rewind(self, session: str, turn_count: int = 1, *, by: str | None = None) -> Prompt:
        """Record that `by` removed the last `turn_count` prompts of `session`, with their replies.

        Return the first of those prompts, which `Agent.run` accepts to regenerate its answer.
        Spend, taint and writes are not undone, and the model is told of the writes.

        The turns stay in the journal, and their pending calls are closed. A call that repeats one
        of their writes with the same arguments is pending as `interrupted`. The model is also told
        how a call that was kept from an earlier turn has ended.
        """
        check_count("turn_count", turn_count)
        async with self.edit(session) as writer:
            return await rewind_turns(writer, turn_count, get_actor_name(by))

    async def send(
        self, session: str, text: str, *, by: str | None = None, key: str | None = None
    ) -> None:
        """Queue `text` from `by` for the next model call of `session`, in this or a later run.

        If `by` has already sent a message with `key` to `session`, nothing is queued.
        """
        check_name("key", key)
        if not (text := sanitize_query("text", text)).strip():
            raise ConfigError(f"The message is empty or only whitespace, got text={text!r:.40}.")
        session, sender = sanitize_query("session", session), get_actor_name(by)

        def insert_message(tx: Transaction) -> None:
            number = inbox.get_session_row(tx, session, lock=True).number
            if key is None or inbox.claim_message_key(tx, number, sender, key):
                inbox.insert_row(tx, number, inbox.MESSAGE, sender, text)

        await self._run_synced_write(insert_message)

    async def inbox(self, session: str) -> list[InboxMessage]:
        """Return the messages sent to `session` that no run has received yet, oldest first."""
        session = sanitize_query("session", session)
        return await self._run_read(
            lambda tx: inbox.list_messages(tx, inbox.get_session_row(tx, session).number)
        )

    async def cancel(self, session: str, *, by: str | None = None) -> None:
        """Cancel the run of `session` in any process, close its pending calls, and record `by`.

        Wait up to 15 s for the run to release the session. If it does not, the request stays
        stored until the run or the session's next writer applies it.

        A running run raises `Halted` with the reason `cancelled`. A paused, halted, failed or
        interrupted run is recorded as cancelled. A finished run is unaffected.

        A write that this stops while it is running stays pending as `interrupted`. The calls after
        it that need no decision also stay open, and run if the session is resumed.

        If the run pauses or its process dies first, the next writer records the cancellation before
        anything else: `resume` raises `Halted`, `decide` finds no pending calls, and a new prompt
        runs normally. Once the cancellation is recorded, an explicit `resume` continues the run.
        """
        session, sender = sanitize_query("session", session), get_actor_name(by)
        registry = self._get_registry()
        backend = registry.backend

        def try_apply_request(tx: Transaction) -> bool:
            return inbox.try_apply_cancellation(tx, session, backend.lease_owner, registry.writers)

        def submit_request(tx: Transaction) -> bool:
            inbox.request_cancellation(tx, session, sender)
            return try_apply_request(tx)

        is_applied = await backend.write(submit_request, sync=True)
        # The deadline exceeds the lease, so that a dead owner's lease expires first.
        delay, deadline = 0.005, time.monotonic() + 1.5 * registry.lease_seconds
        while not is_applied and time.monotonic() < deadline:
            if session in registry.writers:
                await registry.deliver_cancellations()
            await asyncio.sleep(delay := min(delay * 2, 0.1))
            is_applied = await backend.write(try_apply_request)

    async def usage(
        self,
        *,
        by: Sequence[spend.Grouping] = ("user", "day", "model"),
        user: UserFilter = UNSET,
        tenant: str | None = None,
        since: date | None = None,
    ) -> list[spend.Spend]:
        """Return the spend of `user` or `tenant` from the UTC day `since`, grouped by `by`.

        `by` may contain `user`, `day`, `model`, `pool` and `tenant`.
        """
        check_type("since", since, date | None, "a date")
        check_type("by", by, Collection, "a list of field names")
        for field in by:
            check_type("Each of by", field, str, "a field name")
        first_day, user = since.isoformat()[:10] if since else "", _sanitize_filter("user", user)
        account = None if user is UNSET else user or ""  # Anonymous spend is stored under "".
        return await self._run_read(spend.build_usage_report, by, account, first_day, tenant)

    async def export(self, session: str) -> str:
        """Return `session` and its sub-agents' sessions as JSON Lines."""
        return await self._run_read(archive.export_session, sanitize_query("session", session))

    async def import_(self, text: str) -> list[str]:
        """Store the exported sessions in `text` atomically, and return their ids.

        No existing session is replaced, and no spend is added.
        """
        check_type("text", text, str, "the string that export returns")
        validated_sessions = await in_thread(archive.parse_archive, text)
        await self._run_synced_write(
            archive.insert_sessions, validated_sessions, self.database.durable
        )
        return [archived_session.session for archived_session, _ in validated_sessions]

    async def delete(self, session: str) -> None:
        """Delete `session` and its sub-agents' sessions. Their spend still counts.

        Its checkpoint, and its workspace on this machine, are deleted too.
        """
        session = sanitize_query("session", session)
        await self._finish_deletion(await self._run_synced_write(sessions.delete_session, session))

    async def delete_user(self, user: str) -> int:
        """Delete the sessions, spend and registered rows of `user`. Return the session count.

        The user's memories are deleted too. Spend from a pool is kept, under a random name.
        """
        check_name("user", user or "")
        return await self._finish_deletion(await self._run_synced_write(sessions.delete_user, user))

    async def prune(self, older_than: timedelta) -> int:
        """Delete sessions idle for `older_than` that have no pending calls. Return the count.

        Running sessions are kept.
        """
        cutoff_time = now() + 0.001 - parse_duration("older_than", older_than)
        total_count = 0
        cursor: int | None = 0
        while cursor is not None:
            prune_batch = partial(sessions.prune_batch, cutoff_time=cutoff_time, cursor=cursor)
            deletion, cursor = await self.database.write(prune_batch)
            total_count += await self._finish_deletion(deletion)
        return total_count

    async def _finish_deletion(self, deletion: Deletion) -> int:
        await remove_session_directories(self.database, deletion.directory_names)
        return deletion.count


def _make_blocking[**P, T](
    method: Callable[Concatenate[Store, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingStore, P], T]:
    def call_method(self: BlockingStore, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(method(self.store, *args, **kwargs))

    update_wrapper(call_method, method)
    return call_method


class BlockingStore:
    """The methods of `store`, with the same parameters and results. Each blocks until it ends."""

    def __init__(self, store: Store) -> None:
        self.store = store

    sessions = _make_blocking(Store.sessions)
    info = _make_blocking(Store.info)
    entries = _make_blocking(Store.entries)
    state = _make_blocking(Store.state)
    pending = _make_blocking(Store.pending)
    decide = _make_blocking(Store.decide)
    list_approvals = _make_blocking(Store.list_approvals)
    revoke_approval = _make_blocking(Store.revoke_approval)
    clear_taint = _make_blocking(Store.clear_taint)
    resolve_write = _make_blocking(Store.resolve_write)
    rewind = _make_blocking(Store.rewind)
    send = _make_blocking(Store.send)
    inbox = _make_blocking(Store.inbox)
    cancel = _make_blocking(Store.cancel)
    usage = _make_blocking(Store.usage)
    export = _make_blocking(Store.export)
    import_ = _make_blocking(Store.import_)
    delete = _make_blocking(Store.delete)
    delete_user = _make_blocking(Store.delete_user)
    prune = _make_blocking(Store.prune)


def _sanitize_filter[T: UserFilter](parameter: str, value: T) -> T | str:
    return value if value is None or value is UNSET else sanitize_query(parameter, value)


_stores_by_location: weakref.WeakValueDictionary[object, Store] = weakref.WeakValueDictionary()


def open_store(url: str | Path | Store | None = None) -> Store:
    """Return the store at `url`: `sqlite:///path`, a `.db` path or `postgresql://...`.

    Calls in one process with the same location share a store. None creates a new memory store.

    The tables are named `lw_*`. They are created on first use, even if many processes start at
    once. An older format is migrated on connection, in one transaction, and a newer store or export
    is refused without any change. No call of `close` is needed before an exit or a fork.

    Memory:
        A finished session that was neither named nor continued can be evicted once its `Result` is
        garbage-collected. At least the last 256 of these are kept, as are all other sessions.

    SQLite:
        An absolute path is written `sqlite:////abs/runs.db`. The file and its side files have mode
        0600. A writing process keeps an empty `-holder_*` file locked, to show that it is alive.
        Deleted text is overwritten, in the write-ahead log too.

    Postgres:
        - The URL takes any libpq option, such as `options=-csearch_path%3Dmy_schema` for a separate
          schema. `pool_size` (default 8) limits the connections and threads of each process.
          `timeout` (default 30, at most 999) limits each statement, lock wait and reconnection, in
          seconds.
        - PgBouncer works in transaction mode. No statement is prepared, and no setting or lock
          outlives a transaction.
        - A restart shorter than `timeout` only delays runs. A commit whose response was lost is not
          repeated.
        - The first connection is retried until `timeout` if it times out or the server reports, in
          English, that it is starting, so a serverless database can resume. Other failures, such as
          a refused connection or a wrong password, are raised immediately.
        - For an expiring password such as an IAM token, omit it from the URL, add `passfile=PATH`,
          and rewrite that file before it expires. Each new connection reads the file.
        - A failover to an asynchronous replica can lose commits, including write intents. A run in
          progress detects that and stops.
        - The server logs a failed statement with its values, which may include users' text. Set
          `log_min_error_statement = panic` for the role to prevent that.
    """
    if isinstance(url, Store):
        return url
    if url is None or url == "sqlite:///:memory:":
        return Store()
    if isinstance(url, Path) or re.fullmatch(r"(?i)(?!.*://).+\.(db|sqlite3?)", str(url)):
        url = f"sqlite:///{url}"
    scheme, _, location = str(url).partition("://")
    if scheme.lower() == "sqlite" and location.startswith("/") and location[1:]:
        try:
            path = Path(location[1:]).expanduser().resolve()
        except (ValueError, RuntimeError) as error:
            raise ConfigError(f"store must be a valid path, got {url!r:.80}: {error}") from None
        return _stores_by_location.setdefault(path, Store(partial(SqliteBackend, path)))
    if scheme.lower() in ("postgres", "postgresql"):
        with extra("postgres"):
            from loopwright.store.backends.postgres import PostgresBackend
        create_backend = partial(PostgresBackend, f"postgresql://{location}")
        return _stores_by_location.setdefault(url, Store(create_backend))
    raise ConfigError(
        "store must be None, 'sqlite:///relative/path.db', 'sqlite:////absolute/path.db' "
        "or 'postgresql://...'."
    )
