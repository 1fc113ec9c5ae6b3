"""The sizes, and the named tuples of arrays, that the Python code shares with the CPU kernels.

The logits form a matrix with a row for each hidden state and a column for each token. These terms
name its pieces:

- A *block* is the rows that are processed together in one sweep over the vocabulary.
- A *panel* is `LANES` consecutive rows of a block. One SIMD vector holds one token's logits for a
  panel, with a row in each *lane*. Arrays with an entry for each row are padded to whole panels.
- A *tile* is the logits of a block for `TILE_TOKENS` consecutive tokens, stored as
  [panel, token, lane]. A thread computes one tile at a time.
- A *part* is a range of tokens that one thread scans by itself, for prompt logprobs.
- A *span* is a range of tokens that all threads work on together, in training.

`training_kernels.py` defines a row's *chosen* tokens and its *anchor*.

No size here depends on the CPU model, so neither does the peak memory.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Float32Array = NDArray[np.float32]
Float64Array = NDArray[np.float64]
Int32Array = NDArray[np.int32]
Int64Array = NDArray[np.int64]
Uint32Array = NDArray[np.uint32]

# Sixteen float32 values are one AVX-512 register, two of AVX2's or four of NEON's.
LANES = 16
# A tile's weights, copied to float32 (96 KiB), and its logits (96 KiB for 256 rows) share L2.
TILE_TOKENS = 96
# This many floats lie between the start of one panel of a tile and the start of the next.
TILE_PANEL_STRIDE = TILE_TOKENS * LANES
# The projection multiplies this many columns of the hidden states at a time. One panel of them
# takes 16 KiB, which is half of L1.
CHUNK_COLUMNS = 256
# The innermost loop of a matrix product adds this many terms to each sum in one iteration, so the
# dimension that is summed over is padded to a multiple of it.
UNROLL = 2
# With `batch_invariant`, every part or span has this length. The order of a row's sums then
# depends neither on the other rows nor on the number of threads.
INVARIANT_PART_TOKENS = 16 * TILE_TOKENS
# When torch does the projection, one `torch.mm` covers enough tokens to hide its overhead.
TORCH_MM_TOKENS = 16 * TILE_TOKENS
# The radix sort's digits have this many bits. A float32 needs three digits, and a float16 two.
RADIX_BITS = 11
# In training, a thread takes a group of this many columns of the hidden states' gradient at a time.
# A group must have the shape of a tile, because the same innermost loop writes both.
GROUP_COLUMNS = TILE_TOKENS
GROUP_PANEL_STRIDE = GROUP_COLUMNS * LANES
# The weight's gradient is computed this many columns at a time, so that they stay in L2.
WEIGHT_GRADIENT_COLUMNS = 4 * GROUP_COLUMNS
# A term of a gradient is *large* if its magnitude, times this number, exceeds the sum of all the
# terms' magnitudes. So a token has at most this many large rows in a block, which bounds the size
# of a `RemainderList`. A row's sum over tokens is known only up to the current span, so a row may
# have this many large tokens in each span.
MAX_LARGE_TERMS = 8
CACHE_LINE_BYTES = 64

# Compiled code cannot use a `torch.dtype`, so it gets one of these codes.
FLOAT32, FLOAT16, BFLOAT16 = range(3)
DTYPE_CODES = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def ceil_div(count: int, divisor: int) -> int:
    """Return `count / divisor`, rounded up."""
    return (count + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return (count + multiple - 1) // multiple * multiple


# What both operations use


class RawMatrix(NamedTuple):
    """A `RawMatrix` tells a kernel where a tensor's elements are in memory.

    The kernels read tensors by address, so that one compiled version serves every dtype and every
    layout. A vector, such as the bias, counts as a matrix with one column.
    """

    address: int  # 0 stands for no tensor.
    row_stride_bytes: int
    column_stride_bytes: int
    dtype_code: int


NO_MATRIX = RawMatrix(0, 0, 0, FLOAT32)


def raw_matrix(tensor: Tensor | None) -> RawMatrix:
    """Describe a tensor for the kernels. The caller must keep the tensor alive while they run."""
    if tensor is None:
        return NO_MATRIX
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError(f"a {type(tensor).__name__} has no memory to read; pass a plain tensor")
    return RawMatrix(
        address=tensor.data_ptr(),
        row_stride_bytes=tensor.stride(0) * tensor.element_size(),
        column_stride_bytes=tensor.stride(-1) * tensor.element_size(),
        dtype_code=DTYPE_CODES[tensor.dtype],
    )


class RawHead(NamedTuple):
    """A `RawHead` holds the tensors and settings of a `Head` in a form that kernels can read."""

    weight: RawMatrix
    bias: RawMatrix
    width: int  # This is the hidden size.
    softcap: float  # 0 stands for no soft cap.
    scale: float
    logits_dtype_code: int
    # If true, the copies of the hidden states and weights that the projection multiplies hold two
    # bfloat16 values in the place of each float32.
    uses_bfloat16_pairs: bool
    rounds_gradients: bool  # If true, training rounds the logits' gradient to bfloat16.
    # If true, the two products that give the gradients work on pairs too. That needs both
    # `uses_bfloat16_pairs` and `rounds_gradients`.
    uses_gradient_pairs: bool


# What prompt logprobs use


class PromptBlock(NamedTuple):
    """A `PromptBlock` holds the inputs for one block of rows. Every thread reads it."""

    rows: int
    uses_dot_products: bool  # If true, the block has too few rows to be multiplied in panels.
    packed_hidden: Float32Array  # [panel, column, lane], or [row, column] for dot products
    token_ids: Int64Array  # [row], the token that each row scores
    scored_logits: Float32Array  # [row], the logits of those tokens
    inverse_temperatures: Float32Array  # [row]


class PromptWorkspace(NamedTuple):
    """A `PromptWorkspace` holds one thread's scratch memory and its results so far for a block."""

    staged_weights: Float32Array  # [token, CHUNK_COLUMNS], weights copied for the projection
    tile: Float32Array  # [panel, token, lane]
    ranks: Int64Array  # [row], the number of logits at or above the scored logit
    # A logit becomes a candidate for the top k if it is above its row's threshold. A threshold of
    # NaN admits every logit.
    thresholds: Float32Array  # [row]
    candidate_counts: Int64Array  # [row]
    candidates: Int64Array  # sort keys, laid out as `CandidateLayout` says


class CandidateLayout(NamedTuple):
    """A `CandidateLayout` says how a thread stores its candidates for each row's top k."""

    k: int
    capacity: int  # A thread holds at most this many candidates for a row.
    row_stride: int  # One row's candidates start this many keys after the previous row's.


class VocabParts(NamedTuple):
    """`VocabParts` divides the vocabulary into parts, which threads take as they become free.

    Each part has its own sums, so the results do not depend on which thread takes it.
    """

    boundaries: Int64Array  # Part i has the tokens from boundaries[i] up to boundaries[i + 1].
    maxima: Float32Array  # [part, row], the largest logit
    totals: Float64Array  # [part, row], the sum of exp((logit - maximum) / temperature)
    next_part: Int64Array  # [1], a counter that the threads share


# What training uses


class TrainingBlock(NamedTuple):
    """A `TrainingBlock` holds the inputs for one block of rows. Every thread reads it.

    Blocks hold only the rows that are not ignored.
    """

    rows: int
    row_indices: Int64Array  # [row], each row's index among all rows, the ignored ones included
    token_ids: Int64Array  # [row, K], the chosen tokens, whose logprobs are wanted
    anchors: Int64Array  # [row], the first chosen token that is not ignored
    inverse_temperatures: Float32Array  # [row]
    hidden_by_row: Float32Array  # the hidden states as [panel of rows, column, lane]
    # This second layout is empty unless the weight needs a gradient.
    hidden_by_column: Float32Array  # the hidden states as [panel of columns, slot of rows, lane]


class VocabSpan(NamedTuple):
    """A `VocabSpan` holds one value for each row of a block and each token of a span.

    The values are first logits, and then the factors by which the tokens' weights are multiplied
    for the hidden states' gradient. `round_span` may then pack those two to a slot.
    """

    first_token: int
    token_count: int
    values: Float32Array  # [panel, token, lane]
    panel_stride: int


class VocabSpans(NamedTuple):
    """`VocabSpans` describes consecutive spans, which take turns in one buffer of values."""

    boundaries: Int64Array  # Span i has the tokens from boundaries[i] up to boundaries[i + 1].
    values: Float32Array
    panel_stride: int


class RemainderList(NamedTuple):
    """A `RemainderList` holds what rounding to pairs dropped from a tile's large terms."""

    factors: Float32Array  # Each is a pair of bfloat16: the remainder, and 0 for the other row.
    slots: Int32Array  # the slot that holds the remainder's row
    tokens: Int32Array  # the remainder's token, counted from the start of the tile


NO_TICKET = -1


class TaskQueue(NamedTuple):
    """A `TaskQueue` holds the counters with which `tasks.py` gives one thread its tasks."""

    threads: int
    tickets_drawn: Int64Array  # [1], which the threads share
    tasks_finished: Int64Array  # [1], which the threads share
    ticket: Int64Array  # [1], the ticket that this thread holds, or `NO_TICKET`
    earlier_tasks: Int64Array  # [1], the number of tasks in the steps that this thread has left


class TrainingWorkspace(NamedTuple):
    """A `TrainingWorkspace` holds one thread's scratch memory."""

    queue: TaskQueue
    staged_weights: Float32Array  # weights copied for a matrix product
    # This shares the memory of `staged_weights`, which is free once a tile's logits are computed.
    remainders: RemainderList
    tile: Float32Array  # [panel, token, lane]
    scratch: Float32Array  # Each kernel has its own use for this.


class BlockSums(NamedTuple):
    """`BlockSums` holds a block's running softmax sums, over every token but each row's anchor.

    Below, x stands for (logit - maximum) / temperature.
    """

    maxima: Float32Array  # [row], the largest logit
    totals: Float64Array  # [row], the sum of exp(x)
    weighted_totals: Float64Array  # [row], the sum of x * exp(x), for the entropy
    chosen_logits: Float32Array  # [row, K]


class HiddenGradientSums(NamedTuple):
    """`HiddenGradientSums` holds a block's running sums for the hidden states' gradient."""

    values: Float32Array  # [group, panel, column, lane]. It is empty if no gradient is needed.
    magnitudes: Float32Array  # [row], the sum of the magnitudes of the span values so far


class InvariantSums(NamedTuple):
    """`InvariantSums` holds each span's own sums, for `batch_invariant`. Otherwise it is empty."""

    maxima: Float32Array  # [span, row]
    totals: Float64Array  # [span, row]


class BlockGradientTerms(NamedTuple):
    """`BlockGradientTerms` holds the numbers from which a block's logits get their gradients.

    With log p = (logit - maximum) / temperature - log_total, the gradient of a logit is
    p * (constant + linear * log p), before the derivative of the soft cap is applied.
    """

    maxima: Float32Array  # [row]
    log_totals: Float32Array  # [row]
    constant: Float32Array  # [row]
    linear: Float32Array  # [row]
    anchor_gradients: Float32Array  # [row], used for the anchor in place of the formula
    chosen_gradients: Float32Array  # [row, K], added to the formula for the other chosen tokens


class GradientTarget(NamedTuple):
    """A `GradientTarget` says where a block adds its term of the weight's or the bias's gradient.

    Row 0 of both matrices belongs to the first token that the kernel works on.
    """

    previous: RawMatrix  # This is the sum over the earlier blocks, or `NO_MATRIX` for the first.
    out: RawMatrix  # The new sum goes here. `NO_MATRIX` means that no gradient is needed.
