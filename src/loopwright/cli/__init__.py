"""The `loopwright` command group, which imports each subcommand on first use."""

import atexit
import gc
import io
import os
import sys
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import click

from loopwright.cli.terminal import ExitCode, get_exit_code, print_error, print_status

# The module and summary of each command, by help section.
_HELP_SECTIONS = {
    "Run": {
        "run": ("run", "Run one prompt, or a batch of prompts."),
        "chat": ("run", "Start an interactive chat with an agent."),
        "eval": ("evaluate", "Score an agent on cases, and compare it with a baseline."),
        "resume": ("resume", "Continue a run that paused, halted or crashed."),
        "rewind": ("resume", "Remove a session's last turns, or regenerate an answer."),
        "send": ("resume", "Queue a message for a session's next step."),
        "cancel": ("resume", "Cancel a run in any process."),
    },
    "Approve": {
        "pending": ("reports", "List pending tool calls."),
        "approve": ("resume", "Approve a pending call."),
        "deny": ("resume", "Deny a pending call."),
        "answer": ("resume", "Answer a question, or supply an external call's result."),
        "approvals": ("reports", "List a session's remembered approvals."),
        "revoke": ("resume", "Revoke a remembered approval."),
        "resolve": ("resume", "Mark a write with an unknown outcome as checked."),
        "clear-taint": ("resume", "Mark the text that a session has read as trusted."),
    },
    "Inspect": {
        "runs": ("reports", "List sessions."),
        "show": ("show", "Show a session's steps, with duration and cost."),
        "usage": ("reports", "Report spend by user, model and day."),
        "replay": ("replay", "Compare the current agent with a recorded session."),
        "fork": ("replay", "Start a new session from a step of another."),
        "ui": ("serve", "Open the web page for a store."),
    },
    "Manage": {
        "export": ("maintenance", "Export sessions as JSON Lines."),
        "import": ("maintenance", "Import exported sessions."),
        "delete": ("maintenance", "Delete sessions, or all of a user's data."),
        "prune": ("maintenance", "Delete old sessions."),
        "memory": ("memory", "List, add and delete long-term memories."),
    },
    "Serve": {
        "serve": ("serve", "Serve an agent over HTTP, with the web page."),
        "mcp": ("serve", "Serve an agent as an MCP server."),
        "worker": ("serve", "Run an agent as a Temporal worker."),
    },
}
_MODULE_NAMES = {name: row[0] for table in _HELP_SECTIONS.values() for name, row in table.items()}


class _LazyGroup(click.Group):
    """Load commands from their modules, and convert exceptions to a message and an exit code."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_NAMES:
            if ctx.resilient_parsing:  # Shell completion must not fail.
                return None
            names = get_close_matches(cmd_name, _MODULE_NAMES, 1)
            hint = f"Did you mean {names[0]!r}?" if names else 'For a prompt: loopwright run "..."'
            ctx.fail(f"No such command {cmd_name!r}. {hint}")
        members = vars(import_module(f"{__name__}.commands.{_MODULE_NAMES[cmd_name]}")).values()
        commands = (member for member in members if isinstance(member, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULE_NAMES))
        for heading, table in _HELP_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), row[1]) for name, row in table.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            print_status("")
            ctx.exit(get_exit_code(interrupt))
        except BrokenPipeError:
            # Python flushes stdout at exit, which would raise BrokenPipeError again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(ExitCode.BROKEN_PIPE)
        except click.ClickException, click.Abort, click.exceptions.Exit:
            raise
        except Exception as error:
            print_error(error)
            ctx.exit(get_exit_code(error))


@click.group(
    "loopwright",
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="loopwright")
def main() -> None:
    """Run LLM agents, approve their tool calls, and inspect their sessions.

    \b
      loopwright run "What time is it in Tokyo?"
      loopwright run support.py:agent "Refund order 17"

    `python -m loopwright` is the same command.

    \b
    Environment variables:
      LOOPWRIGHT_HOME     The data directory.
      LOOPWRIGHT_CACHE    The cache directory, for prices and local models.
      LOOPWRIGHT_DEBUG=1  Print the traceback of an error.
      NO_COLOR            Disable colour.
      OTEL_*              Export traces and metrics of runs. Needs the otel extra.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # Pipes and files use UTF-8 on every platform.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    gc.set_threshold(20_000)  # Reduces garbage collection during imports and concurrent runs.
    atexit.register(gc.freeze)  # Skips the final collection, a large part of a short run's CPU.
