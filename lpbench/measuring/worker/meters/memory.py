"""The peaks of one call."""

import gc
import tracemalloc
from collections.abc import Callable
from typing import Any

from ....basics.devices import Device
from ...protocol import Inspection
from .. import process
from ..hardware import cuda, host
from .profiling import profile_call


class Meter:
    """After `run`, `peaks` holds the reading."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.peaks = Inspection()
        self.compiled = False
        self._host_peaks: dict[str, Any] = {}

    def run(self, call: Callable[[], Any]) -> Any:
        gc.disable()  # when it would run depends on what ran before, and the peak must not
        try:
            result, account, self.compiled = profile_call(lambda: self._call(call), self.device)
        finally:
            gc.enable()
        self.peaks = Inspection(**(vars(account) | self._host_peaks))
        return result

    def _call(self, call: Callable[[], Any]) -> Any:
        """Meter what the profiler's events miss: numpy and numba, then everything resident."""
        resident = host.process_bytes("VmRSS") if process.reset_resident_peak() else None
        tracemalloc.start()
        tracemalloc.clear_traces()
        try:
            if self.device.is_cpu:
                result, found = call(), {}
            else:
                result, peak, details = cuda.meter_call(call, self.device)
                found = {"peak_bytes": peak, "details": details}
            self._host_peaks = found | {"peak_traced_bytes": tracemalloc.get_traced_memory()[1]}
        finally:
            tracemalloc.stop()
        if resident is not None:
            self._host_peaks["peak_rss_bytes"] = max(
                0, (host.process_bytes("VmHWM") or 0) - resident
            )
        return result
