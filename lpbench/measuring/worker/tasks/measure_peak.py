"""Meter one call and check nothing, to learn whether a size fits."""

from functools import partial

from ...protocol import Imported, Inspection, Job
from ..guards import require_within
from ..meters.memory import Meter
from ..workspace import Workspace


def measure_peak(workspace: Workspace, job: Job, imported: Imported | None) -> Inspection:
    """Without `imported`, the worker has made this call before, and what it keeps is left out."""

    def meter(sized: Job) -> Meter:
        bound, run = workspace.bound(sized), partial(workspace.run, job.device)
        call = partial(bound.call, bound.variant.operation.settings(sized.case))
        return Meter(job.device, call, lambda _: None, run, workspace.sources.is_own)

    workspace.prepared(job)
    with workspace.machine_cap(job.device):
        retained_bytes = None
        if imported:  # small calls first, so that compiling is not taken for the call's own memory
            gauge = meter(job.with_case(rows=1))
            retained_bytes = gauge.measure(imported)[0].retained_bytes
            workspace.peers.keep_company(lambda: workspace.run(job.device, gauge.next_call()))
        found = meter(job).measure_once(retained_bytes)
    return require_within(workspace.setup.memory_limit_bytes, job.device, found)
