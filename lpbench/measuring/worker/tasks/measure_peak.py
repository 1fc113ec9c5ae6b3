"""Meter one call and check nothing, to learn whether a size fits."""

from ....operations.verifying import call_plainly
from ...protocol import Inspection, Job
from ..guards import machine_cap, require_within
from ..meters.memory import Meter
from ..workspace import Workspace


def measure_peak(workspace: Workspace, job: Job) -> Inspection:
    gauge = Meter(job.device)
    workspace.prepared(job)
    with machine_cap(job.device):
        # A small call first, so that compiling is not taken for the call's own memory.
        for rows, through in ((1, call_plainly), (job.case.rows, gauge.run)):
            workspace.run(workspace.call(job.with_case(rows=rows)), job.device, through)
    return require_within(workspace.setup.memory_limit_bytes, job.device, gauge.peaks)
