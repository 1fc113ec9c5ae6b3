"""Time two sides against each other, for as long as the verdict needs and the budget allows."""

from enum import IntEnum

from ...gating.policy import apply_waivers, under_stricter_limits
from ...metrics.latency import LATENCY, is_tolerable
from ...metrics.metric import Sides
from ...metrics.statistics import CONFIRMING, LOOKS, judge_paired, pair_logs
from ..bench.schedule import Task
from ..bench.side import Side
from .timing import Pace, is_due, time_plain, time_together

BUDGET_SECONDS = 52.0  # the default, which keeps a gate under a minute ...
BUDGET_FACTOR = 1.75  # ... unless its first look takes longer: then this many times that
CAP_FACTOR = 5  # times the default budget, for cases that would keep the gate from passing
TOLERABLE_SHARE = 0.75  # the end of a budget is kept for such cases


class _Need(IntEnum):
    """Of more samples."""

    NONE = 0
    TOLERABLE = 1  # undecided, but it would pass
    BLOCKING = 2
    ALWAYS = 3  # the first look, and a confirmation


def time_paired(tasks: list[Task], base: Side, new: Side, sides: Sides, pace: Pace) -> None:
    """The sides take turns, call by call. Further processes go only to undecided cases."""
    budget = cap = pace.budget_seconds or 0.0

    def is_wanted(task: Task, process: int) -> bool:
        if not (base.record.is_ok(task) and new.record.is_ok(task)):
            return False
        need = _need(task, base, new, sides, process)
        until = cap if need is _Need.BLOCKING else budget * TOLERABLE_SHARE
        return need is _Need.ALWAYS or (need is not _Need.NONE and pace.elapsed() < until)

    pending, done = [task for task in tasks if not task.predicted], 0
    for process in range(LOOKS[-1] + CONFIRMING):
        if process == LOOKS[0] and not pace.budget_seconds:
            budget = max(BUDGET_SECONDS, BUDGET_FACTOR * pace.elapsed())
            cap = budget * (1 if sides.run.lenient else CAP_FACTOR)
        if not (pending := [task for task in pending if is_wanted(task, process)]):
            break
        ahead = next((look for look in LOOKS if look > process), process + 1) - process
        pace.observer.stage("timing", done + ahead * len(pending))
        order = (base, new) if process % 2 else (new, base)
        for task in pending:
            if is_due(new, task, process) and is_wanted(task, process):
                time_together([(side, task) for side in order], process, paired=True)
                pace.save()
            done += 1
            pace.observer.step(f"{task.name}, pair {process + 1}")
        base.timers.stop()
        new.timers.stop()
    # What has no base to pair with still gets its figures, for the table and for its budget.
    alone = [task for task in tasks if not base.record.is_ok(task)]
    if any(new.record.is_ok(task) and not task.predicted for task in alone):
        time_plain(alone, new, LOOKS[0], pace)


def _need(task: Task, base: Side, new: Side, sides: Sides, process: int) -> _Need:
    old = base.record[task]
    now = under_stricter_limits(old, new.record[task], sides)
    limit = LATENCY.limit_of(now)
    found = judge_paired(pair_logs(old, now), limit, sides.family)
    if found.confirming or (found.wanted and process < LOOKS[0]):
        return _Need.ALWAYS
    over = LATENCY.judge_budget(now, sides)
    if over and over.verdict == "inconclusive" and not apply_waivers(over, sides).waived:
        return _Need.BLOCKING
    if not found.wanted:
        return _Need.NONE
    passes = not sides.run.strict and is_tolerable(found.ratio, found.high, limit, paired=True)
    return _Need.TOLERABLE if passes else _Need.BLOCKING
