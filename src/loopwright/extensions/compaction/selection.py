"""Select what to remove: old results first, then old turns, and the newest results last.

Each compaction invalidates the prompt cache, so it frees about half of the available tokens.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from loopwright.journal import State
from loopwright.messages import Message, Prompt, Reply, ToolResult, is_system_prompt
from loopwright.output import FINAL_ANSWER

# Fractions of the tokens that remain after the instructions, the tools and the task.
_RECENT_FRACTION = 0.2
_CLEARED_FRACTION = 0.3
_SUMMARY_FRACTION = 0.15
_TOTAL_FRACTION = 0.8

_STUB_TOKENS = 50  # The approximate size of a cleared result.
_MIN_VISIBLE_CHARS = 120
_MIN_SUMMARY_TOKENS, _MAX_SUMMARY_TOKENS = 80, 3000


class CompactionPlan(NamedTuple):
    """Changes to the view, by index, that free `saved_tokens`.

    `visible_chars` truncates results. A summary of `summary_tokens` replaces `dropped_indexes`.
    """

    visible_chars: dict[int, int]
    dropped_indexes: tuple[int, ...]
    summary_tokens: int
    saved_tokens: int


def is_user_prompt(message: Message) -> bool:
    return isinstance(message, Prompt) and message.source == "user"


def compute_item_limit(sizes: Sequence[int], max_total: int) -> int:
    """Return the largest per-item limit under which `sizes` sum to at most `max_total`."""
    for index, size in enumerate(sorted(sizes)):
        if size > (per_item_limit := max_total // (len(sizes) - index)):
            return max(per_item_limit, 0)
        max_total -= size
    return max(sizes, default=0)


def find_required_indexes(state: State) -> set[int]:
    """Return the indexes in `state.view` of this run's prompt and the user's latest message.

    System prompts at the start of an imported history are instructions, so they are included.
    """
    step_count, prompts = state.tally.steps, []
    for message in reversed(state.recent.history):
        if isinstance(message, Reply):
            step_count -= 1
        elif is_user_prompt(message):
            prompts.append(message)
            if step_count <= 0:
                break
    instructions = takewhile(is_system_prompt, state.view)
    return state.find_view_indexes([*instructions, *prompts[:1], *prompts[-1:]])


def plan_compaction(
    state: State, sizes: Sequence[int], required_indexes: set[int], available_tokens: int
) -> CompactionPlan:
    """Plan to fit `state.view`, except `required_indexes`, in about half of `available_tokens`.

    `sizes` has the token count of each message.
    """
    view = state.view
    sizes = [0 if index in required_indexes else size for index, size in enumerate(sizes)]
    recent_start = _find_recent_start(view, sizes, available_tokens)
    pins = {notes[-1].pin for notes in state.conversation_notes.values()} - {""}
    for index, message in enumerate(view[:recent_start]):
        if isinstance(message, Prompt) and message.source == "summary":
            # The next summary repeats these pins, so dropping this one does not free them.
            included_pins = {pin for pin in pins if pin in message.text}
            pinned_fraction = sum(map(len, included_pins)) / max(len(message.text), 1)
            sizes[index] = int(sizes[index] * max(1 - pinned_fraction, 0))
            pins -= included_pins
    pinned_indexes = _find_pinned_results(view, pins)
    for index in pinned_indexes:
        if index < recent_start:  # `available_tokens` excludes the pins, so this is not cleared.
            sizes[index] = 0
    visible_chars = {
        index: 0
        for index in range(recent_start)
        if isinstance(view[index], ToolResult) and sizes[index] > 1.5 * _STUB_TOKENS
    }
    old_tokens = sum(
        _STUB_TOKENS if index in visible_chars else sizes[index] for index in range(recent_start)
    )
    dropped_indexes: tuple[int, ...] = ()
    summary_share = int(available_tokens * _SUMMARY_FRACTION)
    summary_tokens = min(max(summary_share, _MIN_SUMMARY_TOKENS), _MAX_SUMMARY_TOKENS)
    if old_tokens > max(available_tokens * _CLEARED_FRACTION, 2 * summary_tokens):
        retained_indexes = required_indexes | _select_task_prompts(state, sizes, summary_share)
        dropped_indexes = tuple(
            index for index in range(recent_start) if index not in retained_indexes
        )
        visible_chars, pinned_indexes = {}, set()  # The summary includes the pins.
        retained_tokens = sum(sizes[index] for index in retained_indexes if index < recent_start)
        old_tokens = summary_tokens + retained_tokens

    results = {
        index: message
        for index, message in enumerate(view[recent_start:], recent_start)
        if isinstance(message, ToolResult) and index not in pinned_indexes
    }
    result_sizes, recent_tokens = [sizes[index] for index in results], sum(sizes[recent_start:])
    other_tokens = old_tokens + recent_tokens - sum(result_sizes)
    max_item_tokens = compute_item_limit(
        result_sizes, int(available_tokens * _TOTAL_FRACTION) - other_tokens
    )
    for index, result in results.items():
        if sizes[index] > max(max_item_tokens, 1.5 * _STUB_TOKENS):
            char_count = result.shown or len(result.text)
            length = char_count * (max_item_tokens - _STUB_TOKENS) // sizes[index]
            visible_chars[index] = 0 if length < _MIN_VISIBLE_CHARS or result.media else length
            recent_tokens -= sizes[index] - (
                max_item_tokens if visible_chars[index] else _STUB_TOKENS
            )
    saved_tokens = sum(sizes) - old_tokens - recent_tokens
    return CompactionPlan(visible_chars, dropped_indexes, summary_tokens, saved_tokens)


def _find_pinned_results(view: Sequence[Message], pins: set[str]) -> set[int]:
    """Return the index in `view` of the latest result whose text equals each of `pins`."""
    indexes = {
        message.text: index
        for index, message in enumerate(view)
        if isinstance(message, ToolResult) and message.text in pins
    }
    return set(indexes.values())


def _find_recent_start(view: Sequence[Message], sizes: Sequence[int], available_tokens: int) -> int:
    """Return the index at which the recent turns of `view` start, given `sizes`.

    They use a fraction of `available_tokens`. A result is never separated from its call.
    """
    start, total_tokens, min_tokens, has_reply = len(view), 0, 0, False
    for index in reversed(range(len(view))):
        total_tokens += sizes[index]
        if isinstance(view[index], ToolResult):
            min_tokens += min(sizes[index], _STUB_TOKENS)
            continue
        min_tokens += sizes[index]
        # The last turn is retained at any size, if it fits after its results are cleared.
        can_drop = has_reply or min_tokens > max(available_tokens / 2, 4 * _STUB_TOKENS)
        if total_tokens > available_tokens * _RECENT_FRACTION and can_drop:
            break
        start, has_reply = index, has_reply or isinstance(view[index], Reply)
    return start


def _select_task_prompts(state: State, sizes: Sequence[int], available_tokens: int) -> set[int]:
    """Return the indexes of the task prompts in `state` whose `sizes` fit `available_tokens`.

    The task is the user's prompts in this run and in the unanswered runs directly before it.
    The first is selected, then the others from newest to oldest.
    """
    step_count, prompts = state.tally.steps, list[Message]()
    for message in reversed(state.recent.history):
        if is_user_prompt(message):
            prompts.append(message)
        elif isinstance(message, Reply):
            step_count -= 1
            is_answer = all(call.name == FINAL_ANSWER for call in message.calls)
            if step_count < 0 and is_answer and prompts:
                break
    else:
        prompts += state.earlier_entries.unanswered_prompts if state.earlier_entries else ()
    indexes, selected_indexes = sorted(state.find_view_indexes(prompts)), set()
    for index in indexes[:1] + indexes[:0:-1]:
        if sizes[index] <= available_tokens:
            selected_indexes.add(index)
            available_tokens -= sizes[index]
    return selected_indexes
