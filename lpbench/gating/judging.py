"""From two runs, or one, to a verdict.

It starts from what was expected: each metric of each measurement that either side has. It passes
only when every one of those is decided, waived or excused.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ..metrics import GAUGES, METRICS
from ..metrics.coverage import COVERAGE
from ..metrics.findings import DECIDED, Finding
from ..metrics.metric import Sides, Source
from ..metrics.reasons import Cause, Reason
from ..runs.schema import Measurement, Run
from .baselines import accept_command
from .excuses import is_settled
from .notes import notes_on
from .policy import apply_waivers, under_stricter_limits
from .verdict import Verdict


def judge(base: Run | None, run: Run) -> Verdict:
    """With no base, only outputs and absolute budgets are judged."""
    sides = Sides(base, run)
    findings = tuple(apply_waivers(each, sides) for each in _findings(sides))
    unsettled = tuple(each for each in findings if not is_settled(each, sides))
    notes = notes_on(sides)
    if any(each.fails for each in findings):
        return Verdict("fail", findings, None, notes, unsettled)
    reason = _why_unknown(findings, unsettled, sides)
    return Verdict("unknown" if reason else "pass", findings, reason, notes, unsettled)


def without_baseline(run: Run, run_path: Path, baseline: Path) -> Verdict:
    command, place = accept_command(run_path, baseline), f"{run.suite} in {baseline}"
    return without_base(run, Reason(Cause.NO_BASELINE, command, place=place))


def without_base(run: Run, reason: Reason) -> Verdict:
    """A gate with nothing to compare against can fail, but cannot pass."""
    verdict = judge(None, run)
    if verdict.verdict != "pass":
        return verdict
    return dataclasses.replace(verdict, verdict="unknown", reason=reason)


def _findings(sides: Sides) -> Iterator[Finding]:
    run, known = sides.run, sides.base.by_key() if sides.base else {}
    for new in run.measurements:
        old = known.pop(new.key, None)
        strictest = under_stricter_limits(old, new, sides)
        for metric in METRICS.values():
            found = metric.judge(old, strictest if metric.name in GAUGES else new, sides)
            if not found and metric.is_due(new, sides):
                found = [metric.finding(new, "inconclusive", Reason(Cause.NO_FIGURE, metric.name))]
            yield from found
    for old in known.values() if run.complete else ():
        if (old.status != "skipped" or old.details.get("dropped")) and run.selection.admits(old):
            lost = COVERAGE.judge_lost(old, sides)
            yield lost
            for metric in () if lost.verdict in DECIDED else METRICS.values():
                if metric is not COVERAGE and metric.is_due(old, sides):
                    yield dataclasses.replace(lost, metric=metric.name)


def _why_unknown(
    findings: tuple[Finding, ...], unsettled: tuple[Finding, ...], sides: Sides
) -> Reason | None:
    base, run = sides.base, sides.run
    measured = [each for each in run.measurements if each.status != "skipped"]
    if not run.complete:
        return Reason(Cause.UNFINISHED)
    if not run.measurements:
        return Reason(Cause.NOTHING_MEASURED)
    if not measured:
        return Reason(Cause.ALL_SKIPPED, run.measurements[0].reason)
    if base and not base.complete:
        return Reason(Cause.BASE_UNFINISHED)
    if len(run.measurements) < run.family and not (run.shard or run.accepted):
        return Reason(Cause.INCOMPLETE, figure=run.family - len(run.measurements))
    for metric in run.require:
        if place := _unjudged(metric, findings, measured, sides):
            return Reason(Cause.REQUIRED, metric, place=place)
    if unsettled:
        return Reason(Cause.UNSETTLED, figure=_startup_share(base, run))
    # Accuracy comes free with the check, so it does not make up for what was asked for.
    asked = {n for n in run.metrics if n in GAUGES and GAUGES[n].source is not Source.CHECK}
    if base and asked and not any(f.metric in asked and _was_compared(f) for f in findings):
        return Reason(Cause.NOTHING_COMPARED)
    return None


def _startup_share(*runs: Run | None) -> float:
    starting = sum(run.startup_seconds for run in runs if run)
    calling = sum(sum(each.seconds) for run in runs if run for each in run.measurements)
    return starting / (starting + calling) if starting else 0.0


def _was_compared(finding: Finding) -> bool:
    is_result = finding.reason.cause is Cause.OUT_OF_MEMORY_ON_BOTH
    return finding.verdict != "not_comparable" or is_result


def _unjudged(
    name: str, findings: tuple[Finding, ...], measured: list[Measurement], sides: Sides
) -> str:
    """A required metric must be decided on each device, and for each variant that has a base."""
    if name in METRICS and METRICS[name].only_objects:
        return "" if sides.base else "lack of a base"
    decided = {(f.device, f.variant) for f in findings if f.metric == name and f.verdict in DECIDED}
    based = {f.key for f in findings if f.metric == COVERAGE.name and f.verdict == "unchanged"}
    if metric := METRICS.get(name):
        due = [m for m in measured if not m.predicted or metric.is_due(m, sides)]
        measured = [m for m in due if metric.applies_to(m)] or measured
    for each in measured:
        if not any(device == each.device for device, _ in decided):
            return each.device
        is_due = each.key in based and each.status == "ok" and not each.is_floor
        if is_due and (each.device, each.variant) not in decided:
            return f"{each.variant} on {each.device}"
    return ""
