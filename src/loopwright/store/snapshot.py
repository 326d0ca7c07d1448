"""A session's state at one moment, and reading any range of the entries that led to it."""

from dataclasses import dataclass

from loopwright.journal.entries import Entry
from loopwright.journal.state import State
from loopwright.store.entry_rows import read_entries
from loopwright.store.leases import build_unknown_session_error
from loopwright.store.schema import MAX_SESSION_ENTRIES
from loopwright.store.sessions import get_session_number
from loopwright.store.store import Store
from loopwright.threads import in_thread


@dataclass(frozen=True)
class JournalSnapshot:
    """The `state` of a session in `store`, and the `recent_entries` after its checkpoint."""

    store: Store
    state: State
    recent_entries: list[Entry]

    async def read_entries(self, start: int, stop: int = MAX_SESSION_ENTRIES) -> list[Entry]:
        """Return the entries from index `start` to `stop`, without any that `state` lacks."""
        session = self.state.session
        recent_index = self.state.entry_count - len(self.recent_entries)
        entries = self.recent_entries[max(start - recent_index, 0) : max(stop - recent_index, 0)]
        if start >= (stop := min(stop, recent_index)):
            return entries
        earlier_entries = await self.store.database.read(
            lambda tx: read_entries(tx, get_session_number(tx, session), start, stop)
        )
        if len(earlier_entries) < stop - start:  # A new session has taken its id.
            raise build_unknown_session_error(session)
        return earlier_entries + entries


async def load_snapshot(store: Store, session: str) -> JournalSnapshot:
    """Read `session` from `store`, without the entries before its checkpoint."""
    state, entries = await store.load_checkpoint(session)
    await in_thread(state.apply_all, entries)
    return JournalSnapshot(store, state, entries)
