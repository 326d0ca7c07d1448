"""An agent's extensions, compiled to hook chains, and the tools and instructions that they add."""

import hashlib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from types import CoroutineType
from typing import Any, NamedTuple

from loopwright import threads
from loopwright.config import AgentConfig
from loopwright.context import Context
from loopwright.errors import ConfigError
from loopwright.extension import Extension, Order, adapt_callback, list_own_extensions
from loopwright.journal.entries import Setup, encode
from loopwright.messages import Prompt, clean
from loopwright.output import FINAL_ANSWER
from loopwright.tools import Tool, tool
from loopwright.tools.toolbox import Toolbox

type Hook = Callable[..., Any]

_build_locks = threads.KeyedSemaphore()


class RequestConfig(NamedTuple):
    """The `setup`, `toolbox` and `native_schema` with which every request of a run starts."""

    setup: Setup
    toolbox: Toolbox
    native_schema: dict[str, Any] | None  # The output schema, if the provider enforces it.


class Middleware:
    """The sorted hooks of the agent `config`, and of the extensions `inherited` from a router.

    Attributes:
        explicit_extensions: The inherited extensions and the agent's own, without the defaults.
        screens_replies: Whether an extension may block or rewrite the answer in a reply.
        observes_cost: Whether a hook receives replies whose cost it may read.
        context_window: The smallest window of the agent's models, once it has been looked up.
        budget: The agent's budget, with the extensions' `default_steps`.
    """

    def __init__(self, config: AgentConfig[Any], inherited: Sequence[Extension]) -> None:
        self.config, approver = config, config.approver
        self.approver = None if approver is None else adapt_callback(approver, "approver")
        own_extensions = list_own_extensions(config.extensions, config.tools)
        added_extensions = [item for item in own_extensions if item not in inherited]
        self.explicit_extensions = (*inherited, *added_extensions)
        defaults = [
            default
            for default in config.get_default_extensions()
            if not any(isinstance(item, type(default)) for item in self.explicit_extensions)
        ]
        extensions = sorted([*self.explicit_extensions, *defaults], key=lambda item: item.order)
        self.extensions = tuple(extensions)
        self.screens_content = any(extension.screens_content for extension in extensions)
        self.screens_replies = any(
            item.screens_content if item.screens_replies is None else item.screens_replies
            for item in extensions
        )
        stages = {stage for extension in extensions for stage in extension._secret_stages}
        self.secret_stages = tuple(sorted(stages))
        self.context_window: int | None = None
        self.budget = config.budget
        step_limits = [item.default_steps for item in extensions if item.default_steps]
        if step_limits and "steps" not in config.budget.declared_limits:
            self.budget = config.budget.override({"steps": max(step_limits)})
        self.admit = _collect_hooks(extensions, "admit")
        self.wrap_run = _build_run_hooks([item for item in extensions if item not in inherited])
        self.wrap_model = _collect_hooks(extensions, "wrap_model")
        self.wrap_attempt = _collect_hooks(extensions, "wrap_attempt")
        self.wrap_tool = _collect_hooks(extensions, "wrap_tool")
        self.watch = _collect_hooks(extensions, "watch")
        self.observes_cost = bool(self.wrap_attempt or self.watch)
        self._tool_hooks = _collect_hooks(config.extensions, "tools")
        self._arrangement_hooks = _collect_hooks(config.extensions, "arrange_tools")
        own_and_default_extensions = [
            item for item in extensions if item in own_extensions + defaults
        ]
        self._instruction_hooks = _collect_hooks(own_and_default_extensions, "instructions")
        self._provider_digest = _hash_provider_tools(config)
        self.base_request_config = self._build_static_config([])
        self._tool_cache: tuple[list[Tool], RequestConfig] = [], self.base_request_config

    async def build_request_config(self, ctx: Context[Any]) -> RequestConfig:
        """Call the `tools` and `instructions` hooks for the run `ctx`."""
        added_tools = [item for hook in self._tool_hooks for item in await hook(ctx)]
        cached_tools, static_config = self._tool_cache
        if added_tools != cached_tools:
            static_config = await self._update_tool_cache(added_tools)

        instructions = self.config.instructions
        if not (callable(instructions) or self._instruction_hooks):
            return static_config
        parts = [await threads.call(instructions, ctx) if callable(instructions) else instructions]
        parts += [await hook(ctx) for hook in self._instruction_hooks]
        for part in parts:
            if not isinstance(part, str | None):
                raise ConfigError(
                    f"An instructions function must return a str, got {type(part).__name__}."
                )
        return self._build_config(parts, static_config.toolbox, static_config.native_schema)

    def find_toolbox(self, digest: str) -> Toolbox | None:
        """Return the agent's own or most recently used toolbox, if it has `digest`."""
        toolboxes = self.base_request_config.toolbox, self._tool_cache[1].toolbox
        return next((toolbox for toolbox in toolboxes if toolbox.digest == digest), None)

    async def _update_tool_cache(self, added_tools: list[Tool]) -> RequestConfig:
        """Return the configuration with `added_tools`, built on a thread because it is slow."""
        await _build_locks.acquire(self)  # Concurrent runs must not start one thread each.
        try:
            if added_tools != self._tool_cache[0]:
                static_config = await threads.in_thread(self._build_static_config, added_tools)
                self._tool_cache = added_tools, static_config
            return self._tool_cache[1]
        finally:
            _build_locks.release(self)

    def _build_static_config(self, added_tools: list[Tool]) -> RequestConfig:
        """Return the configuration with `added_tools`, omitting run-dependent instructions."""
        config, output = self.config, self.config.output
        tools = [*config.tools, *map(tool, added_tools)]
        unlisted_tools = set[Tool]()
        for hook in self._arrangement_hooks:
            arrangement = hook(tools)
            tools = [*arrangement.added_tools, *tools]
            unlisted_tools.update(arrangement.unlisted_tools)
        parts = [] if callable(config.instructions) else [config.instructions]
        if output and output.is_native(config.models, bool(tools)):
            return self._build_config(parts, Toolbox(tools, unlisted_tools), output.schema)
        toolbox = Toolbox([*tools, output.tool] if output else tools, unlisted_tools)
        return self._build_config(parts, toolbox, None)

    def _build_config(
        self, parts: list[str], toolbox: Toolbox, native_schema: dict[str, Any] | None
    ) -> RequestConfig:
        if self.config.output and not native_schema:
            parts = [*parts, f"When you have the answer, give it by calling {FINAL_ANSWER}."]
        instructions = clean("\n\n".join(filter(None, parts)))
        digests = toolbox.digest, self._provider_digest
        setup = Setup(self.config.name, instructions, toolbox.names, *digests, self.secret_stages)
        return RequestConfig(setup, toolbox, native_schema)


def _hash_provider_tools(config: AgentConfig[Any]) -> str:
    """Return a digest of the `provider_tools` of the models in `config`, or "" if none has any."""
    tools = [item for model in config.models for item in getattr(model, "provider_tools", ())]
    return hashlib.sha256(encode(tools)).hexdigest()[:16] if tools else ""


def get_middleware(config: AgentConfig[Any], inherited: tuple[Extension, ...] = ()) -> Middleware:
    """Return the middleware of `config` under the `inherited` extensions, building it once."""
    key = tuple(map(id, config.get_default_extensions() + inherited))  # The value keeps them alive.
    middleware: Middleware | None = config.middleware_cache.get(key)
    if middleware is None:
        middleware = config.middleware_cache[key] = Middleware(config, inherited)
    return middleware


def chain_hooks[A, B](
    hooks: Sequence[Hook], inner_hook: Callable[[A], Awaitable[B]], *arguments: Any
) -> Callable[[A], Awaitable[B]]:
    """Nest `hooks` around `inner_hook`, first outermost, as `hook(*arguments, value, proceed)`."""
    for hook in reversed(hooks):
        inner_hook = partial(_call_hook, hook, arguments, inner_hook)
    return inner_hook


async def admit_prompt(hooks: Sequence[Hook], ctx: Context[Any], prompt: Prompt) -> Prompt:
    """Return `prompt` after passing it, with `ctx`, through each `admit` hook in `hooks`."""
    for hook in hooks:
        prompt = await hook(ctx, prompt)
        if not isinstance(prompt, Prompt):
            raise ConfigError(f"{hook.__qualname__} must return the prompt, got {prompt!r:.60}.")
    return prompt


async def _call_hook(hook: Hook, arguments: tuple[Any, ...], proceed: Hook, value: Any) -> Any:
    outcome = await hook(*arguments, value, proceed)
    if outcome is None or type(outcome) is CoroutineType:  # It would otherwise fail much later.
        raise ConfigError(
            f"{hook.__qualname__} must return a result, as in `return await proceed(...)`, "
            f"got {type(outcome).__name__}."
        )
    return outcome


def _build_run_hooks(extensions: Sequence[Extension]) -> list[Hook]:
    """Return the `wrap_run` hooks of `extensions`, with the `admit` hooks as one of them."""
    admit_hooks = _collect_hooks(extensions, "admit")

    async def admit(ctx: Context[Any], prompt: Prompt | None, proceed: Hook) -> Any:
        return await proceed(prompt and await admit_prompt(admit_hooks, ctx, prompt))

    return [
        *_collect_hooks([item for item in extensions if item.order < Order.ADMISSION], "wrap_run"),
        *([admit] if admit_hooks else []),
        *_collect_hooks([item for item in extensions if item.order >= Order.ADMISSION], "wrap_run"),
    ]


def _collect_hooks(extensions: Sequence[Extension], name: str) -> list[Hook]:
    """Return the methods called `name` that `extensions` override."""
    hooks = [getattr(extension, name) for extension in extensions]
    base_hook = getattr(Extension, name)
    return [hook for hook in hooks if getattr(hook, "__func__", None) is not base_hook]
