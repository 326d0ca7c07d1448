"""The in-memory backend, which defers appends until another transaction could observe them."""

import contextlib
import weakref
from collections.abc import Awaitable
from functools import partial

from loopwright.errors import Error
from loopwright.journal.database import Transaction
from loopwright.store.backends import Backend, TransactionCallback, check_callback
from loopwright.store.backends.sqlite import LazyConnection, close_connections
from loopwright.threads import WorkerPool


class MemoryBackend(Backend):
    """An in-memory SQLite database. It does no I/O, so uncontended writes run on the event loop."""

    durable = False
    lease_owner = "memory"

    def __init__(self) -> None:
        self._connection = LazyConnection(None)
        self._pool = WorkerPool(1)
        self._deferred_writes: dict[TransactionCallback[object], None] = {}
        self._finalizer = weakref.finalize(self, close_connections, [self._connection])
        self._finalizer.atexit = False

    def close(self) -> None:
        self._finalizer()

    def defer_write(self, work: TransactionCallback[object]) -> bool:
        self._deferred_writes[work] = None
        return True

    def discard_deferred_write(self, work: TransactionCallback[object]) -> None:
        self._deferred_writes.pop(work, None)

    async def write_session[T](
        self, work: TransactionCallback[T], *, sync: bool = False, is_large: bool = False
    ) -> T:
        connection = self._connection
        if is_large or not (self._pool.is_idle and connection.lock.acquire(blocking=False)):
            return await self._enqueue_transaction(work)  # The queue preserves the order.
        try:
            return connection.run_transaction(work)
        finally:
            connection.lock.release()

    async def write[T](self, work: TransactionCallback[T], *, sync: bool = False) -> T:
        check_callback(work)
        self.revision += 1
        return await self.write_session(partial(self._run_after_deferred_writes, work))

    def read[T](self, work: TransactionCallback[T]) -> Awaitable[T]:
        check_callback(work)
        return self._enqueue_transaction(partial(self._run_after_deferred_writes, work))

    def _enqueue_transaction[T](self, work: TransactionCallback[T]) -> Awaitable[T]:
        return self._pool.submit_job(lambda _: self._connection.run_exclusively(work))

    def _run_after_deferred_writes[T](self, work: TransactionCallback[T], tx: Transaction) -> T:
        if self._deferred_writes:
            while self._deferred_writes:
                with contextlib.suppress(KeyError, Error):  # The writer's next save raises it.
                    self._deferred_writes.popitem()[0](tx)
            tx.execute("COMMIT")  # The deferred writes must persist even if `work` fails.
            tx.execute("BEGIN")
        return work(tx)
