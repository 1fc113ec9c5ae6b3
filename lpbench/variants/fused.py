"""Projection, log-sum-exp, rank and selection in one pass over cache-sized tiles."""

from torch import Tensor

from .contract import Outputs, check_shapes, resolve_k
from .cpu.driver import fused_cpu
from .cuda.driver import fused_cuda, route
from .head import Head, describe

__all__ = ["fused", "route"]  # a run records the route of a variant whose module has one


def fused(hidden: Tensor, head: Head, token_ids: Tensor, k: int) -> Outputs:
    """Equal logits come lowest id first. `meta` tensors follow the CUDA route."""
    check_shapes(hidden, head, token_ids)  # the kernels read raw memory
    if hidden.dim() != 2:
        raise ValueError(f"hidden must be [rows, hidden], not {describe(hidden)}")
    run = fused_cpu if hidden.is_cpu else fused_cuda
    return run(hidden, head, token_ids, resolve_k(k, head.vocab))
