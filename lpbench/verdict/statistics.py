"""Decide from timing samples whether one case got slower. docs/statistics.md explains the method.

The unit of evidence is a process, and never a sample. A process's memory layout biases all its
samples alike, so its samples give only one value, however many there are.

Times and ratios are handled as logarithms, so that twice as fast and twice as slow are equally far
from no change.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from ..runs.measurement import Measurement

ERROR_RATE = 0.05
# The confidence interval is tested only after these numbers of pairs of processes. Each such test
# is called a look. The numbers are even, so that each side has gone first equally often.
LOOKS = (4, 6, 10, 14, 20, 30, 44, 64)
CONFIRMING_PAIRS = 4  # A regression counts only if this many further pairs agree.
# This share of the values is dropped at each end, because a burst of other work on the machine
# spoils whole processes.
TRIMMED_SHARE = 0.15
MAX_LOG = 700  # `math.exp` overflows a little above this.

Change = Literal["regressed", "improved", "unchanged", "inconclusive", "not_comparable"]


@dataclass(frozen=True)
class Estimate:
    """A verdict, with the ratio of new time to old time and its confidence interval."""

    verdict: Change = "inconclusive"
    ratio: float | None = None
    low: float | None = None
    high: float | None = None
    pairs_needed: int = 0  # The number of pairs at which it can next be decided, or 0 if never.
    is_confirming: bool = False  # It looks regressed, and waits for the confirming pairs.


class Mean(NamedTuple):
    """A mean, with what is needed to put a confidence interval around it."""

    value: float
    standard_error: float
    degrees_of_freedom: float


class Margins(NamedTuple):
    """How far a confidence interval reaches on each side of a mean."""

    below: float
    above: float

    @property
    def for_improvement(self) -> float:
        """Return how far a mean must lie under a bound to count as an improvement.

        Any of the cases could look improved by chance, just as any could look regressed. So this is
        the margin that is corrected for their number, and not the narrower `above`.
        """
        return self.below


def pair_log_ratios(old: Measurement, new: Measurement) -> dict[int, float]:
    """Return, for each pair of processes, the median log ratio of new samples to old ones.

    Each new sample is divided by the old sample that was taken right beside it.
    """
    old_seconds = {}
    for process, round_, seconds in zip(old.processes, old.rounds, old.seconds, strict=False):
        old_seconds[process, round_] = seconds
    log_ratios = defaultdict(list)
    for process, round_, seconds in zip(new.processes, new.rounds, new.seconds, strict=False):
        if (process, round_) in old_seconds:
            log_ratios[process].append(math.log(seconds / old_seconds[process, round_]))
    return {process: statistics.median(log_ratios[process]) for process in sorted(log_ratios)}


def judge_paired(log_ratios: Sequence[float], limit: float, family: int) -> Estimate:
    """Judge a case from one log ratio for each pair of processes, in the order they were taken.

    `limit` is the allowed slowdown as a fraction, and `family` is the number of cases that share
    the risk of a false alarm. The looks are replayed from the start, so stored runs give the
    verdict that the live gate gave.
    """
    log_limit = math.log1p(limit)
    estimate = Estimate(ratio=math.exp(statistics.median(log_ratios)) if log_ratios else None)
    for look in LOOKS:
        if len(log_ratios) < look:
            return replace(estimate, pairs_needed=look)
        mean = trimmed_mean(log_ratios[:look])
        margin = margins(mean, family, look_count=len(LOOKS))
        low = mean.value - margin.below
        high = mean.value + margin.above
        estimate = Estimate(ratio=math.exp(mean.value), low=math.exp(low), high=math.exp(high))
        if high < log_limit:
            is_improved = mean.value + margin.for_improvement < -log_limit
            return replace(estimate, verdict="improved" if is_improved else "unchanged")
        if low > log_limit:
            fresh_pairs = log_ratios[look : look + CONFIRMING_PAIRS]
            if len(fresh_pairs) < CONFIRMING_PAIRS:
                return replace(estimate, pairs_needed=look + CONFIRMING_PAIRS, is_confirming=True)
            if statistics.median(fresh_pairs) > log_limit:
                return replace(estimate, verdict="regressed")
    return estimate


def judge_unpaired(
    old: Sequence[float], new: Sequence[float], limit: float, family: int, drift: float
) -> Estimate:
    """Judge a case from the log times of two runs that were made apart.

    The interval is Welch's, widened by `drift`, which is how far the machine's speed moved.
    """
    if not old or not new:
        return Estimate()
    if len(old) < 2 or len(new) < 2:
        return Estimate(ratio=math.exp(statistics.median(new) - statistics.median(old)))
    difference = _difference_of_means(trimmed_mean(old), trimmed_mean(new))
    margin = margins(difference, family)
    low = difference.value - margin.below - drift
    high = difference.value + margin.above + drift

    log_limit = math.log1p(limit)
    is_same_run = list(old) == list(new)  # A run is being compared with itself.
    verdict: Change = "inconclusive"
    if low > log_limit:
        verdict = "regressed"
    elif high < log_limit or is_same_run:
        is_improved = difference.value + margin.for_improvement + drift < -log_limit
        verdict = "improved" if is_improved else "unchanged"
    ratio, low, high = (math.exp(min(log, MAX_LOG)) for log in (difference.value, low, high))
    return Estimate(verdict, ratio, low, high)


def _difference_of_means(old: Mean, new: Mean) -> Mean:
    """Return new minus old, with the degrees of freedom of the Welch-Satterthwaite equation."""
    variance = old.standard_error**2 + new.standard_error**2
    denominator = sum(mean.standard_error**4 / mean.degrees_of_freedom for mean in (old, new))
    # With no variance at all the margins are 0, so any number of degrees of freedom will do.
    degrees_of_freedom = variance**2 / denominator if denominator else 1
    return Mean(new.value - old.value, math.sqrt(variance), degrees_of_freedom)


def process_log_times(measurement: Measurement) -> list[float]:
    """Return the log of each process's median time, or of each sample if there is one process."""
    samples_by_process = defaultdict(list)
    for process, seconds in zip(measurement.processes, measurement.seconds, strict=False):
        samples_by_process[process].append(seconds)
    if len(samples_by_process) < 2:
        return [math.log(seconds) for seconds in measurement.seconds]
    return [math.log(statistics.median(samples)) for samples in samples_by_process.values()]


def trimmed_mean(values: Sequence[float]) -> Mean:
    """Return the mean without the highest and lowest values, with Yuen's standard error."""
    trimmed_count = int(TRIMMED_SHARE * len(values))
    kept = sorted(values)[trimmed_count : len(values) - trimmed_count]
    # The error comes from the winsorised values, in which each dropped value is replaced by the
    # nearest one that is kept.
    winsorised = [kept[0]] * trimmed_count + kept + [kept[-1]] * trimmed_count
    winsorised_mean = statistics.fmean(winsorised)
    sum_of_squares = sum((value - winsorised_mean) ** 2 for value in winsorised)
    degrees_of_freedom = len(kept) - 1
    standard_error = math.sqrt(sum_of_squares / len(kept) / degrees_of_freedom)
    return Mean(statistics.fmean(kept), standard_error, degrees_of_freedom)


def margins(mean: Mean, family: int = 1, look_count: int = 1) -> Margins:
    """Return the margins of a confidence interval around `mean`, from Student's t.

    The risk of an error is split evenly between the looks. For the lower bound it is also split
    between the `family` of cases, because any one of them could raise a false alarm. For the upper
    bound it is not, because the gate passes only if every case does.
    """
    from scipy.special import stdtrit  # It is slow to import, and a memory gate does not need it.

    risk = ERROR_RATE / look_count
    t_below = -float(stdtrit(mean.degrees_of_freedom, risk / max(family, 1)))
    t_above = -float(stdtrit(mean.degrees_of_freedom, risk))
    return Margins(mean.standard_error * t_below, mean.standard_error * t_above)
