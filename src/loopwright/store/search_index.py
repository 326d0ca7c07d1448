"""The full-text index, with one document per session: FTS5 on SQLite, and GIN on Postgres.

A step never writes to it. A durable store indexes a session when a run releases it or when it is
imported, and a search first indexes what remains: running, crashed, migrated and long sessions.
"""

import contextlib
import logging
import sqlite3
from collections.abc import Sequence
from functools import partial

from loopwright.errors import StoreError
from loopwright.journal.database import Database, Transaction, batch_parameters
from loopwright.store.entry_rows import read_entries
from loopwright.store.search_terms import TERM_BYTES, extract_entry_terms

log = logging.getLogger("loopwright")

MAX_SESSION_TERMS = 80_000
"""A tsvector holds 1 MB of terms, and each takes 12 bytes."""

_MAX_EAGER_ENTRIES = 500
_MAX_BATCH_SESSIONS = 200
_MAX_BATCH_ENTRIES = 5000
_MAX_IN_PLACE_TERMS = 20_000  # Erasing more takes longer than rewriting a large FTS5 index.
_HAS_SECURE_DELETE = sqlite3.sqlite_version_info >= (3, 42)


async def update_index(database: Database, parent: str | None) -> None:
    """Index the new entries of the children of `parent` in `database`, or of all root sessions."""
    # A memory store writes on the event loop, but reads on a thread, with the same connection.
    run_write = database.write if database.durable else database.read
    cursor = 0
    while numbers := await database.read(partial(_list_unindexed, parent=parent, cursor=cursor)):
        try:
            await run_write(partial(_index_sessions, session_numbers=numbers))
        except StoreError as error:  # A replica or a read-only role can still search.
            log.warning("Search may miss recent text, because indexing failed: %s", error)
            return
        cursor = numbers[-1]


def _list_unindexed(tx: Transaction, parent: str | None, cursor: int) -> list[int]:
    """Read in `tx` the next session numbers after `cursor`, as many as keep a transaction short."""
    rows = tx.execute(
        "SELECT num, length - indexed_length FROM lw_sessions WHERE needs_indexing = 1"
        f" AND parent {'= ?' if parent else 'IS NULL'} AND num > ? AND length > indexed_length"
        f" ORDER BY num LIMIT {_MAX_BATCH_SESSIONS}",
        (parent, cursor) if parent else (cursor,),
    ).fetchall()
    numbers, total_count = [], 0
    for number, entry_count in rows:
        numbers.append(number)
        if (total_count := total_count + entry_count) >= _MAX_BATCH_ENTRIES:
            break
    return numbers


def index_root_session(tx: Transaction, session_number: int) -> None:
    """Index `session_number` in `tx`, unless it is a child, which few searches ever select.

    An update rewrites the whole document, so a long session waits until it has grown by a tenth.
    """
    is_due_sql = f"indexed_length < {_MAX_EAGER_ENTRIES} OR length * 10 > indexed_length * 11"
    _index_sessions(tx, [session_number], f"AND parent IS NULL AND ({is_due_sql})")


def _index_sessions(tx: Transaction, session_numbers: Sequence[int], condition: str = "") -> None:
    """Add in `tx` the new entries of those `session_numbers` that match the SQL `condition`."""
    add_terms = _add_sqlite_terms if tx.dialect == "sqlite" else _add_postgres_terms
    rows = tx.execute(
        "SELECT num, indexed_length, length FROM lw_sessions"
        f" WHERE num IN ({', '.join('?' * len(session_numbers))}) {condition}"
        f" ORDER BY num {tx.for_update}",
        session_numbers,
    ).fetchall()
    for number, start, stop in rows:
        entries = []
        with contextlib.suppress(StoreError):  # One corrupt journal must not fail every search.
            entries = read_entries(tx, number, start, stop)
        if terms := extract_entry_terms(entries)[:MAX_SESSION_TERMS]:
            add_terms(tx, number, terms)
        tx.execute(  # A leased session stays marked, because its appends do not mark it.
            "UPDATE lw_sessions SET indexed_length = ?,"
            " needs_indexing = CASE WHEN holder IS NULL THEN 0 ELSE 1 END WHERE num = ?",
            (stop, number),
        )


def _add_postgres_terms(tx: Transaction, session_number: int, terms: list[bytes]) -> None:
    tx.execute(
        "INSERT INTO lw_search_terms AS s VALUES (?, ?::tsvector) ON CONFLICT (session) DO UPDATE"
        " SET terms = s.terms || excluded.terms"
        f" WHERE length(s.terms) + length(excluded.terms) <= {MAX_SESSION_TERMS}",
        (session_number, _format_terms(b"".join(terms))),
    )


def _add_sqlite_terms(tx: Transaction, session_number: int, terms: list[bytes]) -> None:
    """Add `terms` in `tx`. The index is contentless, so deletion needs them stored beside it."""
    if not has_index(tx):
        _create_sqlite_index(tx)
    sql = "SELECT terms FROM lw_search_terms WHERE session = ?"
    (stored,) = tx.execute(sql, (session_number,)).fetchone() or (b"",)
    known_terms = {stored[at : at + TERM_BYTES] for at in range(0, len(stored), TERM_BYTES)}
    if added := b"".join([term for term in terms if term not in known_terms]):
        tx.execute("REPLACE INTO lw_search_terms VALUES (?, ?)", (session_number, stored + added))
        # A repeated rowid extends its document, so a run's cost does not grow with the session.
        sql = "INSERT INTO lw_search (rowid, terms) VALUES (?, ?)"
        tx.execute(sql, (session_number, _format_terms(added)))


def _create_sqlite_index(tx: Transaction) -> None:
    """Create the FTS5 table in `tx`. As a migration, it would slow every memory store's start."""
    tx.execute(
        "CREATE VIRTUAL TABLE lw_search USING"
        " fts5(terms, content = '', detail = none, columnsize = 0, tokenize = ascii)"
    )


def has_index(tx: Transaction) -> bool:
    return tx.dialect == "postgres" or tx.has_table("lw_search")


def delete_documents(tx: Transaction, session_numbers: Sequence[int]) -> None:
    """Remove `session_numbers` from the index in `tx`."""
    if not (session_numbers and has_index(tx)):
        return
    documents = []
    for placeholders, batch in batch_parameters(session_numbers):
        sql = f"DELETE FROM lw_search_terms WHERE session IN ({placeholders})"
        if tx.dialect == "sqlite":
            documents += tx.execute(f"{sql} RETURNING session, terms", batch).fetchall()
        else:
            tx.execute(sql, batch)
    if documents:
        _erase_sqlite_documents(tx, sorted(documents))


def _erase_sqlite_documents(tx: Transaction, documents: list[tuple[int, bytes]]) -> None:
    """Erase in `tx` the terms of `documents`, in place or by rewriting the whole index."""
    term_count = sum(len(terms) for _, terms in documents) // TERM_BYTES
    is_in_place = _HAS_SECURE_DELETE and term_count <= _MAX_IN_PLACE_TERMS
    if _HAS_SECURE_DELETE:
        sql = "INSERT INTO lw_search (lw_search, rank) VALUES ('secure-delete', ?)"
        tx.execute(sql, (int(is_in_place),))
    tx.executemany(
        "INSERT INTO lw_search (lw_search, rowid, terms) VALUES ('delete', ?, ?)",
        ((number, _format_terms(terms)) for number, terms in documents),
    )
    if not is_in_place:
        tx.execute("INSERT INTO lw_search (lw_search) VALUES ('optimize')")


def _format_terms(packed_terms: bytes) -> str:
    return packed_terms.hex(" ", TERM_BYTES)
