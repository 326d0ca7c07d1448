"""The SQL toolkit: read-only queries on SQLite and Postgres, with results as CSV."""

import csv
import io
import math
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loopwright.errors import (
    ConfigError,
    ToolError,
    check_count,
    check_flags,
    check_seconds,
    extra,
    parse_path,
)
from loopwright.tools import Tool, tool
from loopwright.tools.definition import ContextParameter, is_in_program

if TYPE_CHECKING:
    from psycopg import Connection

_MAX_TABLES = 2000
_MAX_QUERY_CHARS = 20_000
_MAX_CELL_CHARS = 4000
_MAX_RESULT_CHARS = 200_000
_MAX_SQLITE_VALUE_BYTES = 20 * 2**20
_TIMEOUT_MESSAGE = "The query timed out after {:g} s. Simplify it or add a filter."
_ALLOWED_PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list"),
    "data_version",  # FTS5 executes this internally.
}
_SQLITE_SCHEMA_QUERY = """
SELECT sql AS definition FROM sqlite_master
WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY name
"""
_POSTGRES_SCHEMA_QUERY = """
SELECT c.oid::regclass || '(' || concat_ws(', ',
    (SELECT string_agg(quote_ident(attname) || ' ' || format_type(atttypid, atttypmod), ', '
                       ORDER BY attnum)
     FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    (SELECT string_agg(pg_get_constraintdef(oid), ', ' ORDER BY contype DESC, conname)
     FROM pg_constraint WHERE conrelid = c.oid AND contype IN ('p', 'f'))
) || ')' AS definition
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition
  AND nspname !~ '^(pg_|information_schema$)' AND has_any_column_privilege(c.oid, 'SELECT')
ORDER BY 1
"""

# A read-only transaction still lets native functions write files, terminate sessions and change
# settings. Those are all volatile. The functions that are named here execute SQL from a string.
_UNSAFE_FUNCTION_QUERY = """
SELECT proname FROM pg_proc p JOIN pg_language l ON l.oid = prolang
WHERE proname = ANY(%s) AND NOT 'internal'::regtype = ANY(proargtypes) AND (
    provolatile = 'v' AND (NOT lanpltrusted OR pronamespace = 'pg_catalog'::regnamespace)
    OR proname ~ '^(crosstab[2-4]?|connectby|xpath_table)$'
) AND proname !~ '^(random|clock_timestamp|timeofday|gen_random_uuid|pg_\\w+_size)$'
"""


def sql(
    url: str, *, max_rows: int = 200, timeout: float = 30, untrusted: bool = True
) -> list[Tool]:
    """Return tools that describe and query a database, and cannot modify it.

    Args:
        url: `sqlite:///path` or `postgresql://...`.
        max_rows: The maximum number of rows that a query returns.
        timeout: Seconds after which the database cancels a query.
        untrusted: Whether query results taint the session.

    Queries:
        `describe_database()` lists the tables. `query_database(query)` returns CSV, with cells
        truncated at 4,000 characters. SQLite is opened read-only, and `ATTACH`, `VACUUM INTO` and
        pragmas that set a value are refused. On Postgres, the query is a cursor in a read-only
        transaction that is never committed. It may not mention a native function with side effects,
        such as `set_config` or `lo_export`, but a view or a user-defined function can still call
        one.
    """
    check_count("max_rows", max_rows)
    check_seconds("timeout", timeout)
    check_flags(untrusted=untrusted)
    dialect, schema_query, run_query = _select_backend(url)
    description = f"Run one read-only {dialect} SELECT, and get up to {max_rows} rows as CSV."

    @tool(read_only=True, timeout=timeout + 10)
    def describe_database() -> str:
        """List the database's tables and their columns. Do this before a query."""
        return run_query(schema_query, _MAX_TABLES, timeout)

    @tool(read_only=True, untrusted=untrusted, timeout=timeout + 10, description=description)
    def query_database(query: str, *, ctx: ContextParameter | None = None) -> str:
        if len(query) > _MAX_QUERY_CHARS or "\0" in query:
            raise ToolError(f"query must have at most {_MAX_QUERY_CHARS} characters and no NUL.")
        text = run_query(query, max_rows, timeout)
        return _remove_footer(text) if is_in_program(ctx) else text

    return [describe_database, query_database]


def _select_backend(url: str) -> tuple[str, str, Callable[[str, int, float], str]]:
    """Validate `url`, and return its dialect name, schema query and query function."""
    scheme, _, location = str(url).partition("://")
    if scheme.lower() in ("postgres", "postgresql"):
        with extra("postgres"):
            import psycopg
        try:
            psycopg.conninfo.conninfo_to_dict(url := f"postgresql://{location}")
        except psycopg.Error:  # Its message may contain the password.
            raise ConfigError("url is not a valid postgresql:// URL.") from None
        return "Postgres", _POSTGRES_SCHEMA_QUERY, partial(_query_postgres, url)
    if scheme.lower() != "sqlite" or not location.startswith("/"):
        raise ConfigError("url must have the form 'sqlite:///path.db' or 'postgresql://...'.")
    if not (path := parse_path("url", location[1:])).is_file():
        raise ConfigError(f"There is no database file at {path}.")
    return "SQLite", _SQLITE_SCHEMA_QUERY, partial(_query_sqlite, path)


def _query_sqlite(path: Path, query: str, max_rows: int, timeout: float) -> str:
    uri, deadline = f"{path.as_uri()}?mode=ro", time.monotonic() + timeout
    try:
        with closing(sqlite3.connect(uri, timeout=timeout, uri=True)) as connection:
            connection.execute("PRAGMA query_only = ON")  # This also covers temporary tables.
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_SQLITE_VALUE_BYTES)
            connection.set_authorizer(_authorize_action)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
            cursor = connection.execute(query)
            if cursor.description is None:
                raise ToolError("query must be a single SELECT statement.")
            return _format_csv([column[0] for column in cursor.description], cursor, max_rows)
    except sqlite3.Error as error:
        if time.monotonic() > deadline:
            raise ToolError(_TIMEOUT_MESSAGE.format(timeout)) from None
        raise ToolError(f"SQLite: {error}") from None


def _authorize_action(action: int, name: str | None, *_: str | None) -> int:
    """Deny a pragma with an unlisted `name`, and the ATTACH `action`, which can write files."""
    if action == sqlite3.SQLITE_PRAGMA and (name or "").lower() not in _ALLOWED_PRAGMAS:
        return sqlite3.SQLITE_DENY
    return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_ATTACH else sqlite3.SQLITE_OK


def _query_postgres(url: str, query: str, max_rows: int, timeout: float) -> str:
    """Fetch `max_rows` of `query` from `url` within `timeout`, read-only and never committed."""
    import psycopg

    try:
        with closing(psycopg.connect(url, connect_timeout=math.ceil(timeout))) as connection:
            connection.read_only = True
            connection.execute(f"SET LOCAL statement_timeout = {math.ceil(timeout * 1000)}")
            _reject_unsafe_functions(connection, query)
            return _fetch_postgres_rows(connection, query, max_rows)
    except psycopg.errors.QueryCanceled:
        raise ToolError(_TIMEOUT_MESSAGE.format(timeout)) from None
    except psycopg.Error as error:
        details = [error.diag.message_primary or str(error), error.diag.message_hint]
        raise ToolError(f"Postgres: {'. '.join(filter(None, details))}") from None


def _reject_unsafe_functions(connection: Connection[Any], query: str) -> None:
    """Check each word of `query` on `connection`, even in strings and comments, without parsing."""
    if 'u&"' in query.lower():
        raise ToolError("Identifiers in query must not contain Unicode escapes.")
    identifiers = list(set(re.findall(r"[a-z_][a-z0-9_]*", query.lower())))
    if row := connection.execute(_UNSAFE_FUNCTION_QUERY, [identifiers]).fetchone():
        raise ToolError(f"Not run: the function {row[0]} could have side effects.")


def _fetch_postgres_rows(connection: Connection[Any], query: str, max_rows: int) -> str:
    # A server-side cursor accepts exactly one statement, which must be a read.
    with connection.cursor("columns") as cursor:
        columns = [column.name for column in cursor.execute(query).description or ()]
    # The server truncates long values, so that they cannot exhaust this process's memory.
    aliases = [f"c{index}" for index in range(len(columns))]
    cells = ", ".join(f"left({alias}::text, {_MAX_CELL_CHARS + 1})" for alias in aliases)
    subquery = re.sub(r";\s*+(?:--[^'\n]*+\s*+)*+\Z", "", query)
    with connection.cursor("rows") as cursor:
        cursor.execute(f"SELECT {cells} FROM ({subquery}\n) AS q({', '.join(aliases)})")
        return _format_csv(columns, cursor.fetchmany(max_rows + 1), max_rows)


def _format_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]], max_rows: int) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    row_count = 0
    for row in rows:
        if row_count == max_rows or output.tell() > _MAX_RESULT_CHARS:
            footer = f"[Only the first {row_count} rows. Filter, aggregate or page.]"
            return output.getvalue() + footer
        writer.writerow(map(_format_cell, row))
        row_count += 1
    return f"{output.getvalue()}[{row_count} row{'s' * (row_count != 1)}]"


def _remove_footer(text: str) -> str:
    """Return the CSV in `text` for a program, or raise `ToolError` if it lacks some rows."""
    csv_text, newline, footer = text.rpartition("\n")
    if footer.startswith("[Only"):
        raise ToolError(f"The result is incomplete. {footer}")
    return csv_text + newline


def _format_cell(value: Any) -> str:
    if isinstance(value, bytes):
        value = f"\\x{value[:_MAX_CELL_CHARS].hex()}"
    text = "NULL" if value is None else str(value)
    return text if len(text) <= _MAX_CELL_CHARS else f"{text[:_MAX_CELL_CHARS]}[truncated]"
