"""Time a fixed piece of work, to tell how far a machine's speed moved between two runs."""

import statistics

import torch

from ....basics.devices import CPU
from ..meters.clock import take_sample
from ..workspace import Workspace


def time_reference(workspace: Workspace) -> float:
    workspace.settle(CPU)
    hidden, weight = torch.ones(64, 256), torch.ones(16384, 256)
    samples = [take_sample(lambda: (hidden @ weight.T).logsumexp(1), CPU) for _ in range(7)]
    return statistics.median(sample.seconds for sample in samples[2:])
