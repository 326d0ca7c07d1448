"""The part of a session's state that grows with its journal, and loading it on demand."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import islice

from msgspec import Struct

from loopwright.journal import entries as e
from loopwright.journal.calls import CallRecord
from loopwright.journal.run_state import RunState
from loopwright.messages import Message, Prompt, ToolResult

type ReadEntries = Callable[[int, int], list[e.Entry]]
"""A blocking function that returns the entries from a start index to a stop index."""

_DIGEST_BYTES, _VALUE_BYTES = 5, 3
_ITEM_BYTES = _DIGEST_BYTES + _VALUE_BYTES
_MAX_SCANNED_IDS = 64
"""For more ids, building a dict from `id_index` is faster than a scan for each."""


class ViewSnapshot(Struct, frozen=True):
    """The `view` and `compacted_length` just before a compaction at `message_count` messages.

    The first `prompt_count` items of the shared list `user_prompts` belong to it.
    """

    message_count: int
    compacted_length: int
    view: list[Message]
    user_prompts: list[Prompt]
    prompt_count: int


class SessionLog(Struct):
    """What a range of entries adds to a session.

    Attributes:
        history: Every message in full. A reply's results are added together, in call order.
        results: The result of each call, by call id.
        closing_results: The results that closed kept calls without reopening them, by call id.
        closed_writes: The writes that have a result, by call id.
        imported_messages: The start of `history` that was passed to the first run.
        imported_writes: The successful writes in `imported_messages`, by call id.
        keyed_runs: The runs that have a `key`.
        notes: Every note.
        conversation_notes: The length of the history at each note that no rewind removed, and it.
        view_snapshots: The view before each compaction that no rewind undid.
    """

    history: list[Message] = []
    results: dict[str, ToolResult] = {}
    closing_results: dict[str, ToolResult] = {}
    closed_writes: dict[str, CallRecord] = {}
    imported_messages: tuple[Message, ...] = ()
    imported_writes: dict[str, e.Write] = {}
    keyed_runs: dict[str, RunState] = {}
    notes: list[e.Note] = []
    conversation_notes: list[tuple[int, e.Note]] = []
    view_snapshots: list[ViewSnapshot] = []

    def __add__(self, later: SessionLog) -> SessionLog:
        return SessionLog(
            self.history + later.history,
            self.results | later.results,
            self.closing_results | later.closing_results,
            self.closed_writes | later.closed_writes,
            later.imported_messages or self.imported_messages,
            self.imported_writes | later.imported_writes,
            self.keyed_runs | later.keyed_runs,
            self.notes + later.notes,
            self.conversation_notes + later.conversation_notes,
            self.view_snapshots + later.view_snapshots,
        )


class EarlierEntries:
    """The `entry_count` entries before a checkpoint, which `read_entries` loads when needed.

    They have `message_count` messages, of which `turn_count` are the user's prompts. `fold_entries`
    returns their log. The checkpoint may lack notes of `truncated_note_names`.

    With `id_index`, a new id needs no read. It has an `encode_index_item` with these values:

    - For a call id or a run key, the index of its entry.
    - For a tool that tainted the session, the index of each reply that got a result from it.
    - For the id of a client's message, a checksum of its text.

    `url_index` has the URLs of their prompts, answers and arguments, in lower case.
    `unanswered_prompts` are the user's prompts in the view that follow their last answer.
    """

    def __init__(
        self,
        entry_count: int,
        message_count: int,
        turn_count: int,
        id_index: bytes,
        url_index: bytes,
        unanswered_prompts: Sequence[Message],
        truncated_note_names: frozenset[str],
        read_entries: ReadEntries,
        fold_entries: Callable[[list[e.Entry]], SessionLog],
    ) -> None:
        self.entry_count = entry_count
        self.message_count = message_count
        self.turn_count = turn_count
        self.id_index = id_index
        self.url_index = url_index
        self.unanswered_prompts = unanswered_prompts
        self.truncated_note_names = truncated_note_names
        self.read_entries = read_entries
        self._fold_entries = fold_entries

    @cached_property
    def log(self) -> SessionLog:
        """Their log. The first access blocks while it reads them."""
        return self._fold_entries(self.read_entries(0, self.entry_count))

    def find_entry_index(self, id: str) -> int | None:
        """Return the index of the entry with the call id or run key `id`. A hash can collide."""
        if (offset := self.id_index.find(_hash_id(id))) < 0:
            return None
        return self._get_value(offset)

    def iter_values(self, id: str) -> Iterator[int]:
        """Yield each value that `id_index` has for `id`, latest first."""
        digest, offset = _hash_id(id), len(self.id_index)
        while (offset := self.id_index.rfind(digest, 0, offset)) >= 0:
            yield self._get_value(offset)

    def find_latest_values(self, ids: Collection[str]) -> dict[str, int]:
        """Return the latest value of each of `ids` that `id_index` has."""
        if len(ids) <= _MAX_SCANNED_IDS:
            return {id: value for id in ids for value in islice(self.iter_values(id), 1)}
        offsets = {
            self.id_index[offset : offset + _DIGEST_BYTES]: offset
            for offset in range(0, len(self.id_index), _ITEM_BYTES)
        }
        return {
            id: self._get_value(offset)
            for id in ids
            if (offset := offsets.get(_hash_id(id))) is not None
        }

    def _get_value(self, offset: int) -> int:
        return int.from_bytes(self.id_index[offset + _DIGEST_BYTES : offset + _ITEM_BYTES])

    def load_result(self, call_id: str) -> ToolResult | None:
        """Return the result of the call `call_id`, usually by reading only its entry."""
        if (index := self.find_entry_index(call_id)) is None:
            return None
        for entry in self.read_entries(index, index + 1):
            if type(entry) is ToolResult and entry.call == call_id:
                return entry
        return self.log.results.get(call_id)  # It was imported, or its hash collides.


def format_tool_id(tool: str) -> str:
    """Return the id under which `id_index` has the replies that got a result from `tool`."""
    return f"tool\0{tool}"


def encode_index_item(id: str, value: int) -> bytes:
    return _hash_id(id) + value.to_bytes(_VALUE_BYTES)


def _hash_id(id: str) -> bytes:
    return hashlib.blake2b(id.encode(errors="replace"), digest_size=_DIGEST_BYTES).digest()
