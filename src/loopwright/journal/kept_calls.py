"""Pending calls that stay open across a new prompt.

Providers require a result directly after each call. So a kept call gets a provisional result, and
once it is decided, a reply that the runtime writes repeats it under a new id.
"""

from collections.abc import Container
from itertools import groupby

from msgspec.structs import replace

from loopwright.journal.calls import CallRecord
from loopwright.journal.entries import Entry, now
from loopwright.journal.recovery import close_call
from loopwright.journal.state import State
from loopwright.messages import Prompt, Reply, Status, ToolResult

RESTORED_SUFFIX = "_r"
"""Appended to the id of a kept call each time that it is reopened."""

_PROVISIONAL_TEXT = (
    "Still pending: this call waits for a person, and has no result yet. Do not call it again. "
    "You will receive its result later."
)


def keep_calls(state: State) -> list[ToolResult]:
    """Return results that keep the latest calls in `state`, or close them if none was pending."""
    records, results = state.calls.values(), []
    if not any(item.pending or item.child_pending or item.child_decisions for item in records):
        return [close_call(record, "new_prompt") for record in records]
    for record in records:
        status: Status = "unknown" if record.has_started_writing else "not_run"
        result = ToolResult(record.call.id, record.call.name, _PROVISIONAL_TEXT, status)
        results.append(replace(result, at=now(), reason="kept"))
    return results


def close_calls_for_prompt(state: State) -> list[ToolResult]:
    """Return results that close the open calls in `state`, for a prompt without `keep_pending`.

    A kept call whose result was supplied stays open, and is reopened after the prompt.
    """
    kept_records = [item for item in state.kept_calls.values() if not item.has_supplied_result]
    return [close_call(record, "new_prompt") for record in (*kept_records, *state.calls.values())]


def list_restorable_calls(state: State, *, is_resume: bool) -> list[CallRecord]:
    """Return the kept calls in `state` that a decision allows to be reopened.

    The calls of one reply are reopened together, so that they keep their order. Unless `is_resume`
    is true, none of them may still be pending, since the new prompt would then get no answer.
    """
    records: list[CallRecord] = []
    for _, items in groupby(state.kept_calls.values(), lambda record: record.reply_index):
        siblings = list(items)
        is_decided = not any(record.list_pending() for record in siblings)
        if is_decided or (is_resume and any(record.has_new_decision for record in siblings)):
            records += siblings
    return records


def restore_calls(state: State, tool_names: Container[str], *, is_resume: bool) -> list[Entry]:
    """Return the entries that reopen the calls that `list_restorable_calls` finds for `is_resume`.

    A call stays kept if another agent made it, unless `tool_names` shows that this one can run it.
    """
    agent = state.setup and state.setup.agent
    records = list_restorable_calls(state, is_resume=is_resume)
    blocked_indexes = {
        record.reply_index
        for record in records
        if record.agent != agent and record.call.name not in tool_names
    }
    records = [record for record in records if record.reply_index not in blocked_indexes]
    if not records:
        return []
    entries: list[Entry] = [*keep_calls(state)]
    if state.reply or isinstance(state.recent.history[-1], Reply):
        entries.append(Prompt("A pending call has been decided.", source="pending", at=now()))
    calls = tuple(
        replace(call, id=call.id + RESTORED_SUFFIX, native=None, restores=call.id)
        for call in (record.call for record in records)
    )
    return [*entries, Reply(calls, at=now(), taint=state.taint)]
