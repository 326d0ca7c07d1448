"""The interface between a store and its database backend."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from loopwright.errors import ConfigError
from loopwright.journal.database import Database, Transaction

type TransactionCallback[T] = Callable[[Transaction], T]


def check_callback(work: object) -> None:
    if not callable(work):
        raise ConfigError(f"work must be a function of the transaction, got {type(work).__name__}.")


class Backend(Database, Protocol):
    """The database of the process `lease_owner`. It may defer appends, but by default does not."""

    lease_owner: str  # Identifies this process in the leases that it acquires.
    revision: int = 0  # In a backend that defers, changes whenever an inbox may have changed.

    def defer_write(self, work: TransactionCallback[object]) -> bool:
        """Schedule `work` to run before the next transaction, or return False if unsupported."""
        return False

    def discard_deferred_write(self, work: TransactionCallback[object]) -> None:
        """Unschedule `work`, if it is scheduled."""
        return

    def write_session[T](
        self, work: TransactionCallback[T], *, sync: bool = False, is_large: bool = False
    ) -> Awaitable[T]:
        """Commit `work`, durably if `sync`. It must not access another writer's open session.

        `is_large` means that it is too slow to run on the event loop.
        """
        return self.write(work, sync=sync)
