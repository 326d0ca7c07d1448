"""A checkpoint: the state between two runs, without the messages that the model no longer receives.

It is a cache. The state that continues from it equals the fold of the whole journal.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from loopwright.journal import entries as e
from loopwright.journal.calls import CallRecord
from loopwright.journal.note_retention import (
    MESSAGE_NOTE,
    TRUNCATED_NOTE_NAMES,
    compute_text_checksum,
    truncate_notes,
)
from loopwright.journal.rewind import count_turns
from loopwright.journal.run_state import RunState
from loopwright.journal.session_log import (
    EarlierEntries,
    ReadEntries,
    SessionLog,
    encode_index_item,
    format_tool_id,
)
from loopwright.journal.state import State
from loopwright.messages import FINAL_ANSWER, Message, Prompt, Reply, ToolResult

VERSION = 5
"""Increment it when the fold or `Checkpoint` changes, so that stored checkpoints are rebuilt."""

MAX_QUOTED_PROMPTS = 12
"""The number of latest prompts outside the view that `State.user_prompts` always has."""


class CopiedFields(Struct):
    """The attributes of `State` that a checkpoint stores unchanged."""

    entry_count: int
    created: float
    view: list[Message]
    prefix_change_index: int
    compacted_length: int
    setup: e.Setup | None
    reply: Reply | None
    calls: dict[str, CallRecord]
    kept_calls: dict[str, CallRecord]
    results: dict[str, ToolResult]
    visible_result_chars: int
    unknown_writes: dict[str, e.Write]
    resolutions: dict[str, e.Resolved]
    recent_write_ids: set[str]
    taint: tuple[str, ...]
    private_sources: tuple[str, ...]
    reply_private_sources: tuple[str, ...]
    answered_call_ids: set[str]
    remembered_approvals: dict[str, e.RememberedApproval]
    remembered_decision_ids: set[str]
    notes: dict[str, list[e.Note]]
    queued: list[e.Queued]
    reservations: dict[str, e.Reservation]
    run_count: int


class Checkpoint(Struct):
    """The `fields` of the state just before the entry `started`, in the format `version`.

    `message_count`, `turn_count`, `id_index` and `url_index` are those of `EarlierEntries`. An
    integer in `user_prompts` is an index in the view. `rewound_notes` has the `conversation_notes`
    that differ from the `notes`. `previous_run` has `ended` and `has_crashed` of `prompted_run`.
    `unanswered_indexes` are the indexes in the view of `EarlierEntries.unanswered_prompts`.
    """

    version: int
    started: e.Started
    fields: CopiedFields
    message_count: int
    turn_count: int
    id_index: bytes
    url_index: bytes
    user_prompts: list[int | Prompt]
    rewound_notes: dict[str, list[e.Note]]
    previous_run: tuple[e.Ended | None, bool]
    unanswered_indexes: list[int]


def find_checkpoint_index(entries: Sequence[e.Entry]) -> int:
    """Return the index in `entries` of the latest run that follows a compaction, or else 0.

    Only a run with a stored prompt counts, because no later entry depends on the run before it.
    """
    has_prompt = False
    for index in reversed(range(len(entries))):
        entry = entries[index]
        if type(entry) is Prompt:
            has_prompt = True
        elif type(entry) is e.Started:
            if has_prompt and not entry.resumed:
                is_due = any(type(item) in (e.Compacted, e.Rewound) for item in entries[:index])
                return index if is_due else 0
            has_prompt = False
    return 0


def advance_to_checkpoint(
    state: State, entries: Sequence[e.Entry], started: e.Started
) -> Checkpoint | None:
    """Apply `entries` to `state`, which is empty or at a checkpoint, and return its new checkpoint.

    `started` is the next entry. Encode the result before `state` changes, since they share objects.
    Directly after a rewind there is none, because the latest notes may describe a removed prompt.
    """
    from loopwright.journal.links import build_url_index  # It imports yarl, which is slow.

    id_index = state.earlier_entries.id_index if state.earlier_entries else b""
    id_index += b"".join(_iter_index_items(state, entries))
    url_index = build_url_index(state, entries)
    state.apply_all(entries)
    if (run := state.prompted_run) is None:
        return None
    fields = CopiedFields(*(getattr(state, name) for name in CopiedFields.__struct_fields__))
    fields.notes, conversation_notes = map(truncate_notes, (state.notes, state.conversation_notes))
    rewound_notes = {
        name: remaining_notes
        for name, notes in fields.notes.items()
        if (remaining_notes := conversation_notes.get(name, [])) != notes
    }
    return Checkpoint(
        VERSION,
        started,
        fields,
        state.message_count,
        count_turns(state),
        id_index,
        url_index,
        _select_prompts(state),
        rewound_notes,
        (run.ended, run.has_crashed),
        _find_unanswered_indexes(state),
    )


def _find_unanswered_indexes(state: State) -> list[int]:
    """Return the indexes in the view of `state` of the user's prompts after the last answer."""
    prompts: list[Message] = []
    for message in reversed(state.recent.history):
        if type(message) is Reply and all(call.name == FINAL_ANSWER for call in message.calls):
            break
        if type(message) is Prompt and message.source == "user":
            prompts.append(message)
    else:
        prompts += state.earlier_entries.unanswered_prompts if state.earlier_entries else ()
    return sorted(state.find_view_indexes(prompts))


def _iter_index_items(state: State, entries: Sequence[e.Entry]) -> Iterator[bytes]:
    sources = {*state.taint, *(entry.source for entry in entries if type(entry) is e.Tainted)}
    reply_index = 0
    open_tools: dict[str, str] = {}
    for index, entry in enumerate(entries, state.entry_count):
        match entry:
            case Reply():
                reply_index, open_tools = index, {call.id: call.name for call in entry.calls}
            case ToolResult():
                open_tools.pop(entry.call, None)
                yield encode_index_item(entry.call, index)
                if entry.tool in sources:
                    yield encode_index_item(format_tool_id(entry.tool), reply_index)
            case e.Imported():
                results = (item for item in entry.messages if type(item) is ToolResult)
                yield from (encode_index_item(result.call, index) for result in results)
            case e.Started() if entry.key:
                yield encode_index_item(entry.key, index)
            case e.Note(data={"id": str(id), "text": str()}) if entry.name == MESSAGE_NOTE:
                yield encode_index_item(id, compute_text_checksum(entry.data))
    for tool in open_tools.values():  # Its result follows the checkpoint, and may be untrusted.
        yield encode_index_item(format_tool_id(tool), reply_index)


def _select_prompts(state: State) -> list[int | Prompt]:
    """Return the user's first and latest prompts in `state`, and the indexes of those in view."""
    view_indexes = {id(message): index for index, message in enumerate(state.view)}
    hidden_ids = [id(prompt) for prompt in state.user_prompts if id(prompt) not in view_indexes]
    selected_ids = {*view_indexes, *hidden_ids[:1], *hidden_ids[-MAX_QUOTED_PROMPTS:]}
    return [
        view_indexes.get(id(prompt), replace(prompt, media=()))
        for prompt in state.user_prompts
        if id(prompt) in selected_ids
    ]


def restore_state(session: str, checkpoint: Checkpoint, read_entries: ReadEntries) -> State:
    """Return the state of `session` at `checkpoint`. `read_entries` reads the earlier entries."""
    state = State(session)
    for name in CopiedFields.__struct_fields__:
        setattr(state, name, getattr(checkpoint.fields, name))
    conversation_notes = (state.notes | checkpoint.rewound_notes).items()
    state.conversation_notes = {name: notes[:] for name, notes in conversation_notes if notes}
    state.user_prompts = [
        prompt
        for item in checkpoint.user_prompts
        if type(prompt := state.view[item] if isinstance(item, int) else item) is Prompt
    ]
    state.index_open_calls()
    run = state.prompted_run = RunState(e.Started(""))  # The next prompt reads only how it ended.
    run.ended, run.has_crashed = checkpoint.previous_run
    state.earlier_entries = EarlierEntries(
        state.entry_count,
        checkpoint.message_count,
        checkpoint.turn_count,
        checkpoint.id_index,
        checkpoint.url_index,
        [state.view[index] for index in checkpoint.unanswered_indexes],
        TRUNCATED_NOTE_NAMES.intersection(state.notes),
        read_entries,
        lambda entries: _fold_earlier_entries(session, entries),
    )
    return state


def _fold_earlier_entries(session: str, entries: list[e.Entry]) -> SessionLog:
    """Return the log of `entries` in `session`, without the records that the checkpoint stores."""
    state = State(session, entries)
    for call_id in state.kept_calls:
        state.recent.closed_writes.pop(call_id, None)
    return state.recent
