"""Which way a call takes off the CPU."""

import functools
import logging

import torch
from torch import Tensor

KERNEL_K = 32  # the most candidates that a program keeps in registers
LEAST_CAPABILITY = (8, 0)  # below it Triton uses no tensor cores, and its registers spill
BY_TILES, BY_ROWS, BY_TORCH = "triton", "triton by rows", "torch"


def route(device: str, _vocab: int, k: int) -> str:
    if not uses_triton(device):
        return BY_TORCH
    return BY_TILES if k <= KERNEL_K else BY_ROWS


def device_of(tensor: Tensor) -> str:
    """In a prediction, a `meta` tensor says that it is on a card."""
    return "meta" if tensor.is_meta else str(tensor.device)


def uses_triton(device: str) -> bool:
    kind, _, index = device.partition(":")
    if kind != "cuda":
        return kind == "meta"
    return _triton_runs(int(index) if index else torch.cuda.current_device())


@functools.cache
def _triton_runs(index: int) -> bool:
    if torch.cuda.get_device_capability(index) < LEAST_CAPABILITY:
        return False
    try:
        from .kernels import do_nothing

        with torch.cuda.device(index):
            # With the kernels' options, since only the backend for NVIDIA's cards takes the first.
            do_nothing[(1,)](maxnreg=255, enable_fp_fusion=False)
    except Exception as error:  # it may lack itself, a C compiler or Python's headers
        logging.getLogger("lpbench").warning(
            "lpbench: `fused` takes its slower torch route on cuda:%d, since Triton cannot run "
            "there (%s: %s)",
            *(index, type(error).__name__, error),
        )
        return False
    return True
