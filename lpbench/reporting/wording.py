"""The phrases that every format shares."""

import shlex
from collections import Counter

from ..basics.units import counted, format_bytes, format_change, format_seconds
from ..gating.verdict import Verdict
from ..metrics.accuracy import ACCURACY
from ..metrics.coverage import COVERAGE
from ..metrics.findings import Finding
from ..metrics.metric import Gauge, Source
from ..metrics.output import OUTPUT
from ..runs.parts import Holder, Spent, Work
from ..runs.schema import Measurement, Run
from .explaining import message
from .report import Row

HEADLINES = {"pass": "PASS", "fail": "FAIL", "unknown": "COULD NOT JUDGE"}


def printable(text: object) -> str:
    """Control characters as escapes, so users' text cannot break a line or steer a terminal."""
    shown = str(text)
    if shown.isprintable():
        return shown
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in shown)


def label(finding: Finding) -> str:
    return "waived" if finding.waived else finding.verdict.replace("_", " ")


def explanation(finding: Finding) -> str:
    return message(finding) + (f"; waived: {finding.waived}" if finding.waived else "")


def holder_line(holder: Holder) -> str:
    line = f"{holder.label} {format_bytes(holder.size_bytes)}"
    return f"{line}, {holder.where}: {holder.code}" if holder.where else line


def spent_line(spent: Spent) -> str:
    line = f"{spent.operator} {format_seconds(spent.seconds)}"
    line += f" in {spent.calls:,} calls" * (spent.calls > 1)
    return f"{line}, {spent.where}: {spent.code}" if spent.where else line


def work_line(work: Work | None) -> str:
    if work is None or work.flops is None:
        return ""
    moved, launches = format_bytes(work.moved_bytes or 0), f"{work.launches or 0:,} launch"
    return f"{work.flops / 1e9:,.1f} GFLOP, {moved} moved and {launches}" + "es" * (
        work.launches != 1
    )


def causes(finding: Finding) -> list[str]:
    """The lines of code that took the extra memory or time."""
    return [*map(holder_line, finding.grown), *map(spent_line, finding.slower)]


def left_out(verdict: Verdict) -> list[str]:
    """What could not be compared, grouped by the reason."""
    reasons = Counter(
        (finding.metric, message(finding))
        for finding in verdict.findings
        if finding.verdict == "not_comparable" and finding.metric != OUTPUT.name
    )
    return [
        f"{metric} of {counted(count, 'measurement')} is not comparable: {reason}"
        for (metric, reason), count in reasons.most_common()
    ]


def reproduce(run: Run, finding: Finding) -> str:
    if not run.command or finding.metric == COVERAGE.name:
        return run.command
    try:
        words = shlex.split(run.command)
    except ValueError:
        return run.command
    dropped = {
        i + j for i, word in enumerate(words) if word in ("--only", "--shard") for j in (0, 1)
    }
    return shlex.join(
        [*(w for i, w in enumerate(words) if i not in dropped), "--only", finding.scope]
    )


def figure(gauge: Gauge, measurement: Measurement | None) -> str:
    if measurement is None:
        return ""
    if (value := gauge.value(measurement)) is None:
        return "out of memory" * (measurement.status == "oom" and gauge.source is Source.METER)
    remarks = ", ".join(
        filter(None, ("predicted" * measurement.predicted, gauge.remark(measurement)))
    )
    return gauge.unit.show(value) + f" ({remarks})" * bool(remarks)


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def change(row: Row, metric: str) -> str:
    finding = row.findings.get(metric)
    if finding is None or finding.ratio is None:
        return ""
    if finding.ratio == 1 and finding.old != finding.new and finding.metric == ACCURACY.name:
        return "rounding"
    return format_change(finding.ratio) + ("?" if finding.verdict == "inconclusive" else "")


def outcome(measurement: Measurement) -> str:
    """How its output matched, or why it has none."""
    if measurement.status != "ok":
        return measurement.outcome
    route = measurement.details.get("route")
    return measurement.check + (f"; route: {route}" if route else "")
