"""Save the options that each session last ran with, so that a later command can omit them.

Options name code to import. They are therefore stored in a file private to this OS user, and never
in the journal, which other users and `loopwright import` can write to. Credentials are masked.
"""

import contextlib
import functools
import sqlite3
import threading
import time
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import msgspec

from loopwright.cli.agent_options import AgentOptions
from loopwright.cli.options import get_data_directory
from loopwright.cli.terminal import print_status
from loopwright.context import Context
from loopwright.extension import Extension, ProceedRun
from loopwright.messages import Prompt, clean
from loopwright.result import Result
from loopwright.store import SessionInfo
from loopwright.threads import in_thread

type StoreKind = Literal["usual", "agent", "named"]
"""The default store, the agent's store, or a store passed with `--store`. Values are stored."""

_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS recipes (
    name TEXT, session TEXT, created REAL, home TEXT, recipe BLOB, used REAL,
    PRIMARY KEY (name, created));
CREATE INDEX IF NOT EXISTS recipes_session ON recipes (session)
"""
_database_lock = threading.Lock()
_print_warning_once = functools.cache(print_status)


class SavedOptions(NamedTuple):
    """The `options` and `store_kind` of `session`. `created` distinguishes ids across stores."""

    session: str
    created: float
    store_kind: StoreKind
    options: AgentOptions


class SaveOptions(Extension):
    """Save `store_kind` and `options` before a run, which may be killed, and per pending id."""

    order = -10_000

    def __init__(self, store_kind: StoreKind, options: AgentOptions) -> None:
        self._store_kind, self._options = store_kind, options

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        record = SavedOptions(ctx.session, ctx.state.created, self._store_kind, self._options)
        is_next_prompt = prompt and ctx.state.prompted_run
        previous_records = await in_thread(load_options, ctx.session) if is_next_prompt else []
        await in_thread(save_options, record)
        try:
            return await proceed(prompt)
        finally:
            if is_next_prompt and not ctx.state.run.has_prompt:  # The prompt was rejected.
                for previous_record in reversed(previous_records):
                    await in_thread(save_options, previous_record)
            elif self._store_kind == "agent" and (pending_calls := ctx.state.pending):
                await in_thread(save_options, record, [pending.id for pending in pending_calls])


def save_options(record: SavedOptions, pending_ids: Iterable[str] = ()) -> None:
    values = (*record[:3], msgspec.json.encode(record.options.mask_credentials()), time.time())
    rows = [(key, *values) for key in (record.session, *pending_ids)]
    _execute_many("INSERT OR REPLACE INTO recipes VALUES (?, ?, ?, ?, ?, ?)", rows)


def load_options(key: str | None) -> list[SavedOptions]:
    """Return the records of session or pending id `key` (None: non-batch runs), newest first."""
    condition = "name = ?"
    if not key:
        from loopwright.batch import SESSION_PREFIX

        condition, key = "name = session AND instr(name, ?) <> 1", SESSION_PREFIX
    rows = _execute_many(
        f"SELECT session, created, home, recipe FROM recipes WHERE {condition}"
        " ORDER BY used DESC LIMIT 200",
        [(clean(key),)],
    )
    return [
        SavedOptions(session, created_at, store_kind, msgspec.json.decode(data, type=AgentOptions))
        for session, created_at, store_kind, data in rows
    ]


def delete_options(sessions: Iterable[SessionInfo]) -> None:
    # A session's row is created slightly before its first entry, so the timestamps differ.
    rows = [(info.id, info.created) for info in sessions]
    _execute_many("DELETE FROM recipes WHERE session = ? AND abs(created - ?) < 30", rows)


def _execute_many(sql: str, parameter_rows: list[tuple[Any, ...]]) -> list[Any]:
    """Run `sql` for each of `parameter_rows` in one transaction. A failure is only a warning."""
    try:
        path = get_data_directory() / "recipes.db"
        with _database_lock:
            path.touch(0o600)
            with contextlib.closing(sqlite3.connect(path, timeout=20)) as connection, connection:
                connection.executescript(_SCHEMA)
                return [row for values in parameter_rows for row in connection.execute(sql, values)]
    except (OSError, sqlite3.Error) as error:
        message = f"Cannot save options in the data directory's recipes.db: {error}"
        _print_warning_once(message, "yellow")
        return []
