"""Launch the Triton kernels."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..head import Head
from . import kernels
from .tiling import Tiling

_KINDS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
# Fusing would skip the rounding between two of the head's steps.
OPTIONS = {"num_warps": 4, "num_stages": 3, "enable_fp_fusion": False}


def constants(head: Head, tiling: Tiling, interpreted: bool) -> dict[str, Any]:
    """The compile-time arguments that both kernels take."""
    return {
        "WIDTH": head.weight.shape[1],
        "KIND": _KINDS[head.weight.dtype],
        "HAS_BIAS": head.bias is not None,
        "HAS_SOFTCAP": head.softcap is not None,
        "WIDEN": interpreted,  # the interpreter's half-precision dot is silently wrong
        "BLOCK_ROWS": tiling.block_rows,
        "BLOCK_DEPTH": tiling.block_depth,
    }


def launch(
    hidden: Tensor, head: Head, tiling: Tiling, ids: Tensor, scored: Tensor, *partials: Tensor
) -> None:
    rows = len(hidden)
    bias = head.weight if head.bias is None else head.bias
    arguments = (
        *(hidden, head.weight, bias, ids, scored, rows, head.vocab),
        *(*hidden.stride(), *head.weight.stride(), bias.stride(0)),
        *(float(head.softcap or 1), float(head.scale)),
    )
    shared = constants(head, tiling, interpreted=not hidden.is_cuda) | OPTIONS
    blocks = triton.cdiv(rows, tiling.block_rows)
    with torch.cuda.device_of(hidden):
        kernels.score_tokens[(blocks,)](*arguments, **shared)
        # Row blocks vary fastest, so programs that run together read the same weights from L2.
        kernels.scan_vocabulary[(blocks, tiling.splits)](
            *arguments,
            *partials,
            tiling.split_tiles,
            BLOCK_TOKENS=tiling.block_tokens,
            SLOTS=tiling.slots,
            **shared,
        )
