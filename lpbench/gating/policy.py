"""Waivers, and changes to the rules that a reviewer should see."""

import dataclasses
from collections import defaultdict

from ..basics.units import counted, format_bytes, format_limit, format_seconds
from ..runs.schema import Run, Waiver
from .findings import Finding

_FORMATS = {
    "latency": ("latency limit", format_limit),
    "memory": ("memory limit", format_limit),
    "peak_bytes": ("peak budget", format_bytes),
    "seconds": ("time budget", format_seconds),
}


def apply_waivers(found: Finding, base: Run | None, run: Run) -> Finding:
    if found.verdict != "regressed":
        return found
    refusals = []
    for waiver in run.waivers:
        if waiver.metric == found.metric and found.matches([waiver.case]):
            refusals.append(_refusal(waiver, found, base, run))
            if not refusals[-1]:
                return dataclasses.replace(found, waived=waiver.reason or "no reason given")
    return dataclasses.replace(found, message="; ".join([found.message, *refusals[-1:]]))


def _refusal(waiver: Waiver, found: Finding, base: Run | None, run: Run) -> str:
    if waiver.once and base and waiver in base.waivers:
        return "its waiver was for an earlier change, which the base has too"
    # By the run's own date, so that comparing the files later gives the same verdict.
    if waiver.expires and run.started[:10] > waiver.expires:
        return f"its waiver expired on {waiver.expires}"
    if waiver.up_to is not None and (found.ratio is None or found.ratio > 1 + waiver.up_to):
        return f"its waiver covers only up to {format_limit(waiver.up_to)}"
    return ""


def rule_changes(base: Run, run: Run) -> list[str]:
    changes: defaultdict[str, int] = defaultdict(int)
    known = base.by_key()
    for new in run.measurements:
        if (old := known.get(new.key)) is None:
            continue
        for field, (name, show) in _FORMATS.items():
            before, after = getattr(old.limits, field), getattr(new.limits, field)
            if before is not None and (after is None or after > before):
                now = "none" if after is None else show(after)
                changes[f"the {name} was loosened from {show(before)} to {now}"] += 1
        for field in ("options", "declared"):
            before, after = getattr(old, field), getattr(new, field)
            if before != after and old.status != "skipped":
                what = "options" if field == "options" else "declarations"
                changes[f"{new.variant}'s {what} changed from {before} to {after}"] += 1
    notes = [f"{change} for {counted(count, 'measurement')}" for change, count in changes.items()]
    added = [waiver for waiver in run.waivers if waiver not in base.waivers]
    return notes + [f"new waiver of {w.metric} for {w.case}: {w.reason}" for w in added]
