"""The memory for a training pass on CPU. All of it comes from torch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...training.records import Batch
from ..buffers import THREAD_TOKENS
from ..layout import DEPTH, LANES, PART_TOKENS, TILE_TOKENS
from .layout import BLOCK_ROWS, GROUP, SPAN_ELEMENTS, SPAN_TOKENS, WRITTEN


@dataclass(frozen=True)
class Buffers:
    rows: int  # in a block, a whole number of panels
    span_tokens: int
    by_row: Tensor
    by_column: Tensor
    span: Tensor
    sums: Tensor  # [block, group x panel x column x lane], of the hidden states' gradient
    staging: Tensor  # this and the next two have an entry for each thread
    tile: Tensor
    product: Tensor
    maxima: Tensor  # [span, row], with `batch_invariant`
    totals: Tensor


def whole(count: int, size: int) -> int:
    return count + -count % size


def block_rows(count: int) -> int:
    """Blocks are even, so that the last is not much emptier than the others."""
    return whole(-(-count // -(-count // BLOCK_ROWS)), LANES)


def allocate_buffers(
    batch: Batch, summed_blocks: int, trains_head: bool, has_span: bool, is_invariant: bool = False
) -> Buffers:
    vocab, width = batch.head.vocab, batch.hidden.shape[1]
    rows, columns = block_rows(len(batch.tokens)), whole(width, GROUP)
    threads = max(1, min(torch.get_num_threads(), vocab // THREAD_TOKENS))
    most = SPAN_ELEMENTS // rows if rows >= len(batch.tokens) else SPAN_TOKENS
    most = PART_TOKENS if is_invariant else most
    tokens = min(SPAN_TOKENS, most - most % TILE_TOKENS, whole(vocab, TILE_TOKENS))
    parts = -(-vocab // PART_TOKENS) * is_invariant
    new = batch.inverse.new_empty
    return Buffers(
        rows=rows,
        span_tokens=tokens,
        by_row=new(rows * whole(width, 2)),
        by_column=new(rows * columns * trains_head),
        span=new(rows * tokens * has_span),
        sums=new(summed_blocks, rows * columns),
        staging=new(threads, TILE_TOKENS * DEPTH),
        tile=new(threads, TILE_TOKENS * rows),
        product=new(threads, max(columns, TILE_TOKENS * (WRITTEN if trains_head else LANES))),
        maxima=new(parts, rows),
        totals=new(parts, rows, dtype=torch.float64),
    )
