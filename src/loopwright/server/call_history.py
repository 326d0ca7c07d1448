"""What a journal holds about one pending call: its cause, its decision and its result."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from loopwright.journal import State
from loopwright.journal.entries import Decision, Entry, Intent, Received, Started
from loopwright.journal.session_log import EarlierEntries, format_tool_id
from loopwright.messages import Call, Pending, Prompt, Reply, Status, ToolResult
from loopwright.server.auth import Identity
from loopwright.server.presenter import redact_exception_text
from loopwright.store import Store
from loopwright.threads import in_thread

type CallStatus = Literal["pending", "decided", "replaced", "ended"]

_MAX_EXCERPT_CHARS = 2000
_MAX_UNTRUSTED_RESULTS = 5
_MIN_EARLIER_ENTRIES = 200


class UserMessage(Struct, frozen=True):
    """A user's `text` with `file_count` files, at time `at`.

    `kind` is `answer` for the answer to a question. `sender` is empty if it is not recorded.
    """

    kind: Literal["prompt", "message", "answer"]
    sender: str
    text: str
    file_count: int
    at: float


class CallSummary(Struct, frozen=True):
    """A call of `tool` with `arguments`, and the `status` and `text` of any result.

    `clipped` is the number of characters truncated from `text`.
    """

    tool: str
    arguments: dict[str, Any]
    status: Status
    text: str = ""
    clipped: int = 0


class DecisionSummary(Struct, frozen=True):
    """The `action` that `by` took at time `at`, with any `reason` or edited `arguments`.

    `is_covered` means that it follows from a remembered approval.
    """

    action: Literal["approve", "deny", "supply"]
    by: str
    at: float
    reason: str
    arguments: dict[str, Any] | None
    is_covered: bool


class CallHistory(Struct, frozen=True):
    """The events around a call that is or was pending.

    Attributes:
        status: `decided` until it has a result, or is `replaced` by a request with a new id.
        messages: The prompt of the run that made the call, and every later message from a user.
        untrusted_results: The latest results of the tools that tainted the session.
        unknown_writes: The earlier writes that it may repeat.
        decision: Its decision, unless that was an edit that was rejected.
        decision_count: The number of its decisions, including rejected edits.
        result: Its result. That of a sub-agent's or program's call needs access to that session.
    """

    status: CallStatus
    messages: list[UserMessage]
    untrusted_results: list[CallSummary]
    unknown_writes: list[CallSummary]
    decision: DecisionSummary | None
    decision_count: int
    result: CallSummary | None


class CallTracker:
    """Follows the call that is pending under `id` through the entries around `state`."""

    def __init__(self, state: State, id: str) -> None:
        self.id, self.state = id, state
        self.pending: Pending | None = None
        self.decision: Decision | None = None
        self.result: ToolResult | None = None
        self.decision_count = 0
        self.child_prefix = ""  # The id prefix of the sessions that the call has started.
        self.messages: list[UserMessage] = []
        self.calls = {record.call.id: record.call for record in state.open_calls}
        self.earlier_results: list[ToolResult] = []
        # Indexes into `messages`, by call id. None if the prompt precedes the tracked entries.
        self.prompt_indexes: dict[str, int | None] = {}
        self._prompt_index: int | None = None
        self._awaits_prompt = False
        self._first_call_ids: dict[str, str] = {}
        self._call_id = ""  # It changes when a kept call is restored.
        self._previous_entry: Entry | None = None

    def apply_entry(self, entry: Entry) -> None:
        self.state.apply(entry)
        self.track_entry(entry)

    def track_entry(self, entry: Entry) -> None:
        """Follow `entry`, which `state` already includes."""
        match entry:
            case Started():
                self._awaits_prompt = not entry.resumed
            case Prompt(source="user"):
                self._add_prompt(entry)
            case Reply():
                for call in entry.calls:
                    index = (
                        self.prompt_indexes.get(call.restores)
                        if call.restores
                        else self._prompt_index
                    )
                    self.calls[call.id], self.prompt_indexes[call.id] = call, index
                    self._first_call_ids[call.id] = self._first_call_ids.get(call.restores, call.id)
                    if self.pending and call.restores == self._call_id:
                        self._call_id = call.id
            case Pending() | Intent() if entry.id == self.id:
                # An idempotent write is never pending.
                if pending := entry if isinstance(entry, Pending) else self.find_pending():
                    self.pending = replace(pending, call=entry.call)
                    self._call_id, self.decision = entry.call, None
                    first_id = self._first_call_ids.get(entry.call, entry.call)
                    self.child_prefix = self.state.get_child_session(first_id)
            case Decision() if entry.id == self.id:
                self.decision, self.decision_count = entry, self.decision_count + 1
            case ToolResult() if entry.reason != "kept":
                self._add_result(entry)
        self._previous_entry = entry

    def find_pending(self) -> Pending | None:
        return next((call for call in self.state.pending if call.id == self.id), None)

    def get_status(self) -> CallStatus:
        if self.find_pending():
            return "pending"
        if self.result:
            return "ended"
        record = self.state.calls.get(self._call_id)
        # While a run is active, the intent of the approved write is pending too.
        is_replaced = record and record.status == "pending" and self.state.ended
        return "decided" if self.decision and not is_replaced else "replaced"

    def _add_prompt(self, prompt: Prompt) -> None:
        content = prompt.text, len(prompt.media), prompt.at
        if isinstance(receipt := self._previous_entry, Received):
            self.messages.append(UserMessage("message", receipt.by, *content))
        else:
            self.messages.append(UserMessage("prompt", prompt.author, *content))
        if self._awaits_prompt:
            self._prompt_index, self._awaits_prompt = len(self.messages) - 1, False

    def _add_result(self, result: ToolResult) -> None:
        if self.pending is None:
            self.earlier_results.append(result)
        elif result.call == self._call_id:
            self.result = result
            return
        if result.call in self.state.answered_call_ids:
            answer = UserMessage("answer", "", result.text, len(result.media), result.at)
            self.messages.append(answer)


def track_call(session: str, entries: Sequence[Entry], id: str) -> CallTracker:
    """Return the tracker of the call `id` after the `entries` of `session`."""
    tracker = CallTracker(State(session), id)
    for entry in entries:
        tracker.apply_entry(entry)
    return tracker


async def load_tracker(store: Store, session: str, id: str) -> CallTracker:
    """Track the call `id` of `session` in `store`, reading back only as far as its run's prompt."""
    earlier_count = 0
    while True:
        state, entries = await store.load_checkpoint(session)
        if not state.earlier_entries:
            return await in_thread(track_call, session, entries, id)
        if (start := state.entry_count - earlier_count) <= 0:
            return await in_thread(track_call, session, await store.entries(session), id)
        if tracker := await in_thread(_track_from_index, state, entries, id, start):
            return tracker
        earlier_count = earlier_count * 4 or _MIN_EARLIER_ENTRIES


def _track_from_index(
    state: State, entries: Sequence[Entry], id: str, start: int
) -> CallTracker | None:
    """Track the call `id` from index `start`, or return None if its prompt is before that.

    `state` is at a checkpoint, which `entries` follow. This blocks.
    """
    tracker, earlier_entries = CallTracker(state, id), state.earlier_entries
    assert earlier_entries is not None
    if start < state.entry_count:
        for entry in earlier_entries.read_entries(start, state.entry_count):
            tracker.track_entry(entry)
    for entry in entries:
        tracker.apply_entry(entry)
    if not tracker.pending or tracker.prompt_indexes.get(tracker.pending.call) is None:
        return None
    results = _iter_earlier_results(earlier_entries, tracker.pending.sources, start)
    for call, result in islice(results, _MAX_UNTRUSTED_RESULTS):
        tracker.calls[call.id] = call
        if result not in tracker.earlier_results:
            tracker.earlier_results.insert(0, result)
    return tracker


def _iter_earlier_results(
    entries: EarlierEntries, tools: Sequence[str], stop: int
) -> Iterator[tuple[Call, ToolResult]]:
    """Yield the calls of `tools` in `entries` before index `stop`, latest first, with results."""
    indexes = {index for tool in tools for index in entries.iter_values(format_tool_id(tool))}
    for index in sorted((index for index in indexes if index < stop), reverse=True):
        for reply in entries.read_entries(index, index + 1):
            calls = reply.calls if type(reply) is Reply else []  # A hash can collide.
            for call in reversed(calls):
                result = entries.load_result(call.id)
                if result and result.tool in tools and result.reason != "kept":
                    yield call, result


def build_call_history(
    pending: Pending, tracker: CallTracker, descendants: Sequence[CallTracker], identity: Identity
) -> CallHistory:
    """Return the history of `pending` for `identity`, from `tracker` and its `descendants`."""
    untrusted_results = [
        (result, item.calls[result.call].arguments or {})
        for item in (tracker, *descendants)
        for result in item.earlier_results
        if result.tool in pending.sources and result.call in item.calls and result.at <= pending.at
    ]
    untrusted_results.sort(key=lambda item: item[0].at)
    unknown_writes = [
        CallSummary(write.tool, write.arguments, "unknown")
        for write in tracker.state.unknown_writes.values()
        # A sub-agent's write has passed none of this session's guardrails.
        if write.id in pending.unknown_writes and (identity.decides or identity.operator)
    ]
    status, result = tracker.get_status(), None if pending.is_nested else tracker.result
    for item in descendants:
        if item.pending and not item.pending.is_nested:  # This session made the call.
            result = item.result
            if status == "decided" and item.get_status() != "pending":
                status = item.get_status()
    return CallHistory(
        status,
        tracker.messages[tracker.prompt_indexes[pending.call] :],
        [
            _summarize_result(*item, identity)
            for item in untrusted_results[-_MAX_UNTRUSTED_RESULTS:]
        ],
        unknown_writes,
        _summarize_decision(tracker.decision) if tracker.decision else None,
        tracker.decision_count,
        _summarize_result(result, {}, identity) if result else None,
    )


def _summarize_decision(decision: Decision) -> DecisionSummary:
    details = decision.reason, decision.arguments, bool(decision.covered_by)
    return DecisionSummary(decision.action, decision.by, decision.at, *details)


def _summarize_result(
    result: ToolResult, arguments: dict[str, Any], identity: Identity
) -> CallSummary:
    text = (
        result.text if identity.operator else cast(ToolResult, redact_exception_text(result)).text
    )
    excerpt = text[:_MAX_EXCERPT_CHARS]
    return CallSummary(result.tool, arguments, result.status, excerpt, len(text) - len(excerpt))
