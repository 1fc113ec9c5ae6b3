"""Launch the Triton kernels."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..head import Head, dtype_of_logits
from . import kernels
from .tiling import Tiling

_KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
# Fusing would skip the rounding between two of the head's steps.
OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": False}


def head_constants(head: Head) -> dict[str, Any]:
    return {
        "KIND": _KINDS[dtype_of_logits(head)],
        "HAS_BIAS": head.bias is not None,
        "HAS_SOFTCAP": head.softcap is not None,
    }


def constants(head: Head, tiling: Tiling, widens: bool) -> dict[str, Any]:
    """The compile-time arguments that both kernels take."""
    return head_constants(head) | {
        "WIDTH": head.weight.shape[1],
        "WIDEN": widens,
        "BLOCK_ROWS": tiling.block_rows,
        "BLOCK_DEPTH": tiling.block_depth,
    }


def launch_scoring(hidden: Tensor, head: Head, tiling: Tiling, ids: Tensor, scored: Tensor) -> None:
    arguments, shared = _arguments(hidden, head, tiling, ids, scored)
    with torch.cuda.device_of(hidden):
        kernels.score_tokens[(triton.cdiv(len(hidden), tiling.block_rows),)](*arguments, **shared)


def launch_scan(
    hidden: Tensor,
    head: Head,
    tiling: Tiling,
    ids: Tensor,
    scored: Tensor,
    inverse: Tensor | None,
    *partials: Tensor,
) -> None:
    arguments, shared = _arguments(hidden, head, tiling, ids, scored)
    with torch.cuda.device_of(hidden):
        # Row blocks vary fastest, so programs that run together read the same weights from L2.
        kernels.scan_vocabulary[(triton.cdiv(len(hidden), tiling.block_rows), tiling.splits)](
            *arguments,
            scored if inverse is None else inverse,
            *partials,
            tiling.split_tiles,
            BLOCK_TOKENS=tiling.block_tokens,
            SLOTS=tiling.slots,
            TEMPERED=inverse is not None,
            **shared,
        )


def _arguments(
    hidden: Tensor, head: Head, tiling: Tiling, ids: Tensor, scored: Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Those that both kernels take."""
    bias = head.weight if head.bias is None else head.bias
    arguments = (
        *(hidden, head.weight, bias, ids, scored, len(hidden), head.vocab),
        *(*hidden.stride(), *head.weight.stride(), bias.stride(0)),
        *(float(head.softcap or 1), float(head.scale)),
    )
    # The interpreter's half-precision dot is silently wrong.
    widens = not hidden.is_cuda or hidden.dtype != head.weight.dtype
    return arguments, constants(head, tiling, widens) | OPTIONS
