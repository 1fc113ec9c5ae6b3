"""Time the two sides of a gate against each other, until each latency is decided or time is up.

Each step starts a fresh pair of processes, one for each side. After every pair the latencies are
judged as they stand, and only the undecided jobs go on. docs/statistics.md explains the method. A
*look* is one of the fixed numbers of pairs, `LOOKS`, at which the confidence interval is tested.

The *allowance* is how long the timing may go on, which the flag `--budget` sets. A *budget* here is
something else: a suite's bound on the time of one call.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from ..runs.measurement import Key, Measurement
from ..verdict.findings import Finding
from ..verdict.metrics.latency import LATENCY, is_tolerable
from ..verdict.metrics.metric import RunPair
from ..verdict.pooling import SCREEN_PAIRS, is_same_code
from ..verdict.statistics import CONFIRMING_PAIRS, LOOKS
from ..verdict.waivers import apply_waivers, with_stricter_limits
from .options import Observer
from .profiling import profile_job
from .schedule import ScheduledJob
from .side import Side
from .timing_pass import (
    LONG_SAMPLING,
    SCREEN_SAMPLING,
    USUAL_SAMPLING,
    Sampling,
    TimeAllowance,
    TimedJob,
    is_due,
    time_alone,
    time_in_turns,
)

# The default allowance keeps a gate under a minute. If the pairs before the first look take long,
# the allowance is `ALLOWANCE_FACTOR` times what they took.
DEFAULT_ALLOWANCE_SECONDS = 52.0
ALLOWANCE_FACTOR = 1.75
# A job that would keep the gate from passing may go on to this many times the default allowance.
OVERTIME_FACTOR = 5
# Other undecided jobs stop at this fraction of the allowance, leaving the rest to blocking jobs.
TOLERABLE_SHARE = 0.75
# A job that is still undecided after this many pairs gets more samples from each further pair, if
# its remaining pairs would still end before its deadline. More pairs are worth more than longer
# ones, since no sampling removes the differences between processes.
PAIRS_BEFORE_LONG_SAMPLING = 10
MAX_PAIRS = LOOKS[-1] + CONFIRMING_PAIRS


class _Need(Enum):
    """How much a job needs more samples."""

    NONE = auto()
    TOLERABLE = auto()  # It is undecided, but the gate would pass anyway, or has failed anyway.
    BLOCKING = auto()  # It is undecided, and that keeps the gate from passing.
    ALWAYS = auto()  # It has not had its first look, or a regression is being confirmed.


def time_paired(
    jobs: list[ScheduledJob],
    base: Side,
    new: Side,
    allowance: TimeAllowance,
    observer: Observer,
    save: Callable[[], None],
) -> None:
    """Add timing samples to both sides' measurements, and profile the jobs that look slower."""
    jobs = [job for job in jobs if not job.predicted]
    deadlines = _Deadlines(allowance, new.header.lenient)
    steps_done = 0

    def is_worth_timing(job: ScheduledJob, need: _Need) -> bool:
        return base.is_ok(job) and new.is_ok(job) and deadlines.has_time_for(need)

    for process in range(MAX_PAIRS):
        if process == LOOKS[0]:
            deadlines.apply_default_allowance()
        needs = _InterimVerdict(jobs, base, new).needs(process)
        pending = [job for job in jobs if is_worth_timing(job, needs.get(job.key, _Need.NONE))]
        if not pending:
            break
        observer.stage("timing", steps_done + _pairs_until_next_look(process) * len(pending))
        sides = (base, new) if process % 2 else (new, base)  # The sides take turns to go first.
        for job in pending:
            if is_due(new, job, process) and is_worth_timing(job, needs[job.key]):
                timed_jobs = [TimedJob(side, job) for side in sides]
                seconds_per_job = deadlines.seconds_left(needs[job.key]) / len(pending)
                sampling = _choose_sampling(timed_jobs, process, seconds_per_job)
                time_in_turns(timed_jobs, process, sampling, paired=True)
                save()
            steps_done += 1
            observer.step(f"{job.name}, pair {process + 1}")
        base.timers.stop()
        new.timers.stop()

    _profile_slower_jobs(jobs, base, new, observer)
    # A job that the base could not run still needs a time, for the tables and for its own budget.
    without_partner = [job for job in jobs if not base.is_ok(job)]
    time_alone(without_partner, new, LOOKS[0], allowance, observer, save)


def _choose_sampling(timed_jobs: list[TimedJob], process: int, seconds_left: float) -> Sampling:
    """Return how long the pair numbered `process` should take samples of a job.

    `seconds_left` is the job's share of the time until its deadline.
    """
    if process < SCREEN_PAIRS and is_same_code(*(timed.measurement for timed in timed_jobs)):
        return SCREEN_SAMPLING
    seconds_needed = (MAX_PAIRS - process) * len(timed_jobs) * LONG_SAMPLING.seconds
    if process >= PAIRS_BEFORE_LONG_SAMPLING and seconds_needed < seconds_left:
        return LONG_SAMPLING
    return USUAL_SAMPLING


def _pairs_until_next_look(process: int) -> int:
    """Return how many pairs of processes are certain to follow, for the progress bar."""
    later_looks = [look for look in (SCREEN_PAIRS, *LOOKS) if look > process]
    return later_looks[0] - process if later_looks else 1


def _profile_slower_jobs(
    jobs: list[ScheduledJob], base: Side, new: Side, observer: Observer
) -> None:
    slower_keys = _InterimVerdict(jobs, base, new).slower_keys()
    slower_jobs = [job for job in jobs if job.key in slower_keys]
    if slower_jobs:
        observer.stage("profiling", len(slower_jobs))
    for job in slower_jobs:
        profile_job(job, [base, new])
        observer.step(job.name)
    base.timers.stop()
    new.timers.stop()


class _Deadlines:
    """The times, in seconds from the start of the run, at which each kind of job stops."""

    def __init__(self, allowance: TimeAllowance, lenient: bool) -> None:
        self._allowance = allowance
        self._lenient = lenient
        self._blocking_seconds = allowance.seconds or 0.0
        self._tolerable_seconds = TOLERABLE_SHARE * self._blocking_seconds

    def apply_default_allowance(self) -> None:
        """Set the deadlines from the time taken so far, unless the user has set an allowance."""
        if self._allowance.seconds:
            return
        seconds = max(
            DEFAULT_ALLOWANCE_SECONDS, ALLOWANCE_FACTOR * self._allowance.elapsed_seconds()
        )
        self._tolerable_seconds = TOLERABLE_SHARE * seconds
        # With `--lenient`, an undecided job does not block the gate, so it gets no overtime.
        self._blocking_seconds = seconds if self._lenient else OVERTIME_FACTOR * seconds

    def seconds_left(self, need: _Need) -> float:
        deadline = self._tolerable_seconds if need is _Need.TOLERABLE else self._blocking_seconds
        return deadline - self._allowance.elapsed_seconds()

    def has_time_for(self, need: _Need) -> bool:
        if need is _Need.NONE:
            return False
        return need is _Need.ALWAYS or self.seconds_left(need) > 0


class _InterimVerdict:
    """The finding that each latency would get if the timing ended now."""

    def __init__(self, jobs: list[ScheduledJob], base: Side, new: Side) -> None:
        jobs = [job for job in jobs if job.key in base.measurements and job.key in new.measurements]
        self._runs = RunPair(
            replace(base.header, measurements=tuple(base.result(job) for job in jobs)),
            replace(new.header, measurements=tuple(new.result(job) for job in jobs)),
        )
        self._judged: list[tuple[Measurement, Finding]] = []
        for job in jobs:
            if base.is_ok(job) and new.is_ok(job):
                old = base.result(job)
                measurement = with_stricter_limits(old, new.result(job), self._runs)
                finding = LATENCY.compare(old, measurement, self._runs)
                self._judged.append((measurement, apply_waivers(finding, self._runs)))

    def needs(self, process: int) -> dict[Key, _Need]:
        """Return how much each job needs samples from the pair numbered `process`."""
        failing_variants = {
            (finding.variant, finding.device) for _, finding in self._judged if finding.fails
        }
        needs = {}
        for measurement, finding in self._judged:
            variant_fails = (measurement.variant, measurement.device) in failing_variants
            need = self._need_of(measurement, finding, process, variant_fails)
            if need is _Need.BLOCKING and failing_variants:
                need = _Need.TOLERABLE  # The gate fails whatever this job turns out to be.
            needs[measurement.key] = need
        return needs

    def slower_keys(self) -> set[Key]:
        """Return the keys of the jobs that look slower than the base, or are over their budget."""
        return {
            measurement.key
            for measurement, finding in self._judged
            if LATENCY.looks_slower(finding) or LATENCY.judge_budget(measurement, self._runs)
        }

    def _need_of(
        self, measurement: Measurement, finding: Finding, process: int, variant_fails: bool
    ) -> _Need:
        timed = self._runs.pools.judge(measurement.key, LATENCY.limit_of(measurement))
        if timed.is_variant_slower and variant_fails:
            return _Need.NONE  # The variant is slower as a whole, which is already decided.
        estimate = timed.estimate
        is_undecided = estimate.verdict == "inconclusive" and bool(estimate.pairs_needed)
        if is_undecided and (estimate.is_confirming or process < LOOKS[0]):
            return _Need.ALWAYS
        if self._is_budget_undecided(measurement):
            return _Need.BLOCKING
        if not is_undecided:
            return _Need.NONE
        would_pass = not self._runs.run.strict and is_tolerable(finding, paired=True)
        return _Need.TOLERABLE if would_pass else _Need.BLOCKING

    def _is_budget_undecided(self, measurement: Measurement) -> bool:
        """Return whether the job looks over the suite's `time` budget, but that is not proven."""
        finding = LATENCY.judge_budget(measurement, self._runs)
        if finding is None or finding.verdict != "inconclusive":
            return False
        return not apply_waivers(finding, self._runs).waived
