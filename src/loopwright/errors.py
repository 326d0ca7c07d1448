"""The base exception, the exceptions that carry no data, and common argument checks."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class Error(Exception):
    """The base class of every loopwright error. `args` are as for any exception.

    `parameter` is the name of the parameter that the caller should change, if there is one.
    """

    parameter = ""

    def __init__(self, *args: object, parameter: str = "") -> None:
        super().__init__(*args)
        if parameter:
            self.parameter = parameter


class ConfigError(Error, ValueError):
    """An argument or setting is invalid. The message says what to change."""


class ToolError(Error):
    """Raise this in a tool to send the model this message, with secrets masked and no retry."""


class InternalToolError(ToolError):
    """A `ToolError` that quotes an unexpected exception, so end users must not see its message."""


class OutcomeUnknown(ToolError):
    """Raise this in a tool whose request was sent and may have taken effect.

    A write tool's outcome is also unknown after a timeout, a cancellation or a crash, or if a
    timeout or connection error is anywhere in its exception's chain. Those are recognised by class
    name, which covers the standard library, httpx, requests, urllib3, aiohttp, psycopg and the SDKs
    built on them.

    Until the outcome is resolved, a later call of the same tool is treated as follows:

    - With the same arguments, as the model wrote them or as they run, it is pending as
      `interrupted`, in any process and after any new prompt.
    - With other arguments, it is pending too, unless its `lock` key differs. This ends at the first
      new prompt after a run that answered or was cancelled without having crashed.
    - If the tool is `idempotent`, and was when the write started, it runs. The same arguments get
      the first call's `ctx.idempotency_key` and generated defaults.

    These rules cover a session together with its sub-agents, and forks and exports keep them. A
    sub-agent that fails after a write leaves its parent's call with an unknown outcome. Repeating a
    successful write with the same arguments also needs a decision if the model was not told of the
    success: its sub-agent failed, its result could not be converted, or an extension replaced the
    result.

    To resolve an outcome, approve the pending call that has the same arguments, or supply its
    result. A decision on a call with other arguments covers only that call.
    `Pending.unknown_writes` has the ids of the writes that a call may repeat, and `(await
    store.state(session)).unknown_writes` maps each id to its `tool` and `arguments`. `await
    store.resolve_write(session, id)` resolves one directly, also for a paused sub-agent.
    """


class SessionBusy(Error):
    """Another run has the session's lease, or took it over from this run.

    A run that cannot acquire the lease sends no request.
    """


class Suspended(Error):
    """The run released its session between steps after `ctx.suspend()`, and can be resumed."""


class UnknownSession(Error, LookupError):
    """The store has no session with this id for this user."""


class NotPending(Error):
    """A decision names an id that is not pending. Nothing was recorded or run."""


class NoOutput(Error):
    """`Result.output` was read from a run that has no answer."""


class StoreError(Error):
    """The store could not be read or written.

    If a save fails, the write tool whose start it was to record does not run.
    """


class MissingExtra(Error, ImportError):
    """A feature needs packages that the base install does not include."""


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Convert a failed import in the block to `MissingExtra` for the extra `name`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"The '{name}' extra is required ({error.name} is not installed). "
            f"In the loopwright checkout, run: pip install '.[{name}]'"
        ) from None


def check_count(name: str, value: object, minimum: int = 1) -> None:
    """Raise `ConfigError` unless `value`, the parameter `name`, is an int >= `minimum`."""
    if type(value) is not int or not minimum <= value < 2**63:
        raise ConfigError(f"{name} must be an integer of at least {minimum}, got {value!r:.80}.")


def check_type(name: str, value: object, types: Any, expected: str) -> None:
    """Raise `ConfigError` unless `value`, the parameter `name`, is an instance of `types`.

    `expected` describes them. The message omits `value`, which may be a misplaced secret.
    """
    if not isinstance(value, types):
        raise ConfigError(f"{name} must be {expected}, got {type(value).__name__}.")


def check_iterable(name: str, value: object, expected: str) -> None:
    """Raise `ConfigError`, quoting `name` and `expected`, unless `value` is a non-text iterable."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ConfigError(f"{name} must be {expected}, got {type(value).__name__}.")


def check_flags(**flags: object) -> None:
    """Raise `ConfigError` unless each of `flags` is a bool. The string "false" would be true."""
    for name, value in flags.items():
        check_type(name, value, bool, "a bool")


def check_seconds(name: str, value: Any, *, allow_zero: bool = False) -> None:
    """Require that `value`, the parameter `name`, is finite and positive, or 0 if `allow_zero`."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and (0 < value < math.inf or (allow_zero and value == 0))):
        raise ConfigError(f"{name} must be a positive number of seconds, got {value!r:.80}.")


def parse_strings[T: str](name: str, value: Iterable[T]) -> list[T]:
    """Return `value`, the parameter `name`, as a list. A string is one item."""
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items: list[Any] = list(value) if is_collection else [value]
    for item in items:
        check_type(name, item, str, "a string or a list of strings")
    return items


def parse_path(name: str, value: str | os.PathLike[str]) -> Path:
    """Return `value`, the parameter `name`, as an absolute path without `~` or symlinks."""
    check_type(name, value, str | os.PathLike, "a path")
    if "\0" in (path := os.fsdecode(value)):
        raise ConfigError(f"{name} must be a path with no NUL character, got {path!r:.80}.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def parse_directory(name: str, value: str | os.PathLike[str]) -> Path:
    """Like `parse_path`, but `value`, the parameter `name`, must be an existing directory."""
    if not (path := parse_path(name, value)).is_dir():
        raise ConfigError(f"{name} must be a directory, got {path}.")
    return path


_EQUIVALENT_OPTIONS = {
    "system": "instructions=",
    "system_prompt": "instructions=",
    "max_steps": "Budget(steps=)",
    "max_turns": "Budget(steps=)",
    "max_tokens": "lw.model(name, max_tokens=)",
    "temperature": "lw.model(name, temperature=)",
    "top_p": "lw.model(name, top_p=)",
    "api_key": "lw.model(name, api_key=)",
    "base_url": "lw.model(name, base_url=)",
    "message_history": "history=",
    "response_format": "output_type=",
}
"""Option names from other libraries, and what to write here."""


def check_options(function_name: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise `ConfigError` for `function_name` if any of `names` is not among `valid_names`."""
    for name in names:
        if name not in valid_names:
            hint = f"Its options are {', '.join(valid_names)}"
            if name in _EQUIVALENT_OPTIONS:
                hint = f"Use {_EQUIVALENT_OPTIONS[name]}"
            raise ConfigError(f"{function_name} has no option {name!r}. {hint}.")
