"""The figures in a table of measurements, for every format that has one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..metrics import GAUGES
from ..metrics.latency import LATENCY
from ..metrics.metric import Gauge
from . import wording
from .report import Report, Row


@dataclass(frozen=True)
class Column:
    title: str
    short_title: str
    text: Callable[[Row], str]
    value: Callable[[Row], float | None]  # to sort by


def figure_columns(report: Report, with_before: bool = False) -> list[Column]:
    """Those that have something in them."""
    rows = report.rows
    columns = (each for gauge in GAUGES.values() for each in _columns(gauge, with_before))
    return [column for column in columns if any(map(column.text, rows))]


def _columns(gauge: Gauge, with_before: bool) -> Iterator[Column]:
    title = gauge.figure.capitalize()
    if with_before:
        yield Column(
            f"{title} before",
            "before",
            lambda row: wording.figure(gauge, row.old),
            lambda row: gauge.value(row.old) if row.old else None,
        )
    yield Column(
        title,
        gauge.figure,
        lambda row: wording.figure(gauge, row.new),
        lambda row: gauge.value(row.new),
    )
    yield Column(
        f"{title} change",
        "vs base",
        lambda row: wording.change(row, gauge.name),
        lambda row: row.findings[gauge.name].ratio if gauge.name in row.findings else None,
    )
    if gauge is LATENCY:
        yield _multiple("Speed-up", "speed-up", lambda row: row.speedup)
        yield _multiple("Times the floor", "floor", lambda row: row.floor_multiple)


def _multiple(title: str, short_title: str, value: Callable[[Row], float | None]) -> Column:
    return Column(title, short_title, lambda row: wording.times(value(row)), value)
