"""SQL that reads and appends journal entries, and updates the session row that summarizes them."""

from collections.abc import Sequence

from msgspec.structs import replace

from loopwright.errors import StoreError
from loopwright.journal import entries as e
from loopwright.journal.database import Transaction
from loopwright.journal.state import State
from loopwright.messages import Prompt, Reply, clean
from loopwright.store import spend
from loopwright.store.leases import Lease, verify_lease

MAX_SESSION_ENTRIES = 2**24
"""An entry's `position` is its session's number times this, plus its index."""


def read_entries(
    tx: Transaction, session_number: int, start: int = 0, stop: int = MAX_SESSION_ENTRIES
) -> list[e.Entry]:
    offset = session_number * MAX_SESSION_ENTRIES
    rows = tx.execute(
        "SELECT data FROM lw_entries WHERE position >= ? AND position < ? ORDER BY position",
        [offset + min(index, MAX_SESSION_ENTRIES) for index in (start, stop)],
    ).fetchall()
    rows.reverse()  # Each row is freed once it is decoded, which halves the peak with media.
    return e.decode_entries(rows.pop()[0] for _ in range(len(rows)))


def append_entries(tx: Transaction, lease: Lease, start: int, entries: Sequence[e.Entry]) -> int:
    """Store `entries` in `tx` from index `start`, skipping any that are already stored.

    Renew `lease` too, so that a write tool starts with a full lease after its intent is stored.
    Return the highest `kind` in the session's inbox, or 0 if the inbox is empty.
    """
    session_number = lease.session_number
    assignments, parameters = build_summary_update(session_number, entries)
    rows = tx.execute(
        f"UPDATE lw_sessions SET {assignments}, lease = {tx.now} + {lease.seconds}"
        " WHERE num = ? AND fence = ? AND length = ?"
        " RETURNING (SELECT max(kind) FROM lw_inbox WHERE session = lw_sessions.num)",
        (*parameters, session_number, lease.fencing_token, start),
    ).fetchall()
    if not rows:  # The lease was taken over, or an earlier attempt committed unacknowledged.
        entry_count = verify_lease(tx, lease)
        if entry_count < start:
            raise StoreError(
                f"The database has lost the last {start - entry_count} entries of session "
                f"{lease.session!r}, possibly in a failover or a restore. Check the effects of "
                "its tools before you resume it."
            )
        return append_entries(tx, lease, entry_count, entries[entry_count - start :])
    insert_entries(tx, session_number, start, entries)
    charges = []
    for entry in entries:
        if type(entry) is e.Charge and not entry.child:
            charges.append(entry)
        elif type(entry) is e.Received:
            sql = "DELETE FROM lw_inbox WHERE id = ? AND session = ?"
            tx.execute(sql, (entry.message_id, session_number))
    spend.record_charges(tx, lease.user, charges, session_number)
    return rows[0][0] or 0


def record_entries(
    tx: Transaction, lease: Lease, state: State, entries: Sequence[e.Entry]
) -> Lease:
    """Add `entries` to `state` and, in `tx`, the journal. Return `lease` with the new count."""
    for entry in entries:
        state.apply(entry)
    if entries:
        append_entries(tx, lease, lease.entry_count, entries)
    return replace(lease, entry_count=lease.entry_count + len(entries))


def insert_entries(
    tx: Transaction, session_number: int, start: int, entries: Sequence[e.Entry]
) -> None:
    if start + len(entries) > MAX_SESSION_ENTRIES:
        raise StoreError(f"A session is limited to {MAX_SESSION_ENTRIES:,} entries. Start another.")
    rows = enumerate(map(e.encode, entries), session_number * MAX_SESSION_ENTRIES + start)
    tx.executemany("INSERT INTO lw_entries (position, data) VALUES (?, ?)", rows)


def build_summary_update(
    session_number: int, entries: Sequence[e.Entry]
) -> tuple[str, list[object]]:
    """Return the SQL assignments and parameters that add `entries` to `session_number`'s row."""
    steps = tokens = 0
    usd: float | None = 0.0  # One unknown cost makes the sum unknown, here and in SQL.
    updates: dict[str, object] = {}
    updated_at = None
    for entry in entries:
        if type(entry) is Reply:
            steps += 1
        elif type(entry) is e.Charge:
            tokens += entry.usage.total_tokens
            usd = None if usd is None or entry.cost is None else usd + entry.cost
        elif type(entry) is e.Started:
            updates["status = ?"], updated_at = "running", entry.at
            updates["agent = ?"] = clean(entry.agent)
        elif type(entry) is e.Ended:
            updates["status = ?"], updated_at = entry.session_status or entry.status, entry.at
        elif type(entry) is e.Decision:
            updated_at = entry.at
        elif type(entry) is Prompt and entry.source == "user":
            title = clean(" ".join(entry.text[:200].split()))
            updates.setdefault("title = coalesce(nullif(title, ''), ?)", title)
    if updated_at is not None:
        updates["updated = ?"] = add_tiebreaker(updated_at, session_number)
    totals = "length = length + ?, steps = steps + ?, tokens = tokens + ?, usd = usd + ?"
    return ", ".join([totals, *updates]), [len(entries), steps, tokens, usd, *updates.values()]


def add_tiebreaker(timestamp: float, session_number: int) -> float:
    """Offset `timestamp` by under 1 ms per `session_number`, so that pagination skips no ties."""
    return timestamp + session_number % 1000 / 1e6
