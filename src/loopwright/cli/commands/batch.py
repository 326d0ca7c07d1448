"""`loopwright run --batch`."""

import contextlib
import os
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from copy import replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TextIO

from loopwright.agent import Agent
from loopwright.batch import BatchRunner, Outcome, Task, read_tasks, run_batch
from loopwright.budget import Pool
from loopwright.changes.batches import check_batch_agent
from loopwright.cli import terminal
from loopwright.cli.input import MAX_JSONL_BYTES, read_text
from loopwright.cli.interactive_run import open_run
from loopwright.cli.rendering import format_cost, format_count, join_fields
from loopwright.cli.saved_options import SaveOptions
from loopwright.cli.session_lookup import Resolver, StoreLocation
from loopwright.cli.signals import cancel_on_signal
from loopwright.cli.terminal import ExitCode, print_status
from loopwright.errors import ConfigError

if TYPE_CHECKING:
    from rich.progress import Progress

# The first of these statuses that any task has determines the exit code.
_EXIT_CODES = {
    "invalid": ExitCode.FAILED,
    "failed": ExitCode.FAILED,
    "halted": ExitCode.HALTED,
    "paused": ExitCode.PAUSED,
    "done": ExitCode.DONE,
}


async def run_batch_file(
    path: str,
    resolver: Resolver,
    user: str | None,
    *,
    concurrency: int,
    output: str | None,
    total_usd: float | None,
    name: str | None,
    fleet: bool,
    allow_changed_agent: bool,
    **flags: bool,
) -> int:
    """Run the JSON Lines tasks in `path` as the batch `name` of `user`, and return the exit code.

    `resolver` selects the agent and store. `concurrency`, `output`, `total_usd`, `fleet`,
    `allow_changed_agent` and `flags` are the options of `loopwright run`.
    """
    if path == "-" and not name:
        raise ConfigError("A batch on standard input requires --name, to identify it on a rerun.")
    name = name or os.path.normcase(os.path.realpath(path))
    lines = read_text(path, MAX_JSONL_BYTES, "surrogateescape").split("\n")
    if not (tasks := read_tasks(lines, name)):
        raise ConfigError(f'{path} has no tasks. Expected lines such as {{"prompt": "..."}}.')
    if output and path != "-" and os.path.exists(output) and os.path.samefile(output, path):
        raise ConfigError(f"--output {output} would overwrite the task file.")
    if fleet and (not resolver.options.agent or resolver.options.modifies_agent):
        raise ConfigError(
            "--fleet requires the agent that the workers run. The workers define its model, tools "
            "and deps, so only limit options are accepted."
        )
    session = await resolver.find_or_create_session(None)  # It selects only the store and agent.
    if not session.location.store.database.durable:
        raise ConfigError("--batch requires a durable --store, or a rerun would repeat its tasks.")

    async with open_run(session, **flags) as run, contextlib.AsyncExitStack() as stack:
        if not allow_changed_agent:
            await _check_agent_unchanged(run.agent, tasks, run.deps, is_remote=fleet)
        budget, output_file, stats = run.agent.budget, run.renderer.stdout, _BatchStats()
        if total_usd is not None:
            budget = replace(budget, pool=Pool(f"batch {name}", total_usd))
        runner: BatchRunner = SimpleNamespace(run=partial(run.agent.run, deps=run.deps))
        if fleet:
            from loopwright.temporal import Fleet

            runner = await Fleet.connect(run.agent)
        if output and output != "-":
            output_file = stack.enter_context(open(output, "w", encoding="utf-8"))  # noqa: SIM115
        outcomes = run_batch(
            runner,
            tasks,
            concurrency=concurrency,
            budget=budget,
            user=user,
            allow_changed_agent=True,
        )
        try:
            await _print_outcomes(outcomes, len(tasks), flags["quiet"], output_file, stats)
        except KeyboardInterrupt as interrupt:
            print_status(f"\nStopped after {stats}. Rerun the command to continue.", "yellow")
            return terminal.get_exit_code(interrupt)
    if not flags["quiet"]:
        stats.print_summary(session.location)
    return next(code for status, code in _EXIT_CODES.items() if stats.status_counts[status])


async def _check_agent_unchanged(
    agent: Agent[Any], tasks: list[Task | Outcome], deps: Any, *, is_remote: bool
) -> None:
    """Apply `check_batch_agent` to `tasks`, before the output file is truncated."""
    # Saved options are omitted, because they do not change a finished answer.
    extensions = [item for item in agent.extensions if not isinstance(item, SaveOptions)]
    sessions = [task.session for task in tasks if isinstance(task, Task)]
    agent, option = agent.replace(extensions=extensions), "--allow-changed-agent"
    if warning := await check_batch_agent(
        agent, sessions, deps, is_remote=is_remote, option=option
    ):
        print_status(warning, "yellow")


class _BatchStats:
    def __init__(self) -> None:
        self.status_counts = Counter[str]()
        self._reused_count = 0
        self._total_usd: float | None = 0.0
        self._reported_errors = set[str]()

    def __str__(self) -> str:
        statuses = [status for status in reversed(_EXIT_CODES) if self.status_counts[status]]
        summary = ", ".join(f"{self.status_counts[status]:,} {status}" for status in statuses)
        return join_fields(summary or "0 done", format_cost(self._total_usd))

    def add_outcome(self, outcome: Outcome) -> str | None:
        """Count `outcome`. Return its error line, unless the same error was already returned."""
        self.status_counts[outcome.status] += 1
        self._reused_count += outcome.earlier
        if outcome.cost is None:
            self._total_usd = None
        elif self._total_usd is not None:
            self._total_usd += outcome.cost or 0
        error_key = outcome.reason if outcome.status == "halted" else outcome.error
        if not error_key or (error_key in self._reported_errors and outcome.status != "invalid"):
            return None
        self._reported_errors.add(error_key)
        message = terminal.append_hint(outcome.error, outcome.reason)
        return f"Line {outcome.line}: {outcome.status}: {message}"

    def print_summary(self, location: StoreLocation) -> None:
        print_status(str(self))
        if self._reused_count:
            reuse_notice = f"{format_count(self._reused_count, 'result')} came from an earlier run."
            print_status(f"{reuse_notice} To rerun every task, pass a new --name.", "dim")
        if self.status_counts["paused"]:
            print_status(f"To list pending calls: {location.format_command('pending')}")
        if self.status_counts["halted"]:
            print_status("To continue halted tasks, rerun the command with a larger limit.")


async def _print_outcomes(
    outcomes: AsyncGenerator[Outcome], total: int, quiet: bool, file: TextIO, stats: _BatchStats
) -> None:
    """Write `outcomes` to `file` and `stats`. Unless `quiet`, show progress out of `total`."""
    write_result = partial(print, file=file, flush=True)
    write_error = partial(print_status, style="red")
    with open_progress_bar(total, quiet=quiet) as progress_bar, cancel_on_signal():
        if progress_bar:
            write_error = partial(progress_bar.console.out, style="red")
            write_result = partial(progress_bar.console.out) if file.isatty() else write_result
        async with contextlib.aclosing(outcomes):
            async for outcome in outcomes:
                write_result(terminal.format_json(outcome))
                if error_line := stats.add_outcome(outcome):
                    write_error(terminal.escape_text(error_line))
                if progress_bar:
                    progress_bar.update(progress_bar.task_ids[0], advance=1, description=str(stats))


@contextlib.contextmanager
def open_progress_bar(total: int, *, quiet: bool = False) -> Iterator[Progress | None]:
    """Yield a bar with one task of `total` units, or None if `quiet` or there is no terminal."""
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, highlight=False),
        transient=True,
    ) as progress_bar:
        progress_bar.add_task("", total=total)
        yield progress_bar
