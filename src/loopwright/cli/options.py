"""Options that several commands share, and the stores that they select."""

import functools
import os
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from loopwright.agent import Agent
from loopwright.folders import data_folder
from loopwright.store import Store, open_store

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

NO_LIMIT = 2**31 - 1
"""A `limit` for store queries that returns every row."""

repeatable_option = functools.partial(click.option, multiple=True)
store_option = click.option(
    "--store",
    metavar="URL",
    envvar="LOOPWRIGHT_STORE",
    show_envvar=True,
    help="A SQLite file or postgresql:// URL. Defaults to the agent's store, or else runs.db in "
    "your data directory.",
)
deps_option = click.option(
    "--deps",
    metavar="FILE.py:NAME",
    help="The value of ctx.deps, or a function or class that is called once to create it. It may "
    "be async. A generator or context manager is closed at exit.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
by_option = click.option("--by", metavar="NAME", help="The name to record. Defaults to your login.")


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return a decorator equivalent to `decorators` written from top to bottom."""
    return lambda command: functools.reduce(
        lambda function, decorate: decorate(function), reversed(decorators), command
    )


def omit_none(**arguments: Any) -> dict[str, Any]:
    """Return the `arguments` that are not None. An explicit `user=None` means anonymous."""
    return {name: value for name, value in arguments.items() if value is not None}


def parse_timestamp(text: str) -> float:
    """Convert `text`, an ISO date (UTC by default) or an age such as 7d, to Unix time."""
    # "m" is omitted because it is ambiguous between minutes and months.
    unit_seconds = {"s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|min|h|d|w)", text.strip().lower()):
        return max(time.time() - float(age[1]) * unit_seconds[age[2]], 0)
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        expected = "a date such as 2027-01-31 or an age such as 30min, 12h, 7d or 4w"
        raise click.BadParameter(f"Expected {expected}, got {text!r}.") from None
    if (timestamp := date.replace(tzinfo=date.tzinfo or UTC).timestamp()) > time.time():
        raise click.BadParameter(f"{text} is in the future.")
    return max(timestamp, 0)


timestamp_option = functools.partial(click.option, type=parse_timestamp, metavar="WHEN")


def get_data_directory() -> Path:
    directory = data_folder()
    if os.environ.get("LOOPWRIGHT_HOME"):  # Make it absolute, because a resume may call chdir.
        os.environ["LOOPWRIGHT_HOME"] = str(directory)
    return directory


def get_default_store_path() -> Path:
    return get_data_directory() / "runs.db"


def build_database_url(location: str) -> str:
    """Return `location` if it is a URL, or else the SQLite URL of that path."""
    return location if "://" in location else f"sqlite:///{Path(location).expanduser().resolve()}"


def select_store(store: str | None, agent: Agent[Any] | None = None) -> Store:
    """Return the store at `store`, or else the durable store of `agent`, or else the default."""
    if store:
        return open_store(build_database_url(store))
    if agent and agent.store.database.durable:
        return agent.store
    return open_store(get_default_store_path())


def start_tracing() -> None:
    """Configure OpenTelemetry if any OTEL_* variable is set. Call this before running an agent."""
    if any(name.startswith("OTEL_") for name in os.environ):
        from loopwright.extensions.tracing import configure_from_environment

        configure_from_environment()
