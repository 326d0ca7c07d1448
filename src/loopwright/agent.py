"""`Agent`: a model, instructions and tools, and the methods that run them."""

import sys
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, overload

from msgspec import UNSET

from loopwright import arguments
from loopwright.arguments import Input
from loopwright.background import block_on
from loopwright.budget import Budget
from loopwright.config import SETTING_NAMES, AgentConfig
from loopwright.context import Context
from loopwright.errors import ToolError, check_count, check_options
from loopwright.events import Event
from loopwright.extension import Extension
from loopwright.extensions.compaction import Compaction
from loopwright.extensions.injection import InjectionDetection
from loopwright.journal.decisions import Approvals, Denials, Remember
from loopwright.journal.names import check_name
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Message, Pending
from loopwright.models import Model
from loopwright.output import OutputType
from loopwright.result import Result
from loopwright.runtime.event_stream import EventQueue, stream_events, stream_events_sync
from loopwright.runtime.executor import invoke_tool
from loopwright.runtime.middleware import get_middleware
from loopwright.runtime.model_call import send_request
from loopwright.runtime.programs import run_program
from loopwright.runtime.run import Executors
from loopwright.runtime.runner import delegate_session, run_agent, trial_run_function
from loopwright.runtime.subagents import run_child
from loopwright.store import Store, open_store
from loopwright.tools import Tool, tool
from loopwright.tools.definition import ToolOptions

if TYPE_CHECKING:
    from typing_extensions import TypeForm

type Models = str | Model | Sequence[str | Model]
type ApproverResponse = bool | str | Mapping[str, Any] | Remember | None
type Approver = (
    Callable[[Pending], ApproverResponse | Awaitable[ApproverResponse]]
    | Callable[[Context[Any], Pending], ApproverResponse | Awaitable[ApproverResponse]]
)
type Instructions = str | Callable[[Context[Any]], str | Awaitable[str]]

LIVE_EXECUTORS = Executors(send_request, invoke_tool, run_child, run_program, delegate_session)
_DEFAULT_EXTENSIONS: tuple[Extension, ...] = (InjectionDetection(), Compaction())


class Settings(TypedDict, total=False):
    name: str
    instructions: Instructions
    tools: Iterable[Callable[..., Any]]
    budget: Budget
    store: str | Path | Store | None
    extensions: Iterable[Extension]
    approver: Approver | None


class RunOptions(TypedDict, total=False):
    session: str | None
    user: str | None
    deps: Any
    budget: Budget | None
    key: str | None
    history: Iterable[Message] | None
    keep_pending: bool


class ResumeOptions(TypedDict, total=False):
    approve: Approvals
    deny: Denials
    results: Mapping[str, Any] | None
    remember: bool
    by: str | None
    user: str | None
    deps: Any
    budget: Budget | None


class Agent[Output = str](AgentConfig[Output]):
    """An immutable agent. It holds no conversation, so tasks, threads and loops can share it.

    Args:
        model: `"provider:name"`, a model, or a list of them in fallback order.
        name: The agent's name in logs, traces and `as_tool`.
        instructions: Text, or a function of the context, which is called once for each run or
            resume.
        tools: Functions, plain or decorated with `@tool`.
        output_type: Any type that pydantic can validate. In a union with `str`, a plain text reply
            is the answer, but one that starts as a JSON object or array must fit another member.
        budget: The limits of each run.
        store: None for memory, `"sqlite:///path"`, `"postgresql://..."` or a `Store`.
        extensions: Instances of `Extension`.
        approver: Decides pending calls during the run. It takes `(pending)` or `(ctx, pending)`,
            may be async, and returns True, False, a reason to deny, edited arguments, `Remember()`,
            or None to leave the call pending. If it raises, the error reaches the caller and the
            call stays pending. It is never asked about an `interrupted` call. Its time counts
            against `Budget.seconds`.
    """

    extensions: tuple[Extension, ...]

    @overload
    def __init__(self: Agent[str], model: Models, **settings: Unpack[Settings]) -> None: ...
    @overload
    def __init__[T](
        self: Agent[T], model: Models, *, output_type: TypeForm[T], **settings: Unpack[Settings]
    ) -> None: ...
    def __init__(
        self,
        model: Models,
        *,
        name: str = "agent",
        instructions: Instructions = "",
        tools: Iterable[Callable[..., Any]] = (),
        output_type: Any = str,
        budget: Budget | None = None,
        store: str | Path | Store | None = None,
        extensions: Iterable[Extension] = (),
        approver: Approver | None = None,
        **unknown_options: Any,
    ) -> None:
        check_options("Agent", unknown_options, SETTING_NAMES)
        check_name("name", name or "")
        vars(self).update(
            name=name,
            instructions=arguments.parse_instructions(instructions),
            models=arguments.parse_models(model),
            tools=arguments.parse_tools(tools),
            output_type=output_type or str,
            budget=arguments.parse_budget(budget),
            store=open_store(store),
            extensions=arguments.parse_extensions(extensions),
            approver=approver,
            output=None if output_type in (str, None) else OutputType(output_type),
            middleware_cache={},
        )
        get_middleware(self)  # An invalid tool then fails here, and not in the first run.

    if TYPE_CHECKING:

        @overload  # type: ignore[override, no-overload-impl]
        def replace(self, *, model: Models | None = None, **settings: Unpack[Settings]) -> Self: ...
        @overload
        def replace[T](
            self,
            *,
            output_type: TypeForm[T],
            model: Models | None = None,
            **settings: Unpack[Settings],
        ) -> Agent[T]: ...

    def get_default_extensions(self) -> tuple[Extension, ...]:
        """Include `Tracing` once the application has set a tracer provider."""
        trace = sys.modules.get("opentelemetry.trace")
        if trace and hasattr(trace, "NoOpTracerProvider"):
            inactive_types = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
            if not isinstance(trace.get_tracer_provider(), inactive_types):
                return _load_traced_extensions()
        return _DEFAULT_EXTENSIONS

    async def run(self, prompt: Input, **options: Unpack[RunOptions]) -> Result[Output]:
        """Run `prompt` with `options` until an answer or a pause. Raise `Halted` at a limit.

        Args:
            prompt: Text, a `Media`, or a list of those. It may have 20 million characters and 128
                MB of media.

        Keyword Args:
            session (str | None): The conversation to start or continue. Defaults to a new one.
            user (str | None): The owner of the session, its memories and its spend. None is an
                anonymous user, who cannot enter an owned session. If it is omitted, ownership is
                not checked.
            deps (Any): Any value, which tools receive as `ctx.deps`. It is never stored, and is not
                checked against the type in `Context[...]`.
            budget (Budget | None): Limits that override the agent's, also when the run is resumed.
            key (str | None): Makes a retry safe, and requires `session`. If the session's latest
                run has this key, that run is resumed or its result is returned. A different prompt
                or an earlier run's key raises `ConfigError`. A run that `Store.cancel` stopped
                raises `Halted` again.
            history (Iterable[Message] | None): Earlier messages, with which a new session starts.
                None of their calls runs.
            keep_pending (bool): Whether pending calls stay open, so that they can be decided later.
                Otherwise the prompt closes them as not run, invalidates their ids and ends any
                paused sub-agent, so resume first if one of its calls is decided. A prompt that a
                guardrail rejects leaves the paused run unchanged.
        """
        request, session = _parse_run(prompt, options), options.get("session")
        return await self._execute_request(request, session, options)

    def run_sync(self, prompt: Input, **options: Unpack[RunOptions]) -> Result[Output]:
        """Block on `run(prompt, **options)`. It also works inside a running event loop."""
        return block_on(self.run(prompt, **options))

    def stream(self, prompt: Input, **options: Unpack[RunOptions]) -> AsyncGenerator[Event[Output]]:
        """Yield the events of `run(prompt, **options)`. Closing the iterator cancels the run."""
        request, session = _parse_run(prompt, options), options.get("session")
        return stream_events(partial(self._execute_request, request, session, options), session)

    def stream_sync(self, prompt: Input, **options: Unpack[RunOptions]) -> Generator[Event[Output]]:
        """Return `stream(prompt, **options)` as a blocking iterator. Closing it cancels the run."""
        request, session = _parse_run(prompt, options), options.get("session")
        return stream_events_sync(partial(self._execute_request, request, session, options))

    async def resume(self, session: str, **options: Unpack[ResumeOptions]) -> Result[Output]:
        """Continue the paused, halted or crashed run of `session` with `options`.

        A finished run returns its result again.

        All the calls of a reply that need a decision are listed together, and can be decided in any
        order or in part. A call waits while an earlier write is undecided. If any id is unknown or
        already decided, this raises `NotPending` and records nothing.

        Args:
            session: The session of the run.

        Keyword Args:
            approve (Approvals): Pending calls or ids, or a mapping from each id to edited
                arguments. An edit passes the same validation, predicates and guardrails as the
                model's arguments, and the model is told of it. If it is rejected, the call stays
                pending under the same id. An edit over 4 MB of JSON or 100 levels of nesting raises
                `ConfigError`.
            deny (Denials): Pending calls or ids, or a mapping from each id to a reason for the
                model.
            results (Mapping[str, Any] | None): A mapping from pending ids to results. Those calls
                are not run. A `ToolError` is a failed result. Each value is converted like a
                tool's, passes the result guardrails, and taints the session if the tool is
                `untrusted`.
            remember (bool): Whether `approve` also covers the session's later calls of those tools,
                within the scope of each tool's `remember_by`. See `Remember`.
            by (str | None): Who decided. Defaults to this process's login name.
            user (str | None): If it is passed, the session must have this owner.
            deps (Any): As for `run`.
            budget (Budget | None): As for `run`.
        """
        return await self._execute_request(_parse_resume(session, options), session, options)

    def resume_sync(self, session: str, **options: Unpack[ResumeOptions]) -> Result[Output]:
        """Block on `resume(session, **options)`."""
        return block_on(self.resume(session, **options))

    def resume_stream(
        self, session: str, **options: Unpack[ResumeOptions]
    ) -> AsyncGenerator[Event[Output]]:
        """Yield the events of `resume(session, **options)`."""
        request = _parse_resume(session, options)
        return stream_events(partial(self._execute_request, request, session, options), session)

    def resume_stream_sync(
        self, session: str, **options: Unpack[ResumeOptions]
    ) -> Generator[Event[Output]]:
        """Return `resume_stream(session, **options)` as a blocking iterator."""
        request = _parse_resume(session, options)
        return stream_events_sync(partial(self._execute_request, request, session, options))

    def as_tool(self, *, max_depth: int = 4, **options: Unpack[ToolOptions]) -> Tool:
        """Return this agent as a tool that takes one task and runs it in a session of its own.

        Sub-agents may nest `max_depth` deep. `options` are those of `tool`.
        """
        check_count("max_depth", max_depth, 0)

        async def run_sub_agent(ctx: Context[Any], task: str) -> Any:
            """Hand a task to this agent, and get its answer.

            Args:
                task: All that it needs to know. It does not see this conversation.
            """
            if ctx.depth >= max_depth:
                raise ToolError(f"Sub-agents may nest only {max_depth} deep. Do this yourself.")
            return await ctx.run_child(self, task)

        summary = self.instructions if isinstance(self.instructions, str) else ""
        has_only_reads = all(tool.read_only for tool in self.tools) and all(
            extension.only_reads or type(extension).tools is Extension.tools
            for extension in self.extensions
        )
        reads_only_trusted_text = not (
            any(tool.untrusted or tool.forwards_untrusted for tool in self.tools)
            or any(type(extension).tools is not Extension.tools for extension in self.extensions)
            or any(getattr(model, "provider_tools", None) for model in self.models)
        )
        defaults: ToolOptions = {
            "forwards_untrusted": not reads_only_trusted_text,
            "name": self.name,
            "description": f"Hand a task to {self.name}, an agent. {summary:.300}".strip(),
            "read_only": has_only_reads,
            "idempotent": True,  # A rerun of the same call resumes the sub-agent.
            "allow_tainted": True,  # The sub-agent inherits the taint, and gates its own writes.
            "public": True,  # The sub-agent reports any private data that it reads.
            "runs_agent": True,
            "eager": False,
            "output_schema": self.output.value_schema if self.output else {"type": "string"},
            "timeout": None,
        }
        return tool(run_sub_agent, **(defaults | options))

    def _execute_request(
        self,
        request: RunRequest,
        session: str | None,
        options: Mapping[str, Any],
        events: EventQueue | None = None,
    ) -> Coroutine[Any, Any, Result[Any]]:
        user, deps = options.get("user", UNSET), options.get("deps")
        run_function = trial_run_function.get() or run_agent
        return run_function(
            self, request, session, LIVE_EXECUTORS, user=user, deps=deps, events=events
        )


def _parse_run(prompt: Input, options: RunOptions) -> RunRequest:
    check_options("A run", options, RunOptions.__annotations__)
    return arguments.build_start_request(prompt, options)


def _parse_resume(session: str, options: ResumeOptions) -> RunRequest:
    check_options("A resume", options, ResumeOptions.__annotations__)
    return arguments.build_resume_request(session, options)


@cache
def _load_traced_extensions() -> tuple[Extension, ...]:
    from loopwright.extensions.tracing import Tracing

    return (Tracing(), *_DEFAULT_EXTENSIONS)
