"""Transactions that acquire, renew and release the lease that gives a session one writer."""

from collections.abc import Sequence

from msgspec import UNSET, Struct, UnsetType

from loopwright.errors import SessionBusy, UnknownSession
from loopwright.journal.database import Transaction, batch_parameters
from loopwright.journal.entries import generate_id, now

_NOT_RENEWABLE = -1  # An expiry time in the past, which only an append extends.
DEFAULT_LEASE_SECONDS = 10.0
QUEUED_STATUS = "queued"
"""The status of a session that has no entries yet, but is reserved for the owner of a job."""

type UserFilter = str | UnsetType | None
"""A name matches that user's sessions, None matches unowned sessions, and UNSET matches all."""


class Lease(Struct, frozen=True):
    """The exclusive right to append to `session`, which `user` owns."""

    session: str
    session_number: int  # The session's primary key.
    fencing_token: str  # Every append checks it, and the next lease replaces it.
    user: str | None
    entry_count: int  # The journal's length when the lease was acquired.
    seconds: float  # The time for which the lease is valid after each renewal.
    is_new_session: bool = False  # Whether acquiring the lease created the session's row.


def acquire_lease(
    tx: Transaction,
    session: str,
    lease_owner: str,
    user: UserFilter = UNSET,
    parent: str | None = None,
    create: bool = False,
    seconds: float = DEFAULT_LEASE_SECONDS,
) -> Lease:
    """Lease `session` in `tx` for `seconds`, or raise SessionBusy or UnknownSession.

    It must match `user` and `parent`. If it is missing, `create` inserts it. An existing lease of
    `lease_owner` is replaced, so the caller must ensure that it is unused.
    """
    token, timestamp, expiry = generate_id("fence"), now(), f"{tx.now} + {seconds}"
    new_user = None if user is UNSET else user
    row = None
    while row is None:  # Repeats if the session is deleted between the two statements.
        if create:
            inserted_rows = tx.execute(
                "INSERT INTO lw_sessions (id, owner, parent, created, updated, holder, fence,"
                f" lease, waiting) VALUES (?, ?, ?, ?, ?, ?, ?, {expiry}, 1)"
                " ON CONFLICT (id) DO NOTHING RETURNING num",
                (session, new_user, parent, timestamp, timestamp, lease_owner, token),
            ).fetchall()
            if inserted_rows:
                return Lease(session, inserted_rows[0][0], token, new_user, 0, seconds, True)
        row = tx.execute(
            f"SELECT num, owner, parent, length, status, holder, lease > {tx.now} FROM lw_sessions"
            f" WHERE id = ? {tx.for_update}",
            (session,),
        ).fetchone()
        if row is None and not create:
            raise build_unknown_session_error(session, user)
    number, session_user, stored_parent, entry_count, status, current_owner, is_leased = row
    is_in_use = entry_count or status == QUEUED_STATUS
    if is_in_use and user not in (UNSET, session_user):
        raise build_unknown_session_error(session, user)
    if is_in_use and stored_parent != parent:
        raise build_child_session_error(session, stored_parent)
    if is_leased and current_owner != lease_owner and not tx.is_process_dead(current_owner):
        raise build_session_busy_error(session)
    if not (entry_count or create):
        raise build_unknown_session_error(session, user)
    if not is_in_use and session_user != new_user:  # Any user may take the name.
        tx.execute("DELETE FROM lw_inbox WHERE session = ?", (number,))
        session_user = new_user
    # `waiting` stays set after a crash, so that an interrupted write is listed as pending.
    tx.execute(
        f"UPDATE lw_sessions SET owner = ?, parent = ?, holder = ?, fence = ?, lease = {expiry},"
        " waiting = 1, needs_indexing = 1 WHERE num = ?",
        (session_user, parent, lease_owner, token, number),
    )
    return Lease(session, number, token, session_user, entry_count, seconds)


def verify_lease(tx: Transaction, lease: Lease) -> int:
    """Return the entry count in `tx`, or raise SessionBusy if `lease` was taken over."""
    row = tx.execute(
        f"SELECT length FROM lw_sessions WHERE num = ? AND fence = ? {tx.for_update}",
        (lease.session_number, lease.fencing_token),
    ).fetchone()
    if row is None:
        raise SessionBusy(
            f"Session {lease.session!r} was taken over after this run's lease expired, so this "
            "run stopped. The other run continues from the last saved entry."
        )
    return int(row[0])


def renew_leases(tx: Transaction, leases: Sequence[Lease], seconds: float) -> None:
    """Extend `leases` in `tx` by `seconds`, except those that `expire_lease` has ended."""
    # A locked row is either being appended to, which renews its lease, or being taken over.
    skip_locked = tx.for_update and f"{tx.for_update} SKIP LOCKED"
    for placeholders, batch in batch_parameters(leases):
        tx.execute(
            f"UPDATE lw_sessions SET lease = {tx.now} + {seconds} WHERE num IN (SELECT num FROM"
            f" lw_sessions WHERE num IN ({placeholders}) AND fence IN ({placeholders})"
            f" AND lease <> {_NOT_RENEWABLE} {skip_locked})",
            [lease.session_number for lease in batch] + [lease.fencing_token for lease in batch],
        )


def expire_lease(tx: Transaction, lease: Lease) -> None:
    """Let another process take over `lease` in `tx`. Until one does, an append restores it."""
    tx.execute(
        f"UPDATE lw_sessions SET lease = {_NOT_RENEWABLE} WHERE num = ? AND fence = ?",
        (lease.session_number, lease.fencing_token),
    )


def release_lease(tx: Transaction, lease: Lease, unresolved_call_count: int) -> None:
    """Release `lease` in `tx` and store `unresolved_call_count`, unless it was taken over."""
    tx.execute(
        "UPDATE lw_sessions SET holder = NULL, fence = NULL, lease = 0, waiting = ?"
        " WHERE num = ? AND fence = ?",
        (unresolved_call_count, lease.session_number, lease.fencing_token),
    )


def delete_unused_session(tx: Transaction, lease: Lease) -> None:
    """Delete the session in `tx` if `lease` created it and it has no entries or inbox rows."""
    if lease.is_new_session:
        tx.execute(
            "DELETE FROM lw_sessions WHERE num = ? AND fence = ? AND length = 0"
            " AND NOT EXISTS (SELECT 1 FROM lw_inbox WHERE session = lw_sessions.num)",
            (lease.session_number, lease.fencing_token),
        )


def build_live_lease_condition(
    tx: Transaction, session: str | None = None
) -> tuple[str, list[str]]:
    """Return an SQL condition for `tx`, with parameters, for sessions with a live lease owner.

    With `session`, only that session's owner is probed, so the condition is valid only for it.
    """
    dead_owners = []
    if tx.dialect == "sqlite":
        where_clause, parameters = ("id = ?", [session]) if session else ("waiting > 0", [])
        sql = f"SELECT DISTINCT holder FROM lw_sessions WHERE {where_clause} AND lease > {tx.now}"
        rows = tx.execute(sql, parameters).fetchall()
        dead_owners = [owner for (owner,) in rows if tx.is_process_dead(owner)]
    return f"(lease > {tx.now}{' AND holder <> ?' * len(dead_owners)})", dead_owners


def build_session_busy_error(session: str) -> SessionBusy:
    return SessionBusy(
        f"Session {session!r} is in use by another run. Wait for it to end, send it a message "
        "with store.send(), or stop it with store.cancel()."
    )


def build_unknown_session_error(session: str, user: UserFilter = UNSET) -> UnknownSession:
    suffix = "" if user is UNSET else f" for user {user!r}"
    return UnknownSession(f"The store has no session {session!r}{suffix}.")


def build_child_session_error(session: str, parent: str) -> UnknownSession:
    message = f"{session!r} is a program's or a sub-agent's session. Use its parent, {parent!r}."
    return UnknownSession(message)
