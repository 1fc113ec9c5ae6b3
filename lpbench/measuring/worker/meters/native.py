"""Memory as malloc and the kernel see it, which takes in native code. Linux with glibc only."""

import ctypes
import resource
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .. import process
from ..hardware import host
from .profiling import torch_library

_LIBC = ctypes.CDLL(None)


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("in_heap", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    )


@dataclass(frozen=True)
class Resident:
    peak_bytes: int | None  # the rise of the resident set
    left_bytes: int  # more in use once the result is dropped
    children_bytes: int  # touched by child processes


def meter_resident(
    call: Callable[[], Any], take: Callable[[Any], None], then: Callable[[], None]
) -> Resident:
    """No other meter may be running: their own bookkeeping would count, and would not repeat."""
    can_reset = process.reset_resident_peak()
    before, heap, faults = host.process_bytes("VmRSS") or 0, _malloc_info(), host.child_faults()
    result = call()
    peak = max(0, (host.process_bytes("VmHWM") or 0) - before) if can_reset else None
    children = (host.child_faults() - faults) * resource.getpagesize()
    take(result)
    del result
    then()
    process.reset_resident_peak()
    after = _malloc_info()
    in_malloc = after.mapped + after.in_heap - heap.mapped - heap.in_heap
    return Resident(peak, max(in_malloc, (host.process_bytes("VmRSS") or 0) - before), children)


def large_blocks_bytes() -> int:
    """What malloc holds in blocks large enough to be workspaces.

    Compiled code and modules are made of small ones.
    """
    free_blas_buffers()
    return int(_malloc_info().mapped)


def free_blas_buffers() -> None:
    """MKL keeps some for each thread that has called it."""
    if hasattr(library := torch_library(), "mkl_serv_free_buffers"):
        library.mkl_serv_free_buffers()


def _malloc_info() -> _MallocInfo:
    if not hasattr(_LIBC, "mallinfo2"):
        return _MallocInfo()
    _LIBC.mallinfo2.restype = _MallocInfo
    info: _MallocInfo = _LIBC.mallinfo2()
    return info
