"""The table of metrics. Suites, verdicts, baselines and reports all take their list from here."""

from . import coverage, latency, memory, output
from .metric import Gauge, Metric

_TABLE: tuple[Metric, ...] = (
    latency.LATENCY,
    memory.MEMORY,
    output.OUTPUT,
    coverage.COVERAGE,
)

METRICS = {metric.name: metric for metric in _TABLE}
GAUGES = {metric.name: metric for metric in _TABLE if isinstance(metric, Gauge)}
