"""List, delete, prune and evict sessions."""

import re
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from msgspec import UNSET, Struct

from loopwright.journal.database import Transaction, batch_parameters
from loopwright.journal.names import qualify_name
from loopwright.messages import Pending
from loopwright.session_directories import read_directory_names, remove_session_directories
from loopwright.store import inbox, leases, search_index, spend
from loopwright.store.checkpoints import load_state
from loopwright.store.leases import UserFilter
from loopwright.store.schema import HAS_TENANT_SQL, MAX_SESSION_ENTRIES, build_tenant_prefix_sql
from loopwright.store.search_query import build_search_condition
from loopwright.store.writer import JournalWriter

SessionStatus = Literal["running", "interrupted", "paused", "done", "halted", "failed"]

MAX_UNNAMED_SESSIONS = 256
"""The number of finished sessions with generated ids that a memory store retains."""

_GENERATED_ID = re.compile(r"run_[0-9a-f]{20}")
_PRUNE_BATCH_SIZE = 200
_MAX_CACHED_SESSIONS = 2000


class SessionInfo(Struct, frozen=True):
    """The summary of the session `id`, with its owner `user`, `parent`, `agent` and `title`.

    `created` and `updated` are Unix times. `length` counts journal entries, and `steps` and
    `tokens` are totals. `cost` is in USD, or None if any request had no known price. The `status`
    "interrupted" means that its process died during a run. `reason` is the reason of a halt, the
    class name of a failure's exception, or "forked" for a fork that has not been continued.
    """

    id: str
    user: str | None
    parent: str | None
    agent: str
    title: str
    created: float
    updated: float
    length: int
    steps: int
    tokens: int
    cost: float | None
    status: SessionStatus
    reason: str = ""


def list_sessions(
    tx: Transaction,
    conditions: dict[str, Any],
    limit: int,
    user: UserFilter,
    search: str = "",
    tenant: str | None = None,
) -> list[SessionInfo]:
    """Read in `tx` the latest `limit` matches of `user`, `search`, `tenant` and `conditions`."""
    is_leased_sql, parameters = leases.build_live_lease_condition(tx, conditions.get("id = ?"))
    filters = list(conditions.items())
    if user is not UNSET:
        filters.append(("owner IS NULL", True) if user is None else ("owner = ?", user))
    if prefix := qualify_name(tenant, ""):
        filters.append((f"{HAS_TENANT_SQL} AND {build_tenant_prefix_sql(tx)} = ?", prefix))
    clauses = ["length > 0"]
    for sql, value in filters:
        if value is not None:
            clauses.append(sql)
            parameters += [value] * sql.count("?")
    if search:
        search_sql, search_parameters = build_search_condition(tx, search, len(prefix))
        clauses.append(search_sql)
        parameters += search_parameters
    rows = tx.execute(
        "SELECT id, owner, parent, agent, title, created, updated, length, steps, tokens, usd,"
        " live_status, CASE WHEN status = 'running' THEN '' ELSE reason END"
        f" FROM (SELECT *, CASE WHEN status = 'running' AND NOT {is_leased_sql}"
        " THEN 'interrupted' ELSE status END AS live_status FROM lw_sessions) AS sessions"
        f" WHERE {' AND '.join(clauses)} ORDER BY updated DESC LIMIT ?",
        (*parameters, limit),
    )
    return [SessionInfo(*row) for row in rows.fetchall()]


def list_pending_calls(
    tx: Transaction, session: str | None, user: UserFilter, limit: int, tenant: str | None
) -> list[Pending]:
    conditions = {"live_status <> ?": "running", "id = ?": session}
    infos = list_waiting_sessions(tx, conditions, user, limit, tenant)
    return [pending for info in infos for pending in _read_pending_calls(tx, info.id)]


def _read_pending_calls(tx: Transaction, session: str) -> list[Pending]:
    return load_state(tx, session, get_session_number(tx, session)).pending


class PendingCallCache:
    """The pending calls of a store's recently listed sessions, so that a poll folds no journal."""

    def __init__(self) -> None:
        self._items: dict[str, tuple[SessionInfo, list[Pending]]] = {}

    def load_calls(self, tx: Transaction, info: SessionInfo) -> list[Pending]:
        """Return the calls of the session `info`, which are read in `tx` if it has changed."""
        cached_info, calls = self._items.get(info.id, (None, []))
        if cached_info != info:
            calls = _read_pending_calls(tx, info.id)
            if len(self._items) >= _MAX_CACHED_SESSIONS:
                self._items.clear()
            self._items[info.id] = info, calls
        return calls


def list_waiting_sessions(
    tx: Transaction, conditions: dict[str, Any], user: UserFilter, limit: int, tenant: str | None
) -> list[SessionInfo]:
    """Read in `tx` the latest `limit` matches that may have pending calls."""
    # Without the subquery, SQLite would scan every session in `updated` order.
    is_waiting_sql = "num IN (SELECT num FROM lw_sessions WHERE waiting > 0) AND parent IS NULL"
    return list_sessions(tx, {is_waiting_sql: True} | conditions, limit, user, tenant=tenant)


def get_session_number(tx: Transaction, session: str) -> int:
    """Read the primary key of `session` in `tx`. A row with no entries or lease is no session."""
    sql = "SELECT num FROM lw_sessions WHERE id = ? AND (length > 0 OR holder IS NOT NULL)"
    if (row := tx.execute(sql, (session,)).fetchone()) is None:
        raise leases.build_unknown_session_error(session)
    return int(row[0])


def list_child_ids(tx: Transaction, session: str) -> list[str]:
    """Read in `tx` the ids of the sub-agent sessions and programs of `session`."""
    sql = "SELECT id FROM lw_sessions WHERE parent = ? AND length > 0"
    return [id for (id,) in tx.execute(sql, (session,)).fetchall()]


def list_descendants(
    tx: Transaction, sessions: Sequence[str]
) -> list[tuple[int, str, str | None, str]]:
    """Read in `tx` the number, id, user and parent of descendants of `sessions`, parents first."""
    sql = "SELECT num, id, owner, parent FROM lw_sessions WHERE parent IN ({}) ORDER BY num"
    children = [
        row
        for placeholders, ids in batch_parameters(sessions)
        for row in tx.execute(sql.format(placeholders), ids).fetchall()
    ]
    return children and children + list_descendants(tx, [row[1] for row in children])


class Deletion(Struct, frozen=True):
    """The `count` of deleted sessions, and the `directory_names` to remove after the commit."""

    count: int
    directory_names: list[str]


def delete_session(tx: Transaction, session: str) -> Deletion:
    if not (deletion := _delete_idle_sessions(tx, "id = ?", session)).count:
        if parent := inbox.get_session_row(tx, session).parent:
            raise leases.build_child_session_error(session, parent)
        raise leases.build_unknown_session_error(session)
    return deletion


def delete_user(tx: Transaction, user: str) -> Deletion:
    deletion = _delete_idle_sessions(tx, "owner = ?", user)
    spend.delete_user_spend(tx, user)
    for table, column in tx.execute("SELECT name, user_column FROM lw_user_tables").fetchall():
        if tx.has_table(table):
            tx.execute(f'DELETE FROM "{table}" WHERE "{table}"."{column}" = ?', (user,))
    return deletion


def prune_batch(tx: Transaction, cutoff_time: float, cursor: int) -> tuple[Deletion, int | None]:
    """Prune one batch of sessions idle since `cutoff_time`, which keeps `tx` short.

    Return what was deleted, and the next `cursor`, which is None after the last batch.
    """
    is_leased_sql, parameters = leases.build_live_lease_condition(tx)
    rows = tx.execute(
        # `+ 0` stops SQLite from using the `updated` index, which would sort all rows each time.
        "SELECT num, id, length, waiting FROM lw_sessions WHERE num > ? AND updated + 0 < ?"
        f" AND parent IS NULL AND NOT {is_leased_sql} ORDER BY num LIMIT ? {tx.for_update}",
        (cursor, cutoff_time, *parameters, _PRUNE_BATCH_SIZE),
    ).fetchall()
    if not rows:
        tx.erase_deleted_data()
        return Deletion(0, []), None
    expired_rows = [  # A crash leaves `waiting` set even if no call is pending.
        (number, session, length)
        for number, session, length, waiting_count in rows
        if not (waiting_count and load_state(tx, session, number).unresolved_call_count)
    ]
    return _delete_rows(tx, expired_rows), rows[-1][0]


def _delete_idle_sessions(tx: Transaction, where_clause: str, value: str) -> Deletion:
    """Delete in `tx` the sessions matching `where_clause` with `value`, or raise SessionBusy."""
    is_leased_sql, parameters = leases.build_live_lease_condition(tx)
    rows = tx.execute(
        f"SELECT num, id, length, {is_leased_sql} FROM lw_sessions"
        f" WHERE {where_clause} AND parent IS NULL ORDER BY num {tx.for_update}",
        (*parameters, value),
    ).fetchall()
    for _, session, _, is_running in rows:
        if is_running:
            raise leases.build_session_busy_error(session)
    tx.erase_deleted_data()
    return _delete_rows(tx, rows)


def _delete_rows(tx: Transaction, rows: Sequence[Sequence[Any]]) -> Deletion:
    """Delete in `tx` the session `rows` (number, id, length). Only those with entries count."""
    directory_names = read_directory_names(tx, [row[1] for row in rows])
    all_rows = [*rows, *list_descendants(tx, [row[1] for row in rows])]
    numbers = [row[0] for row in all_rows]
    for placeholders, batch in batch_parameters(numbers):  # First, to fence any writer.
        tx.execute(f"DELETE FROM lw_sessions WHERE num IN ({placeholders})", batch)
        for table in ("lw_inbox", "lw_checkpoints"):
            tx.execute(f"DELETE FROM {table} WHERE session IN ({placeholders})", batch)
    search_index.delete_documents(tx, numbers)
    _delete_registered_rows(tx, [row[1] for row in all_rows])
    offsets = [number * MAX_SESSION_ENTRIES for number in numbers]
    ranges = [(offset, offset + MAX_SESSION_ENTRIES) for offset in offsets]
    tx.executemany("DELETE FROM lw_entries WHERE position >= ? AND position < ?", ranges)
    return Deletion(sum(row[2] > 0 for row in rows), directory_names)


def _delete_registered_rows(tx: Transaction, sessions: Sequence[str]) -> None:
    sql = "SELECT name, session_column FROM lw_user_tables WHERE session_column IS NOT NULL"
    for table, column in tx.execute(sql).fetchall():
        for placeholders, ids in batch_parameters(sessions if tx.has_table(table) else ()):
            tx.execute(f'DELETE FROM "{table}" WHERE "{column}" IN ({placeholders})', ids)


def is_evictable(writer: JournalWriter, id_pattern: re.Pattern[str] = _GENERATED_ID) -> bool:
    """Return whether the session of `writer` is in memory and its id matches `id_pattern`."""
    return not writer.database.durable and bool(id_pattern.fullmatch(writer.session))


class EvictionQueue:
    """Evicts a memory store's oldest finished sessions that were neither named nor continued.

    It retains at least `max_count` sessions whose generated ids match `id_pattern`.
    """

    def __init__(
        self, max_count: int = MAX_UNNAMED_SESSIONS, id_pattern: re.Pattern[str] = _GENERATED_ID
    ) -> None:
        self._max_count = max_count
        self._id_pattern = id_pattern
        self._lock = threading.Lock()
        self._candidates: deque[tuple[str, int]] = deque()

    async def add_session(self, writer: JournalWriter, result: object) -> None:
        state = writer.state
        is_paused = state.ended and state.ended.status == "paused"
        if state.run_count > 1 or is_paused or not is_evictable(writer, self._id_pattern):
            return
        candidate = writer.session, writer.length
        if result is None:
            self._candidates.append(candidate)
        else:
            weakref.finalize(result, self._candidates.append, candidate).atexit = False
        if len(self._candidates) > self._max_count + self._max_count // 8:  # Evict in batches.
            with self._lock:
                excess_count = len(self._candidates) - self._max_count
                lengths = dict(self._candidates.popleft() for _ in range(excess_count))
            names = await writer.database.write_session(partial(_evict_sessions, lengths=lengths))
            await remove_session_directories(writer.database, names)


def _evict_sessions(tx: Transaction, lengths: dict[str, int]) -> list[str]:
    """Delete in `tx` the sessions that still have their `lengths`. Return their directory names."""
    sql = "SELECT num, id, length FROM lw_sessions WHERE id IN ({}) AND holder IS NULL"
    names = []
    for placeholders, ids in batch_parameters(lengths):
        rows = tx.execute(sql.format(placeholders), ids).fetchall()
        rows = [row for row in rows if row[2] == lengths[row[1]]]
        names += _delete_rows(tx, rows).directory_names
    return names
