"""Export and import of sessions as JSON Lines, with one session on each line."""

from collections.abc import Sequence

import msgspec

from loopwright.errors import ConfigError, StoreError
from loopwright.journal.database import Transaction
from loopwright.journal.entries import FORMAT, Entry, encode, now
from loopwright.journal.names import check_name
from loopwright.journal.state import State
from loopwright.messages import clean
from loopwright.store import entry_rows, search_index
from loopwright.store.inbox import MESSAGE, InboxMessage, get_session_row, insert_row, list_messages
from loopwright.store.sessions import get_session_number, list_descendants


class _Header(msgspec.Struct):
    format: int


class ArchivedSession(_Header, omit_defaults=True):
    session: str
    user: str | None
    parent: str | None
    entries: list[Entry]
    inbox: tuple[InboxMessage, ...] = ()


type ValidatedSession = tuple[ArchivedSession, int]
"""A valid session and its number of unresolved calls."""


def export_session(tx: Transaction, session: str) -> str:
    """Read `session` and its descendants in `tx`. `session` is exported without its parent."""
    root_number = get_session_number(tx, session)
    user = get_session_row(tx, session).user
    rows = [(root_number, session, user, None), *list_descendants(tx, [session])]
    sessions = [
        ArchivedSession(FORMAT, session_id, user, parent, entries, tuple(list_messages(tx, number)))
        for number, session_id, user, parent in rows
        if (entries := entry_rows.read_entries(tx, number))
    ]
    return "".join(encode(archived_session).decode() + "\n" for archived_session in sessions)


def parse_archive(text: str) -> list[ValidatedSession]:
    sessions: dict[str, ValidatedSession] = {}
    for line_number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        if not line.strip():
            continue
        try:
            if (version := msgspec.json.decode(line, type=_Header).format) > FORMAT:
                raise ValueError(f"it has format {version}; upgrade loopwright to read it")
            archived_session = msgspec.json.decode(line, type=ArchivedSession)
            session, parent = archived_session.session, archived_session.parent
            if session in sessions:
                raise ValueError(f"{session!r} is also on an earlier line")
            if parent is not None and parent not in sessions:
                raise ValueError(f"its parent {parent!r} is not on an earlier line")
            sessions[session] = validate_session(archived_session)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            reason = str(error).rstrip(".")
            raise StoreError(f"Line {line_number} is not an exported session: {reason}.") from None
    return list(sessions.values())


def validate_session(archived_session: ArchivedSession) -> ValidatedSession:
    """Raise ConfigError if `archived_session` cannot load, which would break `Store.pending`."""
    session = archived_session.session
    check_name("user", archived_session.user)
    if not archived_session.parent:  # A child's id may be longer.
        check_name("session", session)
    if not archived_session.entries or clean(session) != session:
        raise ConfigError(f"Session {session!r:.80} has no entries, or an invalid name.")
    try:
        state = State(session, archived_session.entries)
    except LookupError as error:
        raise ConfigError(f"Session {session!r} lacks an entry for {error}.") from None
    return archived_session, state.unresolved_call_count


def insert_sessions(
    tx: Transaction, sessions: Sequence[ValidatedSession], should_index: bool
) -> None:
    """Store `sessions` in `tx`, without adding their charges to any user's spend.

    Without `should_index`, the next search indexes them.
    """
    for archived_session, unresolved_call_count in sessions:
        session, entries = archived_session.session, archived_session.entries
        user, parent = archived_session.user, archived_session.parent
        created_at = getattr(entries[0], "at", 0) or now()
        rows = tx.execute(
            "INSERT INTO lw_sessions AS s (id, owner, parent, created, updated, waiting)"
            " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET owner = excluded.owner,"
            " parent = excluded.parent, created = excluded.created, waiting = excluded.waiting,"
            " holder = NULL, fence = NULL, needs_indexing = 1 WHERE s.length = 0"
            f" AND s.lease <= {tx.now} AND s.status = '' RETURNING num",
            (session, user, parent, created_at, created_at, unresolved_call_count),
        ).fetchall()
        if not rows:
            raise StoreError(f"Session {session!r} already exists. Delete it first to replace it.")
        number = rows[0][0]
        # An empty row that is reused may have an inbox, which was not meant for this session.
        tx.execute("DELETE FROM lw_inbox WHERE session = ?", (number,))
        for message in archived_session.inbox:
            insert_row(tx, number, MESSAGE, clean(message.sender), clean(message.text))
        assignments, parameters = entry_rows.build_summary_update(number, entries)
        tx.execute(f"UPDATE lw_sessions SET {assignments} WHERE num = ?", (*parameters, number))
        entry_rows.insert_entries(tx, number, 0, entries)
        if should_index:
            search_index.index_root_session(tx, number)
