"""Messages and cancellation requests for a session, which need no lease to send.

A cancellation request stays outstanding until a transaction that holds the lease applies it. It
then becomes a marker, by which a job queue can detect a cancellation of work that has not started.
"""

from collections.abc import Container
from typing import NamedTuple

from loopwright.errors import SessionBusy, UnknownSession
from loopwright.journal.database import Transaction
from loopwright.journal.recovery import build_cancellation_entries
from loopwright.journal.state import State
from loopwright.store import leases
from loopwright.store.checkpoints import load_state
from loopwright.store.entry_rows import record_entries
from loopwright.store.leases import Lease

# Values of the `kind` column, in ascending order of priority.
MESSAGE_KEY, CANCELLATION_MARKER, MESSAGE, CANCELLATION_REQUEST = -1, 0, 1, 2
IS_CANCELLATION_SQL = f"kind IN ({CANCELLATION_MARKER}, {CANCELLATION_REQUEST})"


class InboxMessage(NamedTuple):
    """The `text` that `sender` sent with `Store.send`, queued under `id` until a run reads it."""

    id: int
    sender: str
    text: str


class SessionRow(NamedTuple):
    number: int
    user: str | None
    parent: str | None


def get_session_row(tx: Transaction, session: str, *, lock: bool = False) -> SessionRow:
    """Read the row of `session` in `tx`, locking it if `lock`. A queued one has no entries."""
    sql = f"SELECT num, owner, parent FROM lw_sessions WHERE id = ? {tx.for_update if lock else ''}"
    if (row := tx.execute(sql, (session,)).fetchone()) is None:
        raise leases.build_unknown_session_error(session)
    return SessionRow(*row)


def insert_row(
    tx: Transaction, session_number: int, kind: int, sender: str, text: str = ""
) -> None:
    sql = "INSERT INTO lw_inbox (session, kind, sender, text) VALUES (?, ?, ?, ?)"
    tx.execute(sql, (session_number, kind, sender, text))


def claim_message_key(tx: Transaction, session_number: int, sender: str, key: str) -> bool:
    """Store `sender`'s `key` in `tx`, which has locked `session_number`. False if it is stored.

    The row outlives the message, so a retry after delivery is also detected.
    """
    sql = "SELECT 1 FROM lw_inbox WHERE session = ? AND kind = ? AND sender = ? AND text = ?"
    if tx.execute(sql, (session_number, MESSAGE_KEY, sender, key)).fetchone():
        return False
    insert_row(tx, session_number, MESSAGE_KEY, sender, key)
    return True


def list_messages(tx: Transaction, session_number: int) -> list[InboxMessage]:
    sql = "SELECT id, sender, text FROM lw_inbox WHERE session = ? AND kind = ? ORDER BY id"
    return [InboxMessage(*row) for row in tx.execute(sql, (session_number, MESSAGE)).fetchall()]


def get_senders_by_kind(tx: Transaction, session_number: int) -> dict[int, str]:
    """Read in `tx` the latest sender of each kind of row in the inbox of `session_number`."""
    sql = "SELECT kind, sender FROM lw_inbox WHERE session = ? ORDER BY id"
    return dict(tx.execute(sql, (session_number,)).fetchall())


def find_canceller(tx: Transaction, session: str) -> str | None:
    """Read in `tx` who cancelled the latest run of `session`: "" if unknown, None if nobody."""
    number = get_session_row(tx, session).number
    senders = get_senders_by_kind(tx, number)
    if CANCELLATION_REQUEST in senders:
        return senders[CANCELLATION_REQUEST]
    state = load_state(tx, session, number)
    end_entry = (state.prompted_run or state.run).ended
    if not (end_entry and end_entry.is_requested_cancellation):
        return None
    # After a later prompt that was not admitted, the marker may be that prompt's.
    return senders.get(CANCELLATION_MARKER, "") if end_entry is state.ended else ""


def list_cancelled_tokens(tx: Transaction, lease_owner: str) -> set[str]:
    """Read in `tx` the fencing tokens of `lease_owner`'s leases with a cancellation request."""
    rows = tx.execute(
        "SELECT s.fence FROM lw_inbox i JOIN lw_sessions s ON s.num = i.session"
        f" WHERE i.kind = {CANCELLATION_REQUEST} AND s.holder = ?",
        (lease_owner,),
    )
    return {row[0] for row in rows.fetchall()}


def request_cancellation(tx: Transaction, session: str, by: str) -> None:
    """Store in `tx` a request from `by` to cancel `session`, replacing any request or marker."""
    number, _, parent = get_session_row(tx, session, lock=True)
    if parent is not None:
        raise leases.build_child_session_error(session, parent)
    tx.execute(f"DELETE FROM lw_inbox WHERE session = ? AND {IS_CANCELLATION_SQL}", (number,))
    insert_row(tx, number, CANCELLATION_REQUEST, by)


def mark_cancellation_applied(tx: Transaction, session_number: int) -> None:
    sql = "UPDATE lw_inbox SET kind = ? WHERE session = ? AND kind = ?"
    tx.execute(sql, (CANCELLATION_MARKER, session_number, CANCELLATION_REQUEST))


def apply_cancellation(tx: Transaction, lease: Lease, state: State, by: str) -> Lease:
    """Record `by`'s cancellation in `state` and `tx` under `lease`, unless the run has ended."""
    mark_cancellation_applied(tx, lease.session_number)
    entries = build_cancellation_entries(state, by) if lease.entry_count else []
    return record_entries(tx, lease, state, entries)


def try_apply_cancellation(
    tx: Transaction, session: str, lease_owner: str, open_sessions: Container[str]
) -> bool:
    """Apply any outstanding request in `tx` under a temporary lease. False if `session` is busy.

    `open_sessions` are those for which the process `lease_owner` has a writer.
    """
    sql = f"SELECT num FROM lw_sessions WHERE id = ? {tx.for_update}"
    row = tx.execute(sql, (session,)).fetchone()
    if row is None or (by := get_senders_by_kind(tx, row[0]).get(CANCELLATION_REQUEST)) is None:
        return True
    if session in open_sessions:  # A writer is registered before it locks the row.
        return False
    try:
        lease = leases.acquire_lease(tx, session, lease_owner)
    except SessionBusy:
        return False
    except UnknownSession:
        return True  # The session has no entries, so a job queue applies the request.
    state = load_state(tx, session, lease.session_number)
    apply_cancellation(tx, lease, state, by)
    leases.release_lease(tx, lease, state.unresolved_call_count)
    return True
