"""Huge pages for large outputs. Faulting them in 4 KiB at a time can cost more than the sort."""

import ctypes
import mmap

from torch import Tensor

LEAST_BYTES = 2**25


def ask_for_huge_pages(tensor: Tensor) -> None:
    """Only advice, and only on Linux."""
    if tensor.nbytes >= LEAST_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
