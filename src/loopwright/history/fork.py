"""Creation of a session from a copy of another session's first steps."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile

from msgspec.structs import replace

from loopwright.errors import ConfigError, check_type
from loopwright.history.programs import load_programs
from loopwright.history.transcript import find_parent_calls
from loopwright.journal import State
from loopwright.journal import entries as e
from loopwright.journal.recovery import close_calls
from loopwright.journal.rewind import build_unknown_write_notice
from loopwright.messages import Prompt, Reply, ToolResult
from loopwright.store import Store, open_store
from loopwright.threads import in_thread

# The spend and the remembered approvals are the original's.
_UNCOPIED_TYPES = e.Reservation, e.Charge, e.RememberedApproval, e.Revoked


async def fork(
    store: Store | str, session: str, *, step: int | None = None, into: str | None = None
) -> str:
    """Copy a session, and return the id of the copy. Continue it with `resume` or `run`.

    The copy has the original's owner and all of its unknown outcomes, the taint and private data of
    the copied steps, and no spend. Pending and kept calls are closed in it, so that they cannot run
    twice. The model is told of unknown outcomes after `step`, but it can repeat a later write that
    succeeded.

    An imported history is always copied, and its replies are not steps. The reply that restores a
    kept call is a step. Rewound steps keep their numbers, so a fork at one of them has the
    conversation from before the rewind.

    The copy has its own record of each program's calls, which remains if the original is deleted. A
    paused program is stopped in the copy, and a repeat of one of its writes is pending as
    `interrupted`.

    Args:
        store: The store that holds `session`, or its URL.
        session: The session to copy.
        step: The last step to copy, with its results. Steps count from 1 through the whole
            session. 0 copies only the first prompt, and None copies everything.
        into: The id of the copy. Defaults to a random one.
    """
    check_type("step", step, int | None, "an integer or None")
    check_type("into", into, str | None, "a string or None")
    store = open_store(store)
    info, entries = await store.info(session), await store.entries(session)
    into = into or e.generate_id("fork")
    entries, end_time = await in_thread(_copy_entries, session, entries, step)
    if programs := await load_programs(store, session):
        entries, programs = await in_thread(
            _copy_programs, session, into, entries, programs, end_time
        )
    await store.create(into, entries, user=info.user, children=programs)
    return into


def _copy_entries(
    session: str, entries: Sequence[e.Entry], last_step: int | None
) -> tuple[list[e.Entry], float]:
    """Return the copy of the `entries` of `session` up to `last_step`, and the time of its end."""
    step_count = sum(isinstance(entry, Reply) for entry in entries)
    if last_step is not None and not 0 <= last_step <= step_count:
        raise ConfigError(f"Session {session!r} has steps 0 to {step_count}, got step={last_step}.")
    state, copied_entries, step = State(session), list[e.Entry](), 0
    end_time = math.inf
    for entry in entries:
        starts_next_step = isinstance(entry, Reply | Prompt | e.Rewound) or (
            isinstance(entry, e.Started) and not (entry.resumed and state.calls)
        )
        if starts_next_step and step == last_step and state.prompted_run:
            end_time = getattr(entry, "at", 0) or end_time
            break
        step += isinstance(entry, Reply)
        state.apply(entry)
        if not isinstance(entry, _UNCOPIED_TYPES):
            copied_entries.append(entry)
    # An open call stays with the original, because approving it in both would run it twice.
    copied_entries += close_calls(state, "forked")
    # The copy must not repeat an unknown write of the original, even one after `last_step`.
    original = State(session, entries)
    for result in close_calls(original, "forked"):
        original.apply(result)
    copied_entries += [replace(write, call="") for write in original.unknown_writes.values()]
    for result in close_calls(state, "forked"):
        state.apply(result)
    later_writes = (
        item for id, item in original.unknown_writes.items() if id not in state.unknown_writes
    )
    # A `withheld` write is known to have taken effect.
    if unknown_writes := [write for write in later_writes if write.status == "unknown"]:
        copied_entries.append(build_unknown_write_notice(unknown_writes))
    is_done = state.run.ended is not None and state.run.ended.status == "done"
    copied_entries += [
        e.Note("fork", {"session": session, "step": step}, at=e.now()),
        e.Ended("done" if is_done else "halted", "forked", at=e.now()),
    ]
    return copied_entries, end_time


def _copy_programs(
    session: str,
    into: str,
    entries: list[e.Entry],
    programs: Mapping[str, list[e.Entry]],
    end_time: float,
) -> tuple[list[e.Entry], dict[str, list[e.Entry]]]:
    """Copy the `programs` of `session` that its copied `entries` ran until `end_time`.

    Return `entries` with the ids that those programs have below `into`, and the copies by id.
    """
    call_ids, state = find_parent_calls(State(session, entries), programs), State(into, entries)
    ids = {id: state.get_child_session(call_id) for id, call_id in call_ids.items() if call_id}
    finished_ids = {id for result in state.all_results.values() for id in result.child_sessions}
    entries = [
        replace(entry, child_sessions=tuple(ids.get(id, id) for id in entry.child_sessions))
        if isinstance(entry, ToolResult) and entry.child_sessions
        else entry
        for entry in entries
    ]
    return entries, {
        copy_id: _copy_program(id, programs[id], math.inf if id in finished_ids else end_time)
        for id, copy_id in ids.items()
    }


def _copy_program(session: str, entries: list[e.Entry], end_time: float) -> list[e.Entry]:
    """Return the `entries` of the program `session`, closed, without resumes from `end_time`."""
    earlier_entries = takewhile(
        lambda entry: not (isinstance(entry, e.Started) and entry.resumed and entry.at >= end_time),
        entries,
    )
    entries = [entry for entry in earlier_entries if not isinstance(entry, _UNCOPIED_TYPES)]
    state = State(session, entries)
    if state.open_calls or state.ended is None:
        entries += [*close_calls(state, "forked"), e.Ended("halted", "forked", at=e.now())]
    origin = {"session": session, "step": state.tally.steps}  # A replay needs the id as its seed.
    return [*entries, e.Note("fork", origin, at=e.now())]
