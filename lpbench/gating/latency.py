"""Latency findings."""

import math
import statistics

from ..basics.units import format_change, format_limit, format_seconds
from ..runs.schema import Measurement, Run
from .findings import Finding, finding
from .statistics import judge_paired, judge_unpaired, margins, pair_logs, process_logs, trimmed_mean


def over_budget(new: Measurement, family: int) -> Finding | None:
    budget, median = new.limits.seconds, new.median_seconds
    if budget is None or median is None or median <= budget:
        return None
    message = f"{format_seconds(median)} is over its budget of {format_seconds(budget)}"
    if len(logs := process_logs(new)) > 1:
        middle, error, freedom = trimmed_mean(logs)
        if middle - margins(error, freedom, family, 1)[0] > math.log(budget):
            return finding(new, "latency", "regressed", message, new=median)
    return finding(new, "latency", "inconclusive", f"{message}, but within the noise", new=median)


def judge_latency(old: Measurement, new: Measurement, base: Run, run: Run, family: int) -> Finding:
    before, after, limit = old.median_seconds, new.median_seconds, new.limits.latency
    if before is None and not old.discarded:
        return finding(new, "latency", "not_comparable", "the base was not timed")
    if before is None or after is None:
        return finding(new, "latency", "inconclusive", "no undisturbed sample was taken")
    if run.is_paired_with(base):
        estimate = judge_paired(pair_logs(old, new), limit, family)
    else:
        drift = _drift(base, run)
        estimate = judge_unpaired(process_logs(old), process_logs(new), limit, family, drift)
    paired = " in pairs" * run.is_paired_with(base)  # which need not be the medians' ratio
    figures = [] if estimate.ratio is None else [format_change(estimate.ratio) + paired]
    if estimate.low is not None and estimate.high is not None:
        figures.append(f"interval {format_change(estimate.low)} to {format_change(estimate.high)}")
    figures.append(f"limit {format_limit(limit)}")
    message = f"{format_seconds(before)} -> {format_seconds(after)} ({', '.join(figures)})"
    if estimate.verdict == "inconclusive":
        if estimate.ratio and estimate.low:
            detectable = format_change((1 + limit) * estimate.ratio / estimate.low)
            message += f"; only a slowdown of {detectable} or more could have been detected"
        else:
            message += "; too few samples to detect anything"
    interval = {"ratio": estimate.ratio, "low": estimate.low, "high": estimate.high}
    return finding(
        new, "latency", estimate.verdict, message, old=before, new=after, limit=limit, **interval
    )


def _drift(base: Run, run: Run) -> float:
    references = base.reference_seconds, run.reference_seconds
    if not all(each and min(each) > 0 for each in references):
        return 0.0
    before, after = map(statistics.median, references)
    return abs(math.log(after / before))
