"""The time of one call."""

import gc
import time
from collections.abc import Callable
from typing import Any

from ....basics.devices import Device
from ...protocol import Sample
from ..hardware import cuda


def take_sample(call: Callable[[], Any], device: Device) -> Sample:
    if device.is_card:
        return cuda.time_call(call, device)
    gc.disable()
    try:
        start = time.perf_counter()
        result = call()
        seconds = time.perf_counter() - start
    finally:
        gc.enable()
    del result  # freeing the outputs is the caller's cost
    return Sample(max(round(seconds, 9), 1e-9))
