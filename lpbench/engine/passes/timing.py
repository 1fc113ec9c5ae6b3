"""The second pass: time what was right, interleaved, in one fresh process after another."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...measuring import requests
from ...measuring.protocol import Fault, Sample
from ...metrics.latency import LATENCY
from ...metrics.statistics import CONFIRMING, LOOKS, Estimate, judge_paired, pair_logs
from ..bench.schedule import Task
from ..bench.side import Side
from ..options import Observer

PROCESS_SECONDS = 0.07  # of samples, for each measurement in each process
MOST_ROUNDS = 12
BUDGET_SECONDS = 52.0  # a paired gate's default, which keeps it under a minute ...
BUDGET_FACTOR = 1.75  # ... unless its first look takes longer: then this many times that
SUSPECT_SHARE = 0.25  # the end of the budget is kept for cases that look slower than the limit

Slot = tuple[Side, Task]


@dataclass(frozen=True)
class Pace:
    """What the loops below report to, and their clock."""

    observer: Observer
    save: Callable[[], None]
    started: float
    budget_seconds: float | None
    clock: Callable[[], float] = time.monotonic

    def elapsed(self) -> float:
        return self.clock() - self.started


def time_plain(tasks: list[Task], side: Side, processes: int, pace: Pace) -> None:
    """A case's variants take turns, starting from another one in each process."""
    tasks = [task for task in tasks if side.record.is_ok(task) and not task.predicted]
    cases = [list(group) for _, group in itertools.groupby(tasks, lambda t: (t.case_id, t.device))]
    pace.observer.stage("timing", processes * len(cases))
    for process in range(processes if cases else 0):
        if process and pace.budget_seconds and pace.elapsed() > pace.budget_seconds:
            break
        for group in cases:
            turn = process % len(group)
            slots = [
                (side, task) for task in group[turn:] + group[:turn] if _due(side, task, process)
            ]
            _time_together(slots, process)
            pace.observer.step(f"{group[0].case_id}, process {process + 1} of {processes}")
            pace.save()
        if len(side.record.reference_seconds) <= process:
            with contextlib.suppress(Fault):
                side.record.add_reference(side.timers.ask(requests.time_reference))
        side.timers.stop()


def time_paired(tasks: list[Task], base: Side, new: Side, family: int, pace: Pace) -> None:
    """The sides take turns, call by call. Further processes go only to undecided cases."""
    budget = pace.budget_seconds

    def estimate(task: Task) -> Estimate:
        logs = pair_logs(base.record[task], new.record[task])
        return judge_paired(logs, LATENCY.limit_of(new.record[task]), family)

    def affordable(task: Task, process: int) -> bool:
        found = estimate(task)
        if process < LOOKS[0] or found.confirming:
            return True
        suspect = (found.ratio or 0) > 1 + LATENCY.limit_of(new.record[task])
        return pace.elapsed() < (budget or 0) * (1 if suspect else 1 - SUSPECT_SHARE)

    pending, done = [task for task in tasks if not task.predicted], 0
    for process in range(LOOKS[-1] + CONFIRMING):
        if process == LOOKS[0] and budget is None:
            budget = max(BUDGET_SECONDS, BUDGET_FACTOR * pace.elapsed())
        pending = [
            t
            for t in pending
            if base.record.is_ok(t) and new.record.is_ok(t) and estimate(t).wanted
        ]
        pending = [task for task in pending if affordable(task, process)]
        if not pending:
            break
        ahead = sum(max(1, estimate(task).wanted - process) for task in pending)
        pace.observer.stage("timing", done + ahead)
        sides = (base, new) if process % 2 else (new, base)
        for task in pending:
            if _due(new, task, process) and affordable(task, process):
                _time_together([(side, task) for side in sides], process, paired=True)
                pace.save()
            done += 1
            pace.observer.step(f"{task.name}, pair {process + 1}")
        base.timers.stop()
        new.timers.stop()
    # What has no base to pair with still gets its figures, for the table and for its budget.
    alone = [task for task in tasks if not base.record.is_ok(task)]
    if any(new.record.is_ok(task) and not task.predicted for task in alone):
        time_plain(alone, new, LOOKS[0], pace)


def _due(side: Side, task: Task, process: int) -> bool:
    """False for what a resumed run has timed already."""
    return side.record.is_ok(task) and max(side.record[task].processes, default=-1) < process


class _Lost(Exception):
    """A worker died, and the others' warm-up with it."""


def _time_together(slots: list[Slot], process: int, paired: bool = False) -> None:
    while slots:
        with contextlib.suppress(_Lost):
            return _take_turns(slots, process, paired)
        slots = [] if paired else [(side, task) for side, task in slots if side.record.is_ok(task)]
    return None


def _take_turns(slots: list[Slot], process: int, paired: bool) -> None:
    warmups = [[_sample(slot).seconds] for slot in slots]
    for slot, warmup in zip(slots, warmups, strict=True):
        # The first call may have loaded or compiled something, and so says little.
        earlier = slot[0].record[slot[1]].median_seconds
        if earlier is None or earlier < PROCESS_SECONDS / 2:
            warmup.append(_sample(slot).seconds)
    typical = [
        side.record[task].median_seconds or min(warmup)
        for (side, task), warmup in zip(slots, warmups, strict=True)
    ]
    counts = [min(MOST_ROUNDS, math.ceil(PROCESS_SECONDS / seconds)) for seconds in typical]
    if paired:
        counts = [min(counts)] * len(slots)
    samples: list[list[Sample]] = [[] for _ in slots]
    for round_ in range(max(counts)):
        for slot, count, taken in zip(slots, counts, samples, strict=True):
            if round_ < count:
                taken.append(_sample(slot))
    for (side, task), warmup, taken in zip(slots, warmups, samples, strict=True):
        side.record.add_samples(task, process, warmup, taken)


def _sample(slot: Slot) -> Sample:
    side, task = slot
    slowdown = side.slowdowns.get(task.key, 0.0)
    try:
        return side.timers.ask(requests.time_call, side.job(task), slowdown)
    except Fault as fault:
        side.record.fail(task, fault.status, f"while being timed: {fault.reason}")
        raise _Lost from None
