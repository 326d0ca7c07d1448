"""The seed and clock with which a replay runs a recorded program again."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any, cast

from loopwright.context import ProgramJournal, ProgramStep
from loopwright.history.transcript import (
    CallTranscript,
    ProgramTranscript,
    RunTranscript,
    StepTranscript,
    build_transcript,
    find_parent_calls,
)
from loopwright.journal import State
from loopwright.journal import entries as e
from loopwright.messages import ToolResult


def build_transcript_with_programs(
    session: str, entries: Sequence[e.Entry], programs: Mapping[str, Sequence[e.Entry]]
) -> list[RunTranscript]:
    """Return the runs in the `entries` of `session`, with `programs` on the calls that ran them."""
    runs = build_transcript(entries)
    call_ids = find_parent_calls(State(session, entries), programs) if programs else {}
    sessions = {call_id: id for id, call_id in call_ids.items()}
    steps = (item for run in runs for item in run.items if isinstance(item, StepTranscript))
    for call in (call for step in steps for call in step.calls if not call.call.restores):
        calls = [call]  # The call, and each call that restored it.
        while restored_call := calls[-1].restored_as:
            calls.append(restored_call)
        if id := next((sessions[item.call.id] for item in calls if item.call.id in sessions), None):
            _attach_program(calls, id, programs[id])
    return runs


def _attach_program(calls: list[CallTranscript], session: str, entries: Sequence[e.Entry]) -> None:
    """Set the program in the `entries` of `session` on the one of `calls` that started it."""
    start_time = cast(e.Started, entries[0]).at
    # An earlier call was kept before its program could start.
    call = next((item for item in calls if item.result and item.result.at >= start_time), calls[-1])
    journal: Iterable[e.Entry] = entries
    if call.is_kept:  # What follows its first pause may depend on later turns.
        journal = takewhile(lambda entry: not isinstance(entry, e.Ended), entries)
    items = [item for run in build_transcript(journal) for item in run.items]
    call.program = ProgramTranscript(_find_seed(session, entries), items)


def _find_seed(session: str, entries: Sequence[e.Entry]) -> str:
    """Return the id under which the program in `entries` ran: `session`, unless it is a copy."""
    notes = (entry for entry in entries if isinstance(entry, e.Note) and entry.name == "fork")
    return next((note.data["session"] for note in notes), session)


class ReplayJournal:
    """Passes calls to `journal`, and supplies the seed and the clock of the recorded `program`."""

    def __init__(self, journal: ProgramJournal, program: ProgramTranscript) -> None:
        self.session = program.seed
        self._journal = journal
        # After the last recorded step, the clock is that of the program's end.
        self._timestamps = [step.reply.at for step in program.steps]
        end_times = [item.at for item in program.items if isinstance(item, e.Started | e.Ended)]
        self._timestamps += end_times[-1:]
        self._step_count = len(journal.list_steps())

    def read_clock(self) -> float:
        return self._timestamps[min(self._step_count, len(self._timestamps) - 1)]

    async def sleep_until(self, timestamp: float) -> None:
        """Return at once, because the recorded clock already includes the wait for `timestamp`."""

    def list_steps(self) -> list[ProgramStep]:
        return self._journal.list_steps()

    def add_step(self, timestamp: float, calls: Sequence[tuple[str, dict[str, Any]]]) -> None:
        self._step_count += 1
        self._journal.add_step(timestamp, calls)

    async def finish_step(self) -> list[ToolResult]:
        return await self._journal.finish_step()

    def list_edits(self) -> list[str]:
        return self._journal.list_edits()
