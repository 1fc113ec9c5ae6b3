"""These tests cover how samples are scheduled, with made-up durations on a fake clock."""

import random
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from lpbench.basics.devices import CPU
from lpbench.cli.bisect import narrow
from lpbench.runner.options import Observer
from lpbench.runner.paired_timing import time_paired
from lpbench.runner.schedule import ScheduledJob, cases_of_other_shards, estimate_cost
from lpbench.runner.side import Side
from lpbench.runner.timing_pass import LONG_SAMPLING, USUAL_SAMPLING, TimeAllowance
from lpbench.runs.measurement import Measurement
from lpbench.runs.run import SuitePart
from lpbench.suite.cases import Case
from lpbench.suite.specs import VariantSpec
from lpbench.suite.suite_file import read_suite
from lpbench.verdict.judging import judge
from lpbench.worker.protocol import CodeTree, Sample, WorkerSetup
from tests.support import lpbench, pair_of, saved, suite_text, write

DEFAULT_ALLOWANCE_SECONDS = 52


def job_of(rows, k=0):
    case = Case(1000, 8, rows, k)
    return ScheduledJob(**case.subject_fields("v", CPU), case=case, limits={})


def jobs_of(count):
    """Return jobs of 1, 2, 3 and more rows, so that a script can tell them apart."""
    return [job_of(rows) for rows in range(1, count + 1)]


def process_count(measurement):
    return len(set(measurement.processes))


class Call(NamedTuple):
    side: str
    seconds: float


class ScriptedWorkers:
    """These stand in for a side's timing workers, and add each call to the list `calls`."""

    def __init__(self, side, script, calls):
        self._side = side
        self._script = script
        self._calls = calls

    def ask(self, request, job, *_):
        if request == "time_call":
            sample = self._script(self._side, job.case.rows)
            self._calls.append(Call(self._side, sample.seconds))
            return sample
        if request == "profile_lines":
            return [], True
        return False

    def stop(self):
        pass


class Timing(NamedTuple):
    """`measurements` are the new side's, `calls` are both sides', and the clock is the fake one."""

    measurements: list[Measurement]
    calls: list[Call]
    elapsed_seconds: float
    base_measurements: list[Measurement]


def time_scripted(script, jobs, allowance_seconds, footprint="", **run_fields):
    """Time the jobs as a paired gate does, but take each `Sample` from `script(side, rows)`.

    The side is "base" or "new". Both sides get `footprint`, so any but "" means the same code.
    """
    calls = []

    def make_side(header):
        # This timeout is too short for the two sides to be asked at the same time.
        setup = WorkerSetup(CodeTree("", ""), timeout_seconds=1)
        side = Side(None, setup, {"v": VariantSpec("v", "v")}, Observer(), header.side == "base")
        side.header = header
        side.timers = ScriptedWorkers(header.side, script, calls)
        for job in jobs:
            side.add_result(job, replace(job.without_figures("ok", ""), footprint=footprint))
        return side

    base_header, new_header = pair_of([], [], family=len(jobs), **run_fields)
    base, new = make_side(base_header), make_side(new_header)
    allowance = TimeAllowance(
        allowance_seconds, 0, clock=lambda: sum(call.seconds for call in calls)
    )
    time_paired(jobs, base, new, allowance, Observer(), save=lambda: None)
    return Timing(
        [new.result(job) for job in jobs],
        calls,
        allowance.elapsed_seconds(),
        [base.result(job) for job in jobs],
    )


def time_steady_job(sample, allowance_seconds):
    """Time one job, every call of which gives this sample."""
    return time_scripted(lambda side, rows: sample, jobs_of(1), allowance_seconds)


def test_only_undecided_cases_get_more_processes_and_only_within_the_allowance():
    generator = random.Random(0)

    def script(side, rows):
        if side == "base" or rows == 1:
            return Sample(0.02)
        if rows == 2:
            return Sample(0.02 * 1.5)
        return Sample(0.02 * generator.uniform(0.6, 1.5))

    timing = time_scripted(script, jobs_of(3), allowance_seconds=8)
    same, slower, noisy = timing.measurements
    assert process_count(same) == 4
    assert process_count(slower) == 8
    assert process_count(noisy) > 8
    assert 6 <= timing.elapsed_seconds < 8.4


def seconds_spent_on_a_close_call(noise, allowance_seconds=None, **run_fields):
    """Return how long a gate times a job of 1 s that has become 4% slower."""
    generator = random.Random(0)

    def script(side, rows):
        return Sample(1 if side == "base" else 1.04 * generator.lognormvariate(0, noise))

    return time_scripted(script, jobs_of(1), allowance_seconds, **run_fields).elapsed_seconds


def test_an_undecided_case_that_would_pass_stops_within_the_default_allowance():
    assert seconds_spent_on_a_close_call(noise=0.02) < DEFAULT_ALLOWANCE_SECONDS


@pytest.mark.parametrize(
    ("settings", "deadline_seconds"),
    [
        pytest.param({}, 5 * DEFAULT_ALLOWANCE_SECONDS, id="overtime by default"),
        pytest.param({"lenient": True}, DEFAULT_ALLOWANCE_SECONDS, id="no overtime if lenient"),
        pytest.param({"allowance_seconds": 70}, 70, id="no overtime if an allowance is set"),
    ],
)
def test_an_undecided_case_that_would_block_goes_on_to_its_deadline(settings, deadline_seconds):
    seconds = seconds_spent_on_a_close_call(noise=1, **settings)
    assert deadline_seconds <= seconds < deadline_seconds + 30


def test_noisy_jobs_are_sampled_for_long_enough_to_be_judged():
    """With the usual sampling in every pair, several of these gates exit 3."""
    generator = random.Random(0)
    jobs = [replace(job, limits={"latency": 0.01}) for job in jobs_of(4)]

    def script(side, rows):
        seconds = 0.012 if side == "base" else 0.012 * 1.025
        return Sample(seconds * generator.lognormvariate(0, 0.1))

    exit_codes = []
    for _ in range(10):
        timing = time_scripted(script, jobs, allowance_seconds=None)
        base, run = pair_of(timing.base_measurements, timing.measurements, metrics=("latency",))
        exit_codes.append(judge(base, run).exit_code)
    assert exit_codes.count(1) >= 9


@pytest.mark.parametrize(
    ("job_count", "allowance_seconds", "sampling"),
    [
        pytest.param(2, None, LONG_SAMPLING, id="time to spare"),
        pytest.param(12, None, USUAL_SAMPLING, id="too many jobs for the overtime"),
        pytest.param(2, 30, USUAL_SAMPLING, id="a short allowance"),
    ],
)
def test_sampling_is_long_only_if_the_samples_of_all_pairs_fit_in_the_time_left(
    job_count, allowance_seconds, sampling
):
    generator = random.Random(0)

    def script(side, rows):  # The slowdown equals the limit, so it is hard to decide.
        return Sample(0.012 if side == "base" else 0.0126 * generator.lognormvariate(0, 0.1))

    timing = time_scripted(script, jobs_of(job_count), allowance_seconds, strict=True)
    measurement = max(timing.measurements, key=process_count)
    assert measurement.processes.count(10) == pytest.approx(sampling.seconds / 0.012, abs=1.5)
    assert process_count(measurement) >= 64


def test_the_sides_alternate_and_take_turns_to_go_first():
    timing = time_steady_job(Sample(0.1), allowance_seconds=99)
    new_first, base_first = ["new", "base"], ["base", "new"]
    expected_order = new_first * 3 + base_first * 2 + new_first * 2 + base_first * 2
    assert [call.side for call in timing.calls] == expected_order
    (measurement,) = timing.measurements
    assert len(measurement.seconds) == 4
    assert len(measurement.warmup_seconds) == 5


def test_throttled_samples_are_discarded():
    (measurement,) = time_steady_job(Sample(0.1, throttled=True), allowance_seconds=5).measurements
    assert measurement.seconds == ()
    assert measurement.discarded > 0


def test_samples_at_the_power_cap_are_kept_and_counted():
    (measurement,) = time_steady_job(
        Sample(0.1, power_capped=True), allowance_seconds=5
    ).measurements
    assert measurement.seconds
    assert measurement.discarded == 0
    assert measurement.power_capped == len(measurement.seconds)


def test_a_variant_that_is_slower_as_a_whole_fails_early_and_one_waiver_covers_it():
    generator = random.Random(0)

    def script(side, rows):
        return Sample(0.1 if side == "base" else 0.11 * generator.lognormvariate(0, 0.05))

    new = time_scripted(script, jobs_of(20), allowance_seconds=999).measurements
    assert max(process_count(measurement) for measurement in new) <= 14

    old = [replace(measurement, seconds=(0.1,) * len(measurement.seconds)) for measurement in new]
    base, run = pair_of(old, new, suite="lpbench", suite_file="lpbench.toml", metrics=("latency",))
    write("lpbench.toml", suite_text("naive = {}"))
    outcome = lpbench("compare", saved("run.base.json", base), saved("run.json", run))
    assert outcome.code == 1
    assert "20 cases together are +" in outcome.out

    assert lpbench("accept", "run.json", "--waive", "more work").code == 0
    (waiver,) = read_suite(Path("lpbench.toml")).waivers
    assert waiver.case == "*/v/cpu"
    assert judge(base, replace(run, waivers=(waiver,))).verdict == "pass"


def test_the_same_code_takes_two_pairs_of_processes_unless_a_case_looks_slower():
    generator = random.Random(0)

    def script(side, rows):
        slowdown = 1.3 if side == "new" and rows == 1 else 1
        return Sample(0.01 * generator.lognormvariate(0, 0.01) * slowdown)

    timing = time_scripted(script, jobs_of(12), allowance_seconds=999, footprint="equal")
    slower, *others = timing.measurements
    assert process_count(slower) == 8
    assert [process_count(measurement) for measurement in others] == [2] * 11


def test_the_parts_of_a_suite_cover_each_case_once_at_even_cost():
    jobs = [job_of(rows, k) for rows in range(10, 200, 10) for k in (0, -1)]
    covered_ids, costs = [], []
    for number in (1, 2, 3):
        other_ids = cases_of_other_shards(jobs, SuitePart(number, 3))
        own_jobs = [job for job in jobs if job.case_id not in other_ids]
        covered_ids += [job.case_id for job in own_jobs]
        costs.append(sum(estimate_cost(job.case) for job in own_jobs))
    assert sorted(covered_ids) == sorted(job.case_id for job in jobs)
    assert max(costs) < 1.02 * min(costs)


COMMITS = [f"{index:02}" for index in range(16)]


def bisect(first_bad, broken=None):
    """Return the commits that bisection suspects, and those that it skipped."""
    return narrow(COMMITS, lambda commit: None if commit == broken else commit >= first_bad)


def test_bisection_finds_any_first_bad_commit():
    for first_bad in COMMITS:
        suspects, _ = bisect(first_bad)
        assert suspects == (first_bad,)


def test_bisection_steps_around_a_commit_that_does_not_run():
    suspects, skipped = bisect(first_bad="11", broken="07")
    assert suspects == ("11",)
    assert skipped == ("07",)


def test_bisection_also_suspects_a_broken_commit_just_before_the_first_bad_one():
    suspects, _ = bisect(first_bad="11", broken="10")
    assert suspects == ("10", "11")
