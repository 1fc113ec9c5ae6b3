"""Check a variant's output and meter its memory."""

import dataclasses
from functools import partial

from ....checking.results import WrongOutput
from ....operations.calling import Loaded
from ....operations.verifying import Match, verify
from ....predicting.tracing import Unpredictable
from ...protocol import Fault, Inspection, Job
from ..guards import machine_cap, require_within
from ..meters.memory import Meter
from ..meters.profiling import profile_call, with_source_lines
from ..workspace import Workspace
from .predict import predict


def inspect(workspace: Workspace, job: Job, meter: bool, both_checks: bool) -> Inspection:
    """The base of a pair is there for its figures, so it does without `both_checks`."""
    variant, limit = workspace.prepared(job), workspace.setup.memory_limit_bytes
    if job.device.is_predicted:
        try:
            return require_within(limit, job.device, predict(workspace, job))
        except Unpredictable as error:
            raise Fault("skipped", str(error)) from None
    run = partial(workspace.run, device=job.device)
    settings = variant.operation.settings(job.case)
    with machine_cap(job.device):
        oracle = workspace.oracle(job)
        # The first call is the warm-up too: it compiles, and makes cuBLAS take its workspace.
        first = verify(variant, oracle, settings, run)
        gauge = Meter(job.device)
        metered = meter or limit is not None
        again = partial(run, through=gauge.run) if metered else run
        verify(variant, oracle, settings, again, known=first)
        found = require_within(limit, job.device, gauge.peaks)
        has_model = oracle.inputs.model_logprobs is not None
        del oracle
        if meter and not gauge.compiled:
            found = _with_lines(workspace, job, found)
        other = (
            _check_other_values(workspace, variant, job)
            if both_checks and job.variant.outputs
            else first
        )
    check = _describe(first, other, has_model) if job.variant.outputs else "not checked: a floor"
    details = found.details | variant.route(job.case, job.device)
    return dataclasses.replace(
        found,
        check=check,
        scored_only=first.scored_only,
        output_bytes=first.output_bytes,
        details=details,
    )


def _with_lines(workspace: Workspace, job: Job, found: Inspection) -> Inspection:
    """Name the holders' lines in a call of its own, so that doing so cannot move the peak."""
    call = workspace.call(job)
    _, account, _ = profile_call(
        partial(workspace.run, call, job.device, with_source_lines), job.device
    )
    if job.device.is_cpu and account.peak_bytes != found.peak_bytes:
        return found
    return dataclasses.replace(found, holders=account.holders)


def _check_other_values(workspace: Workspace, variant: Loaded, job: Job) -> Match:
    """Values on the grid hide a downcast, and full ones hide small errors. So both are tried."""
    values = "exact" if job.case.path or job.case.values == "full" else "full"
    oracle = workspace.oracle(job.with_case(values=values, source="", path=""))
    settings = variant.operation.settings(job.case)
    try:
        return verify(variant, oracle, settings, partial(workspace.run, device=job.device))
    except WrongOutput as error:
        kind = "full-mantissa" if values == "full" else "exact"
        raise WrongOutput(f"with {kind} inputs of this shape: {error}") from None


def _describe(first: Match, other: Match, has_model: bool) -> str:
    kinds = dict.fromkeys("exact" if match.exact else "bounded" for match in (first, other))
    remarks = [f"error {first.worst_error:.0e}"]
    remarks += ["agrees with the model"] * has_model + ["scored token only"] * first.scored_only
    return f"{' + '.join(kinds)}, {', '.join(remarks)}"
