"""What a metric must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..basics.units import format_bytes, format_seconds, parse_bytes, parse_seconds
from ..runs.comparability import Difference, Environment, differences
from ..runs.parts import Subject
from ..runs.schema import Measurement, Run
from .findings import Finding
from .reasons import Cause, Reason
from .statistics import Change


@dataclass(frozen=True)
class Unit:
    name: str
    parse: Callable[[object], float]
    show: Callable[[float], str]
    axis: str  # what a plot counts in ...
    axis_scale: float  # ... and how many of those make one


BYTES = Unit("bytes", parse_bytes, format_bytes, "MiB", 2**-20)
SECONDS = Unit("seconds", parse_seconds, format_seconds, "ms", 1e3)


@dataclass(frozen=True)
class Budget:
    """An absolute bound, which needs no base."""

    key: str  # in a suite's limits
    field: str  # in a measurement's


class Source(Enum):
    """The part of a run that gives a figure."""

    CHECK = auto()
    METER = auto()
    CLOCK = auto()


@dataclass(frozen=True)
class Sides:
    """The runs that are being judged."""

    base: Run | None
    run: Run

    @property
    def are_paired(self) -> bool:
        return self.base is not None and self.run.is_paired_with(self.base)

    @property
    def family(self) -> int:
        """How many measurements share the risk of a false alarm."""
        return self.run.family or len(self.run.measurements)


class Metric(ABC):
    name: str
    is_predicted = False  # whether `cuda-predicted` gives it too

    @abstractmethod
    def judge(self, old: Measurement | None, new: Measurement, sides: Sides) -> list[Finding]:
        """`old` is None if there is no base, or the base lacks the measurement."""

    def judge_lost(self, old: Measurement, sides: Sides) -> list[Finding]:
        """For a measurement that only the base has."""
        return []

    def finding(self, subject: Subject, verdict: Change, reason: Reason, **figures: Any) -> Finding:
        return Finding.about(subject, self.name, verdict, reason, **figures)


class Gauge(Metric):
    """A metric with a figure, of which less is better. By default the figure has no noise."""

    figure: str  # its name in tables and messages
    description: str
    unit: Unit
    source: Source
    default_limit: float  # growth over the base that fails, as a fraction
    budget: Budget | None = None
    is_noisy = False

    @abstractmethod
    def value(self, measurement: Measurement) -> float | None: ...

    @abstractmethod
    def depends_on(self, subject: Subject) -> tuple[str, ...]:
        """The keys of the environment that must be equal for a stored figure to be comparable."""

    def applies_to(self, subject: Subject) -> bool:
        return self.is_predicted or not subject.predicted

    def limit_of(self, measurement: Measurement) -> float:
        limit = measurement.limits.get(self.name)
        return self.default_limit if limit is None else limit

    def budget_of(self, measurement: Measurement) -> float | None:
        return measurement.limits.get(self.budget.field) if self.budget else None

    def differences(
        self, subject: Subject, old: Environment, new: Environment
    ) -> tuple[Difference, ...]:
        return differences(self.depends_on(subject), old, new)

    def obstacles(self, subject: Subject, sides: Sides) -> tuple[Difference, ...]:
        """A pair ran on one machine, and may differ in its environment on purpose."""
        if sides.base is None or sides.are_paired:
            return ()
        return self.differences(subject, sides.base.environment, sides.run.environment)

    def judge(self, old: Measurement | None, new: Measurement, sides: Sides) -> list[Finding]:
        over = self.judge_budget(old, new, sides)
        is_due = self.name in sides.run.metrics and self.applies_to(new)
        if sides.base is None or not is_due:
            return [over] if over else []
        change = self._judge_change(old, new, sides)
        if over and over.verdict == change.verdict == "regressed":
            return [change, over]  # a waiver with `up_to` covers the growth alone
        return [over if over and change.verdict != "regressed" else change]

    def judge_budget(
        self, old: Measurement | None, new: Measurement, sides: Sides
    ) -> Finding | None:
        budget, value = self.budget_of(new), self.value(new)
        if budget is None or value is None or value <= budget:
            return None
        reason = Reason(Cause.OVER_BUDGET, self.figure, budget)
        return self.finding(new, "regressed", reason, new=value)

    def compare(self, old: Measurement, new: Measurement, sides: Sides) -> Finding:
        """Both sides ran, in environments that are alike."""
        before, after, limit = self.value(old), self.value(new), self.limit_of(new)
        if before is None or after is None:
            cause = Cause.NO_FIGURE_IN_BASE if before is None else Cause.NO_FIGURE
            return self.finding(new, "not_comparable", Reason(cause, self.figure))
        name = "predicted " * new.predicted + self.figure
        return self.finding(
            new,
            exact_change(before, after, before * limit),
            Reason(Cause.MEASURED, name),
            ratio=max(after, 1) / max(before, 1) if not before or not after else after / before,
            old=before,
            new=after,
            limit=limit,
        )

    def compare_with_failed(self, old: Measurement, new: Measurement, sides: Sides) -> Finding:
        if old.status == "oom":
            return self.finding(new, "not_comparable", Reason(Cause.OUT_OF_MEMORY_IN_BASE))
        return self.finding(new, "inconclusive", Reason(Cause.FAILED_IN_BASE, old.outcome))

    def _judge_change(self, old: Measurement | None, new: Measurement, sides: Sides) -> Finding:
        if new.status != "ok":
            return self.finding(new, "not_comparable", Reason(Cause.NOT_RUN, new.status))
        if old is None or old.status == "skipped":
            return self.finding(new, "not_comparable", Reason(Cause.NEW))
        if obstacles := self.obstacles(new, sides):
            reason = Reason(Cause.OTHER_ENVIRONMENT, differences=obstacles)
            return self.finding(new, "not_comparable", reason)
        # A base that failed only while it was timed still has its other figures.
        if old.status == "ok" or (self.source is not Source.CLOCK and self.value(old) is not None):
            return self.compare(old, new, sides)
        return self.compare_with_failed(old, new, sides)


def exact_change(before: float, after: float, allowed: float) -> Change:
    if abs(after - before) <= allowed:
        return "unchanged"
    return "regressed" if after > before else "improved"
