"""The results of an evaluation, as data that JSON can hold."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from loopwright.errors import ConfigError
from loopwright.evals.statistics import compute_interval

type TrialStatus = Literal["passed", "failed", "error", "halted", "paused", "incomplete"]


class TrialResult(Struct, frozen=True, kw_only=True):
    """The `status` of the trial in `session`, with its `output` and the `cause` of a failure.

    `incomplete` means that a shared cost limit stopped it. `steps`, `seconds` and `cost` are the
    agent's totals, and `judge_cost` is the judges'. `earlier` is true for a stored answer.
    """

    status: TrialStatus
    session: str
    cause: str = ""
    output: Any = None
    steps: int = 0
    seconds: float = 0.0
    cost: float | None = 0.0
    judge_cost: float | None = 0.0
    earlier: bool = False


class CaseResult(Struct, frozen=True):
    """The `trials` of the case `id`. `key` is a hash of the case, which pairs it in a baseline."""

    id: str
    key: str
    trials: Annotated[list[TrialResult], Meta(min_length=1)]

    @property
    def pass_count(self) -> int:
        """The number of trials that passed."""
        return sum(trial.status == "passed" for trial in self.trials)

    @property
    def first_failure(self) -> TrialResult | None:
        """The first trial that did not pass."""
        return next((trial for trial in self.trials if trial.status != "passed"), None)


class Report(Struct, frozen=True, kw_only=True):
    """The results of `agent` on `cases`, each of which ran `repeats` times.

    Attributes:
        pass_rate: The fraction of trials that passed. `interval` is its 95% confidence interval.
        pass_all_rate: pass^k, the fraction of cases that passed every repeat. `pass_all_interval`
            is its interval.
        cost: The agent's cost in USD, or None if a price is unknown. `judge_cost` is the judges'.
        median_seconds: With `p95_seconds`, the latency of the trials that gave an answer.
        is_complete: False if a shared cost limit stopped a trial.

    Statistics:
        The intervals are Clopper-Pearson, and count a case once however often it ran. They are
        therefore conservative with repeats, and more cases narrow them. Trials that a cost limit
        stopped count as failures until resumed. Latency includes any wait for a share of a nearly
        spent limit.
    """

    agent: str
    repeats: int
    pass_rate: float
    interval: tuple[float, float]
    pass_all_rate: float
    pass_all_interval: tuple[float, float]
    cost: float | None
    judge_cost: float | None
    median_seconds: float | None
    p95_seconds: float | None
    is_complete: bool
    cases: list[CaseResult]

    def __repr__(self) -> str:
        return f"<Report of {self.agent}: {len(self.cases)} cases, pass_rate={self.pass_rate:g}>"


def build_report(agent: str, cases: list[CaseResult]) -> Report:
    """Return the report on the results `cases` of the agent named `agent`."""
    trials, repeats = [trial for case in cases for trial in case.trials], len(cases[0].trials)
    pass_count = sum(case.pass_count for case in cases)
    pass_all_count = sum(case.pass_count == repeats for case in cases)
    seconds = sorted(trial.seconds for trial in trials if trial.status in ("passed", "failed"))
    return Report(
        agent=agent,
        repeats=repeats,
        pass_rate=pass_count / len(trials),
        interval=compute_interval(pass_count / repeats, len(cases)),
        pass_all_rate=pass_all_count / len(cases),
        pass_all_interval=compute_interval(pass_all_count, len(cases)),
        cost=add_costs(trial.cost for trial in trials),
        judge_cost=add_costs(trial.judge_cost for trial in trials),
        median_seconds=seconds[(len(seconds) - 1) // 2] if seconds else None,
        p95_seconds=seconds[math.ceil(len(seconds) * 0.95) - 1] if seconds else None,
        is_complete=all(trial.status != "incomplete" for trial in trials),
        cases=cases,
    )


def add_costs(costs: Iterable[float | None]) -> float | None:
    """Return the sum of `costs`, or None if any is unknown."""
    values = list(costs)
    return None if None in values else round(math.fsum(filter(None, values)), 9)


def read_report(path: str | os.PathLike[str]) -> Report:
    """Return the report that `loopwright eval --json` or `--output` wrote to `path`."""
    try:
        return msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=Report)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not a report of loopwright eval: {error}.") from None
