"""The entry points of `fused` on CPU: for prompt logprobs, for one shard of a head, for training.

Each allocates its memory and then runs a pass from `prompt_pass.py` or `training_passes.py`. On
`meta` tensors it only allocates, which is how its peak memory is predicted. The passes are imported
inside the functions because they import numba, which the other variants never need.
"""

import functools

import torch
from torch import Tensor

from ..contract import Outputs, allocate_outputs, check_tokens
from ..cuda import keys
from ..head import Head, dtype_of_logits, is_split
from ..sharded.fused import fused_sharded
from ..temperature import Temperature
from ..training.records import GradientCoefficients, InputGradients, SoftmaxSums, TrainingBatch
from .buffers import allocate_prompt_buffers, allocate_training_buffers, training_block_rows
from .layout import LANES, ceil_div
from .threads import can_limit_torch_threads

# These are torch's names for the CPU features that multiply each dtype without converting it.
_NATIVE_PRODUCT_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16"),
    torch.float16: ("amx_fp16",),
}


def fused_cpu(
    hidden: Tensor,
    head: Head,
    token_ids: Tensor,
    k: int,
    temperature: Temperature = 1.0,
    *,
    batch_invariant: bool = False,
) -> Outputs:
    """Return the ids, logprobs and ranks for `hidden` [rows, hidden size]."""
    check_tokens(token_ids, head.vocab)
    if is_split(head):
        return fused_sharded(CpuScanner, hidden, head, token_ids, k, temperature)
    rows = len(hidden)
    outputs = allocate_outputs(rows, k, hidden.device)
    if rows == 0:
        return outputs
    # `torch.mm` is not batch invariant: the order of its sums may depend on the number of rows.
    uses_torch_mm = not batch_invariant and is_torch_mm_faster(dtype_of_logits(head), rows)
    buffers = allocate_prompt_buffers(
        rows, head, k, uses_torch_mm=uses_torch_mm, batch_invariant=batch_invariant
    )
    if not hidden.is_meta:
        from .prompt_pass import score_rows

        score_rows(hidden.detach(), head, token_ids, k, temperature, buffers, outputs)
    return outputs


def is_torch_mm_faster(logits_dtype: torch.dtype, rows: int) -> bool:
    """Return whether `torch.mm` should do the projection in place of this package's kernels.

    On a CPU with half-precision instructions, torch's product (from oneDNN) beats converting to
    float32. With few rows it gains nothing, because reading the weights is the cost either way.
    """
    return rows > LANES and _has_native_product(logits_dtype) and can_limit_torch_threads()


@functools.cache
def _has_native_product(dtype: torch.dtype) -> bool:
    """Return whether torch multiplies this dtype with instructions that our kernels do not use."""
    # Older versions of torch cannot list the CPU's features.
    if not hasattr(torch.cpu, "get_capabilities") or not torch.backends.mkldnn.is_available():
        return False
    capabilities = torch.cpu.get_capabilities()
    if capabilities.get("sse4a"):  # On AMD's CPUs, our kernels multiply pairs of bfloat16 too.
        return False
    return any(capabilities.get(feature) for feature in _NATIVE_PRODUCT_FEATURES.get(dtype, ()))


class CpuScanner:
    """A `CpuScanner` does one rank's work on its shard of a head, for `fused_sharded`.

    Token ids count from the start of the shard. A negative id means that another rank holds the
    token.
    """

    def __init__(self, hidden: Tensor, head: Head, k: int) -> None:
        self._hidden = hidden.detach()
        self._head = head
        self._k = k
        rows = len(hidden)
        uses_torch_mm = is_torch_mm_faster(dtype_of_logits(head), rows)
        self._buffers = allocate_prompt_buffers(
            rows, head, k, uses_torch_mm=uses_torch_mm, batch_invariant=False
        )

    def scored(self, ids: Tensor) -> Tensor:
        """Return each row's float32 logit for its token. A negative id gets an arbitrary value."""
        logits = ids.new_empty(len(ids), dtype=torch.float32)
        if not ids.is_meta:
            from .prompt_pass import compute_scored_logits

            compute_scored_logits(self._hidden, self._head, ids, self._buffers, out=logits)
        return logits

    def scan(self, ids: Tensor, scored: Tensor, temperature: Temperature, out: Outputs) -> Tensor:
        """Fill `out` with the shard's own top k and ranks, with logits in place of logprobs.

        `scored` holds the scored tokens' logits, whichever rank computed them. Return the shard's
        [rows, (largest logit, sum of exponentials)] in float64.
        """
        sums = scored.new_empty(len(ids), 2, dtype=torch.float64)
        if not ids.is_meta:
            from .prompt_pass import ShardArrays, score_rows

            shard = ShardArrays(scored_logits=scored.numpy(), sums=sums.numpy())
            score_rows(
                self._hidden, self._head, ids, self._k, temperature, self._buffers, out, shard
            )
        return sums

    @staticmethod
    def best(candidates: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Sort each row of int64 keys in place, and return the logits and ids of its top k."""
        if not candidates.is_meta:
            # numpy sorts with SIMD instructions, which is many times as fast as `torch.topk`.
            candidates.numpy().sort()
        return keys.unpack(candidates[:, -k:].flip(1))


class CpuRoute:
    """A `CpuRoute` runs the forward and backward passes of training on CPU."""

    def forward(
        self,
        batch: TrainingBatch,
        sums: SoftmaxSums,
        keeps_logits: bool,
        invariant_outputs: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Fill `sums`, and return the logits for backward, which are empty unless `keeps_logits`.

        For `batch_invariant`, pass `invariant_outputs`. Its two tensors are filled with logprobs
        and entropies whose bits do not depend on the other rows of the batch.
        """
        head = batch.head
        saved_panels = ceil_div(len(batch.tokens), LANES) if keeps_logits else 0
        saved_logits = head.weight.new_empty(
            (saved_panels, head.vocab * LANES), dtype=dtype_of_logits(head)
        )
        # `sums.direction` is summed in the buffer for the hidden states' gradient. Forward finishes
        # one block of rows before it starts the next, so room for one block is enough.
        buffers = allocate_training_buffers(
            batch,
            hidden_gradient_blocks=1 if sums.has_direction else 0,
            needs_weight_gradient=False,
            needs_span_values=True,
            batch_invariant=invariant_outputs is not None,
        )
        if not batch.hidden.is_meta:
            from .training_passes import run_forward

            run_forward(batch, buffers, sums, saved_logits, invariant_outputs)
        return saved_logits

    def backward(
        self,
        batch: TrainingBatch,
        coefficients: GradientCoefficients,
        logits: Tensor,
        out: InputGradients,
    ) -> None:
        """Fill the gradients in `out` that are not None. `logits` is what `forward` returned."""
        rows = len(batch.tokens)
        blocks = ceil_div(rows, training_block_rows(rows))
        needs_hidden_gradient = out.hidden is not None
        buffers = allocate_training_buffers(
            batch,
            hidden_gradient_blocks=blocks if needs_hidden_gradient else 0,
            needs_weight_gradient=out.weight is not None,
            needs_span_values=needs_hidden_gradient,
        )

        def allocate_accumulator(gradient: Tensor | None) -> Tensor | None:
            """Return float32 memory in which the blocks add up one span of `gradient`.

            Return None if the gradient itself can hold the sum with no extra rounding.
            """
            if gradient is None or gradient.dtype == torch.float32 or blocks == 1:
                return None
            shape = (buffers.span_tokens, *gradient.shape[1:])
            return batch.inverse.new_empty(shape, dtype=torch.float32)

        accumulators = InputGradients(
            hidden=None,
            weight=allocate_accumulator(out.weight),
            bias=allocate_accumulator(out.bias),
        )
        if not batch.hidden.is_meta:
            from .training_passes import run_backward

            run_backward(batch, buffers, coefficients, logits, accumulators, out)
