"""Validation of the arguments of `Agent` and its methods."""

import inspect
import re
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from loopwright.budget import Budget
from loopwright.config import AgentConfig
from loopwright.errors import ConfigError, check_flags, check_iterable, check_type
from loopwright.extension import Extension
from loopwright.journal.decisions import build_decisions
from loopwright.journal.entries import now
from loopwright.journal.names import check_name
from loopwright.journal.run_request import RunRequest
from loopwright.messages import Media, Prompt, build_prompt
from loopwright.models import Model, model
from loopwright.runtime.imported_history import parse_history
from loopwright.tools import Tool, tool

type Input = str | Media | Prompt | Sequence[str | Media]


def build_start_request(prompt: Input, options: Mapping[str, Any]) -> RunRequest:
    """Return the request for `run(prompt, **options)`."""
    key = options.get("key")
    check_name("key", key)
    check_type("session", options.get("session"), str | None, "a string")
    if key and not options.get("session"):
        raise ConfigError(f"key= requires session=, got key={key!r:.80} and no session.")
    history, keep_pending = options.get("history"), options.get("keep_pending", False)
    check_flags(keep_pending=keep_pending)
    messages = () if history is None else parse_history(history)
    limits = _parse_limits(options)
    return RunRequest(
        build_prompt(prompt, now()), key or "", (), limits, None, messages, keep_pending
    )


def build_resume_request(session: str, options: Mapping[str, Any]) -> RunRequest:
    """Return the request for `resume(session, **options)`."""
    check_name("session", session or "")
    approve, deny = options.get("approve", ()), options.get("deny", ())
    by, remember = options.get("by"), options.get("remember", False)
    decisions = build_decisions(approve, deny, options.get("results"), by, remember)
    return RunRequest(None, "", decisions, _parse_limits(options))


def _parse_limits(options: Mapping[str, Any]) -> dict[str, Any]:
    return parse_budget(options["budget"]).declared_limits if "budget" in options else {}


def parse_budget(budget: Budget | None) -> Budget:
    check_type("budget", budget, Budget | None, "a Budget, as in budget=lw.Budget(usd=0.50)")
    return budget or Budget()


def parse_models(value: Any) -> tuple[Model, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    models = tuple(model(item) if isinstance(item, str) else item for item in items)
    expected = "'provider:name', a Model, or a list of those"
    if not models:
        raise ConfigError(f"model must be {expected}, got an empty list.")
    for item in models:
        check_type("model", item, Model, expected)
    return models


def parse_tools(functions: Iterable[Callable[..., Any]]) -> tuple[Tool, ...]:
    check_iterable("tools", functions, "a list, as in tools=[...]")
    return tuple(map(_parse_tool, functions))


def _parse_tool(value: Any) -> Tool:
    hints = get_annotations(value, format=Format.STRING) if inspect.isroutine(value) else {}
    if isinstance(value, list):
        hint = "is a list. Unpack it: tools=[*files('.'), ...]"
    elif isinstance(value, Extension):
        hint = "is an extension. It goes in extensions=[...]"
    elif isinstance(value, AgentConfig):
        hint = "is an agent. Use its .as_tool()"
    elif inspect.isclass(value) and "__call__" in vars(value):
        hint = "is a class. Pass an instance"
    elif re.fullmatch(r"(list\[)?(lw\.)?Tool\]?", hints.get("return", "")):
        hint = "returns tools. Call it, and list what it returns"
    else:
        return tool(value)
    raise ConfigError(f"In tools, {value!r:.60} {hint}.")


def parse_extensions(values: Iterable[Extension]) -> tuple[Extension, ...]:
    check_iterable("extensions", values, "a list, as in extensions=[...]")
    extensions = tuple(values)
    for extension in extensions:
        if not isinstance(extension, Extension):
            hint = f" Write {extension.__name__}()." if inspect.isclass(extension) else ""
            raise ConfigError(f"{extension!r:.60} is not an instance of Extension.{hint}")
    return extensions


def parse_instructions(instructions: Any) -> Any:
    try:
        if not isinstance(instructions, str | None):
            inspect.signature(instructions, annotation_format=Format.STRING).bind("ctx")
    except TypeError:
        raise ConfigError(
            "instructions must be a str or a callable that accepts the context, "
            f"got {type(instructions).__name__}."
        ) from None
    except ValueError:  # Some built-in functions have no signature.
        pass
    return instructions or ""
