"""The second pass: time what was right, interleaved, in one fresh process after another."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...measuring import requests
from ...measuring.protocol import Fault, Sample
from ..bench.schedule import Task
from ..bench.side import Side
from ..options import Observer

PROCESS_SECONDS = 0.07  # of samples, for each measurement in each process
MOST_ROUNDS = 12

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
                (side, task) for task in group[turn:] + group[:turn] if is_due(side, task, process)
            ]
            time_together(slots, process)
            pace.observer.step(f"{group[0].case_id}, process {process + 1} of {processes}")
            pace.save()
        if len(side.record.reference_seconds) <= process:
            with contextlib.suppress(Fault):
                side.record.add_reference(side.timers.ask(requests.time_reference))
        side.timers.stop()


def is_due(side: Side, task: Task, process: int) -> bool:
    """False for what a resumed run has timed already."""
    return side.record.is_ok(task) and max(side.record[task].processes, default=-1) < process


class _Lost(Exception):
    """A worker died, and the others' warm-up with it."""

    def __init__(self, slot: Slot, fault: Fault) -> None:
        self.slot, self.fault = slot, fault


def time_together(slots: list[Slot], process: int, paired: bool = False) -> None:
    """One process's samples of each slot, taken in turns."""
    is_static = any(side.specs[task.variant].static_weights for side, task in slots)
    while slots:
        if is_static:  # a process may give such a variant only one head
            _restart(slots)
        try:
            return _take_turns(slots, process, paired)
        except _Lost as lost:
            _restart(slots)
            if paired and lost.fault.status == "oom":  # the other side may have crowded it out
                return _one_at_a_time(slots, process)
            side, task = lost.slot
            side.record.fail(task, lost.fault.status, f"while being timed: {lost.fault.reason}")
        slots = [] if paired else [(side, task) for side, task in slots if side.record.is_ok(task)]
    return None


def _one_at_a_time(slots: list[Slot], process: int) -> None:
    for slot in slots:
        time_together([slot], process)
        _restart([slot])


def _restart(slots: list[Slot]) -> None:
    for side, _ in slots:
        side.timers.stop()


def _take_turns(slots: list[Slot], process: int, paired: bool) -> None:
    earlier = [side.record[task].median_seconds for side, task in slots]
    warmups = [[_sample(slot).seconds] for slot in slots]
    # The first call may have loaded or compiled something, and so says little.
    is_quick = [seconds is None or seconds < PROCESS_SECONDS / 2 for seconds in earlier]
    for slot, warmup, again in zip(slots, warmups, is_quick, strict=True):
        if any(is_quick) if paired else again:
            warmup.append(_sample(slot).seconds)
    typical = [seconds or min(warmup) for seconds, warmup in zip(earlier, warmups, strict=True)]
    counts = [min(MOST_ROUNDS, math.ceil(PROCESS_SECONDS / seconds)) for seconds in typical]
    if paired:
        counts = [min(counts)] * len(slots)
    samples: list[list[Sample]] = [[] for _ in slots]
    for round_ in range(max(counts)):
        for slot, count, taken in zip(slots, counts, samples, strict=True):
            if round_ < count:
                taken.append(_sample(slot))
    took_oracle = [_check_again(slot) for slot in slots if process == 0]
    for (side, task), warmup, taken in zip(slots, warmups, samples, strict=True):
        side.record.add_samples(task, process, warmup, taken)
        if task.device.is_card:
            with contextlib.suppress(Fault):
                side.timers.ask(requests.release)
    if any(took_oracle):
        _restart(slots)


def _sample(slot: Slot) -> Sample:
    side, task = slot
    with _lost_on_fault(slot):
        return side.timers.ask(
            requests.time_call, side.job(task), side.slowdowns.get(task.key, 0.0)
        )


def _check_again(slot: Slot) -> bool:
    """Whether that took the oracle, which leaves a worker unlike the other side's."""
    side, task = slot
    with _lost_on_fault(slot):
        return side.timers.ask(requests.check_again, side.job(task), side.record.digest(task))


@contextlib.contextmanager
def _lost_on_fault(slot: Slot) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise _Lost(slot, fault) from None
