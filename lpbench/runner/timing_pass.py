"""The second pass of a run, which takes timing samples of the jobs whose output was right.

A call's time varies more between processes than within one. So each job is timed briefly in one
fresh process after another, and the jobs that are compared take turns, call by call.
docs/statistics.md gives the reasons. `paired_timing.py` drives this for the two sides of a gate.
"""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..runs.measurement import Measurement
from ..worker import requests
from ..worker.protocol import Fault, Sample
from .options import Observer
from .profiling import profile_job
from .schedule import ScheduledJob
from .side import Side


class Sampling(NamedTuple):
    """One process takes samples of a job for about `seconds`, but no more than `max_rounds`."""

    seconds: float
    max_rounds: int
    trusts_first_call: bool = False  # A slow first call then spares the job a second warm-up.


USUAL_SAMPLING = Sampling(seconds=0.07, max_rounds=12)
# This is for code that did not change.
SCREEN_SAMPLING = Sampling(seconds=0.025, max_rounds=12, trusts_first_call=True)
LONG_SAMPLING = Sampling(seconds=0.28, max_rounds=48)  # This is for a job that is hard to decide.


@dataclass(frozen=True)
class TimeAllowance:
    """How long a run may go on taking samples, counted from when it `started`."""

    seconds: float | None  # None unless `--budget` or the suite's `budget` sets it.
    started: float
    clock: Callable[[], float] = time.monotonic

    def elapsed_seconds(self) -> float:
        return self.clock() - self.started

    def is_used_up(self) -> bool:
        return self.seconds is not None and self.elapsed_seconds() > self.seconds


class TimedJob(NamedTuple):
    """A job on the side that times it."""

    side: Side
    job: ScheduledJob

    @property
    def measurement(self) -> Measurement:
        return self.side.result(self.job)


class _WorkerFailed(Exception):
    """A timing worker failed on one job. The warm-up of the jobs timed beside it is lost too."""

    def __init__(self, timed: TimedJob, fault: Fault) -> None:
        self.timed = timed
        self.fault = fault


def time_alone(
    jobs: list[ScheduledJob],
    side: Side,
    process_count: int,
    allowance: TimeAllowance,
    observer: Observer,
    save: Callable[[], None],
) -> None:
    """Time one side in `process_count` processes. The variants of a case take turns."""
    jobs = [job for job in jobs if side.is_ok(job) and not job.predicted]
    if not jobs:
        return
    by_case = itertools.groupby(jobs, lambda job: (job.case_id, job.device))
    jobs_of_each_case = [list(case_jobs) for _, case_jobs in by_case]
    observer.stage("timing", process_count * len(jobs_of_each_case))
    for process in range(process_count):
        if process > 0 and allowance.is_used_up():
            break
        for case_jobs in jobs_of_each_case:
            first = process % len(case_jobs)  # Another variant goes first in each process.
            rotated = case_jobs[first:] + case_jobs[:first]
            due = [TimedJob(side, job) for job in rotated if is_due(side, job, process)]
            time_in_turns(due, process)
            observer.step(f"{case_jobs[0].case_id}, process {process + 1} of {process_count}")
            save()
        if len(side.reference_seconds) <= process:
            with contextlib.suppress(Fault):
                side.reference_seconds.append(side.timers.ask(requests.time_reference))
        side.timers.stop()

    # Every job is profiled, since a later gate may use this run as its baseline.
    observer.stage("profiling", len(jobs))
    for job in jobs:
        if side.is_ok(job) and not side.result(job).spent:
            profile_job(job, [side])
        observer.step(job.name)
    side.timers.stop()


def is_due(side: Side, job: ScheduledJob, process: int) -> bool:
    """Return whether the job still needs samples from `process`. A resumed run may have them."""
    return side.is_ok(job) and max(side.result(job).processes, default=-1) < process


def time_in_turns(
    timed_jobs: list[TimedJob],
    process: int,
    sampling: Sampling = USUAL_SAMPLING,
    *,
    paired: bool = False,
) -> None:
    """Take one process's samples of each job. A job whose worker fails is marked as failed.

    If `paired`, the jobs are the same job on the two sides of a gate.
    """
    has_static_weights = any(side.specs[job.variant].static_weights for side, job in timed_jobs)
    while timed_jobs:
        if has_static_weights:  # Such a variant may be given only one head in a process.
            _restart_workers(timed_jobs)
        try:
            _take_samples(timed_jobs, process, sampling, paired)
            return
        except _WorkerFailed as failure:
            _restart_workers(timed_jobs)
            if paired and failure.fault.status == "oom":
                # The other side's worker may have held the memory.
                _time_one_at_a_time(timed_jobs, process, sampling)
                return
            side, job = failure.timed
            side.mark_failed(job, failure.fault.status, f"while being timed: {failure.fault}")
        if paired:
            return  # Samples of one side alone would have no partners.
        timed_jobs = [timed for timed in timed_jobs if timed.side.is_ok(timed.job)]


def _time_one_at_a_time(timed_jobs: list[TimedJob], process: int, sampling: Sampling) -> None:
    for timed in timed_jobs:
        time_in_turns([timed], process, sampling)
        timed.side.timers.stop()


def _restart_workers(timed_jobs: list[TimedJob]) -> None:
    for timed in timed_jobs:
        timed.side.timers.stop()


def _take_samples(
    timed_jobs: list[TimedJob], process: int, sampling: Sampling, paired: bool
) -> None:
    """Warm the jobs up, time them in turns, and store the samples."""
    # Both sides start on the same core, since cores can differ in speed. The core changes with
    # every second process, so that each core sees both orders of the sides.
    core = process // 2 if paired else None
    concurrently = paired and all(side.can_run_concurrently(job) for side, job in timed_jobs)

    if concurrently:  # The first call is never a sample, so both sides may make it at once.
        for side, job in timed_jobs:
            side.timers.begin(requests.time_call, side.worker_job(job), 0.0, None)
    first_calls = [_time_call(timed, core=None) for timed in timed_jobs]
    warmups, round_counts = _warm_up(timed_jobs, first_calls, sampling, paired, core)

    samples: list[list[Sample]] = [[] for _ in timed_jobs]
    for round_index in range(max(round_counts)):
        for index, timed in enumerate(timed_jobs):
            if round_index < round_counts[index]:
                samples[index].append(_time_call(timed, core))
    used_oracle = process == 0 and _check_outputs_again(timed_jobs, concurrently)

    for index, (side, job) in enumerate(timed_jobs):
        side.add_samples(job, process, warmups[index], samples[index])
        # The first call's time in excess of two normal calls counts as startup time.
        first_call = first_calls[index]
        extra_seconds = max(0, first_call.seconds - 2 * samples[index][-1].seconds)
        side.startup_seconds += first_call.setup_seconds + extra_seconds
        if job.device.is_card:
            with contextlib.suppress(Fault):
                side.timers.ask(requests.release, side.worker_job(job))
    if used_oracle:  # That worker's heap is now unlike the other side's.
        _restart_workers(timed_jobs)


def _warm_up(
    timed_jobs: list[TimedJob],
    first_calls: list[Sample],
    sampling: Sampling,
    paired: bool,
    core: int | None,
) -> tuple[list[list[float]], list[int]]:
    """Give quick jobs a second warm-up call.

    Return each job's warm-up times, and how many samples to take of each job.
    """
    are_quick = []
    for timed, first_call in zip(timed_jobs, first_calls, strict=True):
        # A first call may have loaded or compiled something. So a job with no earlier samples is
        # assumed to be quick, except in the screen of unchanged code, which has no time for an
        # extra warm-up.
        assumed_seconds = first_call.seconds if sampling.trusts_first_call else 0
        call_seconds = timed.measurement.median_seconds or assumed_seconds
        are_quick.append(call_seconds < sampling.seconds / 2)
    if paired:  # The two sides must be treated alike.
        are_quick = [any(are_quick)] * len(timed_jobs)

    warmups = []
    round_counts = []
    for timed, first_call, is_quick in zip(timed_jobs, first_calls, are_quick, strict=True):
        warmup_seconds = [first_call.seconds]
        if is_quick:
            warmup_seconds.append(_time_call(timed, core).seconds)
        warmups.append(warmup_seconds)
        call_seconds = timed.measurement.median_seconds or min(warmup_seconds)
        round_counts.append(min(sampling.max_rounds, math.ceil(sampling.seconds / call_seconds)))
    if paired:
        round_counts = [min(round_counts)] * len(timed_jobs)
    return warmups, round_counts


def _time_call(timed: TimedJob, core: int | None) -> Sample:
    side, job = timed
    slowdown = side.planted_slowdowns.get(job.key, 0.0)
    with _blaming(timed):
        return side.timers.ask(requests.time_call, side.worker_job(job), slowdown, core)


def _check_outputs_again(timed_jobs: list[TimedJob], concurrently: bool) -> bool:
    """Check that the timed workers still give right outputs. Return whether any used the oracle.

    A worker needs the oracle only if its output differs from the one that the check pass saw.
    """
    if concurrently:
        for side, job in timed_jobs:
            known_hashes = side.output_hashes.get(job.key, ())
            side.timers.begin(requests.check_again, side.worker_job(job), known_hashes)
    used_oracle = False
    for timed in timed_jobs:
        side, job = timed
        known_hashes = side.output_hashes.get(job.key, ())  # A resumed run has none.
        with _blaming(timed):
            used_oracle |= side.timers.ask(requests.check_again, side.worker_job(job), known_hashes)
    return used_oracle


@contextlib.contextmanager
def _blaming(timed: TimedJob) -> Iterator[None]:
    """Turn a worker's fault into a `_WorkerFailed` that says which job it belongs to."""
    try:
        yield
    except Fault as fault:
        raise _WorkerFailed(timed, fault) from None
