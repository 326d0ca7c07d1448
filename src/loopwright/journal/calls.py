"""The state machine of a tool call, and the detection of repeated calls.

    requested ──> pending ──> (decision) ──> started ──> succeeded | failed | unknown
        └───────────────────────────────────────^

A write that is not idempotent is also pending from its start until its result. So after a crash,
the journal alone shows that it needs a decision.
"""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from loopwright.journal.entries import Decision, Intent, Write, generate_id
from loopwright.messages import Call, Pending, ToolResult

_MAX_COUNTS_AFTER_WRITE = 64

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def ensure_unique_id(call: Call, *, is_used: bool) -> Call:
    """Return `call`, with a generated id if its own `is_used`, is blank or is not printable."""
    if call.id.strip() and call.id.isprintable() and not is_used:
        return call
    return replace(call, id=generate_id("call"))


class CallRecord(msgspec.Struct, eq=False):
    """The journaled `pending`, `decision` and `intent` of an open `call`, as the model wrote it."""

    call: Call
    pending: Pending | None = None  # Its current or most recently decided request for a decision.
    agent: str = ""  # The name of the agent that made that request.
    decision: Decision | None = None  # The decision on `pending`.
    approval_count: int = 0  # The number of its requests that were approved.
    is_decision_used: bool = False  # Whether the tool has started under `decision`.
    acknowledged_writes: frozenset[str] = frozenset()  # Ids of unknown writes that it may repeat.
    intent: Intent | None = None  # Its latest start, if it is a write.
    write_id: str = ""  # The id of its first intent with the current idempotency key.
    reply_index: int = 0  # The index in the history after its reply, if it is kept.
    kept_write_ids: frozenset[str] = frozenset()  # The writes that are unknown while it is kept.
    has_new_decision: bool = False  # Whether it got a decision since it was kept.
    runs_program: bool = False  # Whether `child_writes` are a program's, and its only effects.
    last_answer: tuple[Pending, Decision] | None = None  # To a question that its tool asked.
    first_id: str = ""  # It identifies the call's key and sub-agents after a restore.
    child_pending: dict[str, Pending] = {}  # Its sub-agents' undecided calls, by id.
    child_decisions: dict[str, Decision] = {}  # The decisions to pass to them, by id.
    child_writes: dict[str, Write] = {}  # Their writes by id, except those that failed.
    _started_edit: Call | None = None

    def __post_init__(self) -> None:
        self.first_id = self.first_id or self.call.id

    @property
    def status(self) -> Literal["requested", "pending", "started"]:
        if self.pending and not self.decision:
            return "pending"
        return "started" if self.intent else "requested"

    @property
    def has_started_writing(self) -> bool:
        """Whether the call or one of its sub-agents has started a write."""
        return bool(self.intent or self.child_writes)

    @property
    def has_answer(self) -> bool:
        """Whether `decision` answers a question of its tool, and so continues the call."""
        return bool(self.decision and self.pending and self.pending.continuation)

    @property
    def is_denied(self) -> bool:
        return self.decision is not None and self.decision.action == "deny" and not self.has_answer

    @property
    def has_supplied_result(self) -> bool:
        is_supplied = self.decision is not None and self.decision.action == "supply"
        return is_supplied and not self.has_answer

    @property
    def started_arguments(self) -> dict[str, Any]:
        """The arguments of its latest start, or else the model's."""
        if self.intent and self.intent.arguments is not None:
            return self.intent.arguments
        return self.call.arguments or {}

    @property
    def requested_arguments(self) -> dict[str, Any] | None:
        """The model's arguments, unless a person has replaced them."""
        return None if self.edited_call else self.call.arguments

    @property
    def recorded_defaults(self) -> dict[str, Any] | None:
        """The default values that were last shown to a person, or else those of its start."""
        entry = self.pending or self.intent
        return entry.defaults if entry else None

    @property
    def edited_call(self) -> Call | None:
        """The call with the arguments that a person wrote, now or for an earlier start."""
        if self.pending and self.decision and self.decision.arguments is not None:
            return replace(self.call, name=self.pending.tool, arguments=self.decision.arguments)
        return self._started_edit

    def list_pending(self) -> list[Pending]:
        """Return its undecided requests and those of its sub-agents."""
        own_pending = [self.pending] if self.pending and not self.decision else []
        return [*own_pending, *self.child_pending.values()]

    def list_unknown_child_writes(self, *, has_failed: bool) -> tuple[Call, ...]:
        """Return its inner calls that must not be repeated without a decision.

        If its program `has_failed`, that includes those that succeeded.
        """
        writes = self.child_writes.values()
        succeeded_keys = {write.key for write in writes if write.status == "succeeded"}
        if self.runs_program and has_failed:
            succeeded_keys.clear()
        return tuple(write.build_call() for write in writes if write.key not in succeeded_keys)

    def add_pending(self, pending: Pending, agent: str) -> None:
        if pending.is_nested:
            self.child_pending[pending.id] = pending
            self.child_decisions.pop(pending.id, None)
        else:
            if pending.needs_result:  # The application runs the call, so this is its start.
                self._started_edit = self.edited_call
            elif pending.preview and self.pending and pending.id != self.pending.id:
                self._started_edit = self.edited_call  # The new preview shows the edited call.
            self.pending, self.agent, self.decision = pending, agent, None

    def rename_call(self, call: Call) -> None:
        """Continue as `call`, which restores this one."""
        self.call = call
        self.pending = self.pending and replace(self.pending, call=call.id)
        self._started_edit = self._started_edit and replace(self._started_edit, id=call.id)
        for id, pending in self.child_pending.items():
            self.child_pending[id] = replace(pending, call=call.id)

    def add_decision(self, decision: Decision) -> None:
        self.has_new_decision = True
        if self.child_pending.pop(decision.id, None):
            self.child_decisions[decision.id] = decision
        elif self.pending:
            self.decision, self.is_decision_used = decision, False
            if self.pending.continuation:
                self.last_answer = self.pending, decision
            if decision.approved:
                self.approval_count += 1
                self.acknowledged_writes |= frozenset(self.pending.unknown_writes)

    def add_intent(self, intent: Intent) -> None:
        if self.intent is None or self.intent.key != intent.key:
            self.write_id = intent.id
        self._started_edit = self.edited_call
        self.intent, self.is_decision_used = intent, True

    def describe_write(self, result: ToolResult | None, key: str) -> Write:
        """Return the call as a write that has the idempotency `key` and ended with `result`."""
        status: Literal["started", "succeeded", "failed", "unknown", "withheld"]
        if result is None:
            status = "started"
        elif result.status == "unknown":
            status = "unknown"
        elif result.reason in ("withheld", "unreadable_result"):
            status = "withheld"
        else:
            status = "failed" if result.failed else "succeeded"
        intent, arguments = self.intent, self.started_arguments
        if intent is None:
            return Write(key, status, result.tool if result else self.call.name, arguments, key)
        # A new call starts a new sub-agent, which would repeat the writes of this one.
        # A format 1 intent, which has no `defaults`, does not show whether there were any.
        idempotent = intent.idempotent and not self.child_writes and intent.defaults is not None
        write = Write(self.write_id, status, intent.tool, arguments, key, idempotent)
        requested_arguments = None if intent.arguments is None else self.requested_arguments
        return replace(
            write, defaults=intent.defaults or None, requested_arguments=requested_arguments
        )


class RepeatCounter:
    """Counts how often each call has returned an identical result."""

    def __init__(self) -> None:
        self._counts: dict[bytes, tuple[str, int]] = {}
        self.max_refused_count = 0  # The highest count of a call that was refused as a repeat.

    def get_count(self, call: Call) -> int:
        return self._counts.get(_encode_sorted((call.name, call.arguments, call.raw)), ("", 0))[1]

    def add_result(self, call: Call, result: ToolResult, *, is_write: bool) -> None:
        key = _encode_sorted((call.name, call.arguments, call.raw))
        text, count = self._counts.get(key, ("", 0))
        if result.status == "repeated":
            self._counts[key] = (text, count + 1)
            self.max_refused_count = max(self.max_refused_count, count + 1)
            return
        if is_write and not count:
            # A new write may change any result, as an edit changes the result of a test.
            self._counts = dict.fromkeys(list(self._counts)[-_MAX_COUNTS_AFTER_WRITE:], ("", 1))
        is_identical = text == result.text and not result.media
        self._counts[key] = (result.text, count + 1 if is_identical else 1)
