"""The interface through which tools, instructions and extensions use the current run."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import msgspec

from loopwright.config import AgentConfig
from loopwright.content import Content
from loopwright.errors import ConfigError, check_type
from loopwright.events import Event, NoteEvent, ProgressEvent
from loopwright.journal.entries import Compacted, Note, Queued, now
from loopwright.journal.state import ReadOnlyState, State
from loopwright.messages import Call, Prompt, Reply, ToolResult, clean
from loopwright.models import Model, Request
from loopwright.result import Result
from loopwright.store import Store
from loopwright.store.writer import JournalWriter
from loopwright.tools.definition import ContextParameter
from loopwright.tools.questions import Answer


class ProgramStep(NamedTuple):
    """The `calls` that a program made at `timestamp`, and their `results` once all have one."""

    timestamp: float
    calls: Sequence[Call]
    results: Sequence[ToolResult] | None


class ProgramJournal(Protocol):
    """The calls of one program, which are stored in `session`."""

    session: str

    def read_clock(self) -> float:
        """Return the Unix time at which the program starts, or continues after a step."""

    async def sleep_until(self, timestamp: float) -> None:
        """Wait until the Unix time `timestamp`, to which the program has slept."""

    def list_steps(self) -> list[ProgramStep]:
        """Return the steps so far. Only the last can be unfinished."""

    def add_step(self, timestamp: float, calls: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Record `calls`, each a tool's name and arguments, as a step that began at `timestamp`."""

    async def finish_step(self) -> list[ToolResult]:
        """Run the calls of the last step, and return their results. A pause does not return."""

    def list_edits(self) -> list[str]:
        """Return a notice for each call whose arguments a person changed."""


type Program = Callable[[ProgramJournal], Awaitable[Content]]


class RunHandle(Protocol):
    """The part of the runtime's `Run` that a `Context` uses."""

    @property
    def config(self) -> AgentConfig[Any]: ...
    @property
    def extensions(self) -> tuple[Any, ...]: ...
    @property
    def store(self) -> Store: ...
    @property
    def writer(self) -> JournalWriter: ...
    @property
    def deps(self) -> Any: ...
    @property
    def depth(self) -> int: ...
    @property
    def root(self) -> RunHandle: ...
    @property
    def conversation(self) -> RunHandle: ...

    @property
    def parent(self) -> RunHandle | None: ...
    @property
    def scratch(self) -> dict[Any, Any]: ...
    @property
    def max_result_chars(self) -> int: ...
    def call_on_loop[T](self, function: Callable[[T], object], value: T) -> None: ...
    def emit(self, event: Event) -> None: ...
    def add_taint(self, source: str) -> None: ...
    def add_private_source(self, source: str) -> None: ...
    def request_suspension(self) -> None: ...
    async def ask_model(self, request: Request, model: Model | None, purpose: str) -> Reply: ...
    async def run_child(self, call: Call | None, agent: AgentConfig[Any], task: str) -> Any: ...
    async def run_program(self, call: Call | None, source: str, execute: Program) -> Content: ...
    async def delegate(self, agent: AgentConfig[Any], prompt: Prompt | None) -> Result[Any]: ...


class Context[Deps = Any](ContextParameter):
    """The current run. A tool receives it through a parameter of this type.

    `call` is the tool call that is being executed, if any. The methods that are not async can be
    called from any thread.
    """

    __slots__ = ("_answer", "_run", "call")

    def __init__(self, run: RunHandle, call: Call | None = None) -> None:
        self._run = run
        self.call = call
        self._answer: Answer | None = None  # To the last question that the call's tool asked.

    @property
    def deps(self) -> Deps:
        """The `deps` that were passed to the run."""
        deps: Deps = self._run.deps
        return deps

    @property
    def session(self) -> str:
        """The id of the session."""
        return self._run.conversation.writer.session

    @property
    def user(self) -> str | None:
        """The owner of the session."""
        return self._run.writer.user

    @property
    def agent(self) -> AgentConfig[Any]:
        """The agent that is running."""
        return self._run.config

    @property
    def extensions(self) -> tuple[Any, ...]:
        """The active extensions, outermost first, including the defaults and a router's."""
        return self._run.extensions

    @property
    def store(self) -> Store:
        """The store that holds the session."""
        return self._run.store

    @property
    def state(self) -> State:
        """The session's messages, taint, notes and totals. It is read-only.

        It has `messages`, the model's `view`, `new_messages`, `taint`, `pending`, and `tally` with
        this run's steps and spend. If the session was loaded from a checkpoint, the first access to
        `messages` blocks while it reads the earlier messages.
        """
        return cast(State, ReadOnlyState(self._run.writer.state))

    @property
    def depth(self) -> int:
        """The number of ancestors of this sub-agent, or 0 for a top-level agent."""
        return self._run.depth

    @property
    def is_in_program(self) -> bool:
        """Whether a program made the call. `state` then has the program's calls and results.

        `session`, `note` and `say` still refer to the agent's session.
        """
        return self._run.conversation is not self._run

    @property
    def root(self) -> Context[Deps]:
        """The context of the top-level run, of which this one may be a sub-agent."""
        return Context(self._run.root)

    @property
    def parent(self) -> Context[Deps] | None:
        """The run that started this sub-agent, or None for a top-level agent."""
        return Context(parent) if (parent := self._run.parent) else None

    @property
    def scratch(self) -> dict[Any, Any]:
        """A dict for temporary state. It lasts until the run returns, and is not stored."""
        return self._run.scratch

    @property
    def room(self) -> int:
        """The number of characters of one result that the model receives."""
        return self._run.max_result_chars

    @property
    def idempotency_key(self) -> str:
        """A key for this call that is unchanged after a retry, a crash or an unknown outcome."""
        if self.call is None:
            raise ConfigError("ctx.idempotency_key is available only in a tool call.")
        return self._run.writer.state.get_idempotency_key(self.call.id)

    def emit(self, event: Event) -> None:
        """Send `event` to the stream and to the `watch` hooks."""
        self._run.call_on_loop(self._run.emit, event)

    def progress(self, message: str, done: float | None = None, total: float | None = None) -> None:
        """Emit a progress event with `message`, and `done` of `total` units of work."""
        check_type("message", message, str, "a string")
        self.emit(ProgressEvent(self.call.id if self.call else "", clean(message), done, total))

    def note(self, name: str, data: Any = None, *, pin: str = "") -> None:
        """Store and emit the JSON `data` under `name`. Summaries keep the text in `pin`.

        Only the latest `pin` of each `name` is kept.
        """
        check_type("name", name, str, "a string")
        check_type("pin", pin, str, "a string")
        try:
            data = msgspec.json.decode(msgspec.json.encode(data))
        except TypeError as error:
            raise ConfigError(f"The data of note {name!r} must be JSON data: {error}") from None
        run = self._run.conversation
        run.call_on_loop(run.writer.add, Note(clean(name), data, clean(pin), now()))
        run.call_on_loop(run.emit, NoteEvent(name, data))

    def notes(self, name: str) -> list[Any]:
        """Return the data of the session's notes under `name`, oldest first.

        Notes of rewound turns are included. `state.conversation_notes` omits them. In a long
        session, `compaction`, `plan` and `reflection` cause a blocking read of the whole journal.
        """
        return [note.data for note in self._run.conversation.writer.state.list_notes(name)]

    def say(self, text: str, *, source: str) -> None:
        """Add `text` to the conversation before the next request, as a prompt from `source`."""
        check_type("text", text, str, "a string")
        check_type("source", source, str, "a string")
        run = self._run.conversation
        run.call_on_loop(run.writer.add, Queued(clean(text), clean(source)))

    def taint(self, source: str) -> None:
        """Record that untrusted text from `source` has entered the session."""
        check_type("source", source, str, "a string")
        self._run.call_on_loop(self._run.add_taint, clean(source))

    def mark_private(self, source: str) -> None:
        """Record that private data from `source` has entered the session."""
        check_type("source", source, str, "a string")
        self._run.call_on_loop(self._run.add_private_source, clean(source))

    def suspend(self) -> None:
        """Raise `Suspended` before the next step of this run or its sub-agents.

        The run can then be resumed in another process.
        """
        self._run.conversation.request_suspension()

    def compact(self, change: Compacted) -> None:
        """Apply `change` to `state.view`. Call it in `wrap_model`, then raise `AskAgain`."""
        check_type("change", change, Compacted, "a Compacted entry")
        writer = self._run.writer
        for index in (*change.drop, *change.shown):
            if not 0 <= index < len(writer.state.view):
                raise ConfigError(f"The compaction index {index} is not in state.view.")
        writer.add(msgspec.structs.replace(change, at=now()))

    async def ask(
        self, request: Request | str, *, model: Model | None = None, purpose: str
    ) -> Reply:
        """Send `request` to `model` outside the conversation. It counts against the budget.

        `model` defaults to the agent's. `purpose` labels the charge.
        """
        check_type("request", request, Request | str, "a string or a Request")
        check_type("model", model, Model | None, "a Model, as from lw.model(name)")
        if isinstance(request, str):
            request = Request((Prompt(clean(request)),))
        return await self._run.ask_model(request, model, purpose or "side")

    async def run_child[T](self, agent: AgentConfig[T], task: str) -> T:
        """In a tool, run `agent` on `task` and return its output. A pause is propagated.

        After a pause or a crash the tool runs again, and each finished child returns its stored
        answer. Start the children in the same order each time. If they write, mark the tool
        `idempotent`, or it is also pending as `interrupted`.

        The task and the tool's result count as private data, unless the task equals one of the
        call's arguments and the result equals a child's answer. If the tool adds no private data,
        mark it `public=True`, so that links can be followed without approval.

        Rules that also apply to as_tool:
            - The child has its own model, tools, extensions, `output_type` and step count. A typed
              answer reaches the parent's model as JSON.
            - If a limit of the parent is reached, the parent halts. Resuming it with a larger
              budget resumes the child. Cancelling the parent stops the child.
            - If the child reaches its own limit or its model fails, the parent's model gets an
              error that lists the tools that the child had called. If one was a write, the call's
              outcome is unknown.
            - Nesting is limited to 16 levels, whatever `max_depth` is. A deeper call gets an error.
            - Each event of the child is wrapped in a `child` event, with `agent`, `session`, `call`
              and `event`.
            - Pending calls go to the child's `approver`, then the parent's, and are otherwise
              decided on the parent's session. They survive a restart, and a new prompt closes them.
            - Taint and private data pass in both directions, however the child ends. The child may
              fetch the URLs that the user typed to the parent.
            - Remembered approvals are stored in the top-level session, and cover the child's later
              tasks from the same tool.
            - After a crash, resuming the parent resumes the child. A write that was running is
              pending as `interrupted`, and finished writes are not repeated.
        """
        check_type("agent", agent, AgentConfig, "an Agent")
        check_type("task", task, str, "a string")
        return cast(T, await self._run.run_child(self.call, agent, task))

    async def run_program(self, source: str, execute: Program) -> Content:
        """In a tool that `runs_program`, call `execute` with the journal of `source`."""
        check_type("source", source, str, "a string")
        check_type("execute", execute, Callable, "a function")
        return await self._run.run_program(self.call, source, execute)

    async def delegate(self, agent: AgentConfig[Any], prompt: Prompt | None) -> Result[Any]:
        """In `wrap_run`, let `agent` continue the session with `prompt`, in place of `proceed`.

        The limits that `agent` declares also apply, counted from the start of the run. A `budget`
        that was passed to the run overrides only its `steps`, `seconds` and `parallel_calls`.
        """
        check_type("agent", agent, AgentConfig, "an Agent")
        check_type("prompt", prompt, Prompt | None, "a Prompt or None")
        return await self._run.delegate(agent, prompt)
