"""Rewinding a session through its writer."""

from collections.abc import Callable
from typing import cast

from loopwright.journal.rewind import find_rewind_index, iter_rewind_entries, load_rewound_turns
from loopwright.journal.state import State
from loopwright.messages import Prompt
from loopwright.store.writer import JournalWriter
from loopwright.threads import in_thread


async def rewind_turns(
    writer: JournalWriter,
    turn_count: int,
    by: str,
    find_index: Callable[[State, int], int] = find_rewind_index,
) -> Prompt:
    """Record in `writer` that `by` removed the last `turn_count` turns. Return their first prompt.

    `find_index` returns the index of that prompt in the history, or raises to refuse the rewind.
    """
    state = writer.state
    await in_thread(load_rewound_turns, state, turn_count)
    index = find_index(state, turn_count)
    prompt = cast(Prompt, state.recent.history[index - state.recent_index])
    writer.extend(iter_rewind_entries(state, index, by))
    return prompt
