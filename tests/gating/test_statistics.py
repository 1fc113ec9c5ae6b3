import math
import random
from collections import Counter

import pytest
from scipy import stats

from lpbench.gating.history import find_series, judge_drift
from lpbench.gating.judging import judge
from lpbench.metrics.statistics import judge_paired, trimmed_mean
from tests.support import MACHINE, measured, run_of


def simulate(slowdown, deviation, outliers=0.0, trials=1000, family=12):
    chance, counts = random.Random(1), Counter()
    for _ in range(trials):
        logs = [
            math.log1p(slowdown) + chance.gauss(0, 0.5 if chance.random() < outliers else deviation)
            for _ in range(68)
        ]
        counts[judge_paired(logs, 0.05, family).verdict] += 1 / trials
    return counts


def test_exactly_at_the_limit_neither_mistake_exceeds_its_rate_despite_eight_looks():
    found = simulate(0.05, 0.03, trials=3000)
    assert found["unchanged"] <= 0.05
    assert found["regressed"] <= 0.05 / 12


@pytest.mark.parametrize("outliers", [0, 0.08])
def test_unchanged_code_is_cleared_and_ten_percent_is_caught(outliers):
    same, slower = simulate(0, 0.03, outliers), simulate(0.10, 0.03, outliers)
    assert (same["regressed"], same["unchanged"] > 0.95) == (0, True)
    assert (slower["unchanged"], slower["regressed"] > 0.95) == (0, True)


def test_a_regression_counts_only_once_fresh_processes_agree():
    first = [0.2, 0.201, 0.199, 0.2]
    waiting = judge_paired(first, 0.05, 1)
    assert (waiting.verdict, waiting.confirming, waiting.wanted) == ("inconclusive", True, 8)
    assert judge_paired(first * 2, 0.05, 1).verdict == "regressed"
    assert judge_paired([*first, 0, 0, 0, 0], 0.05, 1).verdict == "inconclusive"


def test_the_trimmed_mean_agrees_with_scipy():
    values = [random.Random(seed).gauss(0, 1) for seed in range(20)]
    middle, error, freedom = trimmed_mean(values)
    expected = stats.ttest_ind(values, [0.0] * 20, trim=0.15, equal_var=False)
    assert (middle / error, freedom) == pytest.approx((expected.statistic, expected.df))


def test_history_marks_real_steps_and_not_noise_or_one_slow_run():
    chance = random.Random(0)
    runs = [
        run_of(
            measured(
                ms=chance.gauss(10, 0.2) * (1.2 if i >= 40 else 1) * (2 if i == 9 else 1),
                peak=100 + 9 * (i >= 22),
            )
        )
        for i in range(60)
    ]
    runs.append(run_of(measured(ms=50), environment=MACHINE | {"cpu": "Chip B"}))
    steps = [(line.gauge.name, [step.run for step in line.steps]) for line in find_series(runs)]
    assert steps == [("latency", [40]), ("memory", [22]), ("latency", []), ("memory", [])]


def test_creep_passes_step_by_step_and_fails_against_a_pinned_run():
    runs = [run_of(measured(ms=10 * 1.03**i)) for i in range(6)]
    assert [judge(runs[i], runs[i + 1]).exit_code for i in range(5)] == [0] * 5
    assert [judge_drift(runs[0], runs[-1], limit).exit_code for limit in (None, 0.1, 0.2)] == [
        1,
        1,
        0,
    ]
