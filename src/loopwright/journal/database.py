"""The database interface for stores and extensions. All backends run the same SQL."""

import itertools
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from loopwright.errors import ConfigError

_MAX_BATCH_SIZE = 400


class Rows(Protocol):
    """The result of one statement, with the semantics of a DB-API cursor."""

    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Transaction(Protocol):
    """A `dialect` connection inside a transaction. Each `?` in a statement is a parameter.

    A statement may be sent, and so may fail, as late as the next fetch or the commit.

    Attributes:
        now: The SQL expression for the database's clock, as Unix time.
        for_update: The SQL suffix that makes a SELECT lock its rows.
    """

    dialect: Literal["sqlite", "postgres"]
    now: str
    for_update: str

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Rows:
        """Execute the statement `sql` with `parameters`, and return its rows."""

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object:
        """Execute the statement `sql` once for each parameter sequence in `rows`."""

    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists."""

    def lock(self, name: str) -> None:
        """Acquire the exclusive lock `name` until this transaction ends."""

    def is_process_dead(self, lease_owner: str) -> bool:
        """Return whether the process `lease_owner` is known to have exited."""

    def erase_deleted_data(self) -> None:
        """After the commit, erase deleted data from the write-ahead log, if that is possible."""


class Database(Protocol):
    """Runs the blocking function `work` in a transaction, and raises StoreError on failure.

    `work` may be called again after a rollback, so it must change nothing but the database. It
    commits at most once. If the caller is cancelled, it still runs before that loop's later writes.

    Attributes:
        durable: Whether the data outlives the process.
        path: The file of an SQLite database.
    """

    durable: bool
    path: Path | None = None

    def write[T](self, work: Callable[[Transaction], T], *, sync: bool = False) -> Awaitable[T]:
        """Commit `work` and return its result. With `sync`, the commit survives a power loss."""

    def read[T](self, work: Callable[[Transaction], T]) -> Awaitable[T]:
        """Run `work` on a consistent snapshot and return its result."""

    def close(self) -> None:
        """Close the connections. A later transaction opens new ones."""


def register_user_table(
    tx: Transaction, name: str, user_column: str, session_column: str | None = None
) -> None:
    """Make `Store.delete_user` delete the rows of table `name` whose `user_column` is that user.

    With `session_column`, a row is also deleted with the session whose id is in that column.
    Call it after creating the table in `tx`. Repeating the call has no effect.
    """
    columns = {"user_column": user_column}
    columns |= {} if session_column is None else {"session_column": session_column}
    for parameter, value in {"name": name, **columns}.items():
        if not (isinstance(value, str) and re.fullmatch(r"[a-z_][a-z0-9_]*", value)):
            raise ConfigError(f"{parameter} must be a lowercase SQL identifier, got {value!r:.80}.")
    for column in columns.values():  # A missing one fails here, and not in every later deletion.
        tx.execute(f'SELECT t."{column}" FROM "{name}" AS t LIMIT 0')
    tx.execute(
        "INSERT INTO lw_user_tables VALUES (?, ?, ?) ON CONFLICT DO NOTHING",
        (name, user_column, session_column),
    )


def batch_parameters[T](values: Iterable[T]) -> Iterator[tuple[str, Sequence[T]]]:
    """Yield the placeholders and values of batches that each fit in one `IN (...)` clause."""
    for batch in itertools.batched(values, _MAX_BATCH_SIZE, strict=False):
        yield ", ".join("?" * len(batch)), batch
