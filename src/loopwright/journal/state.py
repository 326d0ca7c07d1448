"""The state of a session: a fold over its entries, identical for a live and a stored run."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from loopwright.journal import entries as e
from loopwright.journal.attachments import has_attachment
from loopwright.journal.calls import CallRecord, RepeatCounter
from loopwright.journal.excerpt import excerpt, remove_refused_content
from loopwright.journal.run_state import RunState as RunState
from loopwright.journal.run_state import RunUsage
from loopwright.journal.session_log import EarlierEntries, SessionLog, ViewSnapshot
from loopwright.messages import (
    Call,
    Message,
    Pending,
    Prompt,
    Reply,
    Text,
    Thinking,
    ToolResult,
)

IMPORTED_SOURCE = "imported history"
"""It is in `private_sources` if the session started from earlier messages."""

# Only the exceptions are listed, so that anything new or from format 1 counts as private data.
_PUBLIC_PROMPT_SOURCES = frozenset(
    {"user", "call", "empty", "output", "resume", "pending"}  # The user and the runtime.
    | {"plan", "handoff", "reflection"}  # Extensions that comment on the conversation.
)
_PUBLIC_RESULT_REASONS = frozenset(  # The runtime wrote the text, and the tool contributed none.
    {"denied", "repeated", "unknown_tool", "incomplete_reply"}
    | {"cancelled", "new_prompt", "forked", "rewound", "kept"}
)
_PUBLIC_PROVIDER_TOOL_PREFIXES = ("web_", "google_search", "url_context")


class State:
    """The state of `session` after `entries`. Only `apply` changes it.

    A state that continues from a checkpoint has only the `recent` part of its `log`. Then `log`,
    `history`, `messages` and `all_results` block on their first access, to read the rest.

    Attributes:
        recent: The log since the checkpoint, if any. It includes the whole current run.
        earlier_entries: The entries before that checkpoint.
        user_prompts: The user's prompts in `history`. A checkpoint keeps those in `view`, the
            first, and the latest few.
        compacted_length: The length of `history` at the latest compaction.
        view: The messages as the model receives them.
        prefix_change_index: The number of messages in `view` that precede its current prefix.
        reply: The model's latest reply, until a prompt follows it.
        calls: The calls of that reply that have no result, by id.
        kept_calls: The calls of earlier replies that are still open, by id.
        edited_calls: The recent calls whose arguments a person changed, with those arguments.
        results: The results of that reply's calls so far, by call id.
        visible_result_chars: The number of characters of `results` that the model receives.
        unknown_writes: The unresolved writes that must not be repeated without a decision, by id.
        resolutions: The entry that resolved each earlier unknown write, by the write's id.
        recent_write_ids: The unknown writes that the model may be retrying with other arguments.
        taint: The sources of untrusted text.
        private_sources: The sources of private data. Nothing removes one.
        reply_private_sources: Those that the model had read when it wrote its latest reply.
        answered_call_ids: The ids of the questions that a person answered.
        remembered_approvals: The remembered approvals that are not revoked, by id.
        remembered_decision_ids: The decisions that were remembered, even if revoked since.
        notes: The notes by name. A checkpoint may omit earlier ones, which `list_notes` loads.
        conversation_notes: The `notes` by name, except those of turns that a rewind removed.
        retry_counts: How many consecutive prompts each source has sent.
        reservations: The reservations that have no charge yet, by id.
        run: The current run. If its prompt is rejected, the previous run is restored.
        prompted_run: The latest run whose prompt was stored.
        ended: The `Ended` entry of the latest start or resume, if there is one.
    """

    def __init__(self, session: str, entries: Iterable[e.Entry] = ()) -> None:
        self.session = session
        self.created = 0.0
        self.entry_count = 0
        self.recent = SessionLog()
        self.earlier_entries: EarlierEntries | None = None
        self.user_prompts: list[Prompt] = []
        self.view: list[Message] = []
        self.prefix_change_index = 0
        self.setup: e.Setup | None = None
        self.reply: Reply | None = None
        self.calls: dict[str, CallRecord] = {}
        self.kept_calls: dict[str, CallRecord] = {}
        self.edited_calls: list[Call] = []
        self.results: dict[str, ToolResult] = {}
        self.visible_result_chars = 0
        self.unknown_writes: dict[str, e.Write] = {}
        self.resolutions: dict[str, e.Resolved] = {}
        self.recent_write_ids: set[str] = set()
        self.taint: tuple[str, ...] = ()
        self.private_sources: tuple[str, ...] = ()
        self.reply_private_sources: tuple[str, ...] = ()
        self.answered_call_ids: set[str] = set()
        self.remembered_approvals: dict[str, e.RememberedApproval] = {}
        self.remembered_decision_ids: set[str] = set()
        self.notes: dict[str, list[e.Note]] = {}
        self.conversation_notes: dict[str, list[e.Note]] = {}
        self.retry_counts: dict[str, int] = {}
        self.queued: list[e.Queued] = []
        self.reservations: dict[str, e.Reservation] = {}
        self.run = RunState(e.Started(""))
        self.prompted_run: RunState | None = None
        self.run_count = 0
        self.ended: e.Ended | None = None
        self._records_by_pending_id: dict[str, CallRecord] = {}
        self.compacted_length = 0
        self.apply_all(entries)

    @property
    def log(self) -> SessionLog:
        """The log of the whole session."""
        return self.earlier_entries.log + self.recent if self.earlier_entries else self.recent

    @property
    def history(self) -> list[Message]:
        """Every message in full, with the safeguards that `run(history=)` needs.

        A reply's results are added together, in call order. Undelivered notices of a rewind, a fork
        or a kept call come last. The last prompt or result carries any taint that no message shows.
        """
        return _add_safeguards(self.log.history, self._list_notices(), self.taint)

    @property
    def all_results(self) -> dict[str, ToolResult]:
        """The result of every call in the session, by call id."""
        return self.log.results

    @property
    def checkpoint_index(self) -> int:
        """The index in the journal of the first entry in `recent`."""
        return self.earlier_entries.entry_count if self.earlier_entries else 0

    @property
    def recent_index(self) -> int:
        """The index in `history` at which `recent.history` starts."""
        return self.earlier_entries.message_count if self.earlier_entries else 0

    @property
    def message_count(self) -> int:
        """The length of `history`, without its undelivered notices."""
        return self.recent_index + len(self.recent.history)

    @property
    def tally(self) -> RunUsage:
        """The totals of the current run."""
        return self.run.tally

    @property
    def open_calls(self) -> list[CallRecord]:
        """The calls that have no final result, in the model's order."""
        return [*self.kept_calls.values(), *self.calls.values()]

    @property
    def pending(self) -> list[Pending]:
        """The calls that wait for a decision, in the model's order."""
        return [pending for record in self.open_calls for pending in record.list_pending()]

    @property
    def unresolved_call_count(self) -> int:
        """The number of calls that are pending, or may be once the run stops."""
        return sum(bool(record.intent or record.list_pending()) for record in self.open_calls)

    @property
    def messages(self) -> list[Message]:
        """The history, including the results so far of a reply that has open calls."""
        return self.snapshot_messages()()

    @property
    def new_messages(self) -> list[Message]:
        """The messages that the current run added, with the session's taint as in `history`."""
        messages = self.recent.history[self.run.first_message_index - self.recent_index :]
        messages += self.results.values() if self.calls else ()
        if earlier_ids := self.run.earlier_result_ids:
            messages = [item for item in messages if getattr(item, "call", None) not in earlier_ids]
        return _add_safeguards(messages, [], self.taint) if messages and self.taint else messages

    def snapshot_messages(self) -> Callable[[], list[Message]]:
        """Return a function that returns the current `messages`, loading any earlier ones."""
        earlier = self.earlier_entries
        messages = [*self.recent.history, *(self.results.values() if self.calls else ())]
        notices, taint = self._list_notices(), self.taint
        return lambda: _add_safeguards(
            earlier.log.history + messages if earlier else messages, notices, taint
        )

    def _list_notices(self) -> list[Prompt]:
        """Return the queued prompts that report a write or the outcome of a kept call."""
        timestamp = self.ended.at if self.ended else self.created
        return [
            Prompt(item.text, (), item.source, timestamp, item.unknown_writes)
            for item in self.queued
            if item.unknown_writes or item.source == "pending"
        ]

    def find_view_indexes(self, prompts: Sequence[Message]) -> set[int]:
        """Return the indexes in `view` of those `prompts` that it has."""
        # A checkpoint's view has copies of the log's prompts. Only a timestamp makes one unique.
        ids = set(map(id, prompts))
        prompts_by_time = {prompt.at: prompt for prompt in prompts if prompt.at}
        return {
            index
            for index, message in enumerate(self.view)
            if id(message) in ids or prompts_by_time.get(message.at) == message
        }

    def is_earlier_id(self, id: str) -> bool:
        """Return whether an entry before the checkpoint may have the call id or run key `id`."""
        earlier = self.earlier_entries
        return earlier is not None and earlier.find_entry_index(id) is not None

    def has_result(self, call_id: str) -> bool:
        """Return whether the call `call_id` may have a result. This never blocks."""
        return call_id in self.recent.results or self.is_earlier_id(call_id)

    def get_result(self, call_id: str) -> ToolResult | None:
        """Return the result of the call `call_id`. This blocks if it precedes the checkpoint."""
        if (result := self.recent.results.get(call_id)) or not self.earlier_entries:
            return result
        return self.earlier_entries.load_result(call_id)

    def get_keyed_run(self, key: str) -> RunState | None:
        """Return the run with `key`. This blocks if it precedes the checkpoint."""
        return (self.log if self.is_earlier_id(key) else self.recent).keyed_runs.get(key)

    def list_notes(self, name: str) -> list[e.Note]:
        """Return every note called `name`. This blocks if the checkpoint may have omitted any."""
        if self.earlier_entries and name in self.earlier_entries.truncated_note_names:
            return [note for note in self.log.notes if note.name == name]
        return self.notes.get(name, [])[:]

    def merge_earlier_entries(self) -> None:
        """Load the entries before the checkpoint into `recent`, so that no later access blocks."""
        if self.earlier_entries:
            self.recent, self.earlier_entries = self.log, None
            self.notes = _group_notes(self.recent.notes)
            self.conversation_notes = _group_notes(
                note for _, note in self.recent.conversation_notes
            )

    def is_recent_rewind(self, index: int) -> bool:
        """Return whether a rewind to `index` in `history` needs no entry before the checkpoint."""
        # The decision of a kept call would continue the prompt that precedes `index`.
        return index >= self.recent_index and not self.kept_calls

    def index_open_calls(self) -> None:
        """Index the `open_calls` of a checkpoint, as their entries would have."""
        for record in self.open_calls:
            self._records_by_pending_id |= {item.id: record for item in record.list_pending()}
        for call_id, record in self.kept_calls.items():
            if record.has_started_writing:
                self.recent.closed_writes[call_id] = record

    def get_idempotency_key(self, call_id: str) -> str:
        """Return the key of the call `call_id`, or of the earlier write that it repeats."""
        record = self.calls.get(call_id) or self.recent.closed_writes.get(call_id)
        return (record and record.intent and record.intent.key) or self._hash_call(call_id)

    def get_child_session(self, call_id: str) -> str:
        """Return the session id of the first sub-agent that the call `call_id` runs."""
        return f"{self.session}.{self._hash_call(call_id)[:12]}"

    def apply(self, entry: e.Entry) -> None:
        """Update the state with `entry`."""
        _REDUCERS[type(entry)](self, entry)
        self.entry_count += 1

    def apply_all(self, entries: Iterable[e.Entry]) -> None:
        for entry in entries:
            self.apply(entry)

    def _hash_call(self, call_id: str) -> str:
        first_id = record.first_id if (record := self.calls.get(call_id)) else call_id
        identity = f"{self.session}\0{self.created}\0{first_id}"
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def _apply_started(self, started: e.Started) -> None:
        self.created = self.created or started.at
        self.ended, self.retry_counts = None, {}
        if started.resumed:
            run = self.run = self.prompted_run or self.run
            if self.kept_calls:  # After a rewind, their decision continues an earlier prompt.
                self.prompted_run, run.has_prompt = run, True
            run.has_crashed |= run.ended is None
            run.limits, run.ended = run.limits | started.limits, None
            run.repeat_counter.max_refused_count = 0
        else:
            self.run = RunState(started)
            self.run.first_message_index = self.message_count
            if self.calls:
                self.run.earlier_result_ids = frozenset(self.results)
            self.run_count += 1
            if started.key:
                self.recent.keyed_runs[started.key] = self.run

    def _apply_ended(self, ended: e.Ended) -> None:
        run = self.run
        self.ended = run.ended = ended
        run.end_index = self.entry_count
        run.tally = replace(run.tally, seconds=run.tally.seconds + ended.seconds)
        if ended.reason == "forked":  # The totals so far belong to the original session.
            run.tally, run.unpriced_charges, run.repeat_counter = RunUsage(), [], RepeatCounter()
            run.counted_steps = 0
        self.run = self.prompted_run or run

    def _apply_setup(self, setup: e.Setup) -> None:
        previous = self.setup or setup
        if _get_prefix_identity(previous) != _get_prefix_identity(setup):
            self.prefix_change_index = len(self.view)
        self.setup = setup

    def _apply_prompt(self, prompt: Prompt) -> None:
        if self.queued and self.queued[0] == e.Queued(
            prompt.text, prompt.source, prompt.unknown_writes
        ):
            del self.queued[0]
        if prompt.media or has_attachment(prompt.text):
            self._add_private_source("attachment")
        if prompt.source not in _PUBLIC_PROMPT_SOURCES:
            self._add_private_source(prompt.source)
        self.recent.history.append(prompt)
        self.view.append(prompt)
        if prompt.source == "user":
            self.user_prompts.append(prompt)
        if (
            (previous := self.prompted_run)
            and previous is not self.run
            and previous.is_done_or_cancelled
        ):
            self.recent_write_ids.clear()
        self.reply, self.prompted_run, self.run.has_prompt = None, self.run, True
        self.retry_counts[prompt.source] = self.retry_counts.get(prompt.source, 0) + 1

    def _apply_reply(self, reply: Reply) -> None:
        self.run.tally = replace(self.run.tally, steps=self.run.tally.steps + 1)
        self.run.counted_steps += 1
        for source in reply.untrusted:
            if not source.startswith(_PUBLIC_PROVIDER_TOOL_PREFIXES):
                self._add_private_source(source)
        self.reply, self.reply_private_sources = reply, self.private_sources
        if self.kept_calls:
            self.calls = {call.id: self._open_call(call) for call in reply.calls}
        else:
            self.calls = {call.id: CallRecord(call) for call in reply.calls}
            self._records_by_pending_id = {}
        self.results, self.visible_result_chars = {}, 0
        self.recent.history.append(reply)
        if self.calls:
            self.retry_counts = {}
        if self.calls or not _is_blank(reply):  # Providers reject an empty reply in a history.
            self.view.append(reply)

    def _open_call(self, call: Call) -> CallRecord:
        if (record := self.kept_calls.pop(call.restores, None)) is None:
            return CallRecord(call)
        for id in record.kept_write_ids:  # The open call blocks a repeat again.
            self.unknown_writes.pop(id, None)
        self.recent.closed_writes.pop(call.restores, None)
        record.rename_call(call)
        self.run.counted_steps = 0
        return record

    def _apply_result(self, result: ToolResult) -> None:
        if not (result.is_public or result.reason in _PUBLIC_RESULT_REASONS):
            self._add_private_source(result.tool)
        if result.call in self.kept_calls:  # It has a provisional result, so the model gets a note.
            del self.kept_calls[result.call]
            self.recent.closing_results[result.call] = result
            if result.reason != "rewound":  # A rewind removes the call from the model's view.
                self.queued.append(build_outcome_notice(result.tool, result.text))
        elif result.reason == "kept":
            record = self.kept_calls[result.call] = self.calls[result.call]
            record.reply_index, record.has_new_decision = self.message_count, False
            record.agent = record.agent or (self.setup.agent if self.setup else "")
            earlier_write_ids = set(self.unknown_writes)
            self._close_call(result)
            record.kept_write_ids = frozenset(self.unknown_writes.keys() - earlier_write_ids)
        else:
            self._close_call(result)

    def _close_call(self, result: ToolResult) -> None:
        record = self.calls[result.call]
        if result.reason == "supplied" and record.pending and record.pending.reason == "question":
            self.answered_call_ids.add(result.call)
        if record.pending and record.edited_call:
            self.edited_calls.append(record.edited_call)
        if record.has_started_writing:
            self.recent.closed_writes[result.call] = record
            self.run.has_crashed |= result.reason == "cancelled" and self.run.ended is None
            may_be_retried = result.status == "unknown" or (record.runs_program and result.failed)
            for write in record.child_writes.values():
                if write.status == "started":
                    self._record_outcome(replace(write, status="unknown"))
                elif write.status == "succeeded" and may_be_retried:
                    self._record_outcome(replace(write, status="withheld"))
            if (result.failed or self.unknown_writes) and not record.runs_program:
                key = self.get_idempotency_key(result.call)
                self._record_outcome(record.describe_write(result, key))
        del self.calls[result.call]
        self.results[result.call] = self.recent.results[result.call] = result
        self.visible_result_chars += len(result.text) if result.shown is None else result.shown
        if self.run.has_prompt and not self.run.started.is_program:
            is_write = record.intent is not None or record.runs_program
            self.run.repeat_counter.add_result(record.call, result, is_write=is_write)
        if not self.calls and self.reply:
            for call in self.reply.calls:
                result = self.results[call.id]
                self.recent.history.append(result)
                self.view.append(result if result.shown is None else excerpt(result, result.shown))

    def _apply_intent(self, intent: e.Intent) -> None:
        record = self.calls[intent.call]
        record.add_intent(intent)
        if not intent.idempotent:
            pending = Pending(
                intent.id,
                intent.tool,
                record.started_arguments,
                "interrupted",
                self.session,
                intent.call,
                self.taint,
                at=intent.at,
                defaults=intent.defaults,
            )
            self._apply_pending(pending)

    def _apply_pending(self, pending: Pending) -> None:
        record = self._records_by_pending_id[pending.id] = self.calls[pending.call]
        record.add_pending(pending, self.setup.agent if self.setup else "")

    def _apply_decision(self, decision: e.Decision) -> None:
        self._records_by_pending_id.pop(decision.id).add_decision(decision)

    def _apply_remembered(self, approval: e.RememberedApproval) -> None:
        self.remembered_approvals[approval.id] = approval
        self.remembered_decision_ids.add(approval.decision)

    def _apply_revoked(self, revoked: e.Revoked) -> None:
        self.remembered_approvals.pop(revoked.id, None)

    def _apply_write(self, write: e.Write) -> None:
        if write.call in self.recent.results and write.status == "succeeded":
            self.recent.imported_writes[write.call] = write
        elif record := self.calls.get(write.call):
            record.child_writes[write.id], record.runs_program = write, write.from_program
            if write.status == "failed":
                del record.child_writes[write.id]
        self._record_outcome(write)

    def _record_outcome(self, write: e.Write) -> None:
        if write.status in ("unknown", "withheld"):
            self.unknown_writes[write.id] = write
            self.resolutions.pop(write.id, None)
            if write.status == "unknown":
                self.recent_write_ids.add(write.id)
        elif write.status == "succeeded":  # A successful retry resolves the writes with its key.
            writes = self.unknown_writes.items()
            self.unknown_writes = {id: other for id, other in writes if other.key != write.key}

    def _apply_resolved(self, resolved: e.Resolved) -> None:
        self.unknown_writes.pop(resolved.write, None)
        self.resolutions[resolved.write] = resolved

    def _apply_reservation(self, reservation: e.Reservation) -> None:
        self.reservations[reservation.id] = reservation

    def _apply_charge(self, charge: e.Charge) -> None:
        self.reservations.pop(charge.reservation, None)
        tally = self.run.tally
        self.run.tally = RunUsage(
            tally.steps,
            tally.seconds,
            tally.usage + charge.usage,
            tally.usd + (charge.cost or 0.0),
            tally.estimated or charge.estimated,
        )
        if charge.cost is None:
            self.run.unpriced_charges.append(charge)

    def _apply_tainted(self, tainted: e.Tainted) -> None:
        self.taint += (tainted.source,)

    def _apply_cleared(self, _: e.Cleared) -> None:
        self.taint = ()

    def _add_private_source(self, source: str) -> None:
        if source not in self.private_sources:
            self.private_sources += (source,)

    def _apply_note(self, note: e.Note) -> None:
        self.recent.notes.append(note)
        self.recent.conversation_notes.append((self.message_count, note))
        self.notes.setdefault(note.name, []).append(note)
        self.conversation_notes.setdefault(note.name, []).append(note)

    def _apply_imported(self, imported: e.Imported) -> None:
        self._add_private_source(IMPORTED_SOURCE)
        self.recent.imported_messages = imported.messages
        self.recent.history += imported.messages
        self.view += _build_view(imported.messages)
        self.user_prompts += _list_user_prompts(imported.messages)
        results = [item for item in self.recent.history if type(item) is ToolResult]
        self.recent.results |= {result.call: result for result in results}
        self.run.first_message_index = self.message_count

    def _apply_rewound(self, rewound: e.Rewound) -> None:
        if not self.is_recent_rewind(rewound.index):
            self.merge_earlier_entries()
        history, notes = self.recent.history, self.recent.conversation_notes
        snapshots, start = self.recent.view_snapshots, rewound.index - self.recent_index
        stop = len(history)
        while self.compacted_length > rewound.index:  # Its summary may describe the removed turns.
            snapshot = snapshots.pop()
            self.view, self.compacted_length = snapshot.view[:], snapshot.compacted_length
            self.user_prompts = snapshot.user_prompts[: snapshot.prompt_count]
            self.prefix_change_index = len(self.view)
            stop = snapshot.message_count - self.recent_index
        removed_messages = history[start:stop]
        del history[start:]
        del self.view[len(self.view) - len(_build_view(removed_messages)) :]
        prompt_count = len(_list_user_prompts(removed_messages))
        del self.user_prompts[len(self.user_prompts) - prompt_count :]
        self.prefix_change_index = min(self.prefix_change_index, len(self.view))
        while notes and notes[-1][0] > rewound.index:
            name = notes.pop()[1].name
            self.conversation_notes[name].pop()
            if not self.conversation_notes[name]:
                del self.conversation_notes[name]
        self.results = {}
        self.reply = self.prompted_run = None
        self.run = RunState(e.Started("", deps=self.run.started.deps))  # A kept call may need them.
        self.run.first_message_index = self.message_count

    def _apply_compacted(self, compacted: e.Compacted) -> None:
        self.view[:] = remove_refused_content(self.view, compacted)
        if compacted.changes_prefix:
            self.prefix_change_index = len(self.view)
        if not (compacted.drop or compacted.shown):
            return
        view, dropped_indexes = self.view[:], set(compacted.drop)
        prompts = self.user_prompts
        self.recent.view_snapshots.append(
            ViewSnapshot(self.message_count, self.compacted_length, view[:], prompts, len(prompts))
        )
        self.compacted_length = self.message_count
        for index, visible_chars in compacted.shown.items():
            if isinstance(result := view[index], ToolResult):
                original = self.get_result(result.call) if visible_chars else None
                view[index] = excerpt(original or result, visible_chars)
        if dropped_indexes and compacted.summary:
            summary_index = min(dropped_indexes)
            dropped_indexes.remove(summary_index)
            note_lists = map(self.conversation_notes.get, self.notes)  # In order of first use.
            pins = [notes[-1].pin for notes in note_lists if notes and notes[-1].pin]
            text = "\n\n".join([compacted.summary, *pins])
            view[summary_index] = Prompt(text, source="summary", at=compacted.at)
        self.view = [message for index, message in enumerate(view) if index not in dropped_indexes]
        self.prefix_change_index = len(self.view)
        self.run.repeat_counter = RepeatCounter()  # The model may need a removed result again.


def build_outcome_notice(tool: str, text: str) -> e.Queued:
    """Return the message that tells the model that a kept call of `tool` ended with `text`."""
    return e.Queued(f"The pending call of {tool} has ended. {text}", "pending")


def _add_safeguards(
    messages: list[Message], notices: list[Prompt], taint: tuple[str, ...]
) -> list[Message]:
    """Return `messages` followed by `notices`, with each source in `taint` on some message."""
    messages, missing_sources = [*messages, *notices] if notices else messages, taint
    for message in reversed(messages):
        if not missing_sources:
            break
        recorded_sources = message.taint + (message.untrusted if type(message) is Reply else ())
        missing_sources = tuple(item for item in missing_sources if item not in recorded_sources)
    if not missing_sources:
        return messages
    for index in reversed(range(len(messages))):
        if type(message := messages[index]) is not Reply:  # A reply's taint is what the model read.
            message = replace(message, taint=message.taint + missing_sources)
            return [*messages[:index], message, *messages[index + 1 :]]
    return [*messages, Reply(taint=missing_sources)]  # A blank reply is never sent to a model.


def _get_prefix_identity(setup: e.Setup) -> tuple[str, str, str]:
    return setup.instructions, setup.digest, setup.provider_digest


def _build_view(messages: Iterable[Message]) -> list[Message]:
    """Return `messages` as the model receives them before any compaction."""
    return [
        excerpt(item, item.shown) if type(item) is ToolResult and item.shown is not None else item
        for item in messages
        if not (type(item) is Reply and _is_blank(item))
    ]


def _group_notes(notes: Iterable[e.Note]) -> dict[str, list[e.Note]]:
    notes_by_name: dict[str, list[e.Note]] = {}
    for note in notes:
        notes_by_name.setdefault(note.name, []).append(note)
    return notes_by_name


def _list_user_prompts(messages: Iterable[Message]) -> list[Prompt]:
    return [item for item in messages if type(item) is Prompt and item.source == "user"]


def _is_blank(reply: Reply) -> bool:
    for part in reply.parts:
        if type(part) is Text:
            if part.text.strip() and not part.is_commentary:
                return False
        elif type(part) is not Thinking:
            return False
    return True


_REDUCERS: dict[type, Callable[[State, Any], None]] = {
    Prompt: State._apply_prompt,
    Reply: State._apply_reply,
    ToolResult: State._apply_result,
    Pending: State._apply_pending,
    e.Started: State._apply_started,
    e.Setup: State._apply_setup,
    e.Ended: State._apply_ended,
    e.Intent: State._apply_intent,
    e.Write: State._apply_write,
    e.Resolved: State._apply_resolved,
    e.Decision: State._apply_decision,
    e.RememberedApproval: State._apply_remembered,
    e.Revoked: State._apply_revoked,
    e.Reservation: State._apply_reservation,
    e.Charge: State._apply_charge,
    e.Tainted: State._apply_tainted,
    e.Cleared: State._apply_cleared,
    e.Private: lambda state, entry: state._add_private_source(entry.source),
    e.Received: lambda state, received: None,
    e.Queued: lambda state, entry: state.queued.append(entry),
    e.Imported: State._apply_imported,
    e.Rewound: State._apply_rewound,
    e.Compacted: State._apply_compacted,
    e.Note: State._apply_note,
}


class ReadOnlyState:
    """A view of `state` for tools and extensions. It returns copies of lists and sets."""

    __slots__ = ("_state",)

    def __init__(self, state: State) -> None:
        self._state = state

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_", "apply", "index", "merge")):
            raise AttributeError(f"ctx.state is read-only, and has no attribute {name!r}.")
        value = getattr(self._state, name)
        if type(value) is dict:
            return MappingProxyType(value)
        return value.copy() if type(value) in (list, set) else value
