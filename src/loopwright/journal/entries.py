"""The entry types of a journal, apart from messages, and their JSON encoding.

A program has its own session below the agent's, whose prompt is the source. Each reply has the
calls that the program awaited together, and its `at` is the program's clock. If the program
finishes, the last reply has its output. If it fails, its open calls get a result with the reason
`program_failed`. Its pending calls and writes are copied to the agent's session with
`from_program`.

A result's `status` is `ok`, `error`, `denied`, `not_run`, `repeated` or `unknown`. A result with
the reason `kept` is provisional: its call stays open until a reply restores it or a second result
closes it. A result without `is_public` is private data, unless its `reason` shows that the runtime
wrote it. After a rejected edit, a `Pending` is stored again with the same `id`.

The texts in `error` and `exception_text` have their secrets masked, and are truncated to 2,000
characters. If an extension screens content, `exception_text` and the errors of a tool's retried
tries are not stored.
"""

import os
import time
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import field

from loopwright.errors import StoreError
from loopwright.messages import Call, Media, Message, Record, Usage
from loopwright.messages import Pending as Pending

FORMAT = 2

EndStatus = Literal["done", "paused", "halted", "failed"]


class Started(Record, frozen=True, tag="started"):
    """A run started or resumed.

    Attributes:
        agent: The name of the agent.
        resumed: False for a new run, from which budgets are counted.
        key: The `key` of a new run.
        at: Unix time, as in every entry.
        limits: The limits that were passed to this run and override its agent's.
        deps: Whether `deps` was passed.
        prompt_digest: Identifies the prompt to which `key` is bound.
        keep_pending: Whether the prompt leaves pending calls open.
        is_program: Whether the session holds a program's calls. `agent` is then the tool's name.
    """

    agent: str
    resumed: bool = False
    key: str = ""
    at: float = 0.0
    limits: dict[str, Any] = field(default_factory=dict)
    deps: bool = False
    prompt_digest: str = ""
    keep_pending: bool = False
    is_program: bool = False


class Setup(Record, frozen=True, tag="setup"):
    """The `agent`, `instructions` and `tools` of later requests. Stored only when they change.

    `digest` is a hash of the tools' descriptions and schemas, and `provider_digest` is one of the
    models' `provider_tools`, if they have any. `secret_stages` are the guardrail stages that have
    `redact_secrets`, which a process without the agent applies to decisions.
    """

    agent: str
    instructions: str
    tools: tuple[str, ...]
    digest: str
    provider_digest: str = ""
    secret_stages: tuple[str, ...] = ()


class Ended(Record, frozen=True, tag="ended"):
    """The run released the session at time `at` with `status`, `seconds` after `Started`.

    `reason` is the reason of a halt, or the class name of an exception. `message` is the text of a
    loopwright error, and `details` are its other attributes. If the prompt was rejected, the
    session returns to `session_status`. `exception_text` is the text of any other exception, with
    secrets masked. A crash stores no such entry.
    """

    status: EndStatus
    reason: str = ""
    message: str = ""
    seconds: float = 0.0
    at: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)
    session_status: str = ""
    exception_text: str = ""

    @property
    def is_requested_cancellation(self) -> bool:
        """Whether `store.cancel` ended the run. A cancelled asyncio task stores no message."""
        return self.reason == "cancelled" and bool(self.message)


class Intent(Record, frozen=True, tag="intent"):
    """A write starts at time `at`: the call whose id is `call` runs `tool`.

    Unless the tool is `idempotent`, the write is pending under `id` until its result is stored.
    `arguments` are set if they differ from the model's, and `defaults` are the values of omitted
    parameters. `key` is its idempotency key, which format 1 derived from `call`.
    """

    id: str
    call: str
    tool: str
    arguments: dict[str, Any] | None = None
    idempotent: bool = False
    at: float = 0.0
    defaults: dict[str, Any] | None = None
    key: str = ""


class Write(Record, frozen=True, tag="write"):
    """The `status` of a write to `tool` with `arguments`, by a sub-agent or a fork's original.

    `withheld` means that it succeeded, but the model received a failure. `id` is that of its first
    `Intent`. If it is `idempotent`, it is safe to repeat with the idempotency `key`. `call` is the
    id of the call in this session that runs the sub-agent. `defaults` are as in `Intent`, and
    `requested_arguments` are the model's, if an extension changed them. `from_program` means that
    `call` runs a program. Writes in an imported history or a rewound turn also have this entry.
    """

    id: str
    status: Literal["started", "succeeded", "failed", "unknown", "withheld"]
    tool: str
    arguments: dict[str, Any]
    key: str
    idempotent: bool = False
    call: str = ""
    defaults: dict[str, Any] | None = None
    requested_arguments: dict[str, Any] | None = None
    from_program: bool = False

    def build_call(self) -> Call:
        """Return the call by which a model would repeat this write."""
        return Call(self.id, self.tool, self.requested_arguments or self.arguments)


class Resolved(Record, frozen=True, tag="resolved"):
    """The person `by` resolved, at time `at`, the unknown outcome of the write with id `write`."""

    write: str
    by: str
    at: float = 0.0


class Decision(Record, frozen=True, tag="decision"):
    """A decision by `by`, at time `at`, on the call that is pending under `id`.

    If it is `approved`, the tool runs with any edited `arguments`. Otherwise it is a denial with a
    `reason`, or it supplies the text `result` and the files `media`, as a failure if `is_error`.
    With `remember`, an approval becomes a `RememberedApproval` once the call passes its checks.
    `covered_by` is the id of the remembered approval from which the runtime derived this one.
    `is_text` means that `result` was supplied as a string, and not as data.
    `is_rewritten` means that a guard changed the content, or withheld it for `block_reason`.
    `original_size` is then the earlier `content_size`. A hash could reveal a short secret.
    `is_guarded` means that a run's guards changed it, or another decision of the same request.
    """

    id: str
    approved: bool
    by: str
    reason: str = ""
    arguments: dict[str, Any] | None = None
    result: str | None = None
    at: float = 0.0
    media: tuple[Media, ...] = ()
    is_error: bool = False
    remember: bool = False
    covered_by: str = ""
    is_text: bool = False
    is_rewritten: bool = False
    block_reason: str = ""
    original_size: int = 0
    is_guarded: bool = False

    @property
    def content_size(self) -> int:
        """The total length of `reason`, `result` and the data of `media`."""
        return len(self.reason) + len(self.result or "") + sum(len(m.data) for m in self.media)

    @property
    def action(self) -> Literal["approve", "deny", "supply"]:
        """What the runtime must do with the call."""
        return "approve" if self.approved else "deny" if self.result is None else "supply"

    def is_repeat_of(self, other: Decision | None) -> bool:
        """Return whether `other` is the same decision, whatever its timestamp."""
        if other and other.is_rewritten:  # Its original content was not stored.
            names = "id", "by", "action", "is_error", "is_text", "remember"
            return (
                all(getattr(self, name) == getattr(other, name) for name in names)
                and self.content_size == other.original_size
                and _matches_masked_value(self.arguments, other.arguments)
            )
        return other is not None and msgspec.structs.replace(other, at=self.at) == self


def _matches_masked_value(value: Any, masked_value: Any) -> bool:
    """Return whether the JSON `value` equals `masked_value`, except for its redacted strings."""
    if isinstance(value, dict) and isinstance(masked_value, dict):
        value, masked_value = list(value.items()), list(masked_value.items())
    if isinstance(value, list | tuple) and isinstance(masked_value, list | tuple):
        matches = map(_matches_masked_value, value, masked_value, strict=True)
        return len(value) == len(masked_value) and all(matches)
    return value == masked_value or (isinstance(masked_value, str) and "[redacted " in masked_value)


class RememberedApproval(Record, frozen=True, tag="remembered"):
    """A standing approval of the calls of `tool` by the agent named `agent`.

    Only a top-level session stores this entry and `Revoked`.

    Attributes:
        id: The id to revoke. It depends on `tool`, `scope` and the path from the root to `agent`.
        scope: The value of the tool's `remember_by` function, or empty for every call.
        by: Who approved.
        decision: The id of the pending call whose approval this extends.
        at: Unix time.
        schema_digest: A hash of the tool's parameters and defaults. Others are not covered.
    """

    id: str
    agent: str
    tool: str
    scope: str
    by: str
    decision: str
    at: float = 0.0
    schema_digest: str = ""


class Revoked(Record, frozen=True, tag="revoked"):
    """The person named in `by` revoked the remembered approval `id` at time `at`."""

    id: str
    by: str
    at: float = 0.0


class Reservation(Record, frozen=True, tag="hold"):
    """The maximum cost in `usd` of an attempt on `model`, reserved under `id` at time `at`.

    `pool` and `other_pools` name the pools that it counts against. `child` marks a sub-agent's.
    `usage` is the number of tokens reserved under a token limit.
    """

    id: str
    model: str
    usd: float
    pool: str = ""
    child: bool = False
    at: float = 0.0
    other_pools: tuple[str, ...] = ()
    usage: Usage = Usage()


class Charge(Record, frozen=True, tag="charge"):
    """The `usage` and `cost` of an attempt on `model` at time `at`, even with no stored reply.

    Attributes:
        reservation: The id of the reservation that it replaces.
        estimated: Whether the provider reported no usage.
        purpose: The purpose of an auxiliary call, or empty for a step.
        pool: With `other_pools`, the pools that it counts against.
        child: Whether it is a copy of a sub-agent's charge.
        reply_text: The reply to an auxiliary call, for replay.
        error: Why the attempt failed, with secrets masked. Empty if it returned a reply.
        ms: The duration of a failed attempt or an auxiliary call. A step's reply has its own.
        is_secondary: Whether it is for another model that the provider ran in the same attempt.
    """

    model: str
    usage: Usage
    cost: float | None = None
    reservation: str = field(default="", name="hold")
    estimated: bool = False
    purpose: str = ""
    pool: str = ""
    child: bool = False
    reply_text: str = field(default="", name="said")
    at: float = 0.0
    other_pools: tuple[str, ...] = ()
    error: str = ""
    ms: int | None = None
    is_secondary: bool = False


class Tainted(Record, frozen=True, tag="tainted"):
    """Untrusted text from `source` entered the session at time `at`."""

    source: str
    at: float = 0.0


class Cleared(Record, frozen=True, tag="cleared"):
    """The person named in `by` cleared the session's taint at time `at`, for `reason`."""

    by: str
    reason: str = ""
    at: float = 0.0


class Private(Record, frozen=True, tag="private"):
    """Private data from `source` entered the session at time `at`, and no message shows that."""

    source: str
    at: float = 0.0


class Received(Record, frozen=True, tag="received"):
    """The run removed the inbox message `message_id`, which `by` had sent."""

    message_id: int = field(name="mail")
    by: str


class Queued(Record, frozen=True, tag="queued"):
    """A `text` from `source` that is stored again, with `unknown_writes`, as the next prompt."""

    text: str
    source: str
    unknown_writes: tuple[Call, ...] = ()


class Imported(Record, frozen=True, tag="imported"):
    """The `messages` that precede the session's first prompt. None of their calls is open."""

    messages: tuple[Message, ...]


class Rewound(Record, frozen=True, tag="rewound"):
    """The person named in `by` removed the messages from `index` of the history on."""

    index: int
    by: str
    at: float = 0.0


class Compacted(Record, frozen=True, tag="compacted"):
    """A reduction of the model's view. Indexes refer to the view before this entry.

    Attributes:
        drop: The indexes of the messages to remove.
        summary: The text that replaces the first removed message.
        shown: For the results at these indexes, the number of characters that remain visible.
        refused: The indexes of the messages whose media the provider rejected.
        at: Unix time.
        refused_origins: The origins of the replies whose signatures the provider rejected.
        changes_prefix: Whether thinking that is bound to its prefix must be omitted from the view.
    """

    drop: tuple[int, ...] = ()
    summary: str = ""
    shown: dict[int, int] = field(default_factory=dict)
    refused: tuple[int, ...] = ()
    at: float = 0.0
    refused_origins: tuple[str, ...] = ()
    changes_prefix: bool = False


class Note(Record, frozen=True, tag="note"):
    """An extension's `data` at time `at`. Summaries include the latest `pin` of each `name`."""

    name: str
    data: Any = None
    pin: str = ""
    at: float = 0.0


_RunEntry = Started | Setup | Ended | Reservation | Charge
_CallEntry = Intent | Write | Resolved | Pending | Decision | RememberedApproval | Revoked
_TrustEntry = Tainted | Cleared | Private
_ContextEntry = Received | Queued | Imported | Rewound | Compacted | Note
Entry = Message | _RunEntry | _CallEntry | _TrustEntry | _ContextEntry

encode = msgspec.json.Encoder().encode
_decode_entry = msgspec.json.Decoder(Entry).decode


def decode_entries(rows: Iterable[bytes]) -> list[Entry]:
    """Return the entries that are encoded in `rows`."""
    try:
        return [_decode_entry(row) for row in rows]  # Unlike `map`, this lets other threads run.
    except (msgspec.DecodeError, RecursionError) as error:
        raise StoreError(f"A journal entry is corrupt or from a newer release: {error}") from error


def now() -> float:
    """Return Unix time, truncated to milliseconds."""
    return int(time.time() * 1000) / 1000


def compute_elapsed_ms(start_time: float) -> int:
    """Return the milliseconds since the Unix time `start_time`."""
    return int((now() - start_time) * 1000)


def generate_id(prefix: str) -> str:
    """Return a random id that starts with `prefix`."""
    return f"{prefix}_{os.urandom(10).hex()}"
