"""The settings of an agent, which are all that the runtime and extensions need of it."""

from collections.abc import Callable
from typing import Any, Self
from weakref import WeakKeyDictionary, WeakSet

from loopwright.budget import Budget
from loopwright.models import Model
from loopwright.output import OutputType
from loopwright.store import Store
from loopwright.tools import Tool

SETTING_NAMES = (
    "name",
    "instructions",
    "tools",
    "output_type",
    "budget",
    "store",
    "extensions",
    "approver",
)


class AgentConfig[Output = str]:
    """The validated, immutable settings of an `Agent`, which adds the methods that run it.

    `models` is its `model` as a tuple. `name`, `instructions`, `tools`, `budget`, `store`,
    `extensions` and `approver` are its parameters of the same names.

    Attributes:
        output: The schema and parser for `output_type`, or None for text.
        middleware_cache: The runtime's compiled hooks for this agent.
    """

    models: tuple[Model, ...]
    name: str
    instructions: str | Callable[..., Any]
    tools: tuple[Tool, ...]
    output_type: Any
    budget: Budget
    store: Store
    extensions: tuple[Any, ...]
    approver: Callable[..., Any] | None
    output: OutputType | None
    middleware_cache: dict[tuple[int, ...], Any]

    def __setattr__(self, name: str, value: object) -> None:
        if name != "__orig_class__":
            raise AttributeError(f"An Agent is immutable. Use agent.replace({name}=...).")

    def __repr__(self) -> str:
        return f"<Agent {self.name} on {', '.join(model.name for model in self.models)}>"

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, which are parameters of `Agent`.

        The copy shares the store by default. `store=None` gives it a new one in memory.
        """
        settings = {name: getattr(self, name) for name in SETTING_NAMES}
        constructor: Callable[..., Self] = type(self)
        copy = constructor(changes.pop("model", None) or self.models, **settings | changes)
        _ancestors_by_copy[copy] = WeakSet([self, *_ancestors_by_copy.get(self, ())])
        return copy

    def get_default_extensions(self) -> tuple[Any, ...]:
        """Return the extensions that apply unless `extensions` has one of the same class."""
        return ()


_ancestors_by_copy = WeakKeyDictionary[AgentConfig[Any], WeakSet[AgentConfig[Any]]]()


def list_copies(config: AgentConfig[Any]) -> list[AgentConfig[Any]]:
    """Return the agents that `replace` has derived from `config`, directly or not."""
    return [copy for copy, ancestors in _ancestors_by_copy.items() if config in ancestors]
