"""What the rows of an account need to know about the rest of their journal."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from msgspec import Struct

from loopwright.history.active_time import ActiveClock
from loopwright.journal import entries as e
from loopwright.messages import Reply, Usage


class Totals(Struct, frozen=True, gc=False):
    """The `usage` and `cost` of some charges. `cost` is None if any has no known price.

    `is_estimated` means that a provider reported no usage for one of them.
    """

    usage: Usage = Usage()
    cost: float | None = 0.0
    is_estimated: bool = False

    @property
    def known_usage(self) -> Usage | None:
        """`usage`, or None if a crash left only a reserved cost and no token count."""
        return None if self.is_estimated and not self.usage.total_tokens else self.usage

    def __add__(self, other: Totals) -> Totals:
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return Totals(self.usage + other.usage, cost, self.is_estimated or other.is_estimated)


def sum_charges(charges: Iterable[e.Charge], start: Totals | None = None) -> Totals:
    totals = (Totals(item.usage, item.cost, item.estimated) for item in charges)
    return sum(totals, start or Totals())


@dataclass(frozen=True)
class JournalSummary:
    """The `clock` and `totals` of the first `entry_count` entries of a journal.

    Attributes:
        model: The model of the last reply that names one.
        fork_index: The index of the last entry that ends a fork, or -1.
        rewinds: The entry index of each rewind, and the history length that it left. Both increase.
    """

    entry_count: int = 0
    clock: ActiveClock = field(default_factory=ActiveClock)
    totals: Totals = field(default_factory=Totals)
    model: str = ""
    fork_index: int = -1
    rewinds: Sequence[tuple[int, int]] = ()

    def add_entries(
        self, entries: Sequence[e.Entry], *, is_running: bool = False
    ) -> JournalSummary:
        """Return a summary that includes the runs in `entries`. The last one may be unfinished."""
        model, fork_index, rewinds = self.model, self.fork_index, list(self.rewinds)
        for index, entry in enumerate(entries, self.entry_count):
            if type(entry) is Reply:
                model = entry.model or model
            elif type(entry) is e.Rewound:
                while rewinds and rewinds[-1][1] >= entry.index:  # This one includes it.
                    rewinds.pop()
                rewinds.append((index, entry.index))
            elif is_fork_end(entry):
                fork_index = index
        clock = ActiveClock(entries, self.clock, is_running=is_running)
        totals = sum_charges((item for item in entries if type(item) is e.Charge), self.totals)
        entry_count = self.entry_count + len(entries)
        return JournalSummary(entry_count, clock, totals, model, fork_index, rewinds)

    def is_removed(self, entry_index: int, message_index: int) -> bool:
        """Return whether a rewind after `entry_index` removed `message_index` from the history."""
        index = bisect_right(self.rewinds, entry_index, key=itemgetter(0))
        return index < len(self.rewinds) and self.rewinds[index][1] <= message_index


def is_fork_end(entry: object) -> bool:
    """Return whether `entry` is the last one that a fork stored."""
    return type(entry) is e.Ended and entry.reason == "forked"
