"""Loading a session's state from its stored checkpoint, and storing a later checkpoint."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from loopwright.background import block_on
from loopwright.errors import UnknownSession
from loopwright.journal import entries as e
from loopwright.journal.checkpoint import (
    VERSION,
    Checkpoint,
    advance_to_checkpoint,
    find_checkpoint_index,
    restore_state,
)
from loopwright.journal.database import Database, Transaction
from loopwright.journal.state import State
from loopwright.store.entry_rows import read_entries
from loopwright.store.leases import Lease
from loopwright.store.schema import MAX_SESSION_ENTRIES

_MIN_JOURNAL_BYTES = 64 * 1024
"""A shorter journal is folded in about 2 ms, so it gets no checkpoint."""

_decode_checkpoint = msgspec.json.Decoder(Checkpoint).decode


class EncodedCheckpoint(NamedTuple):
    entry_count: int
    data: bytes


def read_since_checkpoint(
    tx: Transaction, session: str, number: int, max_index: int = MAX_SESSION_ENTRIES
) -> tuple[State, list[e.Entry]]:
    """Read the state of `session` at its checkpoint up to `max_index`, and the later entries.

    The state reads earlier entries in `tx`, until it is passed to `detach_state`.
    """
    sql = "SELECT data FROM lw_checkpoints WHERE session = ? AND length <= ?"
    if (row := tx.execute(sql, (number, max_index)).fetchone()) and (checkpoint := _decode(row[0])):
        entries = read_entries(tx, number, checkpoint.fields.entry_count)
        if entries[:1] == [checkpoint.started]:
            return restore_state(session, checkpoint, partial(read_entries, tx, number)), entries
    return State(session), read_entries(tx, number)


def _encode(checkpoint: Checkpoint) -> bytes:
    """Return `checkpoint` as a line of JSON and its raw indexes. Base64 would slow each turn."""
    json_data = e.encode(replace(checkpoint, id_index=b"", url_index=b""))
    return b"\n".join([json_data, checkpoint.url_index, checkpoint.id_index])


def _decode(data: bytes) -> Checkpoint | None:
    try:
        json_data, url_index, id_index = data.split(b"\n", 2)
        checkpoint = _decode_checkpoint(json_data)
    except ValueError, msgspec.DecodeError:
        return None
    checkpoint.id_index, checkpoint.url_index = id_index, url_index
    return checkpoint if checkpoint.version == VERSION else None


def load_state(tx: Transaction, session: str, number: int) -> State:
    """Return the state of `session`, whose primary key is `number`, for use within `tx`."""
    state, entries = read_since_checkpoint(tx, session, number)
    state.apply_all(entries)
    return state


def load_writer_state(
    tx: Transaction, database: Database, session: str, number: int
) -> tuple[State, EncodedCheckpoint | None]:
    """Return the detached state of `session` in `database`, and a new checkpoint if one is due."""
    state, entries = read_since_checkpoint(tx, session, number)
    index, encoded_checkpoint = find_checkpoint_index(entries), None
    if index and (state.earlier_entries or _count_bytes(tx, number) >= _MIN_JOURNAL_BYTES):
        started = entries[index]
        assert isinstance(started, e.Started)
        if checkpoint := advance_to_checkpoint(state, entries[:index], started):
            encoded_checkpoint = EncodedCheckpoint(state.entry_count, _encode(checkpoint))
    else:
        state.apply_all(entries[:index])
    state.apply_all(entries[index:])
    detach_state(state, database, entries)
    return state, encoded_checkpoint


def _count_bytes(tx: Transaction, number: int) -> int:
    sql = "SELECT sum(length(data)) FROM lw_entries WHERE position >= ? AND position < ?"
    offset = number * MAX_SESSION_ENTRIES
    return int(tx.execute(sql, (offset, offset + MAX_SESSION_ENTRIES)).fetchone()[0])


def detach_state(state: State, database: Database, entries: Sequence[e.Entry]) -> None:
    """Make `state` read from `database` in new transactions. `entries` follow its checkpoint."""
    if (earlier_entries := state.earlier_entries) is None:
        return
    session, next_index, next_entry = state.session, earlier_entries.entry_count, entries[0]

    def read_range(tx: Transaction, start: int, stop: int) -> list[e.Entry]:
        # A new session may have taken the id since this one was deleted.
        row = tx.execute("SELECT num FROM lw_sessions WHERE id = ?", (session,)).fetchone()
        if not row or read_entries(tx, row[0], next_index, next_index + 1) != [next_entry]:
            raise UnknownSession(
                f"Session {session!r} was deleted, so its earlier messages cannot be loaded."
            )
        return read_entries(tx, row[0], start, stop)

    async def read_in_transaction(start: int, stop: int) -> list[e.Entry]:
        return await database.read(lambda tx: read_range(tx, start, stop))

    earlier_entries.read_entries = lambda start, stop: block_on(read_in_transaction(start, stop))


def save_checkpoint(tx: Transaction, lease: Lease, checkpoint: EncodedCheckpoint) -> None:
    """Store `checkpoint` in `tx`, if `lease` is still held. A deleted session must leave none."""
    sql = f"SELECT 1 FROM lw_sessions WHERE num = ? AND fence = ? {tx.for_update}"
    if tx.execute(sql, (lease.session_number, lease.fencing_token)).fetchone():
        tx.execute(
            "INSERT INTO lw_checkpoints (session, length, data) VALUES (?, ?, ?) ON CONFLICT"
            " (session) DO UPDATE SET length = excluded.length, data = excluded.data",
            (lease.session_number, *checkpoint),
        )
