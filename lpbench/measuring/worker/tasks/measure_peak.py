"""Meter one call and check nothing, to learn whether a size fits."""

from functools import partial

from ...protocol import Imported, Inspection, Job
from ..guards import require_within
from ..meters.memory import Meter
from ..workspace import Workspace


def measure_peak(workspace: Workspace, job: Job, imported: Imported) -> Inspection:
    def meter(sized: Job) -> Meter:
        bound, run = workspace.bound(sized), partial(workspace.run, job.device)
        call = partial(bound.call, bound.variant.operation.settings(sized.case))
        return Meter(job.device, call, lambda _: None, run, workspace.sources.is_own)

    workspace.prepared(job)
    with workspace.machine_cap(job.device):
        # Small calls first, so that compiling is not taken for the call's own memory.
        gauge = meter(job.with_case(rows=1))
        small = gauge.measure(imported)[0]
        workspace.peers.keep_company(lambda: workspace.run(job.device, gauge.next_call()))
        found = meter(job).measure_once(small.retained_bytes)
    return require_within(workspace.setup.memory_limit_bytes, job.device, found)
