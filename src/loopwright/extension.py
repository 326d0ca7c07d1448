"""The base class of extensions, and helpers for writing them."""

import copy
import inspect
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from loopwright import threads
from loopwright.context import Context
from loopwright.errors import ConfigError
from loopwright.events import Event
from loopwright.journal.entries import Decision
from loopwright.messages import Call, Pending, Prompt, Reply, ToolResult
from loopwright.models import Model, Request
from loopwright.result import Result
from loopwright.tools import Tool

type ProceedRun = Callable[[Prompt | None], Awaitable[Result[Any]]]
type ProceedModel = Callable[[Request], Awaitable[Reply]]
type ProceedTool = Callable[[Call], Awaitable[ToolResult]]
type Callback = Callable[[Context[Any], Any], Awaitable[Any]]


class Order(IntEnum):
    """The `order` of the built-in extensions, from the outermost to the innermost."""

    INTERFACE = -1000
    """The CLI, the server, the fleet and replay."""
    TRACING = -100
    TOOL_SEARCH = -90
    """Outside the rest, so that they receive the real call in place of `call_tool`."""
    ADMISSION = -50
    """Where the `admit` hooks run among the `wrap_run` hooks."""
    INJECTION_DETECTION = -40
    """Outside the rest, so that it scans the text that the model receives."""
    MEMORY = -10
    REFLECTION = 10
    PLANNING = 20
    """Inside checks and reflection, which should receive only finished work."""
    GUARDRAILS = 90
    """Inside user extensions, so that it receives calls as they will run."""
    HANDOFF = 95
    """Inside the router's other hooks, so that they also wrap its specialists."""
    COMPACTION = 100


class ToolArrangement(NamedTuple):
    """The `added_tools` to list to the model, and the `unlisted_tools` to omit from the list."""

    added_tools: Sequence[Tool] = ()
    unlisted_tools: Sequence[Tool] = ()


class AskAgain(Exception):
    """Raise this in `wrap_model` after changing the conversation, to have the request rebuilt."""


class Extension:
    """A set of hooks, each passed the run's `ctx`. A hook that is not overridden is never called.

    One instance serves many concurrent runs, so keep a run's state in `ctx.scratch` or `ctx.note`.
    Earlier extensions wrap later ones. Validation, approval and the budget are inside all of them.
    An exception in a hook ends the run, and the session remains usable.

    After such an exception, running write tools finish and no more start.

    Attributes:
        order: Sorts extensions before their list position does. A lower value is further out. The
            default is 0. `Tracing` is -100 and `Compaction` is 100.
        includes: Extensions whose hooks are also active. Their tools are not registered.
        only_reads: Set this if all its tools are read-only, so sub-agents can run in parallel.
        screens_content: Set this if it filters output. Sub-agent content is then not streamed. A
            typed answer then emits only its last `partial_output` event.
        screens_replies: Whether it may change the model's answer. None means `screens_content`.
        default_steps: The step limit of an agent whose budget does not declare one.
        exposed_directories: Directories that a workspace of the agent mounts read-only.
    """

    order: ClassVar[int] = 0
    includes: Sequence[Extension] = ()
    only_reads: bool = False
    screens_content: bool = False
    screens_replies: bool | None = None
    default_steps: int | None = None
    exposed_directories: Sequence[Path] = ()
    _secret_stages: tuple[str, ...] = ()  # For `Setup.secret_stages`.

    def __init_subclass__(cls, **settings: Any) -> None:
        """Reject a misspelt hook or one of the wrong kind. `settings` go to the base class."""
        super().__init_subclass__(**settings)
        for name, member in vars(cls).items():
            base_hook: Any = getattr(Extension, name, None)
            if name.startswith("wrap_") and base_hook is None:
                hooks = "wrap_run, wrap_model, wrap_attempt and wrap_tool"
                raise ConfigError(f"{cls.__name__}.{name} is not a hook. The hooks are {hooks}.")
            if inspect.isfunction(base_hook) and not name.startswith("_"):
                is_async = threads.is_async(base_hook)
                if not callable(member) or threads.is_async(member) != is_async:
                    expected = "async def" if is_async else "a plain def"
                    raise ConfigError(f"{cls.__name__}.{name} must be {expected}.")

    async def tools(self, ctx: Context[Any]) -> Sequence[Tool]:
        """Return tools for the run `ctx`. Returning the same objects reuses their encoding."""
        return ()

    def arrange_tools(self, tools: Sequence[Tool]) -> ToolArrangement:
        """Change how the agent's `tools` are listed. It is called again only if they change."""
        return ToolArrangement()

    async def instructions(self, ctx: Context[Any]) -> str:
        """Return instructions for the run `ctx`. A change invalidates the prompt cache."""
        return ""

    async def admit(self, ctx: Context[Any], prompt: Prompt) -> Prompt:
        """Return, change or reject each user `prompt` of the run `ctx` before it is stored."""
        return prompt

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        """Wrap the run `ctx`. `prompt` is None on a resume. Call `proceed` again to retry.

        To reject an answer, pass a new `Prompt` to `proceed`.
        """
        return await proceed(prompt)

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        """Wrap a step's `request` in `ctx`. `proceed` includes retries. The result is stored.

        It includes fallbacks too. The arguments of a streamed `final_answer` pass through
        `request.emit` as `text` events, so a hook that withholds text also withholds them.
        """
        return await proceed(request)

    async def wrap_attempt(
        self, ctx: Context[Any], model: Model, request: Request, proceed: ProceedModel
    ) -> Reply:
        """Wrap each `request` that `proceed` sends to `model` in `ctx`, auxiliary calls too."""
        return await proceed(request)

    async def wrap_tool(self, ctx: Context[Any], call: Call, proceed: ProceedTool) -> ToolResult:
        """Wrap `call` in the run `ctx`. If it needs a decision, `proceed` does not return.

        The hook then runs again when the session is resumed.
        """
        return await proceed(call)

    async def redact_preview(self, preview: str) -> str:
        """Return the `preview` of a pending call as it may be stored and shown."""
        return preview

    async def _guard_decision(
        self, ctx: Context[Any], pending: Pending, decision: Decision
    ) -> Decision:
        """Return the `decision` on `pending` as the run `ctx` may store it."""
        return decision

    def watch(self, ctx: Context[Any], event: Event) -> None:
        """Observe each `event` of `ctx` without blocking. An exception is logged and ignored."""


def with_includes(extensions: Iterable[Extension]) -> Iterator[Extension]:
    """Yield each of `extensions`, followed by all that it includes."""
    for extension in extensions:
        yield extension
        yield from with_includes(extension.includes)


def list_tool_extensions(tools: Iterable[Tool]) -> list[Extension]:
    """Return the distinct `extensions` of `tools`."""
    return list({id(item): item for tool in tools for item in tool.extensions}.values())


def list_own_extensions(extensions: Iterable[Extension], tools: Iterable[Tool]) -> list[Extension]:
    """Return the distinct extensions that are active in an agent with `extensions` and `tools`."""
    items = with_includes([*extensions, *list_tool_extensions(tools)])
    return list({id(item): item for item in items}.values())


def adapt_callback(function: Callable[..., Any], role: str) -> Callback:
    """Wrap `function(value)` or `function(ctx, value)`, sync or async. Errors call it `role`."""
    if not callable(function):
        raise ConfigError(f"{role} must be a function, got {function!r:.80}.")
    try:
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    except ValueError:  # Some built-in functions have no signature.
        return lambda ctx, value: threads.call(function, value)
    required_count = sum(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in parameters.values()
    )
    if required_count > 1:
        return lambda ctx, value: threads.call(function, ctx, value)
    return lambda ctx, value: threads.call(function, value)


def bind_call(ctx: Context[Any], call: Call) -> Context[Any]:
    """Return a copy of `ctx` for `call`, which may differ from the call that the model wrote."""
    ctx = copy.copy(ctx)
    ctx.call = call
    return ctx
