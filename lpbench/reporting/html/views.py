"""What the templates show that is not a matplotlib figure."""

from collections import defaultdict
from dataclasses import dataclass

from ...basics.files import text_digest
from ...basics.units import ALL, format_k
from ...metrics.latency import LATENCY
from ...runs.parts import Subject
from ...runs.schema import Measurement
from ..report import Report, Row

TIMELINE_WIDTH, TIMELINE_HEIGHT = 300, 90


@dataclass(frozen=True)
class Winners:
    fastest: Measurement | None
    leanest: Measurement | None


@dataclass(frozen=True)
class BestMap:
    titles: dict[int, str]  # of the columns, by k
    lines: dict[str, dict[int, Winners]]  # by a case's name less its k


def case_page(subject: Subject) -> str:
    """A name of our own making, since a case's id is the user's text."""
    return f"case-{text_digest(repr((subject.case_id, subject.device)))}.html"


def anchor(subject: Subject) -> str:
    return f"v-{text_digest(subject.variant)}"


def best_map(report: Report) -> BestMap:
    lines: defaultdict[str, dict[int, Winners]] = defaultdict(dict)
    for (_, device), rows in report.cases.items():
        right = [row.new for row in rows if row.new.status == "ok" and not row.new.is_floor]
        # A variant that gives only the scored token has not done the work that k asks for.
        right = [each for each in right if not each.scored_only]
        timed = [each for each in right if LATENCY.value(each)]
        metered = [each for each in right if each.peak_bytes is not None]
        lines[f"{rows[0].new.shape_id} on {device}"][rows[0].new.k] = Winners(
            min(timed, key=lambda each: LATENCY.value(each) or 0, default=None),
            min(metered, key=lambda each: each.peak_bytes or 0, default=None),
        )
    ks = sorted({k for line in lines.values() for k in line}, key=lambda k: (k == ALL, k))
    is_training = all(each.is_training for each in report.run.measurements)
    titles = {k: "Forward and backward" if is_training else f"k = {format_k(k)}" for k in ks}
    return BestMap(titles, dict(lines))


def timeline_top(row: Row) -> int:
    """Base and new share a scale."""
    return max(1, *(max(each.timeline_bytes, default=0) for each in (row.new, row.old) if each))


def timeline_points(measurement: Measurement, top: int) -> str:
    """A staircase, for an SVG polygon."""
    sizes = measurement.timeline_bytes
    points = [f"0,{TIMELINE_HEIGHT}"]
    for index, size in enumerate(sizes):
        height = TIMELINE_HEIGHT * (1 - size / top)
        points += [
            f"{TIMELINE_WIDTH * x / len(sizes):.0f},{height:.1f}" for x in (index, index + 1)
        ]
    return " ".join([*points, f"{TIMELINE_WIDTH},{TIMELINE_HEIGHT}"])
