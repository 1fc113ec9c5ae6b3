"""The forward and backward passes of training on CPU, as Python loops that launch kernels.

Both passes visit every pair of a block of rows and a span of the vocabulary, with kernels from
`training_kernels.py` that run on all threads. `layout.py` defines block and span, and
`training_kernels.py` defines a row's chosen tokens and its anchor.

The code works with numpy and not torch, so that torch's thread pool stays idle and does not compete
with the kernels' threads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ..scoring import LOWEST_FLOAT32, spans
from ..training.records import GradientCoefficients, InputGradients, SoftmaxSums, TrainingBatch
from ..training.rows import IGNORED
from .arithmetic import compute_normalisers, logits_to_logprobs
from .buffers import TrainingBuffers, request_huge_pages
from .layout import (
    LANES,
    MAX_LARGE_TERMS,
    NO_MATRIX,
    TILE_TOKENS,
    BlockGradientTerms,
    BlockSums,
    Float32Array,
    GradientTarget,
    HiddenGradientSums,
    InvariantSums,
    RawMatrix,
    RemainderList,
    TrainingBlock,
    TrainingWorkspace,
    VocabSpans,
    raw_matrix,
)
from .projection import raw_head
from .tasks import make_queues, reset_queue
from .threads import ThreadPool
from .training_kernels import sweep_backward, sweep_forward, write_invariant_entropy
from .training_products import pack_block_by_column, pack_block_by_row, write_hidden_gradient

# Python handles Ctrl-C only between kernels, so one kernel sweeps no more than this many spans.
_SPANS_PER_SWEEP = 8


def run_forward(
    batch: TrainingBatch,
    buffers: TrainingBuffers,
    sums: SoftmaxSums,
    saved_logits: Tensor,
    invariant_outputs: tuple[Tensor, Tensor] | None,
) -> None:
    """Fill `sums`, and also `saved_logits` if it has rows.

    If `sums.direction` has rows, it gets the sum over tokens of exp((logit - maximum) /
    temperature) times the logit's gradient with respect to the hidden state. Backward then has only
    to scale it. `invariant_outputs` gets the logprobs and entropies for `batch_invariant`.
    """
    request_huge_pages(saved_logits)
    direction = HiddenGradientSums(
        values=buffers.hidden_gradient_sums.numpy().reshape(-1),
        magnitudes=np.empty(buffers.block_rows, np.float32),
    )
    span_maxima, span_totals = buffers.span_maxima.numpy(), buffers.span_totals.numpy()
    with ThreadPool(buffers.threads) as pool:
        runner = _KernelRunner(batch, buffers, pool)
        head = runner.head
        for rows in runner.row_slices:
            block = runner.make_block(rows)
            runner.pack_hidden(block)
            block_sums = _start_block_sums(sums, rows)
            block_logits = _saved_logits_of_block(saved_logits, rows)
            direction.values.fill(0)
            direction.magnitudes.fill(0)
            span_maxima.fill(LOWEST_FLOAT32)
            span_totals.fill(0)
            for tokens in spans(batch.head.vocab, _SPANS_PER_SWEEP * buffers.span_tokens):
                first_span = tokens.start // buffers.span_tokens
                runner.run(
                    sweep_forward,
                    head,
                    block,
                    runner.vocab_spans(tokens),
                    block_logits,
                    block_sums,
                    InvariantSums(span_maxima[first_span:], span_totals[first_span:]),
                    direction,
                )

            sums.maximum.numpy()[rows] = block_sums.maxima[: block.rows]
            sums.total.numpy()[rows] = block_sums.totals[: block.rows]
            sums.weighted.numpy()[rows] = block_sums.weighted_totals[: block.rows]
            if invariant_outputs is not None:
                logprobs, entropy = (output.numpy()[rows] for output in invariant_outputs)
                _write_invariant_outputs(block, block_sums, buffers, logprobs, entropy)
            if sums.has_direction:
                row_indices = np.arange(rows.start, rows.stop)
                out = raw_matrix(sums.direction)
                runner.run(write_hidden_gradient, direction.values, head.width, row_indices, out)


def run_backward(
    batch: TrainingBatch,
    buffers: TrainingBuffers,
    coefficients: GradientCoefficients,
    saved_logits: Tensor,
    accumulators: InputGradients,
    out: InputGradients,
) -> None:
    """Fill the gradients in `out` that are not None.

    All blocks work on one span before the next span starts, so that the gradients of the weight and
    the bias are rounded to their dtype only once. Until the last block, a span of those gradients
    is summed in the float32 `accumulators`, or in `out` itself where an accumulator is None.
    """
    if out.weight is not None:
        request_huge_pages(out.weight)
    hidden_values = buffers.hidden_gradient_sums.numpy()  # It has an entry for each block, or none.
    hidden_values.fill(0)
    with ThreadPool(buffers.threads) as pool:
        runner = _KernelRunner(batch, buffers, pool)
        head = runner.head
        block_count = len(runner.row_slices)
        if out.hidden is None:
            hidden_values = np.empty((block_count, 0), np.float32)
        magnitudes = np.zeros((block_count, buffers.block_rows), np.float32)
        # A single block has no other to take turns with, so it sweeps several spans at once.
        spans_per_sweep = _SPANS_PER_SWEEP if block_count == 1 else 1
        for tokens in spans(batch.head.vocab, spans_per_sweep * buffers.span_tokens):
            for block_index, rows in enumerate(runner.row_slices):
                block = runner.make_block(rows)
                # The buffers hold one block's hidden states, so a single block is packed only once.
                if block_count > 1 or tokens.start == 0:
                    runner.pack_hidden(block)
                runner.run(
                    sweep_backward,
                    head,
                    block,
                    runner.vocab_spans(tokens),
                    _saved_logits_of_block(saved_logits, rows),
                    _gradient_terms_of_block(coefficients, rows),
                    _target(out.weight, accumulators.weight, tokens, block_index, block_count),
                    _target(out.bias, accumulators.bias, tokens, block_index, block_count),
                    HiddenGradientSums(hidden_values[block_index], magnitudes[block_index]),
                )

        if out.hidden is not None:
            hidden_gradient = raw_matrix(out.hidden)
            for rows, sums in zip(runner.row_slices, hidden_values, strict=True):
                row_indices = runner.row_indices[rows]
                runner.run(write_hidden_gradient, sums, head.width, row_indices, hidden_gradient)


class _KernelRunner:
    """A `_KernelRunner` divides a batch into blocks and spans, and runs kernels on all threads."""

    def __init__(self, batch: TrainingBatch, buffers: TrainingBuffers, pool: ThreadPool) -> None:
        self._batch = batch
        self._buffers = buffers
        self._pool = pool
        self.head = raw_head(batch.head, batch.hidden)
        # Blocks are slices of the rows that are not ignored. `row_indices` says where each of those
        # rows is in `batch.hidden`, which has the ignored rows too.
        self.row_slices = spans(len(batch.tokens), buffers.block_rows)
        if batch.rows.kept is None:
            self.row_indices = np.arange(len(batch.tokens))
        else:
            self.row_indices = batch.rows.kept.contiguous().numpy()

        # The kernels also compute on the padding after the last row and token, and ignore the
        # results. Uninitialised padding could hold denormals, which are slow.
        buffers.staged_weights.numpy().fill(0)
        buffers.tiles.numpy().fill(0)
        self._workspaces = _make_workspaces(buffers)

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Call `kernel(workspace, *arguments)` on every thread, this one included, and wait."""
        for workspace in self._workspaces:
            reset_queue(workspace.queue)
        own_workspace, *other_workspaces = self._workspaces
        futures = [
            self._pool.submit(kernel, workspace, *arguments) for workspace in other_workspaces
        ]
        kernel(own_workspace, *arguments)
        for future in futures:
            future.result()

    def make_block(self, rows: slice) -> TrainingBlock:
        """Return the block for these rows. Its hidden states are not there until `pack_hidden`."""
        return TrainingBlock(
            rows=rows.stop - rows.start,
            row_indices=self.row_indices[rows],
            token_ids=self._batch.tokens.numpy()[rows],
            anchors=self._batch.anchors.numpy()[rows],
            inverse_temperatures=_padded_copy(self._batch.inverse, rows),
            hidden_by_row=self._buffers.hidden_by_row.numpy(),
            hidden_by_column=self._buffers.hidden_by_column.numpy(),
        )

    def pack_hidden(self, block: TrainingBlock) -> None:
        """Copy the block's hidden states to the buffers, in place of the previous block's."""
        hidden = raw_matrix(self._batch.hidden)
        self.run(pack_block_by_row, hidden, self.head, block)
        if len(block.hidden_by_column):
            self.run(pack_block_by_column, hidden, self.head, block)

    def vocab_spans(self, tokens: slice) -> VocabSpans:
        """Return these tokens, divided into spans."""
        span_tokens = self._buffers.span_tokens
        boundaries = [*range(tokens.start, tokens.stop, span_tokens), tokens.stop]
        return VocabSpans(
            boundaries=np.array(boundaries, np.int64),
            values=self._buffers.span_values.numpy(),
            panel_stride=span_tokens * LANES,
        )


def _make_workspaces(buffers: TrainingBuffers) -> list[TrainingWorkspace]:
    """Return a workspace for each thread."""
    return [
        TrainingWorkspace(queue, staged_weights, _remainder_list(staged_weights), tile, scratch)
        for queue, staged_weights, tile, scratch in zip(
            make_queues(buffers.threads),
            buffers.staged_weights.numpy(),
            buffers.tiles.numpy(),
            buffers.scratch.numpy(),
            strict=True,
        )
    ]


def _remainder_list(memory: Float32Array) -> RemainderList:
    """Return a list in `memory`, with room for the large terms of all of a tile's tokens."""
    factors, slots, tokens = memory[: 3 * MAX_LARGE_TERMS * TILE_TOKENS].reshape(3, -1)
    return RemainderList(factors, slots.view(np.int32), tokens.view(np.int32))


def _start_block_sums(sums: SoftmaxSums, rows: slice) -> BlockSums:
    """Return a block's sums before the first span. Its chosen logits are a view into `sums`."""
    maxima = _padded_copy(sums.maximum, rows)
    return BlockSums(
        maxima=maxima,
        totals=np.zeros(len(maxima)),
        weighted_totals=np.zeros(len(maxima)),
        chosen_logits=sums.chosen.numpy()[rows],
    )


def _write_invariant_outputs(
    block: TrainingBlock,
    block_sums: BlockSums,
    buffers: TrainingBuffers,
    logprobs: Float32Array,
    entropy: Float32Array,
) -> None:
    """Fill a block's `logprobs` and `entropy` from the sums of each span."""
    normalisers = np.empty((block.rows, 3))
    compute_normalisers(
        buffers.span_maxima.numpy(),
        buffers.span_totals.numpy(),
        block.inverse_temperatures,
        normalisers,
    )
    chosen_logprobs = logits_to_logprobs(block_sums.chosen_logits, normalisers)  # [row, K]
    logprobs[:] = np.where(block.token_ids == IGNORED, 0, chosen_logprobs)
    anchor_columns = (block.token_ids != IGNORED).argmax(1)
    anchor_logprobs = chosen_logprobs[np.arange(block.rows), anchor_columns]
    write_invariant_entropy(block_sums, anchor_logprobs, normalisers, entropy)


def _gradient_terms_of_block(coefficients: GradientCoefficients, rows: slice) -> BlockGradientTerms:
    """Return some rows of `coefficients` as arrays that the kernels can read."""
    return BlockGradientTerms(
        maxima=_padded_copy(coefficients.maximum, rows),
        log_totals=_padded_copy(coefficients.log_total, rows),
        constant=_padded_copy(coefficients.constant, rows),
        linear=_padded_copy(coefficients.linear, rows),
        anchor_gradients=_padded_copy(coefficients.anchor, rows),
        chosen_gradients=coefficients.added.numpy()[rows],
    )


def _target(
    gradient: Tensor | None,
    accumulator: Tensor | None,
    tokens: slice,
    block_index: int,
    block_count: int,
) -> GradientTarget:
    """Return where a block reads the earlier blocks' sum for the tokens, and writes its own."""
    if gradient is None:
        return GradientTarget(previous=NO_MATRIX, out=NO_MATRIX)
    final_sum = _matrix_from_row(gradient, tokens.start)
    running_sum = final_sum if accumulator is None else raw_matrix(accumulator)
    return GradientTarget(
        previous=NO_MATRIX if block_index == 0 else running_sum,
        out=final_sum if block_index == block_count - 1 else running_sum,
    )


def _saved_logits_of_block(saved_logits: Tensor, rows: slice) -> RawMatrix:
    """Return a block's panels of `saved_logits` [panel, token * lane], or `NO_MATRIX` if empty."""
    if len(saved_logits) == 0:
        return NO_MATRIX
    return _matrix_from_row(saved_logits, rows.start // LANES)


def _matrix_from_row(tensor: Tensor, first_row: int) -> RawMatrix:
    """Describe `tensor[first_row:]` for the kernels."""
    matrix = raw_matrix(tensor)
    return matrix._replace(address=matrix.address + first_row * matrix.row_stride_bytes)


def _padded_copy(values: Tensor, rows: slice) -> Float32Array:
    """Return a copy of `values[rows]`, padded with zeros to a multiple of `LANES`."""
    block_values = values.numpy()[rows]
    padding = np.zeros(-len(block_values) % LANES, block_values.dtype)
    return np.concatenate([block_values, padding])
