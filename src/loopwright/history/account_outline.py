"""The outline of a journal, with which a page of its account needs only the entries on that page.

An outline has counts, times and ids, but no text of the conversation. So a cached one cannot show
text that was deleted or redacted since.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import isclose
from operator import attrgetter

from loopwright.history.account_rows import Offset, RowBuilder
from loopwright.history.account_summary import JournalSummary
from loopwright.history.transcript import find_parent_calls
from loopwright.journal import State
from loopwright.journal import entries as e
from loopwright.messages import Prompt, Reply, ToolResult
from loopwright.store import SessionInfo

_MIN_SECTION_ENTRIES = 100
_MAX_CACHED_OUTLINES = 64


@dataclass(frozen=True)
class Outline:
    """The leading sections of a journal. A section has whole runs, and leaves no call open.

    Attributes:
        offsets: The start of each section, and the end of the last.
        next_entry: The `Started` entry after the last section.
        summary: The summary of the sections.
        parent_calls: The id of the call that ran each of their sub-agents, by session id.
    """

    offsets: Sequence[Offset] = (Offset(),)
    next_entry: e.Entry | None = None
    summary: JournalSummary = field(default_factory=JournalSummary)
    parent_calls: dict[str, str] = field(default_factory=dict)

    @property
    def end(self) -> Offset:
        return self.offsets[-1]

    def add_sections(
        self, entries: Sequence[e.Entry], state: State, child_ids: Collection[str]
    ) -> Outline:
        """Return an outline with the complete sections of `entries`, which follow `end`.

        `state` and `child_ids` are those of the whole session.
        """
        if not (indexes := list(_iter_section_ends(entries))):
            return self
        next_entry, entries = entries[indexes[-1]], entries[: indexes[-1]]
        offsets, summary = list(self.offsets), self.summary.add_entries(entries)
        for start, stop in pairwise([0, *indexes]):
            offsets.append(RowBuilder(entries[start:stop], offsets[-1], summary).compute_end())
        closed_ids = {entry.call for entry in entries if type(entry) is ToolResult}
        matches = self.match_children(entries, state, child_ids).items()
        parent_calls = self.parent_calls | {id: call for id, call in matches if call in closed_ids}
        return Outline(offsets, next_entry, summary, parent_calls)

    def match_children(
        self, entries: Sequence[e.Entry], state: State, child_ids: Collection[str]
    ) -> dict[str, str]:
        """Return the call in `entries` or `state`, or "", for each new one of `child_ids`.

        The sessions that the results in `entries` cite are included, because a fork inherits them.
        """
        results = [entry for entry in entries if type(entry) is ToolResult]
        ids = [id for id in child_ids if id not in self.parent_calls]
        ids += [id for result in results for id in result.child_sessions]
        return find_parent_calls(state, ids, results) if ids else {}

    def find_sections(self, start: int, stop: int) -> tuple[Offset, Offset]:
        """Return the bounds of the sections that have any row from index `start` to `stop`."""
        offsets, get_row_count = self.offsets, attrgetter("row_count")
        first_index = bisect_right(offsets, start, key=get_row_count) - 1
        last_index = bisect_left(offsets, stop, first_index, len(offsets) - 1, key=get_row_count)
        return offsets[first_index], offsets[last_index]

    def matches_session(self, info: SessionInfo, entries: Sequence[e.Entry]) -> bool:
        """Return whether this and the `entries` after `end` are the journal that `info` describes.

        Since it was built, the session may have been deleted, and another stored under its id.
        """
        entry_count = info.length - self.end.entry_count
        if entry_count <= 0 or not entries or entries[0] != self.next_entry:
            return False
        entries = entries[:entry_count]
        totals = self.summary.add_entries(entries).totals
        step_count = self.end.step_count + sum(type(entry) is Reply for entry in entries)
        has_same_counts = (step_count, totals.usage.total_tokens) == (info.steps, info.tokens)
        return has_same_counts and isclose(totals.cost or 0, info.cost or 0)


def _iter_section_ends(entries: Sequence[e.Entry]) -> Iterator[int]:
    """Yield indexes in `entries` at which a run starts, and after which no earlier row changes."""
    open_ids: set[str] = set()
    section_start = run_start = 0
    for index, entry in enumerate(entries):
        if type(entry) is Reply:
            open_ids.difference_update(call.restores for call in entry.calls)
            open_ids.update(call.id for call in entry.calls)
        elif type(entry) is ToolResult and entry.reason != "kept":
            open_ids.discard(entry.call)
        elif type(entry) is e.Started:
            run_start = 0 if entry.resumed or open_ids else index
        # Until a run has its prompt, a resume continues the run before it.
        elif type(entry) is Prompt and run_start - section_start >= _MIN_SECTION_ENTRIES:
            yield (section_start := run_start)


class OutlineCache:
    """The outlines of the sessions of one store that were loaded last."""

    def __init__(self) -> None:
        self._outlines: dict[tuple[str, str | None, float], Outline] = {}

    def get_outline(self, info: SessionInfo) -> Outline:
        return self._outlines.get(_build_key(info)) or Outline()

    def set_outline(self, info: SessionInfo, outline: Outline) -> None:
        self._outlines.pop(key := _build_key(info), None)
        if outline.next_entry:  # A short session must not evict a long one.
            self._outlines[key] = outline
        if len(self._outlines) > _MAX_CACHED_OUTLINES:
            del self._outlines[next(iter(self._outlines))]


def _build_key(info: SessionInfo) -> tuple[str, str | None, float]:
    return info.id, info.user, info.created
