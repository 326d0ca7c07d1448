"""The memory rows and their full-text index. Triggers remove a deleted row from every index.

The index (FTS5 or a Postgres `tsvector`) stores terms hashed with a salt for each owner. So both
databases tokenize identically, queries have no syntax, a search reads only its owner's postings,
and remnants of deleted postings are unreadable once the salt is deleted.
"""

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from loopwright.journal.database import Rows, Transaction, register_user_table
from loopwright.journal.entries import now

SHARED_OWNER = ""  # The owner of shared memories. It is not a valid user name.
_TABLE = "lw_memories"
_MAX_POSTINGS = 12_000  # The limit for one search, divided among its terms.

_COMMON_SCHEMA = (
    # `num` is monotonic, so the highest embedded `num` shows which memories have a vector.
    """CREATE TABLE lw_memories (
        num {serial}, owner TEXT NOT NULL, id TEXT NOT NULL, text TEXT NOT NULL,
        source TEXT NOT NULL, taint TEXT NOT NULL, created FLOAT8 NOT NULL, terms TEXT NOT NULL,
        UNIQUE (owner, id))""",
    "CREATE INDEX lw_memories_order ON lw_memories (owner, num)",
    "CREATE INDEX lw_memories_source ON lw_memories (owner, source) WHERE source <> ''",
    """CREATE TABLE lw_memory_owners (
        owner TEXT PRIMARY KEY, salt TEXT NOT NULL, size BIGINT NOT NULL)""",
)
_SQLITE_SCHEMA = (
    "CREATE VIRTUAL TABLE lw_memory_words USING fts5(words, detail=none, columnsize=0)",
    """CREATE TRIGGER lw_memories_deleted AFTER DELETE ON lw_memories BEGIN
        DELETE FROM lw_memory_words WHERE rowid = old.num;
        UPDATE lw_memory_owners SET size = size - 1 WHERE owner = old.owner;
        DELETE FROM lw_memory_owners WHERE owner = old.owner AND size = 0;
    END""",
)
_POSTGRES_SCHEMA = (
    """CREATE TABLE lw_memory_words (
        rowid BIGINT PRIMARY KEY REFERENCES lw_memories ON DELETE CASCADE, words TSVECTOR)""",
    # With fastupdate, every search would scan the pending list.
    "CREATE INDEX ON lw_memory_words USING gin (words) WITH (fastupdate = off)",
    """CREATE OR REPLACE FUNCTION lw_memories_deleted() RETURNS trigger LANGUAGE plpgsql
    SET search_path FROM CURRENT AS $$ BEGIN
        UPDATE lw_memory_owners AS o SET size = o.size - g.size
            FROM (SELECT owner, count(*) AS size FROM gone GROUP BY owner) AS g
            WHERE o.owner = g.owner;
        DELETE FROM lw_memory_owners WHERE size = 0 AND owner IN (SELECT owner FROM gone);
        RETURN NULL;
    END $$""",
    """CREATE TRIGGER lw_memories_deleted AFTER DELETE ON lw_memories REFERENCING OLD TABLE AS gone
        FOR EACH STATEMENT EXECUTE FUNCTION lw_memories_deleted()""",
)


class _Dialect(NamedTuple):
    serial_type: str
    schema: tuple[str, ...]
    insert_postings: str
    select_postings: str
    and_operator: str
    or_operator: str


_DIALECTS = {
    "sqlite": _Dialect(
        "INTEGER PRIMARY KEY AUTOINCREMENT",
        _COMMON_SCHEMA + _SQLITE_SCHEMA,
        "INSERT INTO lw_memory_words (rowid, words) VALUES (?, ?)",
        "SELECT group_concat(rowid) FROM (SELECT rowid FROM lw_memory_words"
        " WHERE lw_memory_words MATCH ? ORDER BY rowid DESC LIMIT ?)",
        " AND ",
        " OR ",
    ),
    "postgres": _Dialect(
        "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        _COMMON_SCHEMA + _POSTGRES_SCHEMA,
        "INSERT INTO lw_memory_words VALUES (?, ?::tsvector)",
        "SELECT string_agg(rowid::text, ',') FROM (SELECT rowid FROM lw_memory_words"
        " WHERE words @@ ?::tsquery LIMIT ?) AS matches",
        " & ",
        " | ",
    ),
}
_decode_taint = msgspec.json.Decoder(tuple[str, ...]).decode


class MemoryRecord(msgspec.Struct, frozen=True):
    """The `text` of a fact or a document passage, with its `id` and Unix time `created`.

    Attributes:
        source: The path or name of the document. Empty for a fact.
        taint: The sources of any untrusted text in it.
        shared: Whether every user can recall it.
        score: Its search score, from 0 to 1.
    """

    id: str
    text: str
    source: str = ""
    taint: tuple[str, ...] = ()
    created: float = 0.0
    shared: bool = False
    score: float = 0.0


class Scope(NamedTuple):
    """An `owner` whose `memory_count` is positive. `salt` is deleted with the last memory."""

    owner: str
    salt: str
    memory_count: int


class Row(NamedTuple):
    row_id: int
    terms: str
    record: MemoryRecord


type TokenizedRecords = Sequence[tuple[MemoryRecord, list[str]]]


def build_record(
    owner: str, text: str, source: str = "", taint: Iterable[str] = ()
) -> MemoryRecord:
    """Return a record whose id hashes `owner`, `text`, `source` and a document's `taint`.

    This makes inserts idempotent.
    """
    taint = tuple(dict.fromkeys(taint))
    identity = [owner, source, text, *(taint if source else ())]
    id = hashlib.sha256("\0".join(identity).encode()).hexdigest()[:12]
    return MemoryRecord(id, text, source, taint, now(), owner == SHARED_OWNER)


def _begin_write(tx: Transaction, owner: str) -> None:
    """Create any missing tables in `tx`, and acquire the write lock for `owner`."""
    if not tx.has_table(_TABLE):
        tx.lock("memory tables")
        if not tx.has_table(_TABLE):
            dialect = _DIALECTS[tx.dialect]
            for statement in dialect.schema:
                tx.execute(statement.format(serial=dialect.serial_type))
            register_user_table(tx, _TABLE, "owner")
    tx.lock(f"memories of {owner}")


def fetch_all(tx: Transaction, sql: str, values: Sequence[Any]) -> list[Any]:
    """Return the rows of `sql` with `values` in `tx`, or none if the tables do not exist yet."""
    return tx.execute(sql, values).fetchall() if tx.has_table(_TABLE) else []


def select_scopes(tx: Transaction, owners: Sequence[str]) -> list[Scope]:
    placeholders = format_placeholders(owners)
    sql = f"SELECT owner, salt, size FROM lw_memory_owners WHERE owner IN ({placeholders})"
    return [Scope(*row) for row in fetch_all(tx, sql, owners)]


def select_rows(tx: Transaction, where_clause: str, values: Sequence[Any]) -> list[Row]:
    columns = "num, terms, id, text, source, taint, created, owner"
    sql, rows = f"SELECT {columns} FROM lw_memories WHERE {where_clause}", []
    for row_id, terms, id, text, source, taint, created_at, owner in fetch_all(tx, sql, values):
        record = MemoryRecord(id, text, source, _decode_taint(taint), created_at, not owner)
        rows.append(Row(row_id, terms, record))
    return rows


def select_records(tx: Transaction, owner: str, ids: Sequence[str]) -> dict[str, MemoryRecord]:
    rows = select_rows(tx, f"owner = ? AND id IN ({format_placeholders(ids)})", [owner, *ids])
    return {row.record.id: row.record for row in rows}


def insert_records(tx: Transaction, owner: str, records: TokenizedRecords) -> list[MemoryRecord]:
    """Insert and index the new `records` of `owner` in `tx`. Return all of them as stored."""
    _begin_write(tx, owner)
    existing_records = select_records(tx, owner, [record.id for record, _ in records])
    new_records = {}
    for record, terms in records:
        if (stored_record := existing_records.get(record.id)) is None:
            new_records[record.id] = record, terms
        elif stored_record.taint and not record.taint:
            # A trusted source has now supplied identical text.
            sql = "UPDATE lw_memories SET taint = '[]' WHERE owner = ? AND id = ?"
            tx.execute(sql, (owner, record.id))
            existing_records[record.id] = msgspec.structs.replace(stored_record, taint=())
    if new_records:
        ((salt,),) = tx.execute(
            "INSERT INTO lw_memory_owners VALUES (?, ?, ?) ON CONFLICT (owner)"
            " DO UPDATE SET size = lw_memory_owners.size + excluded.size RETURNING salt",
            (owner, os.urandom(16).hex(), len(new_records)),
        ).fetchall()
        values: list[Any] = []
        for id, (record, terms) in new_records.items():
            taint = msgspec.json.encode(record.taint).decode()
            values += owner, id, record.text, record.source, taint, record.created, " ".join(terms)
        inserted_rows = tx.execute(
            "INSERT INTO lw_memories (owner, id, text, source, taint, created, terms) VALUES "
            f"{', '.join(['(?, ?, ?, ?, ?, ?, ?)'] * len(new_records))} RETURNING num, id",
            values,
        ).fetchall()
        postings = [
            (row_id, " ".join(_hash_term(salt, term) for term in set(new_records[id][1])))
            for row_id, id in sorted(inserted_rows)
        ]
        tx.executemany(_DIALECTS[tx.dialect].insert_postings, postings)
    return [existing_records.get(record.id, record) for record, _ in records]


def delete_rows(tx: Transaction, owner: str, where_clause: str, values: Sequence[Any]) -> int:
    if not tx.has_table(_TABLE):
        return 0
    _begin_write(tx, owner)
    sql = f"DELETE FROM lw_memories WHERE owner = ? AND ({where_clause})"
    if deleted_count := tx.execute(sql, [owner, *values]).rowcount:
        tx.erase_deleted_data()
    return deleted_count


def select_postings(tx: Transaction, salt: str, terms: Sequence[str]) -> dict[str, set[int]]:
    """Return the row ids in `tx` that contain each of `terms`, in the scope with `salt`.

    A term that reaches the limit gets a sample, plus the rows that also contain other `terms`.
    """
    dialect, limit = _DIALECTS[tx.dialect], _MAX_POSTINGS // max(len(terms), 4)

    def run_queries(queries: dict[str, str]) -> dict[str, set[int]]:
        # Send every query before the first fetch, so that Postgres needs one round trip.
        sql = dialect.select_postings
        results = [tx.execute(sql, (query, limit)) for query in queries.values()]
        return dict(zip(queries, map(_parse_row_ids, results), strict=True))

    if tx.dialect == "postgres":  # The LIMIT would make the planner choose a sequential scan.
        tx.execute("SET LOCAL enable_seqscan = off")
        tx.execute("SET LOCAL jit = off")
    hashes = {term: _hash_term(salt, term) for term in terms}
    postings = run_queries(hashes)
    common_terms = [term for term in terms if len(postings[term]) == limit]
    rare_terms = [term for term in terms if 0 < len(postings[term]) < limit]
    if common_terms and rare_terms:
        rare_terms.sort(key=lambda term: len(postings[term]))
        rare_terms_query = dialect.or_operator.join(hashes[term] for term in rare_terms[:8])
        suffix = f"{dialect.and_operator}({rare_terms_query})"
        queries = {term: hashes[term] + suffix for term in common_terms[:4]}
        for term, row_ids in run_queries(queries).items():
            postings[term] |= row_ids
    if len(common_terms) > 1:
        common_terms_query = dialect.and_operator.join(hashes[term] for term in common_terms)
        row_ids = _parse_row_ids(tx.execute(dialect.select_postings, (common_terms_query, limit)))
        for term in common_terms:
            postings[term] |= row_ids
    return postings


def format_placeholders(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def _hash_term(salt: str, term: str) -> str:
    return hashlib.blake2s((salt + term).encode(), digest_size=6).hexdigest()


def _parse_row_ids(rows: Rows) -> set[int]:
    (joined_ids,) = rows.fetchone()
    return set(map(int, joined_ids.split(","))) if joined_ids else set()
