"""The time for which a session ran, without pauses and without the idle time after a crash."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

from loopwright.journal import entries as e
from loopwright.messages import Pending, Prompt, Reply, ToolResult


class ActiveClock:
    """The active intervals of `earlier` and then `entries`. If `is_running`, the last ends now."""

    def __init__(
        self,
        entries: Iterable[e.Entry] = (),
        earlier: ActiveClock | None = None,
        *,
        is_running: bool = False,
    ) -> None:
        self._start_times: list[float] = earlier._start_times[:] if earlier else []
        self._durations: list[float] = earlier._durations[:] if earlier else []
        offsets: list[float] = earlier._offsets if earlier else [0.0]
        is_open = False
        for entry in entries:
            if type(entry) is e.Started:
                self._start_times.append(entry.at)
                self._durations.append(0.0)
                is_open = True
            elif is_open and type(entry) is e.Ended:
                # A fork or a cancellation ends a run from outside, later, and has no `seconds`.
                self._extend_interval(self._start_times[-1] + entry.seconds)
                is_open = False
            elif is_open:
                self._extend_interval(_get_activity_time(entry))
        if is_open and is_running:
            self._extend_interval(e.now())
        new_durations = self._durations[len(offsets) - 1 :]
        self._offsets: list[float] = [
            *offsets[:-1],
            *accumulate(new_durations, initial=offsets[-1]),
        ]

    def _extend_interval(self, end_time: float) -> None:
        self._durations[-1] = max(self._durations[-1], end_time - self._start_times[-1])

    @property
    def total_ms(self) -> int:
        return round(self._offsets[-1] * 1000)

    @property
    def last_start_time(self) -> float:
        """The Unix time of the latest start or resume."""
        return self._start_times[-1] if self._start_times else 0.0

    def get_offset_ms(self, timestamp: float) -> int:
        """Return for how long the session had been active at the Unix time `timestamp`."""
        if (index := bisect_right(self._start_times, timestamp) - 1) < 0:
            return 0
        elapsed_seconds = min(timestamp - self._start_times[index], self._durations[index])
        return round((self._offsets[index] + elapsed_seconds) * 1000)


def _get_activity_time(entry: e.Entry) -> float:
    """Return the latest Unix time at which `entry` shows that its run was alive, or 0."""
    match entry:
        case ToolResult(ms=0):  # It may close a call days after the run stopped.
            return 0.0
        case Reply() | ToolResult() | e.Charge():
            return entry.at + (entry.ms or 0) / 1000
        case Prompt() | Pending() | e.Intent() | e.Reservation():
            return entry.at
    return 0.0
