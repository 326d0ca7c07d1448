import math
import random

import pytest

import loopwright as lw
from loopwright.evals import Case, compare_reports, evaluate
from loopwright.evals.statistics import compute_interval, compute_p_value
from loopwright.testing import ScriptedModel


def test_interval_matches_the_closed_form_and_is_symmetric():
    assert compute_interval(10, 10) == pytest.approx((0.025**0.1, 1))
    assert compute_interval(5, 10) == pytest.approx((0.1871, 0.8129), abs=1e-4)


@pytest.mark.parametrize("count", [1, 5, 20, 100])
def test_exact_coverage_is_at_least_95_percent(count):
    intervals = [compute_interval(passes, count) for passes in range(count + 1)]
    for rate in (percent / 100 for percent in range(1, 100)):
        coverage = sum(
            math.comb(count, passes) * rate**passes * (1 - rate) ** (count - passes)
            for passes, (low, high) in enumerate(intervals)
            if low <= rate <= high
        )
        assert coverage >= 0.95


@pytest.mark.parametrize(("repeats", "baseline_repeats"), [(1, 1), (3, 3), (5, 1), (1, 5)])
def test_equal_rates_differ_significantly_in_at_most_5_percent(repeats, baseline_repeats):
    generator, significant_count = random.Random(0), 0
    for _ in range(1000):
        rates = [generator.betavariate(4, 1) for _ in range(30)]
        draw = generator.binomialvariate
        tables = [
            (draw(repeats, rate), repeats, draw(baseline_repeats, rate), baseline_repeats)
            for rate in rates
        ]
        significant_count += compute_p_value(tables) < 0.05
    assert significant_count <= 50


async def test_scripted_agent_is_a_regression_only_when_its_rate_falls():
    generator, cases = random.Random(0), [Case(f"q{index}", "yes") for index in range(30)]

    async def evaluate_rate(rate):
        model = ScriptedModel(lambda request: "yes" if generator.random() < rate else "no")
        return await evaluate(lw.Agent(model), cases, repeats=2)

    baseline, unchanged, worse = [await evaluate_rate(rate) for rate in (0.8, 0.8, 0.3)]
    assert baseline.interval[0] < 0.8 < baseline.interval[1]
    assert baseline.pass_all_rate == sum(case.pass_count == 2 for case in baseline.cases) / 30
    assert compare_reports(unchanged, baseline).verdict == "within noise"
    assert compare_reports(worse, baseline).verdict == "regression"
    assert compare_reports(baseline, worse).verdict == "improvement"
