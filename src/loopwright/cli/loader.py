"""Import user code that is referenced as `file.py:name` or `package.module:name`."""

import annotationlib
import atexit
import contextlib
import functools
import gc
import inspect
import os
import re
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from importlib import import_module, util
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from loopwright.agent import Agent
from loopwright.cli.terminal import reserve_stdout
from loopwright.errors import ConfigError
from loopwright.tools import Tool

_NAME_PATTERN = r"[^\W\d]\w*"
_MODULE_PATTERN = rf"{_NAME_PATTERN}(?:\.{_NAME_PATTERN})*"


def is_agent_reference(text: str) -> bool:
    """Return whether the single argument `text` is an agent reference and not a prompt."""
    source, name = _split_reference(text)
    if name and _is_file_path(source):
        return not re.search(r"\s", source) or os.path.isfile(source)
    return bool(name and re.fullmatch(_MODULE_PATTERN, source))


def resolve_reference(reference: str) -> str:
    """Return `reference` with its file path, if it has one, made absolute."""
    source, name = _split_reference(reference)
    if _is_file_path(source):
        source = os.path.abspath(os.path.expanduser(source))
    return f"{source}:{name}" if name else source


@functools.cache
def load_agent(reference: str) -> Agent[Any]:
    """Return the Agent that `reference` names, calling it first if it is a factory function."""
    source, name = _split_reference(reference)
    module = _import_source(source)
    agent_names = [key for key, value in vars(module).items() if isinstance(value, Agent)]
    candidates = [key for key, value in vars(module).items() if _is_agent_or_factory(value)]
    hint = f"Its agents are: {', '.join(candidates)}." if candidates else "It defines no Agent."
    if not name and len(agent_names) != 1 and "agent" not in agent_names:
        raise ConfigError(f"Specify the agent as {source}:NAME. {hint}")
    name = name or (agent_names[0] if len(agent_names) == 1 else "agent")
    member = _get_member(module, source, name, hint)
    if inspect.isfunction(member) and not inspect.iscoroutinefunction(member):
        with _wrap_load_errors(reference):
            member = member()
    if not isinstance(member, Agent):
        raise ConfigError(f"{reference} is a {type(member).__name__}, not an Agent. {hint}")
    return member


def load_request_factory(reference: str) -> Callable[[Any], Any] | None:
    """Return the function that `reference` names, if it requires an argument: the request."""
    source, name = _split_reference(reference)
    member = getattr(_import_source(source), name, None) if name else None
    if not inspect.isfunction(member):
        return None
    try:
        inspect.signature(member, annotation_format=annotationlib.Format.STRING).bind()
    except TypeError:
        return member
    return None


def _is_agent_or_factory(value: object) -> bool:
    if not inspect.isfunction(value):
        return isinstance(value, Agent)
    # Annotations are not evaluated, because they may name types imported under TYPE_CHECKING.
    annotations = annotationlib.get_annotations(value, format=annotationlib.Format.STRING)
    return bool(re.match(r"(\w+\.)*Agent\b", annotations.get("return", "")))


def load_tools(reference: str) -> list[Callable[..., Any]]:
    """Return the tool or list at `reference`, or else its `@tool`s, or its public functions."""
    source, name = _split_reference(reference)
    module = _import_source(source)
    if name:
        member = _get_member(module, source, name)
        return list(member) if isinstance(member, list | tuple) else [member]
    members = [value for key, value in vars(module).items() if not key.startswith("_")]
    tools: list[Callable[..., Any]] = [value for value in members if isinstance(value, Tool)] or [
        value
        for value in filter(callable, members)
        if inspect.isfunction(inspect.unwrap(value))
        and value.__module__ == module.__name__
        and value.__name__ != "main"
    ]
    if not tools:
        raise ConfigError(f"{source} has no tools. Define a function in it, or mark one @lw.tool.")
    return list(dict.fromkeys(tools))


@contextlib.asynccontextmanager
async def open_deps(reference: str | None) -> AsyncIterator[Any]:
    """Yield the value that `reference` names, calling it once if it is a function or a class.

    The function may be async. A generator or a returned context manager is closed on exit.
    """
    if reference is None:
        yield None
        return
    source, name = _split_reference(reference)
    deps = _get_member(_import_source(source), source, name or "deps")
    async with contextlib.AsyncExitStack() as stack:
        if inspect.isasyncgenfunction(deps):
            deps = contextlib.asynccontextmanager(deps)
        elif inspect.isgeneratorfunction(deps):
            deps = contextlib.contextmanager(deps)
        if inspect.isroutine(deps) or inspect.isclass(deps):
            with _wrap_load_errors(reference):
                deps = deps()
                deps = await deps if inspect.iscoroutine(deps) else deps
                if isinstance(deps, contextlib.AbstractAsyncContextManager):
                    deps = await stack.enter_async_context(deps)
                elif isinstance(deps, contextlib.AbstractContextManager):
                    deps = stack.enter_context(deps)
        yield deps


def _split_reference(reference: str) -> tuple[str, str]:
    source, colon, name = reference.rpartition(":")
    return (source, name) if colon and re.fullmatch(_NAME_PATTERN, name) else (reference, "")


def _is_file_path(source: str) -> bool:
    return source.lower().endswith(".py")


def _get_member(module: ModuleType, source: str, name: str, hint: str = "") -> Any:
    if not hasattr(module, name):
        raise ConfigError(f"{source} has no attribute {name!r}. {hint}".strip())
    return getattr(module, name)


def _import_source(source: str) -> ModuleType:
    atexit.unregister(gc.freeze)  # Finalizers in user code may need to flush files.
    if _is_file_path(source):
        path = Path(source).expanduser().resolve()
        if not path.is_file():
            raise ConfigError(f"The file {source} does not exist.")
        with _wrap_load_errors(source):
            return _import_with_django_setup(lambda: _import_file(path))
    if not re.fullmatch(_MODULE_PATTERN, source):
        raise ConfigError(f"{source!r} does not have the form file.py:name or package.module:name.")
    _extend_sys_path(Path.cwd())
    with _wrap_load_errors(source):
        return _import_with_django_setup(lambda: import_module(source))


def _import_with_django_setup(import_source: Callable[[], ModuleType]) -> ModuleType:
    """Call `import_source`. If it needs Django's app registry, set up Django and call it again.

    Setup is deferred because a module may configure Django itself, or not use it at all.
    """
    try:
        return import_source()
    except Exception as error:
        exceptions = sys.modules.get("django.core.exceptions")
        needs_setup = exceptions and isinstance(error, exceptions.AppRegistryNotReady)
        if not needs_setup or not os.environ.get("DJANGO_SETTINGS_MODULE"):
            raise
    _extend_sys_path(Path.cwd())
    import_module("django").setup()
    return import_source()


def _import_file(path: Path) -> ModuleType:
    """Import `path` once, under the module name that sibling modules would use."""
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    _extend_sys_path(path.parent)
    if len(parts) > 1 and path.stem.isidentifier():
        _extend_sys_path(root)
        return import_module(".".join(parts))
    name = path.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and Path(file).resolve() == path:
            return sys.modules[name]
        name += "_"
    loader = SourceFileLoader(name, str(path))
    spec = util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _extend_sys_path(directory: Path) -> None:
    # Append, so that a user file such as email.py cannot shadow a lazily imported module.
    if str(directory) not in sys.path:
        sys.path.append(str(directory))


@contextlib.contextmanager
def _wrap_load_errors(reference: str) -> Iterator[None]:
    """Redirect output to stderr while `reference` loads, and convert exceptions to ConfigError."""
    try:
        with reserve_stdout():
            yield
    except (Exception, SystemExit) as error:
        source_path = Path(_split_reference(reference)[0]).expanduser().resolve()
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if Path(frame.filename) == source_path]
        location = f"{reference}, line {line_numbers[-1]}" if line_numbers else reference
        raise ConfigError(f"Cannot load {location}: {type(error).__name__}: {error}") from error
