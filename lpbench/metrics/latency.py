"""How long a call takes. docs/statistics.md explains how it is judged."""

import math
import statistics

from ..runs.comparability import MACHINE
from ..runs.parts import Subject
from ..runs.schema import Measurement, Run
from .findings import Finding
from .metric import SECONDS, Budget, Gauge, Sides, Source
from .reasons import Cause, Reason
from .statistics import (
    Change,
    judge_paired,
    judge_unpaired,
    margins,
    pair_logs,
    process_logs,
    trimmed_mean,
)

TOLERATED = 0.25  # a slowdown that an undecided latency must rule out, or else the limit


class Latency(Gauge):
    name = figure = "latency"
    description = "Median time of a call."
    unit, source = SECONDS, Source.CLOCK
    default_limit = 0.05
    budget = Budget("time", "seconds")
    is_noisy = True

    def value(self, measurement: Measurement) -> float | None:
        return measurement.median_seconds if measurement.status == "ok" else None

    def depends_on(self, subject: Subject) -> tuple[str, ...]:
        return (*MACHINE, "threads", "torch", "settings")

    def judge_budget(self, new: Measurement, sides: Sides) -> Finding | None:
        budget, median = self.budget_of(new), new.median_seconds
        if budget is None or median is None:
            return super().judge_budget(new, sides)
        if median <= budget:
            return None
        verdict: Change = "inconclusive"
        if len(logs := process_logs(new)) > 1:
            middle, error, freedom = trimmed_mean(logs)
            if middle - margins(error, freedom, sides.family, 1)[0] > math.log(budget):
                verdict = "regressed"
        return self.finding(new, verdict, Reason(Cause.OVER_BUDGET, figure=budget), new=median)

    def compare(self, old: Measurement, new: Measurement, sides: Sides) -> Finding:
        assert sides.base is not None
        before, after, limit = old.median_seconds, new.median_seconds, self.limit_of(new)
        if before is None and not old.discarded:
            return self.finding(new, "not_comparable", Reason(Cause.NO_FIGURE_IN_BASE, self.figure))
        if after is None and not new.discarded:
            return self.finding(new, "inconclusive", Reason(Cause.NO_FIGURE, self.figure))
        if before is None or after is None:
            return self.finding(new, "inconclusive", Reason(Cause.DISTURBED))
        if sides.are_paired:
            found = judge_paired(pair_logs(old, new), limit, sides.family)
        else:
            drift = _drift(sides.base, sides.run)
            found = judge_unpaired(process_logs(old), process_logs(new), limit, sides.family, drift)
        reason = Reason(Cause.TIMED_IN_PAIRS if sides.are_paired else Cause.TIMED)
        interval = {"ratio": found.ratio, "low": found.low, "high": found.high}
        return self.finding(
            new, found.verdict, reason, old=before, new=after, limit=limit, **interval
        )


def is_tolerable(ratio: float | None, high: float | None, limit: float, paired: bool) -> bool:
    """Whether an undecided latency may pass. Against a baseline, no more can be asked for."""
    most = 1 + max(TOLERATED, limit)
    if ratio is None:
        return False
    return ratio <= 1 + limit and high is not None and high < most if paired else ratio <= most


def _drift(base: Run, run: Run) -> float:
    references = base.reference_seconds, run.reference_seconds
    if not all(each and min(each) > 0 for each in references):
        return 0.0
    before, after = map(statistics.median, references)
    return abs(math.log(after / before))


LATENCY = Latency()
