"""Terminal prompts for decisions on pending calls, and for continuing past the step limit."""

import contextlib
import os
import sys
from copy import replace
from itertools import groupby
from typing import Any

import click
import msgspec

from loopwright.cli.input import can_prefill_line, read_attachment, read_line
from loopwright.cli.pending_calls import (
    WarningFilter,
    format_pending_call,
    get_choices,
    print_pending_call,
)
from loopwright.cli.rendering import format_count, quote_name, truncate_line
from loopwright.cli.terminal import format_json, print_error, print_status, style_text
from loopwright.errors import ConfigError, ToolError
from loopwright.journal.decisions import Remember
from loopwright.messages import Pending

type Choice = tuple[str, Any]
"""The name of an argument of `resume`, and a call's value in it."""

_REASON_PROMPT = "Reason for the model (optional): "


class DecisionPrompt:
    """One round of prompts. `warnings` omits the text that earlier rounds printed.

    Attributes:
        decisions: The `approve`, `deny` and `results` arguments of `resume`.
        covered_ids: The calls that were skipped, because an approval to remember covers them.
    """

    def __init__(self, warnings: WarningFilter) -> None:
        self.decisions: dict[str, dict[str, Any]] = {}
        self.covered_ids: set[str] = set()
        self._warnings = warnings
        self._remembered_scopes: set[tuple[str, str, str | None]] = set()

    def decide_calls(self, calls: list[Pending]) -> None:
        """Prompt for `calls` in order. Consecutive plain approvals share one prompt."""
        with contextlib.suppress(EOFError):
            for is_group, items in groupby(calls, _is_groupable):
                group = list(items)
                if not (is_group and len(group) > 1 and self._decide_group(group)):
                    for pending in group:
                        self._decide_call(pending)

    def _decide_group(self, calls: list[Pending]) -> bool:
        """Prompt once for `calls`. Return False if the user wants a prompt for each."""
        for number, pending in enumerate(calls, 1):
            print_pending_call(pending, self._warnings, f"{number}. ", abbreviate=True)
        _discard_typeahead()
        question = f"Run all {len(calls)} calls?"
        choice: Choice | None = None
        match _read_action(question, calls, ["[o]ne by one"]):
            case "o":
                return False
            case "y":
                choice = "approve", None
            case "a":
                choice = "approve", Remember()
            case "n":
                choice = "deny", read_line(_REASON_PROMPT).strip()
        for pending in calls:
            self._record_choice(pending, choice)
        return True

    def _decide_call(self, pending: Pending) -> None:
        if _get_scope_key(pending) in self._remembered_scopes:
            self.covered_ids.add(pending.id)
            return
        print_pending_call(pending, self._warnings, abbreviate=not pending.needs_result)
        _discard_typeahead()
        prompts = {"question": _prompt_for_answer, "external": _prompt_for_result}
        self._record_choice(
            pending, prompts.get(pending.reason, self._prompt_for_approval)(pending)
        )

    def _record_choice(self, pending: Pending, choice: Choice | None) -> None:
        if choice:
            action, value = choice
            self.decisions.setdefault(action, {})[pending.id] = value
            if value == Remember():
                self._remembered_scopes.add(_get_scope_key(pending))

    def _prompt_for_approval(self, pending: Pending) -> Choice | None:
        is_interrupted, shown_call = pending.reason == "interrupted", pending
        question = "Run it again?" if is_interrupted and not pending.unknown_writes else "Run it?"
        options = ["[e]dit", "give its [r]esult"] if is_interrupted else ["[e]dit"]
        while (action := _read_action(question, [shown_call], options)) == "e":
            arguments = _edit_arguments(shown_call.arguments)
            shown_call = replace(pending, arguments=arguments, error="")
            if arguments != pending.arguments:  # The preview and scope describe the original.
                scope = pending.remember_scope and "the edited value"
                shown_call = replace(shown_call, preview="", remember_scope=scope)
            print_pending_call(shown_call, self._warnings, abbreviate=True)
        edit = None if shown_call.arguments == pending.arguments else shown_call.arguments
        match action:
            case "y":
                return "approve", edit
            case "a":
                return "approve", Remember(edit)
            case "n":
                return "deny", read_line(_REASON_PROMPT).strip()
            case "r":
                return "results", read_line("Result: ")
        return None


def _is_groupable(pending: Pending) -> bool:
    return pending.reason in ("approval", "tainted") and not pending.error


def _get_scope_key(pending: Pending) -> tuple[str, str, str | None]:
    return pending.agent, pending.tool, pending.remember_scope


def _read_action(question: str, calls: list[Pending], extra_options: list[str]) -> str:
    """Ask `question` about `calls` with `extra_options`, and return the chosen option's letter."""
    options = ["[y]es", "[n]o", *extra_options]
    if any(
        format_pending_call(call, abbreviate=True) != format_pending_call(call) for call in calls
    ):
        options.append("[v]iew in full")
    if all(call.remember_scope is not None for call in calls):
        options.insert(1, "[a]lways")
        scopes = ", ".join(dict.fromkeys(map(_describe_scope, calls)))
        print_status(f"Always allows, for the rest of this session: {scopes}", "dim")
    options.append("[l]ater")
    letters: dict[str, str] = {}
    for option in options:
        letter, _, suffix = option.partition("[")[2].partition("]")
        letters |= dict.fromkeys([letter, (letter + suffix).split()[0]], letter)
    while True:
        action = letters.get(read_line(f"{question} {', '.join(options)}: ").strip().lower())
        if action == "v":
            lines = (line for call in calls for line in format_pending_call(call))
            click.echo_via_pager("\n".join(style_text(*line) for line in lines))
            _discard_typeahead()
        elif action:
            return action


def _describe_scope(pending: Pending) -> str:
    tool, scope = quote_name(pending.tool), pending.remember_scope
    return (
        f"{tool} for {quote_name(truncate_line(scope, 80))}" if scope else f"every call of {tool}"
    )


def confirm_more_steps(used_count: int, step_count: int) -> bool:
    """Ask whether a run that has no answer after `used_count` steps gets `step_count` more."""
    _discard_typeahead()
    prompt = (
        f"No answer after {format_count(used_count, 'step')}. "
        f"Continue for {step_count:,} more? [y]es, [n]o: "
    )
    with contextlib.suppress(EOFError):
        while (answer := read_line(prompt).strip().lower()) not in ("n", "no"):
            if answer in ("y", "yes"):
                return True
    return False


def _prompt_for_answer(pending: Pending) -> Choice | None:
    choices = get_choices(pending)
    hint = "a number or your own words; " if choices else ""
    answer = read_line(f"Answer ({hint}empty for later): ").strip()
    if answer not in choices:  # A choice may itself be a number.
        answer = {str(number): text for number, text in enumerate(choices, 1)}.get(answer, answer)
    return ("results", answer) if answer else None


def _prompt_for_result(pending: Pending) -> Choice | None:
    prompt = "Give its [r]esult, a [f]ile or an [e]rror, [d]eny, [l]ater: "
    while True:
        match read_line(prompt).strip().lower():
            case "r" | "result":
                return "results", read_line("Result: ")
            case "f" | "file":
                try:
                    path = os.path.expanduser(read_line("File: ").strip(" '\""))
                    return "results", read_attachment(path)
                except (ConfigError, OSError) as error:
                    print_error(error)
            case "e" | "error":
                return "results", ToolError(read_line("Error: "))
            case "d" | "deny":
                return "deny", read_line(_REASON_PROMPT).strip()
            case "l" | "later":
                return None


def _edit_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    text: str | None = format_json(arguments)
    try:
        if text and len(text) < 300 and can_prefill_line():
            text = read_line("Arguments: ", text)
        else:
            text = click.edit(format_json(arguments, indent=2), extension=".json")
        return msgspec.json.decode(text, type=dict[str, Any]) if text else arguments
    except (msgspec.DecodeError, RecursionError, click.ClickException) as error:
        print_status(f"The arguments were not changed: {error}", "red")
        return arguments


def _discard_typeahead() -> None:
    """Discard buffered input, so that a key pressed before the prompt cannot approve a call."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(0, termios.TCIFLUSH)
