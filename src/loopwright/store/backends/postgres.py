"""The Postgres backend: pooled, stateless between transactions, with exactly-once writes."""

import asyncio
import contextlib
import hashlib
import itertools
import math
import os
import random
import re
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import psycopg
from psycopg import errors
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from loopwright.errors import ConfigError, StoreError
from loopwright.journal.entries import generate_id
from loopwright.store import schema
from loopwright.store.backends import Backend, TransactionCallback, check_callback
from loopwright.threads import WorkerPool

DEFAULT_TIMEOUT_SECONDS = 30
DEFAULT_POOL_SIZE = 8
_MAX_BATCH_BYTES = 1_000_000
_FAILURE_CACHE_SECONDS = 0.5
_CONNECT_RETRY_SECONDS = 0.25

_DEFAULT_SETTINGS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    "fallback_application_name": "loopwright",
}
_FIXED_SETTINGS = {"client_encoding": "UTF8", "autocommit": True, "prepare_threshold": None}
_UNESCAPED_AT_SIGN = re.compile(r"\w+://[^@/]*([@/][^?]*|\?\w+=[^/]*)@")

_NOW_SQL = "date_part('epoch', statement_timestamp())"
_BEGIN_READ = (
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    "SET LOCAL lock_timeout = '2s'",
    "SET LOCAL idle_in_transaction_session_timeout = '60s'",
)
_BEGIN_WRITE = (
    "BEGIN ISOLATION LEVEL READ COMMITTED",
    # A suspended client loses its locks and its entries in lock queues. A live client retries.
    "SET LOCAL lock_timeout = '2s'",
    "SET LOCAL idle_in_transaction_session_timeout = '5s'",
    # A server crash must not roll back an acknowledged lease, reservation or entry.
    "SELECT set_config('synchronous_commit', 'on', true)"
    " WHERE current_setting('synchronous_commit') = 'off'",
)
# A repeated serial number becomes NULL, which violates the column's constraint.
_INSERT_RECEIPT = (
    f"INSERT INTO lw_receipts AS r VALUES (?, ?, {_NOW_SQL}) ON CONFLICT (lane) DO UPDATE"
    " SET at = excluded.at, serial = CASE WHEN excluded.serial > r.serial THEN excluded.serial END"
)
_CONFLICT_ERRORS = errors.LockNotAvailable, errors.DeadlockDetected, errors.SerializationFailure

_inherited_pools: list[object] = []
"""Pools from before a fork. Closing or collecting one would close the parent's connections."""


class _ConnectFailedError(psycopg.OperationalError):
    """The first connection failed. A refusal is not retried: its usual cause is a wrong URL."""


class _ConnectionLostError(psycopg.OperationalError):
    """The connection broke or timed out, or the pool had none."""


class _Connection(psycopg.Connection[Any]):
    """A connection that closes if the server does not respond within `response_timeout`.

    TCP keepalives do not detect a hung server or pooler, because its kernel still acknowledges.
    """

    response_timeout: float = DEFAULT_TIMEOUT_SECONDS

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        kwargs["timeout"] = self.response_timeout
        try:
            return super().wait(*args, **kwargs)
        except errors._WaitTimeout:
            self.close()
            message = f"The server did not respond within {self.response_timeout:g} s."
            raise _ConnectionLostError(message) from None


class PostgresBackend(Backend):
    """The database at `url`. Every commit is synchronous, regardless of `sync`.

    The URL's `timeout` option is the number of seconds that a transaction waits for a lock, a
    response or a reconnection. Its `pool_size` option limits connections and threads.
    """

    durable = True

    def __init__(self, url: str) -> None:
        self.lease_owner = generate_id("holder")
        url, self._pool_size = _pop_url_option(url, "pool_size", DEFAULT_POOL_SIZE)
        url, self._timeout = _pop_url_option(url, "timeout", DEFAULT_TIMEOUT_SECONDS)
        self._settings = _parse_url(url)
        self._workers = WorkerPool(self._pool_size)
        self._serial_numbers = itertools.count()
        self._pool_lock = threading.Lock()
        self._pool: ConnectionPool[_Connection] | None = None
        self._pool_finalizer: Callable[[], object] = lambda: None
        self._cancelled_writes: dict[threading.Event, asyncio.AbstractEventLoop] = {}
        self._last_failure = -math.inf, ""

    def read[T](self, work: TransactionCallback[T]) -> Awaitable[T]:
        check_callback(work)
        return self._workers.submit_job(lambda _: self._retry_transaction(work, _BEGIN_READ))

    async def write[T](self, work: TransactionCallback[T], *, sync: bool = False) -> T:
        check_callback(work)
        loop, finished_event = asyncio.get_running_loop(), threading.Event()
        cancelled_writes = self._cancelled_writes.copy()
        predecessors = [
            event for event, write_loop in cancelled_writes.items() if write_loop is loop
        ]

        def write_in_order(worker_index: int) -> T:
            try:
                for event in predecessors:  # This write may be the cleanup of a cancelled one.
                    event.wait()
                receipt = f"{self.lease_owner}.{worker_index}", next(self._serial_numbers)
                return self._retry_transaction(work, _BEGIN_WRITE, receipt)
            finally:
                finished_event.set()
                self._cancelled_writes.pop(finished_event, None)

        try:
            return await self._workers.submit_job(write_in_order)
        except asyncio.CancelledError:
            self._cancelled_writes[finished_event] = loop
            if finished_event.is_set():
                self._cancelled_writes.pop(finished_event, None)
            raise

    def close(self) -> None:
        self._pool = None
        self._pool_finalizer()

    def _retry_transaction[T](
        self,
        work: TransactionCallback[T],
        begin_statements: Sequence[str],
        receipt: tuple[str, int] | None = None,
    ) -> T:
        """Retry `begin_statements` and `work`. `receipt` detects an unacknowledged commit."""
        results: list[T] = []
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                with self._acquire_connection() as connection:
                    tx = _Transaction(connection, begin_statements)
                    if receipt:
                        tx.execute(_INSERT_RECEIPT, receipt)
                    results.append(work(tx))
                    tx.commit()
                    return results[-1]
            except psycopg.Error as error:
                if results and (error.diag.table_name, error.sqlstate) == ("lw_receipts", "23502"):
                    return results[-1]
                is_retryable = isinstance(error, (_ConnectionLostError, *_CONFLICT_ERRORS))
                if not is_retryable or time.monotonic() > deadline:
                    raise self._handle_failure(error, bool(receipt and results)) from None
            time.sleep(random.uniform(0, 0.05))

    @contextlib.contextmanager
    def _acquire_connection(self) -> Iterator[_Connection]:
        pool = self._pool or self._open_pool()
        try:
            connection = pool.getconn()
        except PoolTimeout, PoolClosed:
            raise _ConnectionLostError(f"Could not connect within {self._timeout} s.") from None
        connection.response_timeout = self._timeout
        try:
            yield connection
        except BaseException as error:
            with contextlib.suppress(psycopg.Error):
                connection.rollback()
            # A pooler reports a broken server connection with SQLSTATE class 08.
            if isinstance(error, psycopg.Error) and (
                connection.closed or (error.sqlstate or "").startswith("08")
            ):
                connection.close()
                raise _ConnectionLostError(_format_error(error)) from None
            raise
        finally:
            pool.putconn(connection)

    def _open_pool(self) -> ConnectionPool[_Connection]:
        with self._pool_lock:
            if self._pool is None:
                # The pool would hide the cause of a failure, so the first connection is direct.
                with contextlib.closing(self._open_connection()) as connection:
                    connection.response_timeout = self._timeout
                    _prepare_database(connection)
                self._pool = ConnectionPool(
                    connection_class=_Connection,
                    kwargs=self._settings,
                    min_size=1,
                    max_size=self._pool_size,
                    max_idle=60,
                    timeout=1,
                    reconnect_timeout=1,  # _retry_transaction retries faster than its backoff.
                    num_workers=1,
                    name="loopwright",
                    open=True,
                )
                self._pool_finalizer = weakref.finalize(self, _close_pool, self._pool, os.getpid())
            return self._pool

    def _open_connection(self) -> _Connection:
        """Connect, or repeat a recent failure so that queued jobs do not each time out in turn."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() > self._last_failure[0] + _FAILURE_CACHE_SECONDS:
            try:
                return _Connection.connect(**self._settings)
            except psycopg.Error as error:
                if _is_server_starting(error) and time.monotonic() < deadline:
                    time.sleep(_CONNECT_RETRY_SECONDS)
                    continue
                self._last_failure = time.monotonic(), _format_error(error)
        raise _ConnectFailedError(self._last_failure[1])

    def _handle_failure(self, error: psycopg.Error, was_commit_sent: bool) -> StoreError:
        if isinstance(error, _ConnectionLostError):
            self._last_failure = time.monotonic(), _format_error(error)
        if isinstance(error, _ConnectionLostError | errors.ReadOnlySqlTransaction):
            self.close()  # After a failover, new connections may reach the new primary.
        location = "/".join(filter(None, map(self._settings.get, ("host", "dbname"))))
        message = f"The Postgres store at {location} failed: {_format_error(error)}"
        if was_commit_sent and isinstance(error, _ConnectionLostError | _ConnectFailedError):
            message += " (the last change may or may not be stored)"
        return StoreError(message)


@dataclass
class _StatementBatch:
    statements: list[bytes] = field(default_factory=list)
    byte_count: int = 0
    cursor: psycopg.Cursor[Any] | None = None


class _Transaction:
    """Buffers `begin_statements` and later statements for `connection`, until a result is needed.

    Values are bound on the client, so nothing is prepared, as PgBouncer requires. Unlike pipeline
    mode, this leaves the session idle between queries, so the server can time out a hung client.
    """

    dialect: Literal["sqlite", "postgres"] = "postgres"
    now = _NOW_SQL
    for_update = "FOR UPDATE"

    def __init__(self, connection: _Connection, begin_statements: Sequence[str]) -> None:
        self._connection = connection
        self._quote_literal = Transformer(connection).as_literal
        self._batch = _StatementBatch()
        for statement in begin_statements:
            self.execute(statement)

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> _Rows:
        if self._batch.byte_count > _MAX_BATCH_BYTES:
            self.send_batch()
        prefix, *suffixes = sql.encode().split(b"?")
        fragments = [prefix]
        for value, suffix in zip(parameters, suffixes, strict=True):
            fragments += b"NULL" if value is None else self._quote_literal(value), suffix
        batch = self._batch
        batch.statements.append(statement := b"".join(fragments))
        batch.byte_count += len(statement)
        return _Rows(self, batch, len(batch.statements) - 1)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> None:
        for row in rows:
            self.execute(sql, row)

    def send_batch(self) -> None:
        batch, self._batch = self._batch, _StatementBatch()
        batch.cursor = self._connection.execute(b"\n;".join(batch.statements))

    def commit(self) -> None:
        if self.execute("COMMIT").get_cursor().statusmessage != "COMMIT":
            raise StoreError("A statement failed and its error was ignored, so nothing was stored.")

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?"
        return bool(self.execute(sql, (name,)).fetchall())

    def lock(self, name: str) -> None:
        digest = hashlib.blake2b(name.encode(), digest_size=8, person=b"loopwright").digest()
        self.execute("SELECT pg_advisory_xact_lock(?)", (int.from_bytes(digest) >> 1,))

    def is_process_dead(self, lease_owner: str) -> bool:
        """Return False, because a pooler hides whether the process `lease_owner` is alive."""
        return False

    def erase_deleted_data(self) -> None:
        """Do nothing, because the server manages vacuuming and its write-ahead log."""


class _Rows:
    """The result of the statement at `index` in `batch`, which `tx` sends on first access."""

    def __init__(self, tx: _Transaction, batch: _StatementBatch, index: int) -> None:
        self._tx, self._batch, self._index = tx, batch, index

    def get_cursor(self) -> psycopg.Cursor[Any]:
        if self._batch.cursor is None:
            self._tx.send_batch()
        if self._batch.cursor is None:
            raise errors.InFailedSqlTransaction(
                f"Statement {self._index} of the batch has no result, "
                "because the transaction was aborted."
            )
        return self._batch.cursor.set_result(self._index)

    @cached_property
    def _unread_rows(self) -> Iterator[Any]:
        return iter(self.get_cursor().fetchall())

    @property
    def rowcount(self) -> int:
        return self.get_cursor().rowcount

    def fetchone(self) -> Any:
        return next(self._unread_rows, None)

    def fetchall(self) -> list[Any]:
        return list(self._unread_rows)


def _prepare_database(connection: _Connection) -> None:
    """Check the encoding of `connection`, migrate the schema, and delete day-old receipts."""

    def run_transaction[T](work: TransactionCallback[T], begin_statements: Sequence[str]) -> T:
        result = work(tx := _Transaction(connection, begin_statements))
        tx.commit()
        return result

    encoding = connection.info.parameter_status("server_encoding")
    if encoding != "UTF8":
        raise StoreError(f"The database's encoding is {encoding}. Create one with ENCODING 'UTF8'.")
    if not run_transaction(schema.is_current, _BEGIN_READ):
        run_transaction(schema.migrate_schema, _BEGIN_WRITE)
    delete_receipts = f"DELETE FROM lw_receipts WHERE at < {_NOW_SQL} - 86400"
    with contextlib.suppress(errors.InsufficientPrivilege, errors.ReadOnlySqlTransaction):
        run_transaction(lambda tx: tx.execute(delete_receipts), _BEGIN_WRITE)


def _close_pool(pool: ConnectionPool[_Connection], owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        pool.close(timeout=1)
    else:
        _inherited_pools.append(pool)


def _is_server_starting(error: psycopg.Error) -> bool:
    """Return whether the connection `error` may be from a server that is starting or resuming."""
    # libpq reports no SQLSTATE for a failed connection.
    is_starting = re.search("system is (starting up|not yet accepting)", str(error))
    return isinstance(error, errors.ConnectionTimeout) or bool(is_starting)


def _format_error(error: psycopg.Error) -> str:
    """Return the first line of `error`, since later lines may quote a statement with user data."""
    return (error.diag.message_primary or str(error)).partition("\n")[0]


def _pop_url_option(url: str, name: str, default: int) -> tuple[str, int]:
    """Return `url` without the option `name`, and its value from 1 to 999, or `default`."""
    match = re.search(rf"(?<=[?&]){name}=([1-9]\d{{0,2}})(&|$)", url)
    if not match:
        return url, default
    return (url[: match.start()] + url[match.end() :]).rstrip("?&"), int(match[1])


def _parse_url(url: str) -> dict[str, Any]:
    """Return connection settings. The error quotes no part of `url`, as any may be a password."""
    try:
        settings = None if _UNESCAPED_AT_SIGN.match(url) else conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        settings = None
    if settings is None or not re.fullmatch(r"[\d,]*", str(settings.get("port", ""))):
        raise ConfigError(
            "The Postgres URL is not valid. Write postgresql://user:password@host:port/database, "
            "with any @, / or % in a name or password percent-encoded, and check its options."
        )
    return {**_DEFAULT_SETTINGS, **settings, **_FIXED_SETTINGS}
