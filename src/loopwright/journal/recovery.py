"""The entries that close the calls and reservations that a run left open."""

from collections import Counter
from typing import Literal

from msgspec.structs import replace

from loopwright.journal.calls import CallRecord
from loopwright.journal.entries import Charge, Ended, Entry, Write, encode, now
from loopwright.journal.state import State
from loopwright.messages import ToolResult
from loopwright.secret_patterns import mask_secrets

UNKNOWN_OUTCOME_HINT = "It may have taken effect, so check before you repeat it."

_MAX_LISTED_WRITES = 200

type CloseReason = Literal[
    "new_prompt", "cancelled", "forked", "rewound", "incomplete_reply", "program_failed"
]

_MESSAGE_BY_CLOSE_REASON = {
    "new_prompt": "a new prompt arrived",
    "cancelled": "the run was cancelled",
    "forked": "the conversation was forked",
    "rewound": "the conversation was rewound",
    "incomplete_reply": "its reply did not finish",
    "program_failed": "its program failed",
}


def close_call(record: CallRecord, reason: CloseReason) -> ToolResult:
    """Return the result that ends `record`'s call for `reason`, and invalidates its pending ids."""
    call, cause = record.call, _MESSAGE_BY_CLOSE_REASON[reason]
    if record.runs_program and record.child_writes:
        text = f"The program was stopped, because {cause}.\n{format_writes(record)}"
        result = ToolResult(call.id, call.name, text, "unknown", at=now(), reason=reason)
        return replace(result, unknown_writes=record.list_unknown_child_writes(has_failed=True))
    if record.has_started_writing:
        text = f"Outcome unknown: this call started, but {cause} before it finished. "
        text += UNKNOWN_OUTCOME_HINT
        return ToolResult(call.id, call.name, text, "unknown", at=now(), reason=reason)
    text = f"Not run: {cause}, so this call was not started or was dropped with no effect."
    return ToolResult(call.id, call.name, text, "not_run", at=now(), reason=reason)


def format_writes(record: CallRecord) -> str:
    """Return the text that tells the model which writes the program in `record` has made."""
    writes = list(record.child_writes.values())
    start = _MAX_LISTED_WRITES // 2
    end = max(len(writes) - start, start)
    counts = Counter(write.tool for write in writes[start:end])
    lines = [
        *map(_format_write, writes[:start]),
        *(f"- {count:,} more calls of {tool}" for tool, count in counts.items()),
        *map(_format_write, writes[end:]),
    ]
    return "\n".join(["These writes had already happened, so do not repeat them:", *lines])


def _format_write(write: Write) -> str:
    """Describe `write` without any argument that an extension added, such as a credential."""
    arguments = mask_secrets(f"{encode(write.build_call().arguments).decode():.1000}")
    suffix = ": outcome unknown" if write.status in ("started", "unknown") else ""
    return f"- {write.tool}({arguments:.200}){suffix}"


def close_calls(state: State, reason: CloseReason) -> list[ToolResult]:
    """Return a result that states `reason` for each open call in `state`."""
    return [close_call(record, reason) for record in state.open_calls]


def close_reservations(state: State) -> list[Charge]:
    """Return a charge of the full amount for each attempt in `state` that a crash interrupted."""
    return [
        Charge(
            reservation.model,
            reservation.usage,
            reservation.usd,
            reservation.id,
            estimated=True,
            pool=reservation.pool,
            other_pools=reservation.other_pools,
            child=reservation.child,
            at=reservation.at,
        )
        for reservation in state.reservations.values()
    ]


def build_cancellation_entries(state: State, by: str) -> list[Entry]:
    """Return the entries that record a cancellation by `by`, or none if `state`'s run has ended."""
    ended = state.run.ended
    has_ended = ended and (ended.status == "done" or ended.is_requested_cancellation)
    if has_ended and not state.open_calls:
        return []
    cancellation = Ended("halted", "cancelled", f"by {by}", at=now())
    return [*close_reservations(state), *close_calls(state, "cancelled"), cancellation]
