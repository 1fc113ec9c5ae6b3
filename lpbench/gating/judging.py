"""From two runs, or one, to a verdict."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from ..metrics import GAUGES, METRICS
from ..metrics.coverage import COVERAGE
from ..metrics.findings import DECIDED, Finding
from ..metrics.latency import LATENCY
from ..metrics.memory import blind_spots
from ..metrics.metric import Sides
from ..metrics.reasons import Cause, Reason
from ..runs.schema import Measurement, Run
from .baselines import accept_command
from .policy import apply_waivers, rule_changes
from .verdict import Verdict


def judge(base: Run | None, run: Run) -> Verdict:
    """With no base, only outputs and absolute budgets are judged."""
    findings = [apply_waivers(each, base, run) for each in _findings(Sides(base, run))]
    notes = (*run.notes, *(rule_changes(base, run) if base else ()), *blind_spots(run))
    if any(each.fails for each in findings):
        return Verdict("fail", tuple(findings), None, notes)
    reason = _why_unknown(findings, base, run)
    return Verdict("unknown" if reason else "pass", tuple(findings), reason, notes)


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
        for metric in METRICS.values():
            yield from metric.judge(old, new, sides)
    for old in known.values() if run.complete else ():
        if (old.status != "skipped" or old.details.get("dropped")) and run.selection.admits(old):
            for metric in METRICS.values():
                yield from metric.judge_lost(old, sides)


def _why_unknown(findings: list[Finding], base: Run | None, run: Run) -> Reason | None:
    measured = [each for each in run.measurements if each.status != "skipped"]
    if not run.complete:
        return Reason(Cause.UNFINISHED)
    if not measured:
        return Reason(Cause.NOTHING_MEASURED)
    if base and not base.complete:
        return Reason(Cause.BASE_UNFINISHED)
    for metric in run.require:
        if place := _unjudged(metric, findings, measured):
            return Reason(Cause.REQUIRED, metric, place=place)
    metrics = {each.metric for each in findings if each.verdict in DECIDED}
    timed = any(each.seconds or each.discarded for each in measured)
    if base and run.is_paired_with(base) and timed and LATENCY.name not in metrics:
        return Reason(Cause.NOTHING_TIMED)
    if base and run.metrics and not metrics & GAUGES.keys():
        return Reason(Cause.NOTHING_COMPARED)
    if run.strict and any(each.verdict == "inconclusive" for each in findings):
        return Reason(Cause.STRICT)
    return None


def _unjudged(metric: str, findings: list[Finding], measured: list[Measurement]) -> str:
    """A required metric must be decided on each device, and for each variant that has a base."""
    decided = {
        (f.device, f.variant) for f in findings if f.metric == metric and f.verdict in DECIDED
    }
    based = {f.key for f in findings if f.metric == COVERAGE.name and f.verdict == "unchanged"}
    if metric in METRICS and not METRICS[metric].is_predicted:
        measured = [each for each in measured if not each.predicted] or measured
    for each in measured:
        if not any(device == each.device for device, _ in decided):
            return each.device
        is_due = each.key in based and each.status == "ok" and not each.is_floor
        if is_due and (each.device, each.variant) not in decided:
            return f"{each.variant} on {each.device}"
    return ""
