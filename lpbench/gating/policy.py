"""Waivers, and changes to the rules that a reviewer should see."""

import dataclasses
from collections import defaultdict

from ..basics.units import counted, format_limit
from ..metrics import GAUGES
from ..metrics.findings import Finding
from ..metrics.reasons import Cause, Reason
from ..runs.schema import Run, Waiver


def apply_waivers(found: Finding, base: Run | None, run: Run) -> Finding:
    refusal = None
    for waiver in run.waivers if found.verdict == "regressed" else ():
        if waiver.metric == found.metric and found.matches([waiver.case]):
            refusal = _refusal(waiver, found, base, run)
            if refusal is None:
                return dataclasses.replace(found, waived=waiver.reason or "no reason given")
    return dataclasses.replace(found, refusal=refusal) if refusal else found


def _refusal(waiver: Waiver, found: Finding, base: Run | None, run: Run) -> Reason | None:
    if waiver.once and base and waiver in base.waivers:
        return Reason(Cause.WAIVER_LAPSED)
    # By the run's own date, so that comparing the files later gives the same verdict.
    if waiver.expires and run.started[:10] > waiver.expires:
        return Reason(Cause.WAIVER_EXPIRED, waiver.expires)
    if waiver.up_to is not None and (found.ratio is None or found.ratio > 1 + waiver.up_to):
        return Reason(Cause.WAIVER_EXCEEDED, figure=waiver.up_to)
    return None


def rule_changes(base: Run, run: Run) -> list[str]:
    changes: defaultdict[str, int] = defaultdict(int)
    known = base.by_key()
    for new in run.measurements:
        if (old := known.get(new.key)) is None:
            continue
        for gauge in GAUGES.values():
            for name, read, show in (
                (f"{gauge.name} limit", gauge.limit_of, format_limit),
                (f"{gauge.budget and gauge.budget.key} budget", gauge.budget_of, gauge.unit.show),
            ):
                was, bound = read(old), read(new)
                if was is not None and (bound is None or bound > was):
                    now = "none" if bound is None else show(bound)
                    changes[f"the {name} was loosened from {show(was)} to {now}"] += 1
        for field in ("options", "declared"):
            before, after = getattr(old, field), getattr(new, field)
            if before != after and old.status != "skipped":
                what = "options" if field == "options" else "declarations"
                changes[f"{new.variant}'s {what} changed from {before} to {after}"] += 1
    notes = [f"{change} for {counted(count, 'measurement')}" for change, count in changes.items()]
    added = [waiver for waiver in run.waivers if waiver not in base.waivers]
    return notes + [f"new waiver of {w.metric} for {w.case}: {w.reason}" for w in added]
