"""Time one call."""

import time
from collections.abc import Callable
from typing import Any

import torch

from ....basics.devices import Device
from ...protocol import Job, Sample
from ..guards import time_cap
from ..meters.clock import take_sample
from ..workspace import Workspace


def time_call(workspace: Workspace, job: Job, slowdown: float) -> Sample:
    """`slowdown` stretches the call by that fraction, for `calibrate` to find."""
    bound = workspace.bound(job)
    workspace.scatter.shuffle()
    call = bound.call(bound.variant.operation.settings(job.case))
    workspace.settle(job.device)
    workspace.count(call)
    timed = _stretched(call, slowdown, job.device) if slowdown else call
    with time_cap(workspace.setup.timeout_seconds):
        return take_sample(timed, job.device)


def _stretched(call: Callable[[], Any], fraction: float, device: Device) -> Callable[[], Any]:
    def slower() -> Any:
        start = time.perf_counter()
        result = call()
        if device.is_card:
            torch.cuda.synchronize(device)
        until = start + (time.perf_counter() - start) * (1 + fraction)
        while time.perf_counter() < until:
            pass
        return result

    return slower
