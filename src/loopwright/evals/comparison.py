"""The paired comparison of a report with a baseline, and the rule by which a report fails."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from loopwright.errors import ConfigError, check_type
from loopwright.evals.report import Report
from loopwright.evals.statistics import SIGNIFICANCE_LEVEL, compute_p_value


class Comparison(Struct, frozen=True):
    """The `verdict` on the `difference` in pass rate over `paired_count` cases, with its `p_value`.

    `regressions` and `improvements` are the ids of the cases whose pass rate fell and rose.
    `unpaired_count` is the number of cases that only one of the reports has.
    """

    verdict: Literal["regression", "improvement", "within noise"]
    difference: float
    p_value: float
    paired_count: int
    unpaired_count: int
    regressions: list[str]
    improvements: list[str]


def check_baseline(baseline: Report, case_keys: Iterable[str]) -> None:
    """Raise `ConfigError` unless `baseline` is complete and has one of `case_keys`."""
    check_type("baseline", baseline, Report, "a Report")
    if not baseline.is_complete:
        raise ConfigError("The baseline is incomplete, because a cost limit stopped it. Finish it.")
    if {case.key for case in baseline.cases}.isdisjoint(case_keys):
        raise ConfigError("The baseline has no case with the same id, prompt and expected value.")


def compare_reports(report: Report, baseline: Report) -> Comparison:
    """Compare `report` with `baseline` on the cases that both have.

    Cases are paired if they have the same `id`, `prompt`, `user` and `expected`. The verdict is a
    two-sided Cochran-Mantel-Haenszel test at the 5% level. With one trial for each case, a
    regression needs at least six cases to get worse. Use the same scorers for both reports.
    """
    check_type("report", report, Report, "a Report")
    check_baseline(baseline, (case.key for case in report.cases))
    baseline_cases = {case.key: case for case in baseline.cases}
    pairs = [
        (case, baseline_cases[case.key]) for case in report.cases if case.key in baseline_cases
    ]
    changes = [
        (new.id, new.pass_count / len(new.trials) - old.pass_count / len(old.trials))
        for new, old in pairs
    ]
    difference = sum(change for _, change in changes) / len(pairs)
    p_value = compute_p_value(
        (new.pass_count, len(new.trials), old.pass_count, len(old.trials)) for new, old in pairs
    )
    is_noise = p_value >= SIGNIFICANCE_LEVEL
    return Comparison(
        "within noise" if is_noise else "regression" if difference < 0 else "improvement",
        difference,
        p_value,
        len(pairs),
        len(report.cases) + len(baseline.cases) - 2 * len(pairs),
        [id for id, change in changes if change < 0],
        [id for id, change in changes if change > 0],
    )


def describe_failure(
    report: Report, comparison: Comparison | None, min_pass_rate: float | None
) -> str | None:
    """Return why `report` is not acceptable, or None if it is.

    `min_pass_rate` defaults to 1, or to 0 if there is a `comparison`.
    """
    if not report.is_complete:
        return "A cost limit stopped the evaluation. Rerun it with a higher limit to continue."
    if comparison and comparison.verdict == "regression":
        return f"The pass rate is {-comparison.difference * 100:.1f} points below the baseline's."
    minimum = (0 if comparison else 1) if min_pass_rate is None else min_pass_rate
    if report.pass_rate < minimum:
        return f"The pass rate {report.pass_rate:.4g} is below the minimum of {minimum:g}."
    return None
