"""The events of a run. Comparing `event.type` narrows the class for a type checker."""

from typing import Any, Literal

from msgspec import Struct

from loopwright.messages import Call, Pending, Reply, ToolResult
from loopwright.result import Result


class TextEvent(Struct, frozen=True, gc=False):
    """A delta of the model's `text`."""

    text: str
    type: Literal["text"] = "text"


class ThinkingEvent(Struct, frozen=True, gc=False):
    """A delta of the model's reasoning `text`."""

    text: str
    type: Literal["thinking"] = "thinking"


class PartialOutputEvent(Struct, frozen=True):
    """The typed answer so far: `output` is unvalidated JSON data, and replaces the last value.

    Strings grow as they arrive, so a `Literal` may be incomplete. A key or a number appears once it
    is complete, and the last value is the complete JSON. A type that is not an object has no
    `{"value": ...}` wrapper. Events share no objects, so they can be kept. Up to 2 kB, each delta
    that changes the value emits an event. Later events are spaced in proportion to the length:
    about 125 characters apart at 10 kB, and 4,000 at 100 kB.

    The answer arrives in a single event in these cases:

    - The agent has an output guardrail, or an extension with `screens_content`. The event has the
      answer as it is stored.
    - Gemini or a custom `Model` calls the `final_answer` tool.
    - The stream is read from the journal, by `Fleet.stream` or a server that is not executing the
      run.

    For a union with `str`, plain text grows as a string. So does text before a tool call, so
    discard it if the `step` event has calls other than `final_answer`. After malformed JSON or more
    than 200 levels of nesting, there are no events until the reply ends. A sub-agent's events are
    inside `ChildEvent`.
    """

    output: Any
    type: Literal["partial_output"] = "partial_output"


class RetryEvent(Struct, frozen=True):
    """The model is called again for `reason`, after `wait` seconds. Discard its last text.

    It follows a failed request, a fallback or a rejected answer. Discard any partial output too.
    """

    reason: str
    wait: float = 0.0
    type: Literal["retry"] = "retry"


class StepEvent(Struct, frozen=True):
    """The model completed `reply`. `step` counts from 1 in each run."""

    step: int
    reply: Reply
    type: Literal["step"] = "step"


class ToolCallEvent(Struct, frozen=True):
    """The runtime started to process `call`.

    For a read-only tool, this may precede the `StepEvent` of the reply that requested it.
    """

    call: Call
    type: Literal["tool_call"] = "tool_call"


class ToolResultEvent(Struct, frozen=True):
    """A call ended with `result`."""

    result: ToolResult
    type: Literal["tool_result"] = "tool_result"


class ProgressEvent(Struct, frozen=True):
    """The tool that executes `call` reported `message`, and `done` of `total` units of work."""

    call: str
    message: str
    done: float | None = None
    total: float | None = None
    type: Literal["progress"] = "progress"


class PendingEvent(Struct, frozen=True):
    """The call described by `pending` waits for a decision."""

    pending: Pending
    type: Literal["pending"] = "pending"


class TaintEvent(Struct, frozen=True):
    """Untrusted text from `source` entered the session.

    `source`, which an approver sees in `Pending.sources`, is:

    - The tool's name, for a result or error of an `untrusted` tool, or for a provider's web tool.
    - `NAME (suspected injection)`, for any other result that `InjectionDetection` flags.
    - The original source, for a memory that a tainted session saved, an untrusted document, or a
      tainted sub-agent, even one that fails. A tainted parent also taints its sub-agents.
    - The argument of `ctx.taint(source)`.

    Media in a result taints like text. Taint is journaled, so it outlasts restarts, compaction,
    handoffs and forks. Plans, `read_result` and handoffs need no approval in a tainted session.
    """

    source: str
    type: Literal["taint"] = "taint"


class NoteEvent(Struct, frozen=True):
    """An extension stored `data` under `name`, such as `plan`, `handoff` or `injection`."""

    name: str
    data: Any
    type: Literal["note"] = "note"


class ChildEvent(Struct, frozen=True):
    """An `event` of the sub-agent named `agent`, which runs in `session` for `call`."""

    agent: str
    session: str
    call: str
    event: Event[Any]
    type: Literal["child"] = "child"


class ResultEvent[Output = Any](Struct, frozen=True):
    """The last event. Its `result` holds an answer or a pause."""

    result: Result[Output]
    type: Literal["result"] = "result"


type Event[Output = Any] = (
    TextEvent
    | ThinkingEvent
    | PartialOutputEvent
    | RetryEvent
    | StepEvent
    | ToolCallEvent
    | ToolResultEvent
    | ProgressEvent
    | PendingEvent
    | TaintEvent
    | NoteEvent
    | ChildEvent
    | ResultEvent[Output]
)
