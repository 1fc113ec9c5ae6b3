"""Questions about one variant: its edge cases, its predicted peak, what fits, which plan."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..basics.errors import InputError
from ..basics.units import format_seconds
from ..capacity.plans import Plan
from ..capacity.search import Fit, Probe, search
from ..measuring.launcher import Launcher
from ..measuring.messages import DEFAULT_TIMEOUT_SECONDS, Device, Fault, Inspection, Job, Setup
from ..runs.schema import PREDICTED, Limits
from ..workloads.cases import Case
from ..workloads.specs import VariantSpec
from .bench import tree_around
from .inspection import inspect_all
from .options import Observer
from .schedule import Task, choose_devices
from .side import Side
from .timing import Pace, time_plain

TUNING_PROCESSES = 3


@dataclass(frozen=True)
class EdgeResult:
    name: str
    dtype: str
    device: str
    status: str  # a measurement's, or "advice"
    reason: str = ""


@contextlib.contextmanager
def lone_side(
    timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS, memory_limit_bytes: int | None = None
) -> Iterator[Side]:
    tree, _ = tree_around(Path.cwd().resolve())
    with Launcher() as launcher:
        setup = Setup(tree, "memory", None, timeout_seconds, memory_limit_bytes)
        yield Side(launcher, setup, {}, Observer())


def list_devices(side: Side, asked: tuple[str, ...] = ()) -> list[Device]:
    found = side.call("probing:devices", tuple[Device, ...])
    by_name = {device.name: device for device in found}
    return [by_name.get(name, Device(name)) for name in choose_devices(asked, found)]


def check_edges(
    side: Side, spec: VariantSpec, dtypes: tuple[str, ...], devices: list[str], observer: Observer
) -> list[EdgeResult]:
    side.call("probing:load", type(None), spec=spec)
    edges = side.call("probing:edge_cases", dict[str, bool])
    observer.stage("checking", len(edges) * len(dtypes) * len(devices))
    results = []
    for device in devices:
        for dtype in dtypes:
            for name, is_validation in edges.items():
                status, reason = "ok", ""
                try:
                    given = {"spec": spec, "name": name, "dtype": dtype, "device": device}
                    side.call("probing:check_edge", type(None), "memory", **given)
                except Fault as fault:
                    is_advice = is_validation and not spec.is_built_in
                    status, reason = "advice" if is_advice else fault.status, fault.reason
                results.append(EdgeResult(name, dtype, device, status, reason))
                observer.step(f"{name}, {dtype}, {device}: {status}")
    return results


def probe_rows(side: Side, job: Job, rows: int) -> Probe:
    """Really make the call. Only running out of memory means too big; other faults are raised."""
    sized = dataclasses.replace(job, case=dataclasses.replace(job.case, rows=rows))
    try:
        if job.device == PREDICTED:
            found = side.call(
                "inspecting:inspect", Inspection, job=sized, meter=True, both_checks=False
            )
        else:
            found = side.call("inspecting:measure_peak", Inspection, job=sized)
    except Fault as fault:
        if fault.status != "oom":
            raise Fault(fault.status, f"at {rows} rows: {fault.reason}") from None
        return Probe(rows, False, None, fault.reason)
    finally:
        side.stop()  # so that what one probe left behind cannot help or hinder the next
    return Probe(rows, True, found.peak_bytes)


def fit_rows(side: Side, job: Job, limit_bytes: int | None, probes: int, observer: Observer) -> Fit:
    """The most rows, up to the job's."""
    most = job.case.rows

    def predicted() -> Fit:
        assert limit_bytes is not None
        peaks = side.call(
            "capacity_tasks:predicted_peaks", dict[str, int], job=job, limit_bytes=limit_bytes
        )
        tried = tuple(Probe(int(rows), peak <= limit_bytes, peak) for rows, peak in peaks.items())
        failure = min((each.rows for each in tried if not each.fits), default=None)
        return Fit(max((each.rows for each in tried if each.fits), default=0), failure, tried)

    def guess() -> int | None:
        with contextlib.suppress(Fault, InputError):  # then the search only halves
            rows = predicted().rows if limit_bytes else most
            return rows if rows < most else None
        return None

    def probe(rows: int) -> Probe:
        found = probe_rows(side, job, rows)
        observer.step(f"{rows} rows: {'fits' if found.fits else found.reason}")
        return found

    if job.device == PREDICTED:
        return predicted()
    observer.stage("probing", probes)
    return search(probe, most, probes, guess)


def plan_case(side: Side, case: Case, device: str, budget: int | None, **wishes: Any) -> list[Plan]:
    """`wishes` are the share of free memory, the variant and the options given."""
    arguments = {"case": case, "device": device, "budget": budget, **wishes}
    return list(side.call("capacity_tasks:plans", tuple[Plan, ...], "memory", **arguments))


def fastest(side: Side, case: Case, device: str, plans: list[Plan], observer: Observer) -> Plan:
    """Check, meter and time the plans, and take the fastest that really fits."""
    tasks = []
    for plan in plans:
        name = " ".join([plan.variant, *(f"{key}={value}" for key, value in plan.options.items())])
        side.specs[name] = VariantSpec(name, plan.variant, options=plan.options)
        tasks.append(Task(**case.subject_fields(name, device), case=case, limits=Limits()))
    inspect_all(tasks, [side], True, observer, lambda: None)
    time_plain(tasks, side, TUNING_PROCESSES, Pace(observer, lambda: None, time.monotonic(), None))
    timed, notes = [], []
    for plan, task in zip(plans, tasks, strict=True):
        found = side.measurements[task.key]
        seconds = found.median_seconds if found.status == "ok" else None
        fits = plan.budget_bytes is None or (found.peak_bytes or 0) <= plan.budget_bytes
        if seconds and fits:
            timed.append((seconds, plan))
            notes.append(f"measured {format_seconds(seconds)} for {task.variant}")
        else:
            notes.append(f"{task.variant} was ruled out: {found.reason or 'its peak is too high'}")
    if not timed:
        raise Fault("oom", f"no candidate ran within the budget: {'; '.join(notes)}")
    best = min(timed, key=lambda each: each[0])[1]
    return dataclasses.replace(best, notes=best.notes + tuple(notes))
