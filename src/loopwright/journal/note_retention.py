"""The notes that a checkpoint omits, because they grow with the number of turns.

These names only affect cost. `State.list_notes` loads any omitted note from the journal.
"""

import zlib
from itertools import islice

from loopwright.journal.entries import Note

MESSAGE_NOTE = "agui_message"
"""Its data has the hashes `id` and `text` of a client's message."""

TRUNCATED_NOTE_NAMES = frozenset({"compaction", "plan", "reflection", "agui_state", MESSAGE_NOTE})


def truncate_notes(notes_by_name: dict[str, list[Note]]) -> dict[str, list[Note]]:
    """Return the notes in `notes_by_name` that a checkpoint stores."""
    return {
        name: _select_notes(notes) if name in TRUNCATED_NOTE_NAMES else notes
        for name, notes in notes_by_name.items()
    }


def _select_notes(notes: list[Note]) -> list[Note]:
    """Return the latest of `notes`, after the first that records a compaction of rewritten text."""
    rewritten_notes = (
        note for note in notes[:-1] if isinstance(note.data, dict) and note.data.get("rewritten")
    )
    return [*islice(rewritten_notes, 1), notes[-1]]


def compute_text_checksum(hashes: dict[str, str]) -> int:
    """Return the 24-bit value that a checkpoint indexes under the id in a message's `hashes`."""
    return zlib.crc32(hashes["text"].encode()) & 0xFFFFFF
