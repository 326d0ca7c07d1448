"""Reading a session's new entries from its store, wherever the session is running."""

from collections.abc import Iterator

from msgspec import UNSET

from loopwright.backoff import compute_backoff
from loopwright.errors import UnknownSession
from loopwright.journal import State
from loopwright.journal.entries import Ended, Entry, Rewound
from loopwright.messages import ToolResult
from loopwright.store import Store, leases
from loopwright.threads import in_thread

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.02, 0.5
"""The range of the polling interval, which doubles while there is no new entry."""


def compute_poll_delay(poll_count: int) -> float:
    """Return the delay in seconds after `poll_count` polls that found no new entry."""
    return compute_backoff(poll_count, initial=MIN_POLL_SECONDS, maximum=MAX_POLL_SECONDS)


class Follower:
    """A cursor on `session` in `store`, from journal index `start`. A missing session is empty."""

    def __init__(self, store: Store, session: str, start: int = 0) -> None:
        self.store = store
        self.session = session
        self.state = State(session)  # The fold of the entries so far. The first read replaces it.
        self.run = self.state.run  # The last entry's run. A rejected prompt resets `state.run`.
        self._start = start

    @property
    def position(self) -> int:
        """The number of entries that have been read."""
        return self.state.entry_count

    async def read_entries(self, *, user: leases.UserFilter = UNSET) -> Iterator[Entry]:
        """Return the new entries. Each is applied to `state` when the iterator yields it.

        Raises `UnknownSession` if the session was deleted, or if `user` is not its owner.
        """
        try:
            if self.position:
                entries = await self.store.entries(self.session, self.position)
            else:
                self.state, entries = await self.store.load_checkpoint(self.session, self._start)
        except UnknownSession:
            if self.position:
                raise
            entries = []
        if entries and user is not UNSET and (await self.store.info(self.session)).user != user:
            raise leases.build_unknown_session_error(self.session)
        if skipped_entries := entries[: max(self._start - self.position, 0)]:
            await in_thread(lambda: list(self._apply_entries(skipped_entries)))
        new_entries = entries[len(skipped_entries) :]
        if self._may_load_earlier_entries(new_entries):  # The caller applies them on the loop.
            await in_thread(self.state.merge_earlier_entries)
        return self._apply_entries(new_entries)

    def _may_load_earlier_entries(self, entries: list[Entry]) -> bool:
        """Return whether a rewind in `entries` may need the entries before the checkpoint."""
        if not (indexes := [entry.index for entry in entries if type(entry) is Rewound]):
            return False
        keeps_call = any(type(entry) is ToolResult and entry.reason == "kept" for entry in entries)
        return keeps_call or not self.state.is_recent_rewind(min(indexes))

    def _apply_entries(self, entries: list[Entry]) -> Iterator[Entry]:
        for entry in entries:
            previous_run = self.state.run
            self.state.apply(entry)
            self.run = previous_run if type(entry) is Ended else self.state.run
            yield entry
