"""Worker tasks: check a variant's output and meter its memory."""

import dataclasses
import sys
from functools import partial

from ..basics.units import format_bytes
from ..checking.results import WrongOutput
from ..checking.verifying import Match, call_plainly, verify
from ..predicting.cases import predict_case
from ..predicting.tracing import Unpredictable
from ..runs.schema import PREDICTED, SCORED_ONLY
from ..workloads.calling import Loaded
from .guards import machine_cap, time_cap
from .messages import Fault, Inspection, Job
from .meters import Meter
from .profiling import profile_call, with_source_lines
from .workspace import Workspace


def inspect(workspace: Workspace, job: Job, meter: bool, both_checks: bool) -> Inspection:
    """The base of a pair is there for its figures, so it does without `both_checks`."""
    variant = workspace.variant(job.variant)
    if job.device == PREDICTED:
        try:
            return _within_limit(workspace, job, predict(workspace, job))
        except Unpredictable as error:
            raise Fault("skipped", str(error)) from None
    run = partial(workspace.run, device=job.device)
    workspace.compile(variant, job.device)
    with machine_cap(job.device):
        oracle = workspace.oracle(job.case, job.device, job.variant.exact)
        # The first call is the warm-up too: it compiles, and makes cuBLAS take its workspace.
        first = verify(variant, oracle, job.case.top, run)
        gauge = Meter(job.device)
        metered = meter or workspace.setup.memory_limit_bytes is not None
        again = partial(run, through=gauge.run) if metered else run
        verify(variant, oracle, job.case.top, again, known=first)
        found = _within_limit(workspace, job, gauge.peaks)
        has_model = oracle.inputs.model_logprobs is not None
        del oracle
        if meter and not gauge.compiled:
            found = _with_lines(workspace, variant, job, found)
        other = (
            _check_other_values(workspace, variant, job)
            if both_checks and job.variant.outputs
            else first
        )
    check = _describe(first, other, has_model) if job.variant.outputs else "not checked: a floor"
    details = found.details | _route(variant, job)
    return dataclasses.replace(found, check=check, output_bytes=first.output_bytes, details=details)


def measure_peak(workspace: Workspace, job: Job) -> Inspection:
    """One metered call and no check: whether a size fits."""
    variant, gauge = workspace.variant(job.variant), Meter(job.device)
    workspace.compile(variant, job.device)
    with machine_cap(job.device):
        # A small call first, so that compiling is not taken for the call's own memory.
        for rows, through in ((1, call_plainly), (job.case.rows, gauge.run)):
            inputs = workspace.inputs(dataclasses.replace(job.case, rows=rows), job.device)
            workspace.run(variant.bind(inputs, job.case.top), job.device, through)
    return _within_limit(workspace, job, gauge.peaks)


def predict(workspace: Workspace, job: Job) -> Inspection:
    variant = workspace.variant(job.variant)
    with time_cap(workspace.setup.timeout_seconds):
        found = predict_case(variant, job.case, "cpu" if job.device == "cpu" else "cuda")
    return Inspection(
        check="not checked: predicted",
        peak_bytes=found.peak_bytes,
        output_bytes=None if "outputs" in job.variant.declared else job.case.output_bytes,
        holders=found.holders,
        timeline_bytes=found.timeline_bytes,
        details={"assumed_no_scratch": list(found.assumed)} | _route(variant, job),
    )


def _within_limit(workspace: Workspace, job: Job, found: Inspection) -> Inspection:
    limit = workspace.setup.memory_limit_bytes
    traced = found.peak_traced_bytes if job.device == "cpu" else None
    peak = max(found.peak_bytes or 0, traced or 0)
    if limit is not None and peak > limit:
        raise Fault(
            "oom", f"its peak of {format_bytes(peak)} is over the limit of {format_bytes(limit)}"
        )
    return found


def _with_lines(workspace: Workspace, variant: Loaded, job: Job, found: Inspection) -> Inspection:
    """Name the holders' lines in a call of its own, so that doing so cannot move the peak."""
    call = variant.bind(workspace.inputs(job.case, job.device), job.case.top)
    _, account, _ = profile_call(
        partial(workspace.run, call, job.device, with_source_lines), job.device
    )
    if job.device == "cpu" and account.peak_bytes != found.peak_bytes:
        return found
    return dataclasses.replace(found, holders=account.holders)


def _check_other_values(workspace: Workspace, variant: Loaded, job: Job) -> Match:
    """Values on the grid hide a downcast, and full ones hide small errors. So both are tried."""
    values = "exact" if job.case.path or job.case.values == "full" else "full"
    case = dataclasses.replace(job.case, values=values, source="", path="")
    oracle = workspace.oracle(case, job.device, job.variant.exact)
    try:
        return verify(variant, oracle, case.top, partial(workspace.run, device=job.device))
    except WrongOutput as error:
        kind = "full-mantissa" if values == "full" else "exact"
        raise WrongOutput(f"with {kind} inputs of this shape: {error}") from None


def _describe(first: Match, other: Match, has_model: bool) -> str:
    kinds = dict.fromkeys("exact" if match.exact else "bounded" for match in (first, other))
    remarks = [f"error {first.worst_error:.0e}"]
    remarks += ["agrees with the model"] * has_model + [SCORED_ONLY] * first.scored_only
    return f"{' + '.join(kinds)}, {', '.join(remarks)}"


def _route(variant: Loaded, job: Job) -> dict[str, str]:
    if job.device == "cpu" or not job.variant.is_built_in:
        return {}
    route = getattr(sys.modules[variant.function.__module__], "route", None)
    kind = "meta" if job.device == PREDICTED else "cuda"
    return {"route": route(kind, job.case.vocab, job.case.top)} if route else {}
