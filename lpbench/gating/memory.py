"""Whether memory changed."""

import dataclasses
from collections import Counter

from ..basics.units import format_bytes, format_change, format_limit
from ..runs.schema import Holder, Measurement
from .findings import Finding, finding
from .statistics import Change

TRACED_FLOOR_BYTES = 256 * 2**10  # Python's own objects move by less than this
RESIDENT_SHARE, RESIDENT_FLOOR_BYTES = 0.10, 32 * 2**20  # the resident set is not repeatable
MOST_GROWN = 4


def over_budget(new: Measurement) -> Finding | None:
    budget, peak = new.limits.peak_bytes, new.peak_bytes
    if budget is None or peak is None or peak <= budget:
        return None
    message = f"peak {format_bytes(peak)} is over its budget of {format_bytes(budget)}"
    return finding(new, "memory", "regressed", message, new=peak, grown=new.holders[:MOST_GROWN])


def judge_memory(old: Measurement, new: Measurement, paired: bool) -> Finding:
    if old.peak_bytes is None or new.peak_bytes is None:
        side = "the base" if old.peak_bytes is None else "this run"
        return finding(new, "memory", "not_comparable", f"{side} has no peak")
    limit = new.limits.memory
    name = "predicted peak" if new.predicted else "peak"
    main = _gauge(new, name, old.peak_bytes, new.peak_bytes, limit, 0)
    if main.verdict == "regressed":
        return dataclasses.replace(main, grown=grown_holders(old, new))
    others = [
        (
            "numpy and Python peak",
            old.peak_traced_bytes,
            new.peak_traced_bytes,
            limit,
            TRACED_FLOOR_BYTES,
        )
    ]
    if paired:
        share = max(RESIDENT_SHARE, limit)
        others += [
            ("resident peak", old.peak_rss_bytes, new.peak_rss_bytes, share, RESIDENT_FLOOR_BYTES)
        ]
    for label, before, after, share, floor in others:
        if before is not None and after is not None:
            other = _gauge(new, label, before, after, share, floor)
            if other.verdict == "regressed":
                return other
    return main


def grown_holders(old: Measurement, new: Measurement) -> tuple[Holder, ...]:
    """Holders are matched by their code, because an edit moves every line number below it."""

    def identity(holder: Holder) -> tuple[str, str]:
        return holder.label, holder.code

    spare: Counter[tuple[str, str]] = Counter()
    for holder in old.holders:
        spare[identity(holder)] += holder.size_bytes
    grown = []
    for holder in new.holders:
        matched = min(holder.size_bytes, spare[identity(holder)])
        spare[identity(holder)] -= matched
        if (holder.size_bytes - matched) * 200 > (new.peak_bytes or 0):
            grown.append(dataclasses.replace(holder, size_bytes=holder.size_bytes - matched))
    return tuple(sorted(grown, key=lambda holder: -holder.size_bytes)[:MOST_GROWN])


def _gauge(
    subject: Measurement, label: str, before: int, after: int, limit: float, floor: int
) -> Finding:
    allowed = max(before * limit, floor)
    verdict: Change = "unchanged"
    if abs(after - before) > allowed:
        verdict = "regressed" if after > before else "improved"
    ratio = max(after, 1) / max(before, 1)
    change = f"{format_change(ratio)}, " if before else ""
    message = (
        f"{label} {format_bytes(before)} -> {format_bytes(after)} "
        f"({change}limit {format_limit(limit)})"
    )
    return finding(
        subject, "memory", verdict, message, ratio=ratio, old=before, new=after, limit=limit
    )
