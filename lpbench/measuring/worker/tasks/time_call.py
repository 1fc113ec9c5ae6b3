"""Time one call."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ....basics.devices import Device
from ...protocol import Job, Sample
from ..guards import time_cap
from ..meters.clock import take_sample
from ..placement import start_on
from ..workspace import Workspace


def time_call(workspace: Workspace, job: Job, slowdown: float, core: int | None = None) -> Sample:
    """`slowdown` stretches the call by that fraction, for `calibrate` to find."""
    start = time.perf_counter()
    workspace.prepared(job)
    setup_seconds = time.perf_counter() - start
    bound = workspace.bound(job)
    workspace.scatter.shuffle()
    call = bound.call(bound.variant.operation.settings(job.case))
    workspace.settle(job.device)
    workspace.count(call)
    timed = _stretched(call, slowdown, job.device) if slowdown else call
    if job.device.is_cpu:
        workspace.headroom.fill(partial(workspace.room, job.device))
    if core is not None:
        start_on(core + workspace.peers.rank * workspace.threads)
    workspace.peers.before_call()
    with time_cap(workspace.call_seconds):
        workspace.peers.line_up()
        sample = take_sample(timed, job.device)
    workspace.headroom.note_growth()
    return replace(sample, setup_seconds=setup_seconds)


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
