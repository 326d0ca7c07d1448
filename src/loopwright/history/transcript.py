"""The projection of a journal into runs, steps and calls, which every reader shares."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from loopwright import events
from loopwright.journal import State
from loopwright.journal import entries as e
from loopwright.messages import Call, Pending, Prompt, Reply, ToolResult
from loopwright.output import OutputType
from loopwright.result import NO_OUTPUT

type Effect = e.Note | e.Tainted | e.Private


@dataclass
class CallTranscript:
    """A call, with its own pending entries, decisions, intents and result in `entries`.

    `effects` are the notes, taint and private sources stored between the last result and its own.
    `child_entries` are the pending entries and decisions of its sub-agents. A call that was kept
    across a prompt has a provisional result, and continues as the call `restored_as`. `program`
    has the calls of the program that it ran, if the reader has loaded them.
    """

    call: Call
    entries: list[e.Entry] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    result: ToolResult | None = None
    child_entries: list[e.Entry] = field(default_factory=list)
    restored_as: CallTranscript | None = None
    program: ProgramTranscript | None = None

    @property
    def is_kept(self) -> bool:
        """Whether it got a provisional result, even if it was closed later."""
        return any(type(entry) is ToolResult and entry.reason == "kept" for entry in self.entries)


class KeptDecision(NamedTuple):
    """A `decision` on the kept call `call_id`, made when the session had `step_count` steps."""

    step_count: int
    call_id: str
    decision: e.Decision


@dataclass
class StepTranscript:
    """Step `number`: its `setup`, `reply`, `calls` and subsequent note and taint `entries`."""

    number: int  # Counts replies from 1 through the whole session.
    reply: Reply
    setup: e.Setup | None  # The instructions and tools of its request.
    calls: list[CallTranscript]
    entries: list[Effect] = field(default_factory=list)


@dataclass
class ProgramTranscript:
    """A program's random `seed`, and the `items` of its journal, as in a `RunTranscript`."""

    seed: str
    items: list[StepTranscript | e.Entry]

    @property
    def steps(self) -> list[StepTranscript]:
        """Its steps. If it finished, the last has its output and no calls."""
        return [item for item in self.items if isinstance(item, StepTranscript)]


@dataclass
class RunTranscript:
    """The run of `prompt` with all its resumes, from `start_index`, after `previous_step_count`.

    `items` are its steps and the entries outside them, in order.
    """

    start_index: int  # The index in the journal of its `Started` entry.
    previous_step_count: int  # The number of steps in the session before it.
    items: list[StepTranscript | e.Entry] = field(default_factory=list)
    prompt: Prompt | None = None  # The prompt that started it, or None if that was rejected.
    is_resumed: bool = False  # Whether it has no prompt because it followed a rewind.
    kept_decisions: list[KeptDecision] = field(default_factory=list)

    @property
    def keeps_pending(self) -> bool:
        """Whether its prompt left pending calls open."""
        return any(isinstance(item, e.Started) and item.keep_pending for item in self.items)


def build_transcript(entries: Iterable[e.Entry], step_count: int = 0) -> list[RunTranscript]:
    """Return the runs in a session's `entries`, which follow `step_count` steps."""
    runs: list[RunTranscript] = []
    calls: dict[str, CallTranscript] = {}
    pending_calls: dict[str, tuple[CallTranscript, bool]] = {}  # The call, and `is_child`.
    effects: list[Effect] = []
    run = prompted_run = step = setup = previous_entry = None
    is_rewound = False
    for index, entry in enumerate(entries):
        if run is None or (isinstance(entry, e.Started) and not entry.resumed):
            runs.append(run := RunTranscript(index, step_count))
        elif isinstance(entry, e.Started):  # A rejected prompt does not replace the run before it.
            run = prompted_run or run
            if is_rewound:  # The resume continues a kept call, and not the removed run.
                run = prompted_run = RunTranscript(index, step_count, is_resumed=True)
                runs.append(run)
                is_rewound = False
        match entry:
            case Reply():
                step_count, effects = step_count + 1, []
                step = StepTranscript(step_count, entry, setup, [*map(CallTranscript, entry.calls)])
                for call in step.calls:
                    if call.call.restores:
                        original = calls[call.call.restores]
                        original.restored_as, call.child_entries = call, original.child_entries
                    calls[call.call.id] = call
                run.items.append(step)
            case Pending() | e.Intent():
                is_child = isinstance(entry, Pending) and entry.is_nested
                call, _ = pending_calls[entry.id] = calls[entry.call], is_child
                (call.child_entries if is_child else call.entries).append(entry)
            case e.Decision():
                call, is_child = pending_calls[entry.id]
                while call.restored_as:
                    call = call.restored_as
                (call.child_entries if is_child else call.entries).append(entry)
                if call.is_kept:
                    run.kept_decisions.append(KeptDecision(step_count, call.call.id, entry))
            case ToolResult():
                call = calls[entry.call]
                call.entries.append(entry)
                if call.result is None:  # A kept call that is closed gets a second result.
                    call.effects, effects = effects, []
                call.result = entry
            case e.Note() | e.Tainted() | e.Private() if step and run is prompted_run:
                step.entries.append(entry)
                effects.append(entry)
            case _:
                run.items.append(entry)
                if isinstance(entry, e.Setup):
                    setup = entry
                elif isinstance(entry, e.Rewound):
                    is_rewound = True
                elif isinstance(entry, Prompt):
                    step, prompted_run, is_rewound = None, run, False
                    if not (run.prompt or run.is_resumed or isinstance(previous_entry, e.Received)):
                        run.prompt = entry
        previous_entry = entry
    return runs


def find_parent_calls(
    state: State, child_sessions: Iterable[str], results: Iterable[ToolResult] | None = None
) -> dict[str, str]:
    """Return the id of the call in `state` that ran each of `child_sessions`, or "" if none did.

    With `results`, only their calls and the open ones are searched.
    """
    results = list(state.all_results.values() if results is None else results)
    ids = (*(result.call for result in results), *state.calls)
    call_ids = {state.get_child_session(id): id for id in ids}
    for result in results:
        call_ids |= dict.fromkeys(result.child_sessions, result.call)
    # An open call lists no sessions yet. Its later ones have the id of its first, plus `-N`.
    return {
        session: call_ids.get(session) or call_ids.get(session.rpartition("-")[0], "")
        for session in child_sessions
    }


def build_events(
    entry: e.Entry, state: State, output_type: OutputType | None
) -> list[events.Event]:
    """Return the stream events for `entry`, given the `state` just after it and `output_type`."""
    match entry:
        case Reply():
            output = output_type.decode_reply(entry) if output_type else NO_OUTPUT
            output_events = [] if output is NO_OUTPUT else [events.PartialOutputEvent(output)]
            call_events = map(events.ToolCallEvent, entry.calls)
            return [*output_events, events.StepEvent(state.tally.steps, entry), *call_events]
        case ToolResult():
            return [events.ToolResultEvent(entry)]
        case Pending():
            return [events.PendingEvent(entry)]
        case e.Tainted():
            return [events.TaintEvent(entry.source)]
        case e.Note():
            return [events.NoteEvent(entry.name, entry.data)]
    return []
