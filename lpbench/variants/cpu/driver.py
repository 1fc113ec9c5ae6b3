"""The entry to `fused` on CPU."""

from torch import Tensor

from ..contract import Outputs, allocate_outputs, check_tokens
from ..head import Head, dtype_of_logits, is_split
from ..sharded.prompt import fused_sharded
from ..temperature import Temperature
from .buffers import allocate_buffers
from .native_half import torch_multiplies
from .scanner import CpuScanner


def fused_cpu(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int,
    temperature: Temperature = 1.0,
    *,
    batch_invariant: bool = False,
) -> Outputs:
    """On `meta` tensors it only allocates, which is how its CPU peak is predicted."""
    check_tokens(token_ids, head.vocab)
    if is_split(head):
        return fused_sharded(CpuScanner, hidden, head, token_ids, k, temperature)
    rows = len(hidden)
    outputs = allocate_outputs(rows, k, hidden.device)
    if rows:
        by_torch = not batch_invariant and torch_multiplies(dtype_of_logits(head), rows)
        buffers = allocate_buffers(rows, head, k, by_torch, batch_invariant)
        if not hidden.is_meta:
            from .blocks import score_blocks  # imports numba, which the other variants never need

            score_blocks(hidden.detach(), head, token_ids, k, temperature, buffers, outputs)
    return outputs
