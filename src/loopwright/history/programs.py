"""Reading the sessions in which a session's programs stored their calls."""

import sys
from collections.abc import Sequence

from loopwright.journal.entries import Entry, Started
from loopwright.store import Store


def is_program(entries: Sequence[Entry]) -> bool:
    """Return whether `entries` are the journal of a program, and not of an agent."""
    return any(isinstance(entry, Started) and entry.is_program for entry in entries[:1])


async def load_programs(store: Store, session: str) -> dict[str, list[Entry]]:
    """Return the journal of each program of `session` in `store`, by its session id."""
    return {
        info.id: entries
        for info in await store.sessions(parent=session, limit=sys.maxsize)
        if is_program(entries := await store.entries(info.id))
    }
