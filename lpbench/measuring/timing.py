"""Worker tasks: time one call."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from . import cuda
from .guards import time_cap
from .messages import Job, Sample
from .workspace import Workspace


def time_call(workspace: Workspace, job: Job, slowdown: float) -> Sample:
    """`slowdown` stretches the call by that fraction, for `calibrate` to find."""
    variant = workspace.variant(job.variant)
    workspace.compile(variant, job.device)
    workspace.scatter.shuffle()
    call = variant.bind(workspace.inputs(job.case, job.device), job.case.top)
    workspace.settle(job.device)
    workspace.count(call)
    timed = _stretched(call, slowdown, job.device) if slowdown else call
    with time_cap(workspace.setup.timeout_seconds):
        return _time_on_cpu(timed) if job.device == "cpu" else cuda.time_call(timed, job.device)


def time_reference(workspace: Workspace) -> float:
    """A fixed piece of work, to tell how far a machine's speed moved between two runs."""
    workspace.settle("cpu")
    hidden, weight = torch.ones(64, 256), torch.ones(16384, 256)
    samples = [_time_on_cpu(lambda: (hidden @ weight.T).logsumexp(1)) for _ in range(7)]
    return statistics.median(sample.seconds for sample in samples[2:])


def _time_on_cpu(call: Callable[[], Any]) -> Sample:
    gc.disable()
    try:
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
    finally:
        gc.enable()
    del result  # freeing the outputs is the caller's cost
    return Sample(max(round(seconds, 9), 1e-9))


def _stretched(call: Callable[[], Any], fraction: float, device: str) -> Callable[[], Any]:
    def slower() -> Any:
        start = time.perf_counter()
        result = call()
        if device != "cpu":
            torch.cuda.synchronize(device)
        until = start + (time.perf_counter() - start) * (1 + fraction)
        while time.perf_counter() < until:
            pass
        return result

    return slower
