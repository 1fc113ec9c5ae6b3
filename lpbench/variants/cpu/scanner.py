"""The CPU's passes over one shard of a head. On `meta` tensors it only allocates."""

import torch
from torch import Tensor

from ..contract import Outputs
from ..cuda import keys
from ..head import Head, dtype_of_logits
from ..temperature import Temperature
from .buffers import allocate_buffers
from .native_half import torch_multiplies


class CpuScanner:
    def __init__(self, hidden: Tensor, head: Head, k: int) -> None:
        by_torch = torch_multiplies(dtype_of_logits(head), len(hidden))
        self._hidden, self._head, self._k = hidden.detach(), head, k
        self._buffers = allocate_buffers(len(hidden), head, k, by_torch, False)

    def scored(self, ids: Tensor) -> Tensor:
        logits = ids.new_empty(len(ids), dtype=torch.float32)
        if not ids.is_meta:
            from .blocks import find_scored  # imports numba, which the other variants never need

            find_scored(self._hidden, self._head, ids, self._buffers, logits)
        return logits

    def scan(self, ids: Tensor, scored: Tensor, temperature: Temperature, out: Outputs) -> Tensor:
        sums = scored.new_empty(len(ids), 2, dtype=torch.float64)
        if not ids.is_meta:
            from .blocks import OfShard, score_blocks

            arguments = self._hidden, self._head, ids, self._k, temperature, self._buffers, out
            score_blocks(*arguments, OfShard(scored.numpy(), sums.numpy()))
        return sums

    @staticmethod
    def best(candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if not candidates.is_meta:
            candidates.numpy().sort()  # with vectors, and many times as fast as topk
        return keys.unpack(candidates[:, -k:].flip(1))
