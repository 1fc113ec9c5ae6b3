"""What NVML says about a card. It only reads, and no answer is essential."""

import functools
import importlib
import os
from typing import Any

# Throttle reasons that spoil a sample: a hardware slowdown, the two thermal ones and the power
# brake. Idling and clocks that the user set do not.
SPOILING = 0x8 | 0x20 | 0x40 | 0x80
POWER_CAP = 0x4  # nor does this: large products run at a card's stock limit
EXCLUSIVE_PROCESS = 3  # a compute mode


class Card:
    """A card or MIG slice. Every reading is None where NVML is missing or will not tell."""

    def __init__(self, uuid: str, library: Any) -> None:
        self._library = library
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        # By UUID, because CUDA_VISIBLE_DEVICES reorders the indices.
        self._handle = self._ask("GetHandleByUUID", f"GPU-{bare}")
        self._whole = self._handle
        if self._handle is None:
            self._handle = self._ask("GetHandleByUUID", f"MIG-{bare}")
            # Clocks and throttling belong to the card that a slice is cut from.
            self._whole = self._ask("GetDeviceHandleFromMigDeviceHandle", self._handle)

    def throttle_reasons(self) -> int:
        reasons = self._ask("GetCurrentClocksEventReasons", self._whole)
        if reasons is None:  # its name in older drivers
            reasons = self._ask("GetCurrentClocksThrottleReasons", self._whole)
        return int(reasons or 0)

    def other_processes(self) -> int | None:
        """Those that are not this run's workers, which all share one session.

        The caller must be using the card. If it is not listed, the ids are a container's host's.
        """
        pids = [each.pid for each in self._ask("GetComputeRunningProcesses", self._handle) or ()]
        return sum(not _is_ours(pid) for pid in pids) if os.getpid() in pids else None

    def own_bytes(self) -> int | None:
        """All that this process holds on the card, its CUDA context included."""
        running = self._ask("GetComputeRunningProcesses", self._handle) or ()
        return next((each.usedGpuMemory for each in running if each.pid == os.getpid()), None)

    def describe(self) -> dict[str, Any]:
        if self._handle is None:
            return {"nvml": "not available"}
        memory = self._ask("GetMemoryInfo", self._handle)
        sm, ram = self._library.NVML_CLOCK_SM, self._library.NVML_CLOCK_MEM
        readings = {
            "nvml_name": self._ask("GetName", self._handle),
            "driver": self._call("nvmlSystemGetDriverVersion"),
            "mig": self._whole is not self._handle,
            "sm_clock_mhz": self._ask("GetClockInfo", self._whole, sm),
            "max_sm_clock_mhz": self._ask("GetMaxClockInfo", self._whole, sm),
            "memory_clock_mhz": self._ask("GetClockInfo", self._whole, ram),
            "exclusive": self._ask("GetComputeMode", self._whole) == EXCLUSIVE_PROCESS,
            "used_bytes": memory.used if memory else None,
            "other_processes": self.other_processes(),
            "throttled": bool(self.throttle_reasons() & SPOILING),
        }
        return {name: value for name, value in readings.items() if value is not None}

    def _ask(self, name: str, subject: Any, *arguments: Any) -> Any:
        return None if subject is None else self._call(f"nvmlDevice{name}", subject, *arguments)

    def _call(self, name: str, *arguments: Any) -> Any:
        if not hasattr(self._library, name):
            return None
        try:
            answer = getattr(self._library, name)(*arguments)
        except self._library.NVMLError:
            return None
        return answer.decode() if isinstance(answer, bytes) else answer


@functools.cache
def open_library() -> Any:
    """pynvml, started; None without the package, the library or the driver."""
    try:
        library = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        library.nvmlInit()
    except library.NVMLError:
        return None
    return library


def _is_ours(pid: int) -> bool:
    try:
        return os.getsid(pid) == os.getsid(0)
    except OSError:
        return False
