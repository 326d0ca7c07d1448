"""The SQLite backend: connections, group commit and process liveness locks."""

import asyncio
import contextlib
import glob
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from loopwright.errors import StoreError
from loopwright.journal.database import Transaction
from loopwright.journal.entries import generate_id
from loopwright.store import schema
from loopwright.store.backends import Backend, TransactionCallback, check_callback
from loopwright.threads import WorkerPool, settle, spawn

if TYPE_CHECKING:
    from filelock import FileLock

type _JobResult = tuple[Any, BaseException | None]

DEFAULT_TIMEOUT_SECONDS = 20.0
_READER_COUNT = 4
_DATABASE_ERRORS = sqlite3.Error, OSError, OverflowError


class _WriteJob(NamedTuple):
    work: TransactionCallback[Any]
    sync: bool
    future: asyncio.Future[Any]


class SqliteBackend(Backend):
    """The database file at `path`. One thread commits all queued writes together.

    `timeout` is the number of seconds that a transaction waits for another process's lock.
    """

    durable = True

    path: Path

    def __init__(self, path: Path, *, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.lease_owner = generate_id("holder")
        self.path = path
        self._queue_lock = threading.Lock()
        self._queue: list[_WriteJob] = []
        self._is_draining = False
        self._writer = LazyConnection(path, timeout)
        self._readers = [LazyConnection(path, timeout) for _ in range(_READER_COUNT)]
        self._reader_pool = WorkerPool(_READER_COUNT)
        self._liveness_lock = contextlib.ExitStack()
        self._has_liveness_lock = False
        weakref.finalize(self, self._liveness_lock.close)
        weakref.finalize(self, close_connections, [*self._readers, self._writer])

    def close(self) -> None:
        close_connections([*self._readers, self._writer])
        self._liveness_lock.close()
        self._has_liveness_lock = False

    def read[T](self, work: TransactionCallback[T]) -> Awaitable[T]:
        check_callback(work)
        return self._reader_pool.submit_job(
            lambda index: self._readers[index].run_exclusively(work)
        )

    def write[T](self, work: TransactionCallback[T], *, sync: bool = False) -> Awaitable[T]:
        check_callback(work)
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._queue_lock:
            self._queue.append(_WriteJob(work, sync, future))
            was_draining, self._is_draining = self._is_draining, True
        if not was_draining:
            spawn(self._drain_queue)
        return future

    def _drain_queue(self) -> None:
        while True:
            with self._queue_lock:
                jobs, self._queue = self._queue, []
                self._is_draining = bool(jobs)
            if not jobs:
                return
            try:
                with self._writer.lock:
                    results = self._commit_jobs(jobs)
            except BaseException as error:
                results = [(None, error)] * len(jobs)
            for job, (value, job_error) in zip(jobs, results, strict=True):
                if isinstance(job_error, _DATABASE_ERRORS):
                    job_error = self._writer.wrap_error(job_error)
                settle(job.future, value, job_error)

    def _commit_jobs(self, jobs: list[_WriteJob]) -> list[_JobResult]:
        connection = self._writer.get_connection()
        if not self._has_liveness_lock:
            self._liveness_lock.enter_context(_hold_liveness_lock(self.path, self.lease_owner))
            self._has_liveness_lock = True
        if len(jobs) == 1:
            return [(connection.commit_write(jobs[0].work, jobs[0].sync), None)]
        return connection.commit_write(
            lambda _: [connection.run_in_savepoint(job.work) for job in jobs],
            any(job.sync for job in jobs),
        )


class _Connection(sqlite3.Connection):
    """A `Transaction` on the migrated database at `path`, or in memory, with a busy `timeout`."""

    dialect: Literal["sqlite", "postgres"] = "sqlite"
    now = "((julianday('now') - 2440587.5) * 86400)"
    for_update = ""
    _is_synchronous = False
    _needs_checkpoint = False

    def __init__(self, path: Path | None, timeout: float) -> None:
        if path:
            # Closing a file releases the process's locks on it, so no thread may connect meanwhile.
            with _file_creation_lock:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with contextlib.suppress(FileExistsError):  # WAL files inherit the mode.
                    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        database = path or ":memory:"
        super().__init__(database, timeout=timeout, isolation_level=None, check_same_thread=False)
        self._path, self._timeout = path, timeout
        try:
            is_current = self.run_transaction(schema.is_current)
            if path:
                self._configure_file()
            if not is_current:
                self.run_transaction(schema.migrate_schema, "BEGIN IMMEDIATE")
        except BaseException:
            self.close()
            raise

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchall())

    def lock(self, name: str) -> None:
        """Ignore `name`, because a write transaction is already exclusive."""

    def is_process_dead(self, lease_owner: str) -> bool:
        return self._path is not None and _probe_dead_process(self._path, lease_owner)

    def erase_deleted_data(self) -> None:
        self._needs_checkpoint = True

    def run_transaction[T](self, work: TransactionCallback[T], begin_statement: str = "BEGIN") -> T:
        self.execute(begin_statement)
        try:
            value = work(self)
            self.execute("COMMIT")
        except BaseException:
            self.rollback()
            raise
        return value

    def run_in_savepoint(self, work: TransactionCallback[Any]) -> _JobResult:
        """Run `work` in a savepoint, so that its failure does not roll back the group commit."""
        self.execute("SAVEPOINT job")
        try:
            result: _JobResult = (work(self), None)
        except Exception as error:
            if not self.in_transaction:  # A full disk aborts the whole transaction.
                raise
            self.execute("ROLLBACK TO job")
            result = (None, error)
        self.execute("RELEASE job")
        return result

    def commit_write[T](self, work: TransactionCallback[T], sync: bool) -> T:
        def force_sync(tx: Transaction) -> T:
            # SQLite syncs only a commit that changes a page, and earlier commits need this sync.
            tx.execute("UPDATE lw_format SET syncs = syncs + 1")
            return work(tx)

        if sync != self._is_synchronous:
            self.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._is_synchronous = sync
        value = self.run_transaction(force_sync if sync else work, "BEGIN IMMEDIATE")
        if self._needs_checkpoint:
            self._truncate_wal()
        return value

    def _truncate_wal(self) -> None:
        """Erase old page versions from the WAL. If a reader pins them, retry at the next write."""
        self.execute("PRAGMA busy_timeout = 100")
        with contextlib.suppress(sqlite3.OperationalError):  # The commit has already succeeded.
            self._needs_checkpoint = self.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        self.execute(f"PRAGMA busy_timeout = {self._timeout * 1000:.0f}")

    def _configure_file(self) -> None:
        # Small pages waste less space on rows of about 1 kB, and make each commit smaller.
        self.executescript(
            "PRAGMA page_size = 1024; PRAGMA wal_autocheckpoint = 3000; PRAGMA fullfsync = ON;"
            "PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8000000;"
            "PRAGMA secure_delete = ON"
        )
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:  # This statement ignores the busy timeout.
                is_busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not is_busy or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


class LazyConnection:
    """A connection to `path` (None for memory) with a busy `timeout`, opened on first use."""

    def __init__(self, path: Path | None, timeout: float = DEFAULT_TIMEOUT_SECONDS) -> None:
        self.path = path
        self.lock = threading.Lock()
        self._timeout = timeout
        self._connection: _Connection | None = None
        with _registry_lock:
            _registry.add(self)

    def get_connection(self) -> _Connection:
        """Return the open connection. The caller must hold `lock`."""
        self._connection = self._connection or _Connection(self.path, self._timeout)
        return self._connection

    def run_transaction[T](self, work: TransactionCallback[T]) -> T:
        """Run `work` in a deferred transaction. The caller must hold `lock`."""
        try:
            return (self._connection or self.get_connection()).run_transaction(work)
        except _DATABASE_ERRORS as error:
            raise self.wrap_error(error) from error

    def run_exclusively[T](self, work: TransactionCallback[T]) -> T:
        with self.lock:
            return self.run_transaction(work)

    def wrap_error(self, error: Exception) -> StoreError:
        location = f"at {self.path}" if self.path else "in memory"
        return StoreError(f"The SQLite store {location} failed: {error}")

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


def close_connections(connections: list[LazyConnection]) -> None:
    for connection in connections:
        if connection.lock.acquire(timeout=2):  # A hung transaction must not block process exit.
            connection.close()
            connection.lock.release()


_file_creation_lock = threading.Lock()
_registry_lock = threading.Lock()
_registry: weakref.WeakSet[LazyConnection] = weakref.WeakSet()
_fork_locks = contextlib.ExitStack()


def _prepare_fork() -> None:
    """Wait for open transactions, and close file connections, which are unsafe to inherit."""
    _registry_lock.acquire()
    for connection in list(_registry):
        _fork_locks.enter_context(connection.lock)
        if connection.path:
            connection.close()


def _finish_fork() -> None:
    _fork_locks.close()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=_finish_fork, after_in_child=_finish_fork
    )


def _create_liveness_lock(path: Path, lease_owner: str) -> FileLock:
    from filelock import FileLock

    return FileLock(f"{path}-{lease_owner}", mode=0o600, thread_local=False, blocking=False)


@contextlib.contextmanager
def _hold_liveness_lock(path: Path, lease_owner: str) -> Iterator[None]:
    """Lock a file for `lease_owner` beside `path` until process exit, and delete stale ones."""
    for lock_path in glob.glob(f"{glob.escape(str(path))}-holder_*"):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(lock_path) > 60:  # A new file may not be locked yet.
                _probe_dead_process(path, lock_path.rpartition("-")[2])
    lock, pid = _create_liveness_lock(path, lease_owner), os.getpid()
    lock.acquire()
    try:
        yield
    finally:
        if os.getpid() == pid:  # A forked child shares the lock, but does not own it.
            lock.release()
            with contextlib.suppress(OSError):
                os.unlink(lock.lock_file)


def _probe_dead_process(path: Path, lease_owner: str) -> bool:
    """Return whether the lock file of `lease_owner` for `path` is unlocked, and if so delete it."""
    if not lease_owner.isidentifier():
        return False
    lock = _create_liveness_lock(path, lease_owner)
    if os.path.exists(lock.lock_file):
        try:
            lock.acquire()
        except OSError:  # The file is locked or another OS user's, so the lease must expire.
            return False
        with contextlib.suppress(OSError):  # Unlink first, or this probe would look like an owner.
            os.unlink(lock.lock_file)
        lock.release()
    return True
