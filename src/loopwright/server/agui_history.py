"""Matching of an AG-UI client's messages against a session, to detect an edit or a regeneration.

A note before each prompt holds hashes of its message's id and text.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import cast

from ag_ui import core as ag

from loopwright.errors import ConfigError
from loopwright.journal import State
from loopwright.journal.entries import Decision, Ended, Entry, Note, Received, Rewound, Started
from loopwright.journal.note_retention import MESSAGE_NOTE, compute_text_checksum
from loopwright.journal.run_request import RunRequest
from loopwright.journal.session_log import EarlierEntries
from loopwright.messages import Pending, Prompt, Reply, clean
from loopwright.server.request_context import compute_digest
from loopwright.store import Store
from loopwright.threads import in_thread

_CONTEXT_HEADING = re.compile(r"\n\n\[(?:Context: |Shared state\])")


class Thread:
    """The `entries` that follow `state`, indexed by the ids that the client of `params` knows.

    Attributes:
        state: It is updated with `entries`.
        pending_calls: The calls that have been pending, by pending id, even if they are decided.
        last_end_index: The index in the journal of the last end of a run that was not rejected.
    """

    def __init__(
        self, params: ag.RunAgentInput, state: State, entries: Sequence[Entry] = ()
    ) -> None:
        self.state, self._params = state, params
        self.pending_calls: dict[str, Pending] = {}
        self._earlier_entries = state.earlier_entries  # A rewind can merge them into `state`.
        self._first_call_ids: dict[str, str] = {}
        self._prompts: dict[str, tuple[str, int]] = {}  # By id hash: text hash and history index.
        self._call_names: dict[str, str] = {}
        self._run_prompts: dict[str, tuple[Started, str]] = {}  # Start and text, by pending id.
        self._decisions: dict[str, Decision] = {}
        self.last_end_index = 0
        earlier_count = state.message_count
        earlier_notes = state.conversation_notes.get(MESSAGE_NOTE, [])
        self._last_earlier_ids = [note.data["id"] for note in earlier_notes[-1:]]
        # The checkpoint lacks the decided requests of these calls.
        self._decided_call_ids = {record.first_id for record in state.open_calls if record.decision}
        for record in state.open_calls:
            id = record.call.id
            self._call_names[id], self._first_call_ids[id] = record.call.name, record.first_id
            for call in record.list_pending():
                if not (record.intent and record.intent.id == call.id):  # It has a `Pending` entry.
                    self.pending_calls[call.id] = call
        run_prompt = state.run.started, ""
        hashes, is_inbox_message = None, False
        for entry_index, entry in enumerate(entries, state.entry_count):
            match entry:
                case Started():
                    hashes = None
                case Note() if entry.name == MESSAGE_NOTE:
                    hashes = entry.data
                case Prompt(source="user") if not is_inbox_message:
                    if hashes:
                        self._prompts[hashes["id"]] = hashes["text"], state.message_count
                    hashes, run_prompt = None, (state.run.started, entry.text)
                    for call in state.pending:  # The client gets each kept call again.
                        self._run_prompts[call.id] = run_prompt
                case Rewound(index=index):
                    self._prompts = {
                        id: prompt for id, prompt in self._prompts.items() if prompt[1] < index
                    }
                    if index < earlier_count:
                        self._last_earlier_ids = []
                case Pending():
                    self.pending_calls[entry.id] = entry
                    self._run_prompts[entry.id] = run_prompt
                case Decision():
                    self._decisions[entry.id] = entry
                case Ended() if not entry.session_status:
                    self.last_end_index = entry_index
                case Reply():
                    self.record_calls(entry)
            state.apply(entry)
            is_inbox_message = type(entry) is Received

    @cached_property
    def _message_hashes(self) -> list[dict[str, str]]:
        return [hash_message(item) for item in self._params.messages if item.role == "user"]

    def needs_earlier_entries(self) -> bool:
        """Return whether the request may refer to an entry before the checkpoint of `state`."""
        if (earlier_entries := self._earlier_entries) is None:
            return False
        params = self._params
        if earlier_entries.find_entry_index(compute_digest(params.run_id)) is not None:
            return True
        if any(entry.interrupt_id not in self._run_prompts for entry in params.resume or ()):
            return True
        if params.messages and params.messages[-1].role == "user":
            return self._may_replace_earlier_turns(earlier_entries)
        call_ids = {*self._call_names, *self._first_call_ids.values(), *self.pending_calls}
        call_ids -= self._decided_call_ids
        return any(item.tool_call_id not in call_ids for item in list_last_results(params.messages))

    def _may_replace_earlier_turns(self, earlier_entries: EarlierEntries) -> bool:
        """Return whether the user messages may edit or remove a prompt in `earlier_entries`."""
        if MESSAGE_NOTE not in earlier_entries.truncated_note_names:
            return False
        if self._params.resume and not self._prompts:  # `is_new_message` would assume a fleet.
            return True
        *previous_hashes, last_hashes = self._message_hashes
        earlier_hashes = [item for item in self._message_hashes if item["id"] not in self._prompts]
        checksums = earlier_entries.find_latest_values([item["id"] for item in earlier_hashes])
        known_hashes = [item for item in earlier_hashes if item["id"] in checksums]
        if last_hashes["id"] in checksums:
            return True
        if any(checksums[item["id"]] != compute_text_checksum(item) for item in known_hashes):
            return True
        # Only the turns after the latest shared message can be removed.
        shared_ids = {item["id"] for item in previous_hashes}
        recent_ids = takewhile(lambda id: id != last_hashes["id"], self._prompts)
        return bool(known_hashes) and shared_ids.isdisjoint([*self._last_earlier_ids, *recent_ids])

    def record_calls(self, reply: Reply) -> None:
        """Index the calls of `reply`."""
        for call in reply.calls:
            self._call_names[call.id] = call.name
            if call.restores:
                self._first_call_ids[call.id] = self.get_first_call_id(call.restores)

    def get_first_call_id(self, call_id: str) -> str:
        """Return the id that the call `call_id` had before it was kept and restored."""
        return self._first_call_ids.get(call_id, call_id)

    def get_tool_call_id(self, pending: Pending) -> str:
        """Return the `toolCallId` of `pending`. A call inside another call uses its pending id."""
        is_nested = pending.is_nested or self._call_names.get(pending.call) != pending.tool
        return pending.id if is_nested else self.get_first_call_id(pending.call)

    def has_decision(self, decision: Decision) -> bool:
        """Return whether the session has `decision`, whatever its timestamp."""
        return decision.is_repeat_of(self._decisions.get(decision.id))

    def is_new_message(self, prompt: Prompt) -> bool:
        """Return whether the last message of the request, which has `resume`, is new or edited.

        A fleet stores no ids. There the message is new if it follows an interrupted call, or if its
        `prompt` differs from that of the interrupted run.
        """
        params = self._params
        if self._prompts:
            hashes = hash_message(params.messages[-1])
            return self._prompts.get(hashes["id"], ("", 0))[0] != hashes["text"]
        pending_ids = {entry.interrupt_id for entry in params.resume or ()} & {*self.pending_calls}
        call_ids = {self.get_first_call_id(self.pending_calls[id].call) for id in pending_ids}
        if not call_ids.isdisjoint(list_call_ids(params.messages)):
            return True
        text = _get_text(params.messages[-1])
        return not any(
            # A guardrail may have changed the stored text, and the context may have changed since.
            started.prompt_digest == RunRequest(prompt, started.key).prompt_digest != ""
            or text == _CONTEXT_HEADING.split(stored_text, maxsplit=1)[0]
            for started, stored_text in (self._run_prompts[id] for id in pending_ids)
        )

    def count_replaced_turns(self) -> int:
        """Return how many of the session's last prompts the request's last message replaces."""
        hashes, state = self._message_hashes, self.state
        text_hashes = {item["id"]: item["text"] for item in hashes}
        first_index, has_shared_id = None, any(id in text_hashes for id in self._last_earlier_ids)
        for id, (text_hash, index) in self._prompts.items():
            if id == hashes[-1]["id"]:
                first_index = first_index or index
                break
            if id in text_hashes:
                if text_hashes[id] != text_hash:
                    raise ConfigError(
                        "messages changes a user message that is not the last one. Remove the "
                        "messages after the edited one, or use a new threadId."
                    )
                first_index, has_shared_id = None, True
            elif has_shared_id:  # A client that sends only its newest message removes nothing.
                first_index = first_index or index
        if first_index is None:
            return 0
        removed_messages = state.recent.history[first_index - state.recent_index :]
        return sum(type(item) is Prompt and item.source == "user" for item in removed_messages)


async def load_thread(store: Store, session: str, params: ag.RunAgentInput) -> Thread:
    """Read `session` from `store`: from its checkpoint, unless `params` refers to earlier turns."""
    thread = await in_thread(Thread, params, *await store.load_checkpoint(session))
    if await in_thread(thread.needs_earlier_entries):
        return await in_thread(Thread, params, State(session), await store.entries(session))
    return thread


def hash_message(message: ag.Message) -> dict[str, str]:
    """Hash the id and the text of `message`. A client may drop attachments from its history."""
    id = clean(message.id)
    return {"id": compute_digest(id), "text": compute_digest(id, _get_text(message))}


def list_call_ids(messages: Sequence[ag.Message]) -> list[str]:
    """Return the id of each tool call in `messages`."""
    replies = [message for message in messages if isinstance(message, ag.AssistantMessage)]
    return [call.id for reply in replies for call in reply.tool_calls or ()]


def list_last_results(messages: Sequence[ag.Message]) -> list[ag.ToolMessage]:
    """Return the tool messages at the end of `messages`, latest first."""
    results = takewhile(lambda item: item.role == "tool", reversed(messages))
    return cast(list[ag.ToolMessage], list(results))


def _get_text(message: ag.Message) -> str:
    content = message.content
    if isinstance(content, list):
        content = "\n\n".join(part.text for part in content if isinstance(part, ag.TextPart))
    return clean(str(content))
