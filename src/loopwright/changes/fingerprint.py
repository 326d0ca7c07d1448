"""A hash of the settings and code that determine an agent's answers, stable across processes."""

import contextlib
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import fields
from datetime import date, timedelta
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from loopwright.config import AgentConfig
from loopwright.extension import Extension
from loopwright.models import Model
from loopwright.store import Store
from loopwright.tools import Tool

_SCALAR_TYPES = (str, bytes, Number, type(None), PurePath, Enum, date, timedelta)
_MODEL_SETTINGS = (
    *("name", "origin", "max_tokens", "context_window", "effort", "temperature", "top_p"),
    *("extra", "provider_tools", "_script"),
)
_RUN_TIME_ATTRIBUTES = {
    "MCP": ("_tool_lists", "_resources", "_retry_times"),
    "ToolSearch": ("_index",),
}
"""The attributes that change while an agent runs, by the name of loopwright's class."""
_LIBRARY_DIRECTORIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
_MAX_DEPTH = 60
_MAX_HASHED_FILE_BYTES = 1 << 20
_GENERATED_DIRECTORIES = {"__pycache__", "node_modules", ".git", ".venv"}


def compute_fingerprint(*values: Any) -> str:
    """Return a hash of `values`, and of the application's code and data that they refer to.

    It cannot cover what code reads at run time, such as a file. See `setups` for that.
    """
    return _Hasher().hash_value(values, 0)[:32]


def list_agents(agent: AgentConfig[Any]) -> list[AgentConfig[Any]]:
    """Return `agent`, and every agent that its tools and extensions refer to."""
    hasher = _Hasher()
    hasher.hash_value(agent, 0)
    return hasher.agents


class _Hasher:
    def __init__(self) -> None:
        self.agents: list[AgentConfig[Any]] = []
        # Each visited object is kept alive, so that its id is not reused.
        self._digests: dict[int, tuple[Any, str]] = {}

    def hash_value(self, value: Any, depth: int) -> str:
        if isinstance(value, _SCALAR_TYPES):
            return repr(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "cycle"
            members = _list_members(value) if depth < _MAX_DEPTH else ()
            if isinstance(value, AgentConfig):
                self.agents.append(value)
            elif isinstance(value, Extension):  # Such as the bundled files of skills.
                members = [*members, *map(_hash_directory, value.exposed_directories)]
            parts = [self.hash_value(member, depth + 1) for member in members]
            if isinstance(value, set | frozenset):
                parts.sort()
            text = "\0".join([type(value).__qualname__, *parts])
            digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
            self._digests[id(value)] = value, digest
        return self._digests[id(value)][1]


def _hash_directory(directory: Path) -> str:
    """Return a hash of the files in `directory`. A large file contributes its size and mtime."""
    digest = hashlib.sha256()
    for parent, directory_names, file_names in Path(directory).walk():
        directory_names[:] = sorted(set(directory_names) - _GENERATED_DIRECTORIES)
        for path in filter(os.path.isfile, (parent / name for name in sorted(file_names))):
            digest.update(os.fsencode(path.relative_to(directory)) + b"\0")
            with contextlib.suppress(OSError):  # The agent cannot read it either.
                if (info := path.stat()).st_size > _MAX_HASHED_FILE_BYTES:
                    digest.update(b"%d %d" % (info.st_size, info.st_mtime_ns))
                else:
                    digest.update(path.read_bytes())
    return digest.hexdigest()


def _list_members(value: Any) -> Iterable[Any]:
    """Return the values on which the behaviour of `value` depends."""
    match value:
        case list() | tuple() | set() | frozenset():
            return list(value)
        case dict():
            return list(value.items())
        case AgentConfig():
            schema = value.output.schema if value.output else None
            settings = value.name, value.instructions, value.models, value.tools, value.extensions
            return *settings, value.approver, value.budget, value.output_type, schema
        case Tool():
            options = [getattr(value, item.name) for item in fields(value)]
            return *options, value.signature.description, value.signature.schema
        case Model() if _is_own_module(type(value).__module__):
            return [getattr(value, name, None) for name in _MODEL_SETTINGS]
        case FunctionType():
            return _list_function_members(value)
        case CodeType():
            return value.co_code, value.co_consts, value.co_names
        case CellType():
            try:
                return [value.cell_contents]
            except ValueError:  # The variable is not assigned.
                return ()
        case MethodType() | staticmethod() | classmethod():
            return value.__func__, getattr(value, "__self__", None)
        case property():
            return [value.fget]
        case partial():
            return value.func, value.args, value.keywords
        case re.Pattern():
            return value.pattern, value.flags
        case ModuleType():
            return [value.__name__]
        case type() if _is_application_module(value.__module__):
            members = [item for item in vars(value).items() if not item[0].startswith("__")]
            return value.__qualname__, value.__bases__, vars(value).get("__call__"), members
        case type():
            return [value.__qualname__]
        case Store():
            return ()
    module = type(value).__module__
    if _is_own_module(module) and type(value).__name__ == "ServerClient":
        return [value.config]  # Its other attributes are the state of its MCP connection.
    if _is_own_module(module) or _is_application_module(module) or module == "types":
        slots = getattr(value, "__struct_fields__", None) or getattr(value, "__slots__", ())
        attributes = dict(getattr(value, "__dict__", {}))
        for base in type(value).__mro__:
            if _is_own_module(base.__module__):
                for name in _RUN_TIME_ATTRIBUTES.get(base.__name__, ()):
                    attributes.pop(name, None)
        return type(value), attributes, [getattr(value, name, None) for name in slots]
    # A library's object contributes only its public text, such as a template's, and what it wraps.
    return [
        item
        for name, item in dict(getattr(value, "__dict__", {})).items()
        if name == "__wrapped__" or (isinstance(item, str) and not name.startswith("_"))
    ]


def _list_function_members(function: FunctionType) -> list[Any]:
    members = [function.__closure__, function.__defaults__, function.__kwdefaults__]
    module = function.__globals__.get("__name__", "")
    if _is_own_module(module):
        return [function.__qualname__, *members]
    if not _is_application_module(module):
        return [function.__code__, *members]
    names = sorted(_collect_names(function.__code__))
    return [function.__code__, *members, *_list_globals(function.__globals__, names, set())]


def _list_globals(namespace: Mapping[str, Any], names: list[str], visited: set[str]) -> list[Any]:
    """Return the values of `names` in `namespace`, and in modules among them not yet `visited`."""
    values = [namespace[name] for name in names if name in namespace]
    for module in [value for value in values if isinstance(value, ModuleType)]:
        if module.__name__ not in visited and _is_application_module(module.__name__):
            visited.add(module.__name__)
            values += _list_globals(vars(module), names, visited)
    return values


def _collect_names(code: CodeType) -> set[str]:
    nested_code = (item for item in code.co_consts if isinstance(item, CodeType))
    return set(code.co_names).union(*map(_collect_names, nested_code))


def _is_own_module(name: str) -> bool:
    return name.partition(".")[0] == "loopwright"


def _is_application_module(name: str) -> bool:
    """Return whether the module `name` is not loopwright, the standard library or a dependency."""
    if _is_own_module(name) or name.partition(".")[0] in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(name), "__file__", None)
    return not (path and any(map(Path(path).is_relative_to, _LIBRARY_DIRECTORIES)))
