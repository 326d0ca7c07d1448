"""`evaluate`, which runs every trial of an evaluation, and its pytest helper."""

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict, Unpack

from loopwright.agent import Agent
from loopwright.background import block_on
from loopwright.batch import map_concurrently
from loopwright.budget import Budget, Pool
from loopwright.changes.fingerprint import compute_fingerprint
from loopwright.changes.records import load_records, save_records
from loopwright.changes.setups import describe_setup_change
from loopwright.errors import (
    ConfigError,
    check_count,
    check_iterable,
    check_options,
    check_type,
    parse_strings,
)
from loopwright.evals.case_files import read_cases
from loopwright.evals.cases import Case, compute_case_keys
from loopwright.evals.comparison import compare_reports, describe_failure
from loopwright.evals.judge import Judge
from loopwright.evals.report import CaseResult, Report, TrialResult, build_report
from loopwright.evals.report_store import save_report
from loopwright.evals.scorers import Scorer, check_contains
from loopwright.evals.stubs import StubPolicy, build_stub_outputs
from loopwright.evals.trial_runner import TrialRunner
from loopwright.runtime.runner import trial_run_function
from loopwright.threads import in_thread

type Cases = Iterable[Case] | str | os.PathLike[str]

log = logging.getLogger("loopwright")

_MAX_LISTED_FAILURES = 20
_FINISHED = "finished"
_CHANGED_AGENT = "The agent's code, settings, deps or stubs have changed since the previous run."


class EvalOptions(TypedDict, total=False):
    """The keyword arguments of `evaluate`."""

    scorers: Iterable[Scorer | Judge]
    repeats: int
    stubs: Mapping[str, Any]
    allow_writes: Iterable[str]
    total_usd: float | None
    concurrency: int
    name: str | None
    deps: Any
    on_trial: Callable[[TrialResult], object]
    on_notice: Callable[[str], object]


async def evaluate(agent: Agent[Any], cases: Cases, **options: Unpack[EvalOptions]) -> Report:
    """Run `agent` on `cases`, or on the file at that path, and return the report.

    Each trial is a session in the agent's store. If the same agent has an unfinished evaluation of
    the same cases there, it is resumed. `options` are:

    - `scorers`: Functions of a `Trial`, or judges, which must all pass. Defaults to
      `check_contains()`.
    - `repeats`: The number of trials of each case.
    - `stubs`: The result of each tool, by name, that is approved and never executed.
    - `allow_writes`: The names or glob patterns of the write tools that may execute.
    - `total_usd`: The cost limit of the whole evaluation, with its judges and resumes. Pass it
      on each rerun. If it is omitted, trials that have started keep the previous limit, and the
      others have none.
    - `concurrency`: The maximum number of running trials. Defaults to 8.
    - `name`: Keeps the answers of a finished evaluation for reruns with an unchanged agent.
    - `deps`: The `deps` of each run.
    - `on_trial`: Called on the event loop with each result, as its trial ends.
    - `on_notice`: Called before the first trial with a message that says whether the answers of an
      earlier run are reused, and why. By default, it is logged.
    """
    check_type("agent", agent, Agent, "an Agent")
    check_options("evaluate", options, EvalOptions.__annotations__)
    check_count("repeats", repeats := options.get("repeats", 1))
    check_count("concurrency", concurrency := options.get("concurrency", 8))
    check_type("name", name := options.get("name"), str | None, "a string")
    check_type("stubs", stubs := options.get("stubs", {}), Mapping, "a dict of results by name")
    stub_names = parse_strings("The keys of stubs", list(stubs))
    stub_outputs = build_stub_outputs({key: stubs[key] for key in stub_names})
    allowed_writes = sorted(parse_strings("allow_writes", options.get("allow_writes", ())))
    scorers = _parse_scorers(options.get("scorers", [check_contains()]))
    case_list, keys = await in_thread(_prepare_cases, cases)

    store, deps = agent.store, options.get("deps")
    settings = agent, deps, stub_outputs, allowed_writes, name or sorted(keys)
    record_key = f"eval {await in_thread(compute_fingerprint, *settings)}"
    # This key outlives a change of the agent, so that the change can be reported.
    latest_key = f"latest eval {await in_thread(compute_fingerprint, agent.name, settings[-1])}"
    records = await load_records(store, [record_key, latest_key])
    stored_id, change = records.get(record_key), None
    if stored_id:
        sessions = (_build_session_id(stored_id, key, i) for i in range(repeats) for key in keys)
        with trial_run_function.set(StubPolicy(stub_outputs, allowed_writes, ()).run_agent):
            change = await describe_setup_change(agent, sessions, deps)
        # Rerunning only the affected trials would bias the sample against the changed sub-agent.
        stored_id = None if change else stored_id
    if notice := _format_notice(name, bool(stored_id), change, records.get(latest_key)):
        is_routine = not (stored_id or change) and records[latest_key] == _FINISHED
        options.get("on_notice", log.info if is_routine else log.warning)(notice)
    evaluation_id, budget = stored_id or os.urandom(16).hex(), Budget()
    if (total_usd := options.get("total_usd")) is not None:
        budget = Budget(pool=Pool(f"eval {evaluation_id}", total_usd))
    await save_records(store, {record_key: evaluation_id, latest_key: evaluation_id})
    judges = {
        await in_thread(compute_fingerprint, item.agent): item.agent.replace(store=store)
        for item in scorers
        if isinstance(item, Judge)
    }
    functions = [item for item in scorers if not isinstance(item, Judge)]
    runner = TrialRunner(
        agent, deps, budget, functions, judges, stub_outputs, allowed_writes, bool(stored_id)
    )

    async def run_trial(index: int) -> tuple[int, TrialResult]:
        repeat_index, case_index = divmod(index, len(keys))
        session = _build_session_id(evaluation_id, keys[case_index], repeat_index)
        return index, await runner.run_trial(case_list[case_index], session)

    results: dict[int, TrialResult] = {}
    trial_count, on_trial = len(keys) * repeats, options.get("on_trial")
    trials = map_concurrently(run_trial, range(trial_count), concurrency)
    async with contextlib.aclosing(trials):
        async for index, result in trials:
            results[index] = result
            if on_trial:
                on_trial(result)
    case_results = (
        CaseResult(case.label, key, [results[i] for i in range(index, trial_count, len(keys))])
        for index, (case, key) in enumerate(zip(case_list, keys, strict=True))
    )
    report = await in_thread(lambda: build_report(agent.name, list(case_results)))
    await save_report(store, report, name, [case.user for case in case_list])
    if report.is_complete and not name:  # The next evaluation then samples new answers.
        await save_records(store, {record_key: "", latest_key: _FINISHED})
    return report


def _format_notice(
    name: str | None, is_resumed: bool, change: str | None, latest_record: str | None
) -> str | None:
    """Say why the evaluation `name` reuses stored answers or not. Return None on a first run.

    `change` describes a changed setup. `latest_record` is the previous run's id, or `_FINISHED`.
    """
    if is_resumed:
        source = f"the evaluation {name!r}" if name else "an unfinished evaluation"
        return (
            f"Continuing {source}, and reusing any stored answers. The data that tools read is not "
            "checked for changes. To run every trial again, pass a new name (--name)."
        )
    if not change and latest_record == _FINISHED:
        return "No answers are reused, because the previous evaluation finished without a name."
    if change or latest_record:
        return f"No answers are reused, and the cost limit restarts. {change or _CHANGED_AGENT}"
    return None


def _build_session_id(evaluation_id: str, case_key: str, repeat_index: int) -> str:
    identity = f"{evaluation_id} {case_key} {repeat_index}"
    return f"eval_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"


def _parse_scorers(scorers: Iterable[Scorer | Judge]) -> list[Scorer | Judge]:
    check_iterable("scorers", scorers, "a list of scorers")
    if not (items := list(scorers)):
        raise ConfigError("scorers must not be empty, because every answer would pass.")
    for item in items:
        check_type("Each of scorers", item, Callable | Judge, "a function or a Judge")
        name = getattr(item, "__name__", "")
        if name.startswith("check_") and item.__module__ == check_contains.__module__:
            raise ConfigError(f"Pass the scorer {name}(), with its parentheses.")
    return items


def _prepare_cases(cases: Cases) -> tuple[list[Case], list[str]]:
    if isinstance(cases, str | os.PathLike):
        cases = read_cases(cases)
    check_iterable("cases", cases, "a path or a list of Case")
    if not (case_list := list(cases)):
        raise ConfigError("cases must not be empty.")
    return case_list, compute_case_keys(case_list)


def assert_passes(
    agent: Agent[Any],
    cases: Cases,
    *,
    min_pass_rate: float | None = None,
    baseline: Report | None = None,
    **options: Unpack[EvalOptions],
) -> Report:
    """Block on `evaluate(agent, cases, **options)`, and return its report.

    Raise `AssertionError` if the pass rate is significantly below that of `baseline`, or below
    `min_pass_rate`, which defaults to 1 if there is no baseline.
    """
    __tracebackhide__ = True
    check_type("baseline", baseline, Report | None, "a Report, as from read_report")
    check_type("min_pass_rate", min_pass_rate, float | int | None, "a number")
    if min_pass_rate is not None and not 0 <= min_pass_rate <= 1:
        raise ConfigError(f"min_pass_rate must be from 0 to 1, got {min_pass_rate!r}.")
    report = block_on(evaluate(agent, cases, **options))
    comparison = compare_reports(report, baseline) if baseline else None
    if message := describe_failure(report, comparison, min_pass_rate):
        lines = [
            f"{case.id!r} {trial.status} in {trial.session}: {trial.cause!r}"
            for case in report.cases
            if (trial := case.first_failure)
        ]
        if (omitted_count := len(lines) - _MAX_LISTED_FAILURES) > 0:
            lines[_MAX_LISTED_FAILURES:] = [f"{omitted_count} more cases failed."]
        raise AssertionError("\n".join([message, *lines]))
    return report
