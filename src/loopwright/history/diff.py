"""Comparison of a recorded run with its replay."""

import difflib
from collections.abc import Collection, Iterator
from itertools import islice, takewhile, zip_longest
from typing import Literal, NamedTuple

from loopwright.history.transcript import CallTranscript, RunTranscript, StepTranscript
from loopwright.journal.entries import Ended, Intent, Rewound, encode
from loopwright.messages import Call, Pending, Prompt, ToolResult

Aspect = Literal["prompt", "instructions", "tools", "reply", "approval", "result", "ending"]

_LIMIT_HALT_REASONS = ("seconds", "tokens", "usd", "user_usd", "pool_usd", "context")
_EXTERNAL_HALT_REASONS = (*_LIMIT_HALT_REASONS, "cancelled", "forked")
"""Halts that depend on time, cost or a person, which a replay does not have."""


class MissingRecord(Exception):
    """The replay needs a reply or a result that the recording does not have."""


class Divergence(NamedTuple):
    """The first difference in a replay: the `recorded` and `replayed` text of one `aspect`.

    `step` counts from 1 through the whole session, as in `fork`. If the difference is in a call
    that a program made, `program_call` is the id of the call that ran the program.
    """

    step: int
    aspect: Aspect
    recorded: str
    replayed: str
    program_call: str = ""

    def __str__(self) -> str:
        old_lines = self.recorded[:100_000].splitlines()
        new_lines = self.replayed[:100_000].splitlines()
        lines = difflib.unified_diff(old_lines, new_lines, "recorded", "replayed", n=1, lineterm="")
        diff = "\n".join(f"{line:.400}" for line in islice(lines, 40))
        location = f"its {self.aspect}"
        if self.program_call:
            location = f"the {self.aspect} of a call in its program ({self.program_call})"
        return f"The replay differs at step {self.step}, in {location}:\n{diff}"


class _TraceItem(NamedTuple):
    step: int
    aspect: Aspect
    text: str
    program_call: str = ""


def find_divergence(
    recorded_run: RunTranscript, replayed_run: RunTranscript, ignored_aspects: Collection[str]
) -> Divergence | None:
    """Return where `replayed_run` first differs from `recorded_run`, except `ignored_aspects`."""
    expected_trace, actual_trace = (
        [item for item in _build_trace(run) if item.aspect not in ignored_aspects]
        for run in (recorded_run, replayed_run)
    )
    if not expected_trace or expected_trace[-1].aspect != "ending":  # The recording is incomplete.
        actual_trace = actual_trace[: len(expected_trace)]
    for expected, actual in zip_longest(expected_trace, actual_trace):
        if expected != actual:
            is_inserted = actual and (not expected or actual.aspect in ("approval", "ending"))
            step, aspect, _, program_call = actual if is_inserted else expected
            recorded, replayed = _format_item(expected, aspect), _format_item(actual, aspect)
            return Divergence(step, aspect, recorded, replayed, program_call)
    return None


def is_reproducible(result: ToolResult) -> bool:
    """Return whether `result` comes from the agent, and not from a later action on the session."""
    return result.reason not in ("new_prompt", "cancelled", "forked", "rewound", "kept")


def has_result(call: CallTranscript) -> bool:
    """Return whether `call` has a result that a replay can use."""
    return call.result is not None and is_reproducible(call.result)


def _ends_replay(call: CallTranscript) -> bool:
    """Return whether a replay cannot continue past `call` as the recording did."""
    if _has_unfinished_child(call):
        return True
    if not call.is_kept:
        return call.result is not None and not is_reproducible(call.result)
    # A replay pauses at a pending call, but not inside a write that has started.
    states = [entry for entry in call.entries if isinstance(entry, Pending | Intent)]
    return bool(states) and isinstance(states[-1], Intent)


def _has_unfinished_child(call: CallTranscript) -> bool:
    """Return whether `call` paused in a sub-agent or ran a program, and has no final result."""
    return bool(call.child_entries or call.program) and not has_result(call)


def _build_trace(run: RunTranscript) -> Iterator[_TraceItem]:
    step_number, end_entry, has_answer = run.previous_step_count, None, False
    if run.prompt:
        yield _TraceItem(step_number + 1, "prompt", run.prompt.text)
    for item in run.items:
        if isinstance(item, Prompt) and item.source == "user" and has_answer:
            return  # An inbox message continued the run.
        if isinstance(item, Rewound):
            break
        if isinstance(item, Ended):
            if item.reason in ("cancelled", "forked") and run.keeps_pending:
                return  # It closed the kept calls, which a replay would restore.
            if (end_entry := item).reason == "empty":  # A resume then sends another prompt.
                break
        elif isinstance(item, StepTranscript):
            step_number, end_entry, has_answer = item.number, None, not item.calls
            yield from _trace_step(item)
            if any(map(_ends_replay, item.calls)):
                return
    if end_entry is None or _is_halted_by_model_error(run, end_entry):
        return
    if end_entry.status in ("done", "halted") and end_entry.reason not in _EXTERNAL_HALT_REASONS:
        yield _TraceItem(step_number, "ending", f"{end_entry.status} {end_entry.reason}".strip())
    elif end_entry.reason == MissingRecord.__name__:
        yield _TraceItem(step_number, "ending", "asks the model again")


def _is_halted_by_model_error(run: RunTranscript, end_entry: Ended) -> bool:
    """Return whether `end_entry` followed a failed request of `run`, leaving no reply to replay."""
    turns = [item for item in run.items if isinstance(item, Prompt | StepTranscript)]
    last_turn = turns[-1] if turns else None
    if end_entry.reason == "refusal":
        return not (isinstance(last_turn, StepTranscript) and last_turn.reply.stop == "refusal")
    is_call_correction = isinstance(last_turn, Prompt) and last_turn.source == "call"
    return end_entry.reason == "invalid_output" and is_call_correction


def _trace_step(step: StepTranscript) -> Iterator[_TraceItem]:
    number, setup, reply = step.number, step.setup, step.reply
    if setup:
        yield _TraceItem(number, "instructions", setup.instructions)
        yield _TraceItem(number, "tools", "\n".join([*setup.tools, f"(schemas: {setup.digest})"]))
    reply_text = "\n".join([reply.text, *map(_format_call, reply.calls)])
    yield _TraceItem(number, "reply", reply_text.strip())
    # The replay stops at an unfinished child, so the other calls may not advance.
    for call in step.calls:
        yield from _trace_program(number, call)
        if _has_unfinished_child(call):
            return
    for call in step.calls:
        yield from _trace_call(number, call)


def _trace_program(step_number: int, call: CallTranscript) -> Iterator[_TraceItem]:
    """Yield the items of the program, if any, that `call` ran in the step `step_number`."""
    for step in call.program.steps if call.program else ():
        is_finished = all(map(has_result, step.calls))  # Otherwise its results depend on timing.
        for inner_call in step.calls:
            for item in _trace_call(step_number, inner_call):
                if is_finished or item.aspect == "approval":
                    yield item._replace(program_call=call.call.id)


def _trace_call(step_number: int, call: CallTranscript) -> Iterator[_TraceItem]:
    label, result = _format_call(call.call), call.result
    requests = [entry for entry in call.entries if isinstance(entry, Pending)]
    requests = list(takewhile(lambda item: not item.continuation, requests))  # A tool's own.
    # Later requests follow a crash or an edit, except the one for an external call's result.
    for pending in requests[:1] + [item for item in requests[1:] if item.needs_result][:1]:
        yield _TraceItem(step_number, "approval", f"{label} is pending: {pending.reason}")
    if result and is_reproducible(result):
        yield _TraceItem(step_number, "result", f"{label}: {result.status}\n{result.text}")


def _format_call(call: Call) -> str:
    return f"{call.name}({call.raw or encode(call.arguments).decode()})"


def _format_item(item: _TraceItem | None, compared_aspect: Aspect) -> str:
    if item is None:
        return "(nothing)"
    return item.text if item.aspect == compared_aspect else f"({item.aspect}) {item.text}"
