"""An agent's tools, under names that every provider accepts."""

import hashlib
import re
from collections.abc import Container, Iterable

import msgspec

from loopwright.errors import ConfigError
from loopwright.messages import clean
from loopwright.models import ToolSpec
from loopwright.tools.definition import Tool
from loopwright.tools.predicates import check_predicates
from loopwright.tools.result_limits import read_result

_VALID_NAME_PATTERN = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class Toolbox:
    """The `tools` of one agent. Raises `ConfigError` if two have the same name.

    Attributes:
        tools: Every tool, by the name that the model uses.
        specs: The tools that are listed to the model, which excludes `unlisted_tools`.
        digest: A hash of `specs`.
    """

    def __init__(self, tools: Iterable[Tool], unlisted_tools: Container[Tool] = ()) -> None:
        unique_tools = dict.fromkeys(tools)
        if unique_tools:  # Always list the reader, because the tool list must not change.
            unique_tools.setdefault(read_result)
        self.tools: dict[str, Tool] = {}
        for tool in unique_tools:
            check_predicates(tool)
            if self.tools.setdefault(legal_name(tool.name), tool) is not tool:
                raise ConfigError(f"Duplicate tool name {tool.name!r}. Pass a distinct name=.")
        self.specs = tuple(
            ToolSpec(name, clean(tool.signature.description), tool.signature.schema)
            for name, tool in self.tools.items()
            if not (tool.hidden or tool in unlisted_tools)
        )
        self.names = tuple(spec.name for spec in self.specs)
        try:
            self.digest = hashlib.sha256(msgspec.json.encode(self.specs)).hexdigest()[:16]
        except (TypeError, ValueError) as error:
            raise ConfigError(f"A tool's schema is not JSON-serializable: {error}") from None


def legal_name(name: str) -> str:
    """Return the name under which the model calls the tool `name`. It is stable and distinct."""
    if _VALID_NAME_PATTERN.fullmatch(name):
        return name
    stem = re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]+", "_", name)[:57]
    return f"{stem}_{hashlib.sha256(clean(name).encode()).hexdigest()[:6]}"
