"""The entries that remove the last turns of a conversation, and keep its effects on record."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from loopwright.errors import ConfigError
from loopwright.journal.calls import CallRecord
from loopwright.journal.entries import Ended, Entry, Queued, Rewound, Write, encode, now
from loopwright.journal.kept_calls import RESTORED_SUFFIX
from loopwright.journal.recovery import UNKNOWN_OUTCOME_HINT, close_call, close_reservations
from loopwright.journal.state import State, build_outcome_notice
from loopwright.messages import Message, Prompt, Reply, ToolResult

REWIND_SOURCE = "rewind"
UNKNOWN_WRITE_SOURCE = "unknown write"
"""The source of a notice whose writes also block a retry with other arguments."""

_NOTICE = "Some earlier turns were removed from this conversation, but not their side effects:"


def load_rewound_turns(state: State, turn_count: int) -> None:
    """Load any earlier entries that `state` needs to rewind `turn_count` turns. This may block."""
    indexes = _list_prompt_indexes(state)
    if (
        turn_count > len(indexes)
        or not state.is_recent_rewind(index := indexes[-turn_count])
        or _reports_kept_call(state.recent.history[index - state.recent_index :])
    ):
        state.merge_earlier_entries()


def count_turns(state: State) -> int:
    """Return the number of the user's prompts in the history of `state`. This never blocks."""
    earlier_count = state.earlier_entries.turn_count if state.earlier_entries else 0
    return earlier_count + len(_list_prompt_indexes(state))


def _list_prompt_indexes(state: State) -> list[int]:
    return [
        index
        for index, message in enumerate(state.recent.history, state.recent_index)
        if type(message) is Prompt and message.source == "user"
    ]


def _reports_kept_call(messages: Sequence[Message]) -> bool:
    """Return whether one of `messages` reopens a kept call or reports its outcome."""
    return any(
        (type(message) is Prompt and message.source == "pending")
        or (type(message) is Reply and message.restores_calls)
        for message in messages
    )


def find_rewind_index(state: State, turn_count: int) -> int:
    """Return the index in the history of `state` of the first of its last `turn_count` prompts.

    Call `load_rewound_turns` first, if `state` continues from a checkpoint.
    """
    indexes = _list_prompt_indexes(state)
    if turn_count > len(indexes):
        raise ConfigError(
            f"turn_count must be at most {len(indexes)}, the number of prompts in session "
            f"{state.session!r}, got {turn_count}.",
            parameter="turn_count",
        )
    return indexes[-turn_count]


def list_removed_kept_calls(state: State, index: int) -> list[CallRecord]:
    """Return the kept calls in `state` whose replies a rewind to `index` removes."""
    return [record for record in state.kept_calls.values() if record.reply_index > index]


def iter_rewind_entries(state: State, index: int, by: str) -> Iterator[Entry]:
    """Yield the entries by which `by` cuts `state` at `index`. Apply each before the next."""
    yield from close_reservations(state)
    for record in list(state.calls.values()):
        yield close_call(record, "rewound")
    removed_messages = state.recent.history[index - state.recent_index :]
    for record in list_removed_kept_calls(state, index):
        yield close_call(record, "rewound")
    lines, writes = [], _list_writes(state, removed_messages)
    for write, result in writes:
        if write.status == "succeeded":  # A regenerated reply must not repeat it unasked.
            yield replace(write, status="withheld", call="")
        outcome = "has an unknown outcome" if result.status == "unknown" else "took effect"
        arguments = encode(write.arguments).decode()
        lines.append(f"- {write.tool}({arguments:.500}) {outcome}. Result: {result.text:.500}")
    yield Rewound(index, by, now())
    for message in removed_messages:  # The notice of an earlier rewind still applies.
        if type(message) is Prompt and message.source in (REWIND_SOURCE, UNKNOWN_WRITE_SOURCE):
            yield Queued(message.text, message.source, message.unknown_writes)
    if lines:
        calls = tuple(write.build_call() for write, _ in writes)
        yield Queued("\n".join([_NOTICE, *lines]), REWIND_SOURCE, calls)
    retryable_ids = state.recent_write_ids & state.unknown_writes.keys()
    if retryable_writes := [write for write, _ in writes if write.id in retryable_ids]:
        yield build_unknown_write_notice(retryable_writes)
    if _reports_kept_call(removed_messages):
        yield from _list_outcome_notices(state)
    yield Ended("halted", "rewound", at=now())


def build_unknown_write_notice(writes: Sequence[Write]) -> Queued:
    """Return the notice of unknown `writes` whose calls are not in the conversation."""
    calls = tuple(write.build_call() for write in writes)
    names = ", ".join(dict.fromkeys(call.name for call in calls))
    text = f"A call of {names} that is not in this conversation is unresolved."
    return Queued(f"{text} {UNKNOWN_OUTCOME_HINT}", UNKNOWN_WRITE_SOURCE, calls)


def _list_outcome_notices(state: State) -> list[Queued]:
    """Return a notice for each call that has ended, but that `state` still shows as pending."""
    history = state.log.history
    results = {item.call: item for item in history if type(item) is ToolResult}
    prompts = (item for item in history if type(item) is Prompt and item.source != "user")
    text_counts = Counter(item.text for item in prompts)  # Of the notices that the model receives.
    text_counts.update(item.text for item in state.queued)
    notices = []
    for id, result in results.items():
        is_latest_kept = result.reason == "kept" and id + RESTORED_SUFFIX not in results
        if is_latest_kept and (final_result := _find_final_result(state, id)):
            notice = build_outcome_notice(result.tool, f"{final_result.text:.500}")
            text_counts[notice.text] -= 1
            if text_counts[notice.text] < 0:
                notices.append(notice)
    return notices


def _find_final_result(state: State, call_id: str) -> ToolResult | None:
    """Return the result in `state` that ended the kept call `call_id`, or None if it is open."""
    result = state.log.closing_results.get(call_id) or state.get_result(call_id + RESTORED_SUFFIX)
    return _find_final_result(state, result.call) if result and result.reason == "kept" else result


def _list_writes(state: State, messages: Sequence[Message]) -> list[tuple[Write, ToolResult]]:
    """Return each write among `messages` that may have taken effect, as `state` records it."""
    writes = []
    for result in messages:
        if type(result) is not ToolResult:
            continue
        if imported_write := state.recent.imported_writes.get(result.call):
            writes.append((imported_write, result))
        elif record := state.recent.closed_writes.get(result.call):
            own_write = record.describe_write(result, state.get_idempotency_key(result.call))
            ran_children = result.child_sessions or record.child_writes
            for write in record.child_writes.values() if ran_children else [own_write]:
                if write.status != "failed":
                    writes.append((write, result))
        else:  # An imported unknown write has the id of its call.
            ids = (result.call, *(call.id for call in result.unknown_writes))
            writes += [
                (state.unknown_writes[id], result) for id in ids if id in state.unknown_writes
            ]
    return writes
