"""Allocation of the working memory for a call to `fused` on CPU.

Apart from a few numbers for each row, it all comes from torch, and the kernels allocate nothing.
Running these functions on `meta` tensors therefore predicts the peak. `layout.py` defines block,
panel, tile, part and span, and its named tuples describe what the buffers of the same names hold.
"""

import ctypes
import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from ..head import Head
from ..training.records import TrainingBatch
from .layout import (
    CHUNK_COLUMNS,
    GROUP_COLUMNS,
    INVARIANT_PART_TOKENS,
    LANES,
    RADIX_BITS,
    TILE_TOKENS,
    TORCH_MM_TOKENS,
    UNROLL,
    WEIGHT_GRADIENT_COLUMNS,
    ceil_div,
    round_up,
)

# Fewer tokens than this are not worth the time that a thread takes to start.
MIN_TOKENS_PER_THREAD = 1024
MIN_HUGE_PAGE_TENSOR_BYTES = 32 * 2**20

# The weights are read once for each block. This many rows are enough arithmetic to hide that.
MAX_PROMPT_BLOCK_ROWS = 256
MAX_CANDIDATE_BYTES_PER_THREAD = 16 * 2**20
MAX_FULL_LOGITS_BYTES = 40 * 2**20
# Once k is above this fraction of the vocabulary, sorting whole rows beats selecting the top k.
MAX_SELECTED_FRACTION = 1 / 16
# A thread has room for k candidates and at least this many more before it must drop the worst.
MIN_SPARE_CANDIDATES = 32
MIN_PART_TILES = 4
# A part's length is one thread's share of the remaining tokens, divided by this number.
PART_DIVISOR = 4

MAX_TRAINING_BLOCK_ROWS = 1024
MAX_SPAN_ELEMENTS = 3 * 2**19  # This is 6 MiB of float32, which stays in the last-level cache.
MAX_SPAN_TOKENS = 32 * TILE_TOKENS


@dataclass(frozen=True)
class PromptBuffers:
    """`PromptBuffers` holds the working memory for prompt logprobs, and the choices that sized it.

    A buffer that the call does not need has no elements.
    """

    block_rows: int
    threads: int
    sorts_whole_rows: bool  # If false, the top k are selected from candidates.
    batch_invariant: bool
    part_boundaries: tuple[int, ...]
    packed_hidden: Tensor
    token_ids: Tensor  # [row]
    scored_logits: Tensor  # [row]
    inverse_temperatures: Tensor  # [row]
    normalisers: Tensor  # [row, (maximum, inverse temperature, log of the sum of exponentials)]
    staged_weights: Tensor  # [thread, token * column]
    tiles: Tensor  # [thread, panel * token * lane]
    part_maxima: Tensor  # [part, row]
    part_totals: Tensor  # [part, row]
    ranks: Tensor  # [thread, row]
    thresholds: Tensor  # [thread, row]
    candidate_counts: Tensor  # [thread, row]
    candidates: Tensor  # [row, thread * capacity]
    # These are the logits to sort. When k is the whole vocabulary, an output holds them instead.
    full_logits: Tensor  # [row, vocab]
    sort_scratch: Tensor  # [thread, room to sort one row]
    torch_products: Tensor  # [thread, token * row], the results of `torch.mm`


def allocate_prompt_buffers(
    rows: int, head: Head, k: int, *, uses_torch_mm: bool, batch_invariant: bool
) -> PromptBuffers:
    """Choose how to divide the work and how to find the top k, and allocate the memory for that."""
    vocab = head.vocab
    width = head.weight.shape[1]

    threads = _thread_count(vocab)
    if batch_invariant:
        part_boundaries = (*range(0, vocab, INVARIANT_PART_TOKENS), vocab)
    else:
        part_boundaries = _shrinking_part_boundaries(vocab, threads)
    parts = len(part_boundaries) - 1
    threads = min(threads, parts)

    sorts_whole_rows = k > vocab * MAX_SELECTED_FRACTION
    needs_full_logits = sorts_whole_rows and k < vocab
    candidate_capacity = 0
    rows_that_fit = MAX_PROMPT_BLOCK_ROWS
    if needs_full_logits:
        rows_that_fit = MAX_FULL_LOGITS_BYTES // (vocab * torch.float32.itemsize)
    elif k > 0 and not sorts_whole_rows:
        candidate_capacity = k + max(k, MIN_SPARE_CANDIDATES)
        candidate_bytes_per_row = candidate_capacity * torch.int64.itemsize
        rows_that_fit = MAX_CANDIDATE_BYTES_PER_THREAD // candidate_bytes_per_row
    panels_that_fit = max(1, rows_that_fit // LANES)
    block_rows = min(rows, MAX_PROMPT_BLOCK_ROWS, panels_that_fit * LANES)
    padded_rows = round_up(block_rows, LANES)

    # The radix sort needs two arrays of keys, and a histogram for each of its three digits. The
    # bucket sort and the counting sort use the same memory.
    sort_scratch_size = 2 * vocab + 3 * 2**RADIX_BITS if sorts_whole_rows else 0
    torch_products_size = TORCH_MM_TOKENS * block_rows if uses_torch_mm else 0

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=head.weight.device)

    return PromptBuffers(
        block_rows=block_rows,
        threads=threads,
        sorts_whole_rows=sorts_whole_rows,
        batch_invariant=batch_invariant,
        part_boundaries=part_boundaries,
        packed_hidden=empty(padded_rows * round_up(width, UNROLL)),
        token_ids=empty(padded_rows, dtype=torch.int64),
        scored_logits=empty(padded_rows),
        inverse_temperatures=empty(padded_rows),
        normalisers=empty(block_rows, 3, dtype=torch.float64),
        staged_weights=empty(threads, TILE_TOKENS * CHUNK_COLUMNS),
        tiles=empty(threads, TILE_TOKENS * padded_rows),
        part_maxima=empty(parts, padded_rows),
        part_totals=empty(parts, padded_rows, dtype=torch.float64),
        ranks=empty(threads, padded_rows, dtype=torch.int64),
        thresholds=empty(threads, padded_rows),
        candidate_counts=empty(threads, padded_rows, dtype=torch.int64),
        candidates=empty(block_rows, threads * candidate_capacity, dtype=torch.int64),
        full_logits=empty(block_rows if needs_full_logits else 0, vocab),
        sort_scratch=empty(threads, sort_scratch_size, dtype=torch.int64),
        torch_products=empty(threads, torch_products_size, dtype=head.weight.dtype),
    )


def _thread_count(vocab: int) -> int:
    """Return torch's number of threads, or fewer if the vocabulary is too small for them all."""
    return max(1, min(torch.get_num_threads(), vocab // MIN_TOKENS_PER_THREAD))


def _shrinking_part_boundaries(vocab: int, threads: int) -> tuple[int, ...]:
    """Split the vocabulary into parts that get shorter towards its end.

    Short parts at the end let the threads finish together, even if one of them is slow.
    """
    if threads == 1:
        return (0, vocab)
    boundaries = [0]
    while boundaries[-1] < vocab:
        start = boundaries[-1]
        tiles_left_per_thread = (vocab - start) // (TILE_TOKENS * threads)
        tiles = max(MIN_PART_TILES, tiles_left_per_thread // PART_DIVISOR)
        boundaries.append(min(vocab, start + tiles * TILE_TOKENS))
    return tuple(boundaries)


@dataclass(frozen=True)
class TrainingBuffers:
    """`TrainingBuffers` holds the working memory for one forward or backward pass.

    A buffer that the pass does not need has no elements.
    """

    block_rows: int
    span_tokens: int
    threads: int
    hidden_by_row: Tensor
    hidden_by_column: Tensor
    span_values: Tensor  # [panel * token * lane]
    # The hidden states' gradient is summed here, in float32.
    hidden_gradient_sums: Tensor  # [block, group of columns * panel * column * lane]
    staged_weights: Tensor  # [thread, token * column]
    tiles: Tensor  # [thread, panel * token * lane]
    scratch: Tensor  # [thread, room for a row of hidden states or for a piece of a gradient]
    # With `batch_invariant`, each span has its own largest logit and sum of exponentials.
    span_maxima: Tensor  # [span, row]
    span_totals: Tensor  # [span, row]


def training_block_rows(rows: int) -> int:
    """Return the number of rows in a block for training, which is a whole number of panels.

    The rows are spread evenly, so that the last block is not much emptier than the others.
    """
    blocks = ceil_div(rows, MAX_TRAINING_BLOCK_ROWS)
    return round_up(ceil_div(rows, blocks), LANES)


def allocate_training_buffers(
    batch: TrainingBatch,
    *,
    hidden_gradient_blocks: int,
    needs_weight_gradient: bool,
    needs_span_values: bool,
    batch_invariant: bool = False,
) -> TrainingBuffers:
    """Choose the sizes of blocks and spans, and allocate the memory for a training pass.

    `hidden_gradient_blocks` is the number of blocks for which the pass sums the hidden states'
    gradient at the same time.
    """
    vocab = batch.head.vocab
    width = batch.hidden.shape[1]
    rows = len(batch.tokens)
    block_rows = training_block_rows(rows)
    padded_width = round_up(width, GROUP_COLUMNS)
    threads = _thread_count(vocab)

    if batch_invariant:
        span_tokens = INVARIANT_PART_TOKENS
    elif rows <= block_rows:
        tiles_that_fit = MAX_SPAN_ELEMENTS // (block_rows * TILE_TOKENS)
        span_tokens = min(MAX_SPAN_TOKENS, tiles_that_fit * TILE_TOKENS)
    else:
        span_tokens = MAX_SPAN_TOKENS
    span_tokens = min(span_tokens, round_up(vocab, TILE_TOKENS))
    invariant_spans = ceil_div(vocab, INVARIANT_PART_TOKENS) if batch_invariant else 0
    scratch_columns = WEIGHT_GRADIENT_COLUMNS if needs_weight_gradient else LANES

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return batch.inverse.new_empty(shape, dtype=dtype)

    return TrainingBuffers(
        block_rows=block_rows,
        span_tokens=span_tokens,
        threads=threads,
        hidden_by_row=empty(block_rows * round_up(width, UNROLL)),
        hidden_by_column=empty(block_rows * padded_width if needs_weight_gradient else 0),
        span_values=empty(block_rows * span_tokens if needs_span_values else 0),
        hidden_gradient_sums=empty(hidden_gradient_blocks, block_rows * padded_width),
        staged_weights=empty(threads, TILE_TOKENS * CHUNK_COLUMNS),
        tiles=empty(threads, TILE_TOKENS * block_rows),
        scratch=empty(threads, max(padded_width, TILE_TOKENS * scratch_columns)),
        span_maxima=empty(invariant_spans, block_rows),
        span_totals=empty(invariant_spans, block_rows, dtype=torch.float64),
    )


def request_huge_pages(tensor: Tensor) -> None:
    """Advise Linux to back a large tensor with huge pages. Do nothing on other systems.

    Faulting in a large output 4 KiB at a time can cost more than sorting the logits.
    """
    if tensor.nbytes < MIN_HUGE_PAGE_TENSOR_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return
    start = round_up(tensor.data_ptr(), mmap.PAGESIZE)  # `madvise` needs the start of a page.
    size_bytes = tensor.data_ptr() + tensor.nbytes - start
    libc = ctypes.CDLL(None)
    libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size_bytes), mmap.MADV_HUGEPAGE)
