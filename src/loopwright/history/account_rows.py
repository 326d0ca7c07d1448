"""The rows of one journal's account: what happened, how long it took, and what it cost."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from loopwright.history.account_summary import JournalSummary, Totals, sum_charges
from loopwright.history.model_input import is_step_attempt
from loopwright.history.transcript import CallTranscript, StepTranscript, build_transcript
from loopwright.journal import entries as e
from loopwright.journal.calls import CallRecord
from loopwright.messages import Call, Message, Prompt, Reply, ToolAttempt, ToolResult
from loopwright.store import SessionInfo

_INTERNAL_TYPES = e.Reservation, e.Queued, e.Write, e.Private, e.Received, e.Charge


class Offset(Struct, frozen=True, gc=False):
    """The numbers of entries, top-level rows, steps and messages before an index in a journal.

    `attempt_count` is the number of attempts that the next step already has.
    """

    entry_count: int = 0
    row_count: int = 0
    step_count: int = 0
    message_count: int = 0
    attempt_count: int = 0


class Program(Struct, tag="program"):
    """The program in the session `id`: its `status`, `source` and `call_count`."""

    id: str
    status: str
    source: str
    call_count: int


class Row(Struct, gc=False):  # Rows form no cycle. Tracking them lengthens each collection.
    """An `item` of an account, and its `children`. A `Charge` is one attempt of a model request.

    Attributes:
        step: Numbered as in `fork`. A prompt, and an attempt without a reply, have the next one.
        attempt: The number of an attempt among those with the same `step`, from 1.
        index: The index of `item` in its journal, if it is an entry.
        status: How an attempt, a call or a session ended, or its current state.
        author: Who sent a prompt, if that is recorded.
        totals: The spend of an attempt, of a step's attempts, of a call's sub-agents, or of a
            session. None if the row has none of its own.
        at: When it started, as Unix time.
        ms: Its active duration, or None if that is unknown.
        is_removed: Whether a rewind removed it.
        is_imported: Whether it is from `history=`.
        is_inherited: Whether it precedes a fork, so that its spend is the original session's.
    """

    item: e.Entry | Call | ToolAttempt | SessionInfo | Program
    step: int = 0
    children: list[Row] = []
    attempt: int = 0
    index: int | None = None
    status: str = ""
    author: str = ""
    totals: Totals | None = None
    at: float = 0.0
    ms: int | None = None
    is_removed: bool = False
    is_imported: bool = False
    is_inherited: bool = False

    def iter_rows(self) -> Iterator[Row]:
        """Yield this row and its descendants."""
        yield self
        for child in self.children:
            yield from child.iter_rows()


def sum_rows(rows: Iterable[Row]) -> Totals | None:
    """Return the sum of the `totals` of `rows`, or None if none has any."""
    totals = [row.totals for row in rows if row.totals]
    return sum(totals, Totals()) if totals else None


def count_steps(rows: Iterable[Row]) -> int:
    return sum(type(row.item) is Reply for row in rows)


class RowBuilder:
    """Builds the rows of `entries`, which are whole runs from `start` of the journal of `summary`.

    A call without a result needs the session's `status` and `open_calls`.
    """

    def __init__(
        self,
        entries: Sequence[e.Entry],
        start: Offset,
        summary: JournalSummary,
        status: str = "",
        open_calls: Mapping[str, CallRecord] | None = None,
    ) -> None:
        self._entries, self._start, self._summary = entries, start, summary
        self._status, self._open_calls = status, open_calls or {}
        self._indexes = {id(entry): index for index, entry in enumerate(entries, start.entry_count)}
        self._attempt_counts = Counter({start.step_count + 1: start.attempt_count})
        self._removed_ids: set[int] = set()
        self._message_count = start.message_count
        for index, entry in enumerate(entries, start.entry_count):
            match entry:
                case Prompt() | Reply():  # The history has a reply's results directly after it.
                    self._count_message(entry, index)
                    self._message_count += len(entry.calls) if type(entry) is Reply else 0
                case e.Imported():
                    for message in entry.messages:
                        self._count_message(message, index)
                case e.Rewound():
                    self._message_count = entry.index

    def _count_message(self, message: Message, entry_index: int) -> None:
        if self._summary.is_removed(entry_index, self._message_count):
            self._removed_ids.add(id(message))
        self._message_count += 1

    def compute_end(self) -> Offset:
        """Return the offset after the entries. Call either this or `build_rows`, once."""
        start, rows = self._start, list(self.build_rows())
        step_count = start.step_count + count_steps(rows)
        return Offset(
            start.entry_count + len(self._entries),
            start.row_count + len(rows),
            step_count,
            self._message_count,
            self._attempt_counts[step_count + 1],
        )

    def build_rows(self) -> Iterator[Row]:
        """Yield the top-level rows. Every charge but a sub-agent's is in exactly one of them."""
        runs = build_transcript(self._entries, self._start.step_count)[::-1]
        while runs:
            run = runs.pop()  # Frees each run once it has rows.
            step, attempts = run.previous_step_count, list[Row]()
            request: Row | None = None  # The latest attempt, of a step or an auxiliary call.
            for item in run.items:
                if isinstance(item, StepTranscript):
                    step = item.number
                    yield self._build_step(item, attempts)
                    attempts = []
                elif isinstance(item, e.Charge) and not item.child:
                    if item.is_secondary and request and request.totals:
                        request.children.append(self._build_attempt(item, request.step))
                        request.totals += sum_charges([item])
                    elif item.purpose:
                        yield (request := self._build_attempt(item, step))
                    else:
                        attempts.append(request := self._build_attempt(item, step + 1))
                elif _is_reportable(item):
                    if isinstance(item, e.Started | e.Ended | Prompt):  # No reply was stored.
                        yield from attempts
                        attempts = []
                    yield self._build_row(item, step + isinstance(item, Prompt))
            yield from attempts

    def _build_row(self, entry: e.Entry, step: int = 0) -> Row:
        row = Row(entry, step, index=self._indexes.get(id(entry)))
        if isinstance(entry, e.Imported):
            row.children = self._build_imported_rows(entry)
        elif isinstance(entry, Prompt | Reply):
            row.is_removed = id(entry) in self._removed_ids
            row.is_inherited = row.index is not None and row.index < self._summary.fork_index
        if isinstance(entry, Prompt):
            index = (row.index or 0) - self._start.entry_count
            previous = self._entries[index - 1] if index > 0 else None
            row.author = previous.by if isinstance(previous, e.Received) else entry.author
        return row

    def _build_imported_rows(self, imported: e.Imported) -> list[Row]:
        results = {item.call: item for item in imported.messages if isinstance(item, ToolResult)}
        rows = [self._build_row(item) for item in imported.messages if type(item) is not ToolResult]
        for row in rows:
            row.is_imported = True
            for call in row.item.calls if isinstance(row.item, Reply) else ():
                result = results[call.id]
                row.children.append(Row(call, children=[Row(result)], status=result.status))
        return rows

    def _build_attempt(self, charge: e.Charge, step: int) -> Row:
        row = self._build_row(charge, step)
        if is_step_attempt(charge):
            self._attempt_counts[step] += 1
            row.attempt = self._attempt_counts[step]
        has_reply = charge.purpose or charge.is_secondary  # `_build_step` marks a step's.
        row.status = "failed" if charge.error else "ok" if has_reply else "no_reply"
        row.totals, row.at, row.ms = sum_charges([charge]), charge.at, charge.ms
        return row

    def _build_step(self, step: StepTranscript, attempts: list[Row]) -> Row:
        reply, row = step.reply, self._build_row(step.reply, step.number)
        row.totals, row.at = sum_rows(attempts), reply.at
        row.ms = None if reply.restores_calls else reply.ms
        if attempts and attempts[-1].status == "no_reply":
            attempts[-1].status, attempts[-1].ms = "ok", reply.ms
        if attempts and 0 < attempts[0].at < reply.at:
            row.at, row.ms = attempts[0].at, round((reply.at - attempts[0].at) * 1000) + reply.ms
        is_plain = len(attempts) == 1 and attempts[0].status == "ok" and not attempts[0].children
        row.children = [
            *([] if is_plain else attempts),
            *(self._build_call(call, step) for call in step.calls),
            *(self._build_row(entry) for entry in step.entries if _is_reportable(entry)),
        ]
        return row

    def _build_call(self, call: CallTranscript, step: StepTranscript) -> Row:
        row = Row(call.call, step.number, status=self._get_call_status(call))
        for entry in call.entries:
            for attempt in entry.failed_attempts if isinstance(entry, ToolResult) else ():
                row.children.append(Row(attempt, status="failed", at=attempt.at, ms=attempt.ms))
            row.children.append(self._build_row(entry))
        row.at = step.reply.at + step.reply.ms / 1000
        if (result := call.result) and (result.ms or result.status in ("ok", "error")):
            row.at, row.ms = result.at, result.ms
        elif row.status == "running":
            clock = self._summary.clock
            row.at = max(row.at, clock.last_start_time)
            row.ms = clock.total_ms - clock.get_offset_ms(row.at)
        return row

    def _get_call_status(self, call: CallTranscript) -> str:
        if result := call.result:
            if result.status == "not_run" and result.reason == "cancelled":
                return "stopped"
            return "kept" if result.reason == "kept" else result.status
        if self._status == "stopped":
            return "stopped"
        record = self._open_calls.get(call.call.id)
        reasons = {pending.reason for pending in record.list_pending()} if record else set()
        if self._status == "running":  # A running write is journaled as interrupted.
            return "waiting" if reasons - {"interrupted"} else "running"
        if "interrupted" in reasons:
            return "interrupted"
        return "waiting" if reasons or self._status == "paused" else "stopped"


def _is_reportable(entry: e.Entry) -> bool:
    """Return False if `entry` is internal, or is included in another row or the final state."""
    if isinstance(entry, e.Started):
        return entry.resumed
    if isinstance(entry, e.Ended):
        return entry.reason != "rewound"  # It follows each `Rewound`.
    return not isinstance(entry, _INTERNAL_TYPES)
