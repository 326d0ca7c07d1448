"""Request, response and event bodies. They validate requests and generate the OpenAPI schemas."""

from collections.abc import Iterable
from datetime import date
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from loopwright.errors import ToolError
from loopwright.journal import entries
from loopwright.journal.decisions import Approvals, Remember
from loopwright.journal.names import MAX_NAME_LENGTH
from loopwright.messages import Media, Pending, ResultReason, Status, StopReason
from loopwright.store import SessionInfo, SessionStatus
from loopwright.store.schema import MAX_SESSION_ENTRIES
from loopwright.store.spend import Grouping

type Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
type Index = Annotated[int, Meta(ge=0, lt=MAX_SESSION_ENTRIES)]
type PageSize = Annotated[int, Meta(ge=1, le=1000)]
type ResponseMode = Annotated[
    Literal["wait", "stream", "background"],
    Meta(description="Respond with the result, with an event stream, or immediately with a 202."),
]
_GROUPINGS = "|".join(get_args(Grouping))

# Requests


class RequestBody(Struct, frozen=True, forbid_unknown_fields=True):
    """Unknown fields are rejected, so a client cannot supply message history or a budget."""


class EmptyRequest(RequestBody, frozen=True):
    """An empty object, or no body."""


class StartRequest(RequestBody, frozen=True):
    """A `prompt` with `files` for `session`, answered in `mode`. Only an operator sets `user`.

    `keep_pending` leaves pending calls open. It defaults to true for a caller who cannot approve.

    A new session's name has up to 256 characters. It cannot be `.` or `..`, contain a newline or
    end in `/events`. In the mode `stream`, the `Loopwright-Session` header has it, percent-encoded.

    An `Idempotency-Key` belongs to the named session, or else to the user. The same key with
    another prompt gets `key_reused`, unless the first prompt was rejected. A retry never restarts a
    cancelled run. If the run crashed and the session has had another prompt since, a retry gets
    `superseded`.
    """

    prompt: str
    session: Name | None = None
    user: Name | None = None
    files: tuple[Media, ...] = ()
    mode: ResponseMode = "wait"
    keep_pending: bool | None = None

    def __post_init__(self) -> None:
        _check_inline(self.files)


class DecisionsRequest(RequestBody, frozen=True):
    """`approve` and `deny` list pending ids, or map each to edited arguments or a denial reason.

    `results` maps a pending id to the value that its call returned, and `files` to that result's
    inline media. `errors` maps a pending id to the message with which its call failed.
    With `remember`, each approval also covers later calls in its `remember_scope`.

    After an invalid edit, the run is `paused`, and the call is pending under the same id with an
    `error`. A supplied result and its text files pass result guardrails, and an answer to a
    question also passes input guardrails. If a caller who cannot decide denies a call with a
    reason, the model receives it as an error result, so that the same checks apply.
    """

    approve: list[Name] | dict[str, dict[str, Any] | None] = []
    deny: list[Name] | dict[str, str | None] = []
    results: dict[str, Any] = {}
    errors: dict[str, str] = {}
    files: dict[str, tuple[Media, ...]] = {}
    remember: bool = False

    def __post_init__(self) -> None:
        _check_inline(file for files in self.files.values() for file in files)
        if ids := self.errors.keys() & {*self.results, *self.files}:
            raise ValueError(f"id {min(ids)!r} cannot be in errors and in results or files")

    def build_approvals(self) -> Approvals:
        """Return `approve` and `remember` as the `approve` argument of `Agent.resume`."""
        if not self.remember:
            return self.approve
        edits = self.approve if isinstance(self.approve, dict) else dict.fromkeys(self.approve)
        return {id: Remember(arguments) for id, arguments in edits.items()}

    def build_results(self) -> dict[str, Any]:
        """Return `results`, `files` and `errors` as the `results` argument of `Agent.resume`."""
        results = self.results | {id: ToolError(message) for id, message in self.errors.items()}
        for id, files in self.files.items():
            results[id] = [results[id], *files] if id in results else list(files)
        return results


def _check_inline(files: Iterable[Media]) -> None:
    # The provider would fetch a client's URL with the operator's network and bucket access.
    if any(file.url for file in files):
        raise ValueError("files must have inline data, not a url")


class ResumeRequest(DecisionsRequest, frozen=True):
    """Optional decisions, and the response `mode`."""

    mode: ResponseMode = "wait"


class RevokeRequest(RequestBody, frozen=True):
    """`id` is that of a remembered approval."""

    id: Name


class MessageRequest(RequestBody, frozen=True):
    text: str


class ForkRequest(RequestBody, frozen=True):
    """`step` is the 1-based index of a model reply in the session. The default is the last."""

    step: Index | None = None


class RewindRequest(RequestBody, frozen=True):
    """`turn_count` is the number of latest prompts to remove, with their replies.

    A rewind closes the pending calls of those turns. If the caller cannot decide one of them, the
    response is a 409 `pending`, and they must cancel the run first. The removed events stay in the
    transcript, followed by a `rewound` event and a `halted` result with the reason `rewound`.
    """

    turn_count: Annotated[int, Meta(ge=1, lt=MAX_SESSION_ENTRIES)] = 1


class MediaQuery(RequestBody, frozen=True):
    session: Annotated[str, Meta(min_length=1)]
    id: Annotated[str, Meta(pattern=r"^[0-9]{1,8}-[0-9]{1,8}$", description="A file's `id`.")]


class SessionsQuery(RequestBody, frozen=True):
    search: Name | None = None
    status: SessionStatus | None = None
    user: Name | None = None
    agent: Name | None = None
    before: Annotated[float, Meta(ge=0, description="The last `updated` received.")] | None = None
    limit: PageSize = 50


class ApprovalsQuery(RequestBody, frozen=True):
    session: Annotated[str, Meta(min_length=1)]


class EventsQuery(RequestBody, frozen=True):
    after: Annotated[Index, Meta(description="The id of the last event received.")] = 0


class TranscriptQuery(EventsQuery, frozen=True):
    limit: Annotated[Index, Meta(description="The maximum number of events.")] | None = None
    clip: Annotated[Index, Meta(description="The maximum length of a tool result.")] | None = None


class UsageQuery(RequestBody, frozen=True):
    by: Annotated[str, Meta(pattern=f"^({_GROUPINGS})(,({_GROUPINGS})){{0,4}}$")] = "day,user"
    user: Name | None = None
    since: date | None = None


# Events


class TokenCounts(Struct, frozen=True):
    """The `input` and `output` tokens. `input` includes `cache_read` and `cache_write`."""

    input: int
    output: int
    cache_read: int
    cache_write: int


class Attachment(Struct, frozen=True):
    """The file `name` of `media_type`, with `size` bytes. `/api/media` serves it under `id`.

    `id` is null if the session has only the file's URL.
    """

    name: str
    media_type: str
    size: int
    id: str | None


class PromptEvent(Struct, frozen=True, tag="prompt"):
    """The `text` and `files` sent at time `at`. `source` is `user` or a runtime component."""

    text: str
    source: str
    files: list[Attachment]
    at: float


class ToolCallBody(Struct, frozen=True):
    """The call `id` of the tool `name`. `arguments` is raw text if it is not a JSON object.

    `restores` is the id of the kept call that this call continues, or empty.
    """

    id: str
    name: str
    arguments: dict[str, Any] | str
    restores: str = ""


class StepEvent(Struct, frozen=True, tag="step"):
    """A complete reply of `model`: its `text`, `thinking`, `calls` and `stop` reason.

    The request started at time `at`, took `ms` milliseconds, and used `tokens` for `cost` USD.
    """

    text: str
    thinking: str
    calls: list[ToolCallBody]
    stop: StopReason
    model: str
    tokens: TokenCounts
    cost: float | None
    at: float
    ms: int


class ToolResultEvent(Struct, frozen=True, tag="tool_result"):
    """The `status`, `text` and `files` of `call`, which ran `tool` for `ms` from time `at`.

    `clipped` is the number of characters truncated from `text`. The `reason` `kept` marks the
    provisional result of a call that is still pending.
    """

    call: str
    tool: str
    status: Status
    text: str
    clipped: int
    files: list[Attachment]
    at: float
    ms: int
    reason: ResultReason = ""


class ImportedEvent(Struct, frozen=True, tag="imported"):
    """The `events` of the history that preceded the session's first prompt."""

    events: list[PromptEvent | StepEvent | ToolResultEvent]


class RewoundEvent(Struct, frozen=True, tag="rewound"):
    """At time `at`, `by` removed all turns except the first `remaining_turn_count`.

    A turn starts at a prompt whose `source` is `user`, and which no earlier rewind removed.
    """

    remaining_turn_count: int
    by: str
    at: float


class ResultEvent(Struct, frozen=True, tag="result"):
    """A run's `output`, `pending` calls, or `reason` and `message`, in `session` at time `at`.

    `steps`, `tokens` and `cost` include its resumes and sub-agents. `session_status` differs from
    `status` if the prompt was rejected, which changes no session.

    A rejected prompt is `halted`. A run that is `done` can have `pending` calls that were kept, and
    deciding one through `resume` continues it.
    """

    session: str
    status: Literal["done", "paused", "halted", "failed", "interrupted"]
    session_status: str
    output: Any
    pending: list[Pending]
    reason: str
    message: str
    steps: int
    tokens: TokenCounts
    cost: float | None
    at: float


class TextDelta(Struct, frozen=True, tag="text"):
    """A fragment of the next step's text."""

    text: str


class ThinkingDelta(Struct, frozen=True, tag="thinking"):
    """A `text` fragment of the next step's reasoning."""

    text: str


class PartialOutput(Struct, frozen=True, tag="partial_output"):
    """The typed answer so far. `output` is unvalidated JSON data, and replaces the last value."""

    output: Any


class RetryEvent(Struct, frozen=True, tag="retry"):
    """Discard the text, reasoning and partial output received since the last step."""


class ProgressEvent(Struct, frozen=True, tag="progress"):
    """A progress `message` from the tool that runs `call`, with `done` of `total` units of work."""

    call: str
    message: str
    done: float | None
    total: float | None


# With `type` statements, msgspec would nest these unions and lose the OpenAPI discriminator.
StoredEvent = (
    PromptEvent
    | StepEvent
    | ToolResultEvent
    | ResultEvent
    | ImportedEvent
    | RewoundEvent
    | entries.Started
    | entries.Setup
    | entries.Pending
    | entries.Decision
    | entries.RememberedApproval
    | entries.Revoked
    | entries.Charge
    | entries.Tainted
    | entries.Cleared
    | entries.Compacted
    | entries.Note
)
StreamEvent = StoredEvent | TextDelta | ThinkingDelta | PartialOutput | RetryEvent | ProgressEvent

# Responses


class ErrorBody(Struct, frozen=True, tag="error"):
    """An error, with a machine-readable `code` and a human-readable `message`."""

    code: str
    message: str


class RunAccepted(Struct, frozen=True):
    """A background run. Its events are those of `session` with an id greater than `after`."""

    session: str
    after: int


class RemovedPrompt(Struct, frozen=True):
    """The first `prompt` that a rewind removed, and its `files`. `/api/runs` accepts both."""

    prompt: str
    files: tuple[Media, ...]


class NumberedEvent(Struct, frozen=True):
    id: int
    event: StoredEvent


class ChildSession(Struct, frozen=True):
    """The `info` of a sub-agent's or program's session, and the id of the `call` that ran it.

    A program's `started` event has `is_program`, its prompt is the source, and its steps have no
    model or cost. The parent's stream has only the `run_code` call and the program's pending calls,
    which have `from_program` and are decided in the parent. If a new prompt stops a paused program,
    its session stays `paused` but lists no pending calls.
    """

    call: str
    info: SessionInfo


class QueuedMessage(Struct, frozen=True):
    """The `text` that `sender` sent to a session, queued under `id` until the model receives it."""

    id: int
    sender: str
    text: str


class Transcript(Struct, frozen=True):
    """A session's `info`, stored `events`, `pending` calls, `children` and queued `messages`.

    Its event stream continues after the id `position`.
    """

    info: SessionInfo
    events: list[NumberedEvent]
    position: int
    pending: list[Pending]
    children: list[ChildSession]
    messages: tuple[QueuedMessage, ...]


class UsageRow(Struct, frozen=True):
    """The `usd` and `tokens` of `requests`, by `day`, `user`, `model`, `pool` and `tenant`.

    Those that are not in `by` are empty. `usd` excludes the `unpriced` requests, and includes
    the `estimated` amount.
    """

    day: str
    user: str
    model: str
    pool: str
    tenant: str
    usd: float
    estimated: float
    requests: int
    unpriced: int
    tokens: TokenCounts


class ServerInfo(Struct, frozen=True):
    """The served `agent`, if any, and the caller's `user`, `operator`, `decides` and `tenant`."""

    agent: str | None
    user: str | None
    operator: bool
    decides: bool
    tenant: str | None


class HealthStatus(Struct, frozen=True):
    status: Literal["ok"]
