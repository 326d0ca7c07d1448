"""`loopwright eval`."""

import contextlib
import os
from collections import Counter
from pathlib import Path
from typing import Any

import click
import msgspec

from loopwright import evals
from loopwright.agent import Agent
from loopwright.cli.commands.batch import open_progress_bar
from loopwright.cli.loader import load_tools, open_deps, resolve_reference
from loopwright.cli.options import json_option, repeatable_option, start_tracing
from loopwright.cli.rendering import (
    format_cost,
    format_count,
    format_duration,
    join_fields,
    print_table,
    truncate_line,
)
from loopwright.cli.session_lookup import Resolver, add_agent_options
from loopwright.cli.signals import cancel_on_signal
from loopwright.cli.terminal import (
    ExitCode,
    escape_text,
    format_json,
    get_exit_code,
    print_status,
    reserve_stdout,
)
from loopwright.errors import ConfigError
from loopwright.evals.cases import compute_case_keys
from loopwright.evals.comparison import check_baseline, describe_failure
from loopwright.evals.scorers import Scorer
from loopwright.evals.tool_calls import parse_json
from loopwright.threads import in_thread

_BUILT_IN_SCORERS: dict[str, Scorer] = {
    "contains": evals.check_contains(),
    "icontains": evals.check_contains(ignore_case=True),
    "equals": evals.check_equals(),
    "fields": evals.check_fields(),
}
_MAX_LISTED_CASES = 30
_OUTPUT_FILE = click.Path(dir_okay=False, writable=True)
_COUNT = click.IntRange(min=1)


@click.command("eval")
@click.argument("arguments", nargs=-1, metavar="[AGENT] CASES")
@repeatable_option("--session", "sessions", metavar="ID", help="A stored session, as a case.")
@repeatable_option(
    "--scorer",
    "scorer_names",
    metavar="NAME",
    help="contains (the default), icontains, equals, fields or FILE.py:NAME.",
)
@click.option("--judge", "rubric", metavar="RUBRIC", help="Let a model score by this rubric.")
@click.option("--judge-model", metavar="PROVIDER:NAME", help="Defaults to the agent's model.")
@click.option("-k", "--repeats", type=_COUNT, default=1, metavar="N", help="Trials per case.")
@repeatable_option(
    "--stub", "stubs", nargs=2, metavar="TOOL RESULT", help="Approve TOOL, and return RESULT."
)
@repeatable_option("--allow-write", "allow_writes", metavar="TOOL", help="Execute this write tool.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False),
    help="Compare with this JSON report.",
)
@click.option(
    "--min-pass-rate",
    type=click.FloatRange(0, 1),
    metavar="RATE",
    help="Fail below this rate. Defaults to 1, or to 0 with --baseline.",
)
@click.option("--total-usd", type=float, metavar="USD", help="The cost limit for all trials.")
@click.option("-j", "--concurrency", type=_COUNT, default=8, metavar="N", help="Defaults to 8.")
@click.option("--name", help="Keep the answers, to rescore them while the agent is unchanged.")
@click.option("--output", type=_OUTPUT_FILE, help="Write the JSON report to this file.")
@click.option("--junit", type=_OUTPUT_FILE, help="Write JUnit XML to this file.")
@click.option("--fleet", is_flag=True, hidden=True)
@json_option
@add_agent_options
async def evaluate_agent(
    arguments: tuple[str, ...],
    sessions: tuple[str, ...],
    scorer_names: tuple[str, ...],
    rubric: str | None,
    judge_model: str | None,
    stubs: tuple[tuple[str, str], ...],
    baseline: str | None,
    min_pass_rate: float | None,
    output: str | None,
    junit: str | None,
    fleet: bool,
    as_json: bool,
    resolver: Resolver,
    **options: Any,
) -> int:
    """Score AGENT on the CSV, JSON or JSON Lines file CASES. Write tools are not executed.

    \b
      loopwright eval support.py:agent cases.csv -k 3 --output baseline.json
      loopwright eval support.py:agent cases.csv -k 3 --baseline baseline.json
    """
    if fleet:
        raise ConfigError(
            "An evaluation cannot use --fleet, because the workers would execute write tools. "
            "Omit --fleet, and set the concurrency with -j."
        )
    reference, path = _parse_arguments(arguments, has_sessions=bool(sessions))
    _check_output_paths([output, junit], [path, baseline])
    with reserve_stdout() as stdout:
        start_tracing()
        session = await resolver.replace_agent(reference).find_or_create_session(None)
        agent, agent_options = session.build_agent()
        cases = await in_thread(evals.read_cases, path) if path else []
        cases += await evals.load_session_cases(agent.store, sessions)
        baseline_report = await in_thread(evals.read_report, baseline) if baseline else None
        if baseline_report:
            check_baseline(baseline_report, await in_thread(compute_case_keys, cases))
        options["stubs"] = {name: parse_json(result) for name, result in stubs}
        options["scorers"] = _load_scorers(scorer_names, rubric, judge_model, agent)
        options["on_notice"] = lambda notice: print_status(notice, "yellow")
        if not rubric and set(scorer_names) <= {"contains", "icontains"}:
            _warn_of_unscored_cases(cases)
        try:
            async with open_deps(agent_options.deps) as deps:
                report = await _run_with_progress(agent, cases, options | {"deps": deps})
        except KeyboardInterrupt as interrupt:
            print_status("\nStopped. Rerun the command to continue.", "yellow")
            return get_exit_code(interrupt)

        comparison = None
        if baseline_report and report.is_complete:
            comparison = evals.compare_reports(report, baseline_report)
        document = msgspec.structs.asdict(report) | {"comparison": comparison}
        if as_json:
            print(format_json(document, indent=2), file=stdout)
        else:
            with contextlib.redirect_stdout(stdout):
                _print_report(report, comparison)
    if output:
        await in_thread(Path(output).write_text, format_json(document, indent=2) + "\n", "utf-8")
    if junit:
        await in_thread(Path(junit).write_text, evals.format_junit(report), "utf-8")
    if earlier_count := sum(trial.earlier for case in report.cases for trial in case.trials):
        total = format_count(len(report.cases) * report.repeats, "result")
        print_status(f"{earlier_count:,} of {total} came from an earlier run.", "yellow")
    failures = (trial for case in report.cases if (trial := case.first_failure))
    if trial := next(failures, None):
        flags = ("--agent", agent_options.agent or "") if session.location.kind == "agent" else ()
        command = session.location.format_command("show", trial.session, *flags)
        print_status(f"To inspect a trial: {command}", "dim")
    if message := describe_failure(report, comparison, min_pass_rate):
        print_status(message, "red")
        return ExitCode.FAILED if report.is_complete else ExitCode.HALTED
    return ExitCode.DONE


def _parse_arguments(
    arguments: tuple[str, ...], *, has_sessions: bool
) -> tuple[str | None, str | None]:
    """Return the agent reference and the case file, which is optional if `has_sessions`."""
    match arguments:
        case [reference, path]:
            if not os.path.exists(path):
                raise ConfigError(f"The case file {path} does not exist.")
            return reference, path
        case [path] if os.path.exists(path) and not path.endswith(".py"):
            return None, path
        case [] | [_] if has_sessions:
            return next(iter(arguments), None), None
    raise click.UsageError("Expected an agent and an existing case file, or --session.")


def _check_output_paths(outputs: list[str | None], inputs: list[str | None]) -> None:
    """Reject `outputs` that would overwrite `inputs` or cannot be created, before any spend."""
    used_paths = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if (real_path := os.path.realpath(path)) in used_paths:
            raise ConfigError(f"Writing {path} would overwrite the cases, baseline or report.")
        if not os.path.isdir(os.path.dirname(real_path)):
            raise ConfigError(f"The directory of {path} does not exist.")
        used_paths.add(real_path)


def _load_scorers(
    names: tuple[str, ...], rubric: str | None, judge_model: str | None, agent: Agent[Any]
) -> list[Scorer | evals.Judge]:
    scorers: list[Scorer | evals.Judge] = []
    for name in names:
        if name in _BUILT_IN_SCORERS:
            scorers.append(_BUILT_IN_SCORERS[name])
        elif name.rpartition(":")[2].isidentifier() and ":" in name:
            scorers += load_tools(resolve_reference(name))
        else:
            expected = f"{', '.join(_BUILT_IN_SCORERS)} or FILE.py:NAME"
            raise ConfigError(f"--scorer must be {expected}, got {name!r}.")
    if rubric is not None:
        scorers.append(evals.Judge(judge_model or agent.models, rubric))
    elif judge_model:
        raise ConfigError("--judge-model requires --judge RUBRIC.")
    return scorers if names or scorers else [_BUILT_IN_SCORERS["contains"]]


def _warn_of_unscored_cases(cases: list[evals.Case]) -> None:
    if count := sum(case.expected is None for case in cases):
        message = f"Any answer passes {format_count(count, 'case')} with no 'expected' value."
        print_status(message, "yellow")


async def _run_with_progress(
    agent: Agent[Any], cases: list[evals.Case], options: dict[str, Any]
) -> evals.Report:
    counts = Counter[str]()
    with open_progress_bar(len(cases) * options["repeats"]) as progress_bar, cancel_on_signal():

        def update_progress(trial: evals.TrialResult) -> None:
            counts[trial.status] += 1
            if progress_bar:
                text = _format_counts(counts)
                progress_bar.update(progress_bar.task_ids[0], advance=1, description=text)

        return await evals.evaluate(agent, cases, on_trial=update_progress, **options)


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common())


def _format_rate(rate: float, interval: tuple[float, float]) -> str:
    return f"{rate:.1%} (95% interval {interval[0]:.1%} to {interval[1]:.1%})"


def _print_report(report: evals.Report, comparison: evals.Comparison | None) -> None:
    regressions = set(comparison.regressions if comparison else ())
    cases = report.cases
    if len(cases) > _MAX_LISTED_CASES:
        cases = [case for case in cases if case.first_failure]
        cases = sorted(cases, key=lambda case: case.id not in regressions)[:_MAX_LISTED_CASES]
    rows = []
    for case in cases:
        trial, passes = case.first_failure or case.trials[0], f"{case.pass_count}/{report.repeats}"
        rows.append([truncate_line(case.id, 30), passes, trial.status, trial.session, trial.cause])
    if rows:
        print_table(["CASE", "PASSED", "RESULT", "SESSION", "CAUSE"], rows, range(1, 2))
    if omitted_count := len(report.cases) - len(rows):
        click.echo(f"Not listed: {format_count(omitted_count, 'case')}. --json has every case.")

    counts = Counter[str](trial.status for case in report.cases for trial in case.trials)
    lines = {"Trials": _format_counts(counts)}
    lines["Pass rate"] = _format_rate(report.pass_rate, report.interval)
    if report.repeats > 1:
        rate = _format_rate(report.pass_all_rate, report.pass_all_interval)
        lines[f"pass^{report.repeats}"] = rate
    judge_cost = None if report.judge_cost == 0 else f"judge {format_cost(report.judge_cost)}"
    lines["Cost"] = join_fields(format_cost(report.cost), judge_cost)
    if report.median_seconds is not None and report.p95_seconds is not None:
        median, p95 = format_duration(report.median_seconds), format_duration(report.p95_seconds)
        lines["Latency"] = join_fields(f"median {median}", f"p95 {p95}")
    if comparison:
        lines["Baseline"] = join_fields(
            f"{comparison.difference * 100:+.1f} points",
            f"{comparison.verdict} (p = {comparison.p_value:.2g})",
            format_count(comparison.paired_count, "paired case"),
            f"{comparison.unpaired_count:,} unpaired" if comparison.unpaired_count else None,
        )
        for label, ids in ("Worse", comparison.regressions), ("Better", comparison.improvements):
            if ids:
                lines[label] = f"{len(ids):,}: {truncate_line(', '.join(ids), 300)}"
    click.echo()
    for label, text in lines.items():
        click.echo(f"{label:<11}{escape_text(text)}")
