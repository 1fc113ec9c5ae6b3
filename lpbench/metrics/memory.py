"""How much memory a call takes."""

import dataclasses
from collections import Counter

from ..runs.comparability import Difference, Environment
from ..runs.parts import Holder, Subject
from ..runs.schema import Measurement, Run
from .findings import Finding
from .metric import BYTES, Budget, Gauge, Sides, Source, exact_change
from .reasons import Cause, Reason

TRACED_FLOOR_BYTES = 256 * 2**10  # Python's own objects move by less than this
RESIDENT_SHARE, RESIDENT_FLOOR_BYTES = 0.10, 32 * 2**20  # the resident set is not repeatable
UNMETERED_BYTES = 64 * 2**20
MOST_GROWN = 4


class Memory(Gauge):
    name, figure = "memory", "peak"
    description = "Peak memory of a call."
    unit, source = BYTES, Source.METER
    default_limit = 0.01
    budget = Budget("peak", "peak_bytes")
    is_predicted = True

    def value(self, measurement: Measurement) -> int | None:
        return measurement.peak_bytes

    def depends_on(self, subject: Subject) -> tuple[str, ...]:
        if subject.predicted:
            return ("torch", "prediction_rules")
        if subject.device.is_card:
            return ("gpus", "torch", "allocator")
        # oneDNN serves half precision, and its scratch follows the instruction set.
        half = ("isa",) if subject.dtype != "float32" else ()
        return ("architecture", "threads", "torch", *half)

    def differences(
        self, subject: Subject, old: Environment, new: Environment
    ) -> tuple[Difference, ...]:
        if not subject.device.is_card:
            # Whether a build has CUDA does not change what it allocates without a card.
            old, new = (e | {"torch": str(e.get("torch")).partition("+")[0]} for e in (old, new))
        return super().differences(subject, old, new)

    def judge_budget(
        self, old: Measurement | None, new: Measurement, sides: Sides
    ) -> Finding | None:
        if new.status == "oom":
            return self._out_of_memory(old, new, self.obstacles(new, sides))
        over = super().judge_budget(old, new, sides)
        return over and dataclasses.replace(over, grown=new.holders[:MOST_GROWN])

    def compare(self, old: Measurement, new: Measurement, sides: Sides) -> Finding:
        main = super().compare(old, new, sides)
        if old.peak_bytes is None or new.peak_bytes is None:
            return main
        if main.verdict == "regressed":
            main = dataclasses.replace(main, grown=grown_holders(old, new))
        others, limit = [], self.limit_of(new)
        if old.peak_traced_bytes is not None and new.peak_traced_bytes is not None:
            sizes = old.peak_traced_bytes, new.peak_traced_bytes
            others.append(
                self._lesser(main, "numpy and Python peak", *sizes, limit, TRACED_FLOOR_BYTES)
            )
        if sides.are_paired and old.peak_rss_bytes is not None and new.peak_rss_bytes is not None:
            # The resident set holds torch's growth too, which is judged already.
            explained = new.peak_bytes - old.peak_bytes if main.verdict == "regressed" else 0
            sizes, share = (old.peak_rss_bytes, new.peak_rss_bytes), max(RESIDENT_SHARE, limit)
            if not explained or sizes[1] - sizes[0] > 2 * explained + RESIDENT_FLOOR_BYTES:
                others.append(
                    self._lesser(main, "resident peak", *sizes, share, RESIDENT_FLOOR_BYTES)
                )
        regressed = [each for each in (main, *others) if each.verdict == "regressed"]
        return max(regressed, key=lambda each: each.ratio or 0, default=main)

    def compare_with_failed(self, old: Measurement, new: Measurement, sides: Sides) -> Finding:
        if old.status == "oom":
            return self.finding(new, "improved", Reason(Cause.OUT_OF_MEMORY_IN_BASE))
        return super().compare_with_failed(old, new, sides)

    def _out_of_memory(
        self, old: Measurement | None, new: Measurement, obstacles: tuple[Difference, ...]
    ) -> Finding | None:
        if old and old.status == "oom":
            if obstacles:
                reason = Reason(Cause.OTHER_ENVIRONMENT, differences=obstacles)
                return self.finding(new, "not_comparable", reason)
            return self.finding(new, "unchanged", Reason(Cause.OUT_OF_MEMORY_ON_BOTH))
        fitted = old is not None and (old.status == "ok" or old.peak_bytes is not None)
        on_another_card = any(each.name == "gpus" for each in obstacles)
        if (fitted and not on_another_card) or self.budget_of(new) is not None:
            return self.finding(new, "regressed", Reason(Cause.OUT_OF_MEMORY, new.reason))
        return None

    def _lesser(
        self, main: Finding, meter: str, before: int, after: int, limit: float, floor: int
    ) -> Finding:
        """The ratio is on the scale of the base's peak, so that a waiver means one size on all."""
        scale = max(before, main.old or 0, 1)
        return self.finding(
            main,
            exact_change(before, after, max(before * limit, floor)),
            Reason(Cause.MEASURED, meter),
            ratio=max(scale + after - before, 1) / scale,
            old=before,
            new=after,
            limit=limit,
        )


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


MEMORY = Memory()
