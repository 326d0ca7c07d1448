"""`@tool`, and the options from which the runtime derives its policy."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import NoneType
from typing import TYPE_CHECKING, Any, Concatenate, Literal, Self, TypedDict, Unpack, overload

from loopwright.errors import ConfigError, check_count, check_options
from loopwright.threads import is_async

if TYPE_CHECKING:
    from loopwright.tools.json_schema import Schema, Validator
    from loopwright.tools.signature import Signature

type Predicate = Callable[..., Any]
"""A function whose parameters are named after the tool's arguments, `ctx` or `call`."""


class ContextParameter:
    """The base class of `Context`. The runtime supplies a parameter of this type."""

    __slots__ = ()

    @property
    def is_in_program(self) -> bool:
        """Whether a program made the call."""
        return False


def is_in_program(ctx: ContextParameter | None) -> bool:
    """Return whether a program made the call with `ctx`, which a plain function call omits."""
    return ctx is not None and ctx.is_in_program


class ToolOptions(TypedDict, total=False):
    """The keyword arguments of `tool`. Each sets the `Tool` field of the same name."""

    name: str
    description: str
    parameters: dict[str, Any] | None
    read_only: bool
    idempotent: bool
    needs_approval: bool | Predicate
    untrusted: bool
    public: bool
    allow_tainted: bool | Predicate | None
    lock: Hashable | Predicate
    timeout: float | None
    retries: int
    polling: bool
    eager: bool
    hidden: bool
    max_chars: int | None
    external: bool | Literal["question"]
    forwards_untrusted: bool
    preview: Predicate | None
    remember_by: bool | Predicate
    extensions: tuple[Any, ...]
    in_programs: bool
    runs_program: bool
    runs_agent: bool
    output_schema: dict[str, Any] | None


_FLAGS = (
    "read_only",
    "idempotent",
    "untrusted",
    "public",
    "polling",
    "eager",
    "hidden",
    "forwards_untrusted",
    "in_programs",
    "runs_program",
    "runs_agent",
)
_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("name", "description"), (str, "a string")),
    **dict.fromkeys(_FLAGS, (bool, "a bool")),
    **dict.fromkeys(("needs_approval", "remember_by"), ((bool, Callable), "a bool or a function")),
    "preview": ((Callable, NoneType), "a function or None"),
    "output_schema": ((dict, NoneType), "a JSON Schema or None"),
    "extensions": (tuple, "a tuple of extensions"),
    "allow_tainted": ((bool, Callable, NoneType), "a bool, a function or None"),
    "lock": ((Hashable, Callable), "hashable or a function"),
    "timeout": ((int, float, NoneType), "a number or None"),
}


@dataclass(frozen=True, eq=False)
class Tool[**P = ..., R = Any]:
    """A function that the model may call. It remains callable from your own code.

    **Functions as options.** `needs_approval`, `allow_tainted`, `lock`, `preview` and `remember_by`
    accept a function whose parameters are named after the tool's arguments, their aliases, `ctx` or
    `call`. It receives validated values with their defaults. Any other parameter keeps its own
    default, and raises `ConfigError` if it has none. A sync function runs on a thread, so it may
    use a blocking ORM. If it raises, the call does not run. It runs again after an approval, and
    after a wait for other calls.

    **Threads.** A sync tool that times out or is cancelled keeps running, but never leaves another
    tool without a thread. It holds its lock key until it ends, and a write also keeps exclusive
    access to the session within this process. Meanwhile, a read that does not share its key runs,
    and so does a write if the two have different keys. Any other call waits for up to its own
    `timeout`, and is then `not_run`. At a normal exit, the process waits up to 5 s for such writes,
    and prints the names of any that remain to stderr.

    Args:
        function: Any callable, sync or async.
        name: Defaults to the function's name. A name that a provider would refuse is made legal,
            with a hash that keeps it distinct.
        description: Defaults to its docstring.
        parameters: A JSON Schema to use in place of the type hints. `function` then receives
            keyword arguments.
        read_only: Whether it has no side effect, so it runs in parallel and reruns after a crash.
        idempotent: Whether a second call with the same `ctx.idempotency_key` has no further effect.
        needs_approval: Whether a person must approve the call first. A predicate that raises
            `ToolError` refuses the call before anyone is asked.
        untrusted: Whether third parties can write its result, which then taints the session.
        allow_tainted: Whether it runs without approval in a tainted session. Defaults to
            `read_only`.
        lock: A key. Calls with equal keys never overlap, across all runs in the process.
        timeout: The limit in seconds for each attempt, and for a wait for its lock or for a write
            that timed out. None means no limit.
        retries: Further attempts, with backoff, after an exception or timeout. Requires `read_only`
            or `idempotent`.
        polling: Whether it is exempt from repeat detection.
        eager: Whether a read may start while the reply is still streaming.
        hidden: Whether it is omitted from the model's tool list. It can still be called.
        max_chars: How many characters of a result the model receives.
        external: Whether the caller executes it and supplies the result, in place of `function`.
            With `"question"`, the result is a person's answer.
        forwards_untrusted: Whether it taints the session only at times, through `ctx.taint` or
            `ctx.run_child`. Its results in an imported history then count as untrusted.
        preview: A function that returns the text of `Pending.preview`. It is called after the
            earlier calls that this one depends on, and may raise `ToolError` to refuse the call.
        remember_by: Whether an approval can be remembered for the session, or a function that
            returns the scope to which a remembered approval is limited, such as a host.
        extensions: Extensions whose hooks are active in every agent that has this tool.
        in_programs: Whether a program of `CodeMode` can call it.
        runs_program: Whether its only effects are the calls that it makes in `ctx.run_program`.
        runs_agent: Whether its only effects are its sub-agents' calls, so an evaluation runs it.
        output_schema: The JSON Schema of its result in a program, in place of its return type.
        public: Whether its results, and the tasks that it gives to sub-agents, add no private
            data. The session can then still follow links without approval.
    """

    function: Callable[P, R]
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    read_only: bool = False
    idempotent: bool = False
    needs_approval: bool | Predicate = False
    untrusted: bool = False
    allow_tainted: bool | Predicate | None = None
    lock: Hashable | Predicate = None
    timeout: float | None = 120.0
    retries: int = 0
    polling: bool = False
    eager: bool = True
    hidden: bool = False
    max_chars: int | None = None
    external: bool | Literal["question"] = False
    forwards_untrusted: bool = False
    preview: Predicate | None = None
    remember_by: bool | Predicate = True
    extensions: tuple[Any, ...] = ()
    public: bool = False
    """Whether its results add no private data to the session.

    A session holds private data once its model has read any of these:

    - A result or error of a tool that is not `public`, or a result that an extension supplied in
      place of a tool's. A provider's own tools count, except its web search and fetch.
    - A memory, an attachment, imported history, an AG-UI client's context or state, a `Check`'s
      rejection, or a message from `ctx.say`. A URL in an attachment, context or state does not
      count as typed by the user.
    - The rejection of a typed answer, if `output_type` has a validator or `__post_init__`.
    - Anything for which `ctx.mark_private(source)` is called. Call it after adding private data to
      a public tool's result.
    - A page from a private address, which `web(allow_private=...)` permits. With no other private
      data, the session still follows links to the private hosts that it has fetched from, or that
      `allow_private` lists by name or address. Links to other hosts need approval.
    - Any tool result that version 0.1.0 stored.

    `fetch_url`, the clock, plans, tool search, handoffs and `read_result` are public, and a denial
    adds nothing. Private data passes between a parent and its sub-agents in both directions, so a
    summary of public pages stays public. No rewind, compaction or `clear_taint` clears it, and a
    fork has that of the steps that it copies. `(await store.state(session)).private_sources` names
    its sources.
    """
    in_programs: bool = True
    runs_program: bool = False
    runs_agent: bool = False
    output_schema: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        function: Any = self.function
        if not callable(function):
            raise ConfigError(f"A tool must be a function or other callable, got {function!r:.80}.")
        while isinstance(function, partial):
            function = function.func
        if isinstance(inspect.unwrap(function, stop=lambda inner: isinstance(inner, Tool)), Tool):
            message = "A wrapper around a tool would hide its options. Put @tool outermost."
            raise ConfigError(message)
        default_name = getattr(function, "__name__", type(function).__name__)
        function_name = getattr(self.function, "__name__", default_name)  # A partial may have one.
        vars(self).update(
            name=self.name or function_name,
            description=self.description or "",
            __name__=function_name,
            __doc__=function.__doc__,
            __wrapped__=self.function,
        )
        if self.name == "<lambda>":
            raise ConfigError("A lambda requires name=, as in tool(function, name='...').")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{self.name} is a generator. Return a value; see ctx.progress().")
        self._check_options()
        _ = self._compiled_schema  # An invalid schema fails here, and not in the first call.

    def _check_options(self) -> None:
        prefix = f"Tool {self.name!r}:"
        for option, (types, expected) in _OPTION_TYPES.items():
            if not isinstance(value := getattr(self, option), types):
                raise ConfigError(f"{prefix} {option} must be {expected}, got {value!r:.60}.")
        if not (isinstance(self.external, bool) or self.external == "question"):
            actual = f"{self.external!r:.60}"
            raise ConfigError(f"{prefix} external must be a bool or 'question', got {actual}.")
        check_count(f"{prefix} retries", self.retries, 0)
        if self.max_chars is not None:
            check_count(f"{prefix} max_chars", self.max_chars, 0)
        if self.timeout is not None and not self.timeout > 0:
            raise ConfigError(f"{prefix} timeout must be above 0, got {self.timeout!r}.")
        if self.retries and not (self.read_only or self.idempotent):
            raise ConfigError(
                f"{prefix} retries={self.retries} could repeat its side effect. If that is safe, "
                "mark it read_only or idempotent."
            )

    @cached_property
    def _compiled_schema(self) -> tuple[Schema, Validator] | None:
        if self.parameters is None:
            return None
        from loopwright.tools.json_schema import compile_schema

        return compile_schema(self.parameters, f"The parameters of {self.name}")

    @cached_property
    def signature(self) -> Signature:
        """The schema and validator. Built on first use, when forward references can resolve."""
        from loopwright.tools.introspection import build_signature

        return build_signature(
            self.function, self.name, self.description, self._compiled_schema, ContextParameter
        )

    @cached_property
    def predicate_parameters(self) -> dict[str, list[inspect.Parameter]]:
        """The parameters of each option that is a function, by option name."""
        return {
            option: [*inspect.signature(value, annotation_format=Format.STRING).parameters.values()]
            for option in ("needs_approval", "allow_tainted", "lock", "preview", "remember_by")
            if callable(value := getattr(self, option))
        }

    @cached_property
    def uses_context(self) -> bool:
        """Whether the function or one of its predicates takes the context."""
        predicates = self.predicate_parameters.values()
        names = {parameter.name for parameters in predicates for parameter in parameters}
        return self.signature.context_name is not None or "ctx" in names

    @cached_property
    def is_async(self) -> bool:
        """Whether `function` is a coroutine function or has an async `__call__`."""
        return is_async(self.function)

    @cached_property
    def can_start_early(self) -> bool:
        """Whether it is a read that needs no approval even if the reply taints the session."""
        is_approval_exempt = self.needs_approval is False and self.allow_tainted in (None, True)
        return self.read_only and self.eager and is_approval_exempt and not self.external

    def replace(self, **options: Unpack[ToolOptions]) -> Self:
        """Return a copy with `options` changed."""
        check_options("tool", options, ToolOptions.__annotations__)
        return replace(self, **options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__[**Q](
        self: Tool[Concatenate[Any, Q], R], instance: object, owner: type | None = None
    ) -> Tool[Q, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """Bind the function to `instance` of `owner`, so that `@tool` works on a method."""
        bind = getattr(self.function, "__get__", None)
        if bind is None or (method := bind(instance, owner)) is self.function:
            return self
        return replace(self, function=method)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


@overload
def tool[**P, R](function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool[**P, R](**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Return `function` as a tool, or a decorator if it is omitted. `Tool` lists the `options`.

    **Signatures.**

    - A docstring's parameter entries, in Google, NumPy or Sphinx style, describe the parameters,
      and the rest describes the tool. An entry's type is kept if the parameter has no hint, or if
      it says more than a type, as `{'left', 'right'}` does. A class's docstring includes that of
      its `__init__`.
    - `Annotated[int, "In seconds."]`, `Doc` and `Field(description=)` describe a parameter or a
      field of a class. The model uses a `Field(alias=)`.
    - The constraints, description and examples of `msgspec.Meta` apply, also on fields. In a
      recursive `type` alias it raises `ConfigError`.
    - `type` aliases and deferred or quoted annotations are resolved when the agent is built. The
      return type and the type in `Context[...]` may be imported only under `TYPE_CHECKING`.
    - `**filters: str` accepts extra arguments of that type. With `Unpack[SomeTypedDict]`, the keys
      are parameters.
    - The model neither sees nor replaces arguments that `functools.partial` binds.
    - A decorator that uses `functools.wraps` has the wrapped function's parameters, unless the
      wrapper lists its own. An argument that it supplies through `*args` cannot be detected, so use
      a partial instead.
    - Building the agent raises `ConfigError` for `*args`, an `AliasPath`, or a type that cannot be
      resolved or expressed in JSON.

    **Raw schemas.** `parameters` takes JSON Schema draft 4 to 2020-12. Older keywords, such as a
    boolean `exclusiveMinimum` or a list in `items`, are converted to 2020-12. OpenAPI's `nullable`
    and Gemini's uppercase type names are honoured, and `format` is not checked. A number or boolean
    in a string, as in `"minItems": "1"`, is decoded. A bound that is not a number moves to the
    description, and is not checked. An invalid schema raises `ConfigError` when the tool is
    created. So does a `$ref` to a URL or a file, which is never fetched.

    Patterns are ECMAScript regular expressions that match code points, as with the `u` flag.
    `[\\uD83D\\uDE00-\\uD83D\\uDE4F]` is a range of emoji, and `[^\\uD800-\\uDFFF]` accepts any
    character. UTF-16 surrogates, as in `\\uD83D[\\uDE00-\\uDE4F]`, match the characters that they
    encode, unless a group closes between the halves or the second half is a negated set.

    **Arguments.** An unknown field at any depth is an error, unless its type allows extras or a raw
    schema is composed with `allOf`. An array or object that arrives as JSON text is decoded, to a
    depth of 64, if the schema allows that container and no string in that position. This precedes
    storage, so extensions, approvers and the journal see the arguments that run. The arguments, or
    such a container, may also be a Python literal of up to 250,000 characters. An ambiguous
    literal, such as `'it''s'` or `'C:\\data'`, is returned to the model for correction.
    """
    check_options("tool", options, ToolOptions.__annotations__)
    if function is None:
        return partial(tool, **options)
    if isinstance(function, Tool):
        return function.replace(**options) if options else function
    return Tool(function, **options)
