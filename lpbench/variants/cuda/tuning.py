"""Time a call's tilings, once in a process.

Triton's own autotuner allocates 256 MiB to flush the cache, which is more than a call needs.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..head import Head
from .launch import constants, launch_scan
from .tiling import Tile, Tiling

TRIALS = 3
MARGIN = 1.1  # by which the second must win, so that noise does not choose

_FASTEST: dict[object, Tile] = {}


def fastest(
    choices: list[Tiling], hidden: Tensor, head: Head, ids: Tensor, partials: list[Tensor]
) -> Tiling:
    """It overwrites `partials`. Row counts share an answer up to the next power of two."""
    if len(choices) == 1 or not hidden.is_cuda or torch.are_deterministic_algorithms_enabled():
        return choices[0]
    fixed = tuple(constants(choices[0], hidden, head).items())
    key = hidden.device, head.weight.dtype, head.vocab, (len(hidden) - 1).bit_length(), fixed
    with torch.cuda.device_of(hidden):
        if key not in _FASTEST and not torch.cuda.is_current_stream_capturing():
            ones = hidden.new_ones(len(hidden), dtype=torch.float32)
            given = hidden, head, ids, ones, ones, partials
            times = [_milliseconds(functools.partial(launch_scan, c, *given)) for c in choices]
            _FASTEST[key] = choices[MARGIN * times[1] < times[0]].tile
    return next((each for each in choices if each.tile == _FASTEST.get(key)), choices[0])


def _milliseconds(launch: Callable[[], None]) -> float:
    launch()  # compiles it
    events = [torch.cuda.Event(enable_timing=True) for _ in range(TRIALS + 1)]
    events[0].record()
    for event in events[1:]:
        launch()
        event.record()
    events[-1].synchronize()
    return float(min(events[i].elapsed_time(events[i + 1]) for i in range(TRIALS)))
