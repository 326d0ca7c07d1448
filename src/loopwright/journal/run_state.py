"""The part of a session's state that belongs to one run."""

from msgspec import Struct

from loopwright.journal import entries as e
from loopwright.journal.calls import RepeatCounter
from loopwright.messages import Usage


class RunUsage(Struct, frozen=True):
    """The total `steps`, `seconds`, `usage` and `usd` of a run, with its resumes and sub-agents."""

    steps: int = 0
    seconds: float = 0.0
    usage: Usage = Usage()
    usd: float = 0.0
    estimated: bool = False


class RunState:
    """The state that is reset by each new prompt. `started` is the entry that started the run."""

    first_message_index = 0  # The length of the history before the run.
    end_index = 0  # The index in the journal of `ended`.
    counted_steps = 0  # Those that count against the limit, since a kept call was last reopened.
    earlier_result_ids: frozenset[str] = frozenset()  # The results that the history still lacked.

    def __init__(self, started: e.Started) -> None:
        self.started = started
        self.limits = started.limits  # Those that were passed to the run and to its resumes.
        self.tally = RunUsage()
        self.unpriced_charges: list[e.Charge] = []  # `tally.usd` omits these: no price was loaded.
        self.repeat_counter = RepeatCounter()
        self.has_prompt = False
        self.has_crashed = False
        self.ended: e.Ended | None = None  # None while it runs, and after a crash.

    @property
    def is_done_or_cancelled(self) -> bool:
        """Whether it answered or was cancelled, so that the next prompt is not a retry of it."""
        if self.has_crashed or self.ended is None:
            return False
        return self.ended.status == "done" or self.ended.reason == "cancelled"
