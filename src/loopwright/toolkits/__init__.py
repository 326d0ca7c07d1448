"""Built-in toolkits. Each returns a list of tools: `tools=[*files("."), *web()]`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from loopwright.toolkits._files.tools import files
    from loopwright.toolkits._questions import questions
    from loopwright.toolkits._shell import shell
    from loopwright.toolkits._sql import sql
    from loopwright.toolkits._web.fetch import web
    from loopwright.toolkits._workspace.tools import workspace

__all__ = ["files", "questions", "shell", "sql", "web", "workspace"]

# Without the underscore, importing a module would shadow the function with the same name.
_MODULES = {
    "files": "_files.tools",
    "questions": "_questions",
    "shell": "_shell",
    "sql": "_sql",
    "web": "_web.fetch",
    "workspace": "_workspace.tools",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
