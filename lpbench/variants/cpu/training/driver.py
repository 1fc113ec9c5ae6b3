"""The entry to training on CPU. On `meta` tensors it only allocates, for a prediction."""

import torch
from torch import Tensor

from ...head import dtype_of_logits
from ...training.records import Batch, Gradients, Slopes, Sums
from ..layout import LANES
from .buffers import allocate_buffers, block_rows


class CpuRoute:
    def forward(
        self,
        batch: Batch,
        sums: Sums,
        keeps_logits: bool,
        invariant: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """It fills `invariant` with logprobs and entropies that no other row has a part in."""
        head, panels = batch.head, -(-len(batch.tokens) // LANES)
        shape = (panels * keeps_logits, head.vocab * LANES)
        logits = head.weight.new_empty(shape, dtype=dtype_of_logits(head))
        buffers = allocate_buffers(batch, min(1, len(sums.direction)), False, True, bool(invariant))
        if not batch.hidden.is_meta:
            from .passes import forward  # imports numba, which the other variants never need

            forward(batch, buffers, sums, logits, invariant)
        return logits

    def backward(self, batch: Batch, slopes: Slopes, logits: Tensor, out: Gradients) -> None:
        blocks = -(-len(batch.tokens) // block_rows(len(batch.tokens)))
        has_hidden = out.hidden is not None
        buffers = allocate_buffers(batch, blocks * has_hidden, out.weight is not None, has_hidden)

        def in_float32(gradient: Tensor | None) -> Tensor | None:
            """Where blocks add up a span's gradient, if not in the gradient itself."""
            if gradient is None or gradient.dtype == torch.float32 or blocks == 1:
                return None
            return batch.inverse.new_empty(buffers.span_tokens, *gradient.shape[1:])

        partial = Gradients(None, in_float32(out.weight), in_float32(out.bias))
        if not batch.hidden.is_meta:
            from .passes import backward

            backward(batch, buffers, slopes, logits, partial, out)
