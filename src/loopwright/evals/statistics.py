"""The confidence interval of a pass rate, and the paired test between two evaluations."""

import math
from collections.abc import Iterable

SIGNIFICANCE_LEVEL = 0.05


def compute_interval(pass_count: float, case_count: int) -> tuple[float, float]:
    """Return the 95% Clopper-Pearson interval for `pass_count` of `case_count` cases.

    Repeats of a case are correlated, so a case counts once, as the fraction of them that passed.
    A fractional `pass_count` is rounded outwards.
    """
    lower_bound = _compute_lower_bound(math.floor(pass_count + 1e-9), case_count)
    failure_count = case_count - math.ceil(pass_count - 1e-9)
    return lower_bound, 1 - _compute_lower_bound(failure_count, case_count)


def _compute_lower_bound(successes: int, count: int) -> float:
    """Return the rate at which `successes` or more of `count` have a probability of 2.5%."""
    if successes == 0:
        return 0.0
    log_coefficient = (
        math.lgamma(count + 1) - math.lgamma(successes + 1) - math.lgamma(count - successes + 1)
    )
    low, high = 0.0, successes / count
    for _ in range(40):
        rate = (low + high) / 2
        log_term = successes * math.log(rate) + (count - successes) * math.log1p(-rate)
        term = tail = math.exp(log_coefficient + log_term)
        for index in range(successes, count):  # The terms decrease, since `rate` is below the mean.
            term *= (count - index) / (index + 1) * rate / (1 - rate)
            tail += term
            if term < 1e-15:
                break
        low, high = (rate, high) if tail < SIGNIFICANCE_LEVEL / 2 else (low, rate)
    return low


def compute_p_value(tables: Iterable[tuple[int, int, int, int]]) -> float:
    """Return the two-sided p-value of the continuity-corrected Cochran-Mantel-Haenszel test.

    Each of `tables` has one case's passes and trials, and then its baseline's. Unlike a sign test,
    it stays valid when the two evaluations have different numbers of repeats.
    """
    deviation = variance = 0.0
    for passes, trials, baseline_passes, baseline_trials in tables:
        total = trials + baseline_trials
        rate = (passes + baseline_passes) / total
        deviation += passes - trials * rate
        variance += trials * baseline_trials * rate * (1 - rate) / (total - 1)
    if not variance:
        return 1.0
    return math.erfc(max(abs(deviation) - 0.5, 0) / math.sqrt(2 * variance))
