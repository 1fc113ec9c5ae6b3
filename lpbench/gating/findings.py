"""Findings and verdicts."""

from dataclasses import dataclass
from typing import Any, Literal

from ..runs.schema import METRICS, Holder, Subject
from .statistics import Change

EXIT_CODES = {"pass": 0, "fail": 1, "unknown": 3}
DECIDED = ("regressed", "improved", "unchanged")


@dataclass(frozen=True)
class Finding(Subject):
    metric: str
    verdict: Change
    message: str = ""
    ratio: float | None = None  # new over old
    low: float | None = None
    high: float | None = None
    old: float | None = None  # seconds or bytes
    new: float | None = None
    limit: float | None = None
    grown: tuple[Holder, ...] = ()  # what is new at the peak, and by how much
    waived: str = ""  # the waiver's reason

    @property
    def fails(self) -> bool:
        return self.verdict == "regressed" and not self.waived

    @property
    def severity(self) -> tuple[Any, ...]:
        """Sorts the worst first."""
        order = ("regressed", "improved", "inconclusive", "not_comparable", "unchanged")
        broken = self.ratio is None
        size = 0 if self.ratio is None else abs(self.ratio - 1)
        if self.verdict == "inconclusive":  # what looks slowest first
            size = self.ratio or 0
        metric = -METRICS.index(self.metric) if broken else 0
        return not self.fails, order.index(self.verdict), not broken, metric, -size


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["pass", "fail", "unknown"]
    findings: tuple[Finding, ...]
    reason: str = ""  # why it is unknown
    notes: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def failures(self) -> list[Finding]:
        return sorted((each for each in self.findings if each.fails), key=lambda f: f.severity)


def finding(
    subject: Subject, metric: str, verdict: Change, message: str = "", **more: Any
) -> Finding:
    return Finding(
        **subject.subject_fields(), metric=metric, verdict=verdict, message=message, **more
    )
