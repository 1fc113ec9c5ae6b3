"""Whether memory changed."""

import dataclasses
from collections import Counter
from functools import partial

from ..basics.units import format_bytes, format_change, format_limit
from ..runs.schema import Holder, Measurement, Run
from .findings import Finding, finding
from .statistics import Change

TRACED_FLOOR_BYTES = 256 * 2**10  # Python's own objects move by less than this
RESIDENT_SHARE, RESIDENT_FLOOR_BYTES = 0.10, 32 * 2**20  # the resident set is not repeatable
UNMETERED_BYTES = 64 * 2**20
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
    gauge = partial(_gauge, new, old.peak_bytes)
    main = gauge(name, old.peak_bytes, new.peak_bytes, limit, 0)
    if main.verdict == "regressed":
        main = dataclasses.replace(main, grown=grown_holders(old, new))
    others = []
    if old.peak_traced_bytes is not None and new.peak_traced_bytes is not None:
        sizes = old.peak_traced_bytes, new.peak_traced_bytes
        others.append(gauge("numpy and Python peak", *sizes, limit, TRACED_FLOOR_BYTES))
    if paired and old.peak_rss_bytes is not None and new.peak_rss_bytes is not None:
        # The resident set holds torch's growth too, which is judged already.
        explained = new.peak_bytes - old.peak_bytes if main.verdict == "regressed" else 0
        sizes, share = (old.peak_rss_bytes, new.peak_rss_bytes), max(RESIDENT_SHARE, limit)
        if not explained or sizes[1] - sizes[0] > 2 * explained + RESIDENT_FLOOR_BYTES:
            others.append(gauge("resident peak", *sizes, share, RESIDENT_FLOOR_BYTES))
    regressed = [each for each in (main, *others) if each.verdict == "regressed"]
    return max(regressed, key=lambda each: each.ratio or 0, default=main)


def blind_spots(run: Run) -> list[str]:
    """Name the variants whose process grew far more than any exact meter saw."""

    def is_unmetered(each: Measurement) -> bool:
        metered = (each.peak_bytes or 0) + (each.peak_traced_bytes or 0)
        return (each.peak_rss_bytes or 0) > 2 * metered + UNMETERED_BYTES

    names = {m.variant: 0 for m in run.measurements if m.device.is_cpu and is_unmetered(m)}
    return [
        f"most of {name}'s memory is native or allocated in threads of its own, so its peak is "
        "understated; only the resident peak of a paired gate sees it"
        for name in names
    ]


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
    subject: Measurement, peak: int, label: str, before: int, after: int, limit: float, floor: int
) -> Finding:
    """The ratio is on the scale of the base's `peak`, so that a waiver means one size on all."""
    allowed = max(before * limit, floor)
    verdict: Change = "unchanged"
    if abs(after - before) > allowed:
        verdict = "regressed" if after > before else "improved"
    scale = max(before, peak, 1)
    ratio = max(scale + after - before, 1) / scale
    change = f"{format_change(after / before)}, " if before else ""
    message = (
        f"{label} {format_bytes(before)} -> {format_bytes(after)} "
        f"({change}limit {format_limit(limit)})"
    )
    return finding(
        subject, "memory", verdict, message, ratio=ratio, old=before, new=after, limit=limit
    )
