"""The projection on CPU: the matrix product that turns hidden states into a tile of logits.

A tile holds the logits of a block of rows for `TILE_TOKENS` tokens, as [panel, token, lane]. A
panel is `LANES` rows, so one SIMD vector holds one token's logits for a panel.

There are two ways to multiply. `multiply_in_panels` is a cache-blocked matrix product, and
`multiply_by_dot_products` is faster for a handful of rows. After either of them, `finish_logits`
applies the head's bias, soft cap and scale.

`multiply_in_panels` works on copies of its operands, which are made of 32-bit *slots*. A slot holds
one column as a float32, or two columns as bfloat16 if the head `uses_bfloat16_pairs`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numba.core import cgutils
from torch import Tensor

from ..head import Head, dtype_of_logits
from .arithmetic import (
    address_of,
    ceil_div,
    copy_to_float32,
    element_bytes,
    read_broadcast,
    read_element,
    read_vector,
    round_to_dtype,
    round_up,
    tanh,
)
from .compiling import kernel, kernel_helper
from .layout import (
    CACHE_LINE_BYTES,
    CHUNK_COLUMNS,
    DTYPE_CODES,
    FLOAT32,
    LANES,
    TILE_PANEL_STRIDE,
    UNROLL,
    Float32Array,
    PromptBlock,
    RawHead,
    RawMatrix,
    raw_matrix,
)
from .vectors import (
    ARRAY,
    BOOLEAN,
    F32_VECTOR,
    HAS_AVX512,
    HAS_FAST_BFLOAT16_PAIRS,
    I64,
    INTEGER,
    VOID,
    IrBuilder,
    IrValue,
    Vector,
    broadcast,
    emit_out_of_line,
    get_lane,
    load,
    multiply_add,
    multiply_add_pairs,
    pack_pairs,
    prefetch,
    primitive,
    read_float32,
    store,
    sum_lanes,
)

# Up to this many rows, dot products beat multiplying a panel that is partly empty.
MAX_DOT_PRODUCT_ROWS = 12 if HAS_AVX512 else 3
# A *strip* is the piece of a tile whose sums are held in registers while they are computed. They
# fill 12 of AVX2's 16 registers, or 24 of the 32 that AVX-512 and NEON have.
STRIP_TOKENS = 12 if HAS_AVX512 else 6
STRIP_PANELS = 2 if HAS_AVX512 else 1

_SLOT_BYTES = 4
_BFLOAT16_BYTES = 2
_DOT_PRODUCT_PREFETCH_BYTES = 1024


def raw_head(head: Head, hidden: Tensor) -> RawHead:
    """Describe a head for the kernels that will multiply it with `hidden`."""
    is_bfloat16 = hidden.dtype == torch.bfloat16 and head.weight.dtype == torch.bfloat16
    uses_pairs = HAS_FAST_BFLOAT16_PAIRS and is_bfloat16
    # The logits' gradient has the logits' dtype, as in autograd, so float32 is not rounded.
    rounds_gradients = is_bfloat16 and dtype_of_logits(head) == torch.bfloat16
    return RawHead(
        weight=raw_matrix(head.weight),
        bias=raw_matrix(head.bias),
        width=head.weight.shape[1],
        softcap=float(head.softcap or 0),
        scale=float(head.scale),
        logits_dtype_code=DTYPE_CODES[dtype_of_logits(head)],
        uses_bfloat16_pairs=uses_pairs,
        rounds_gradients=rounds_gradients,
        uses_gradient_pairs=uses_pairs and rounds_gradients,
    )


# The product in panels


@kernel_helper
def multiply_in_panels(
    head: RawHead,
    packed_hidden: Float32Array,
    staged_weights: Float32Array,
    tile: Float32Array,
    first_token: int,
    token_count: int,
    first_panel: int,
    end_panel: int,
) -> None:
    """Set the panels of `tile` from `first_panel` up to `end_panel` to hidden @ weight.T.

    `packed_hidden` is [panel, slot, lane]. `staged_weights` is scratch memory, into which the
    tokens' weights are copied one chunk of slots at a time.
    """
    for panel in range(first_panel, end_panel):
        for token in range(round_up(token_count, STRIP_TOKENS)):
            store(tile, panel * TILE_PANEL_STRIDE + token * LANES, broadcast(0.0))

    # The next tile's weights are prefetched as fast as this tile's weights are consumed, so that
    # they arrive during the arithmetic. Each weight is used once for every `STRIP_PANELS` panels.
    weight = head.weight
    prefetch_address = weight.address + (first_token + token_count) * weight.row_stride_bytes
    uses_per_weight = ceil_div(end_panel - first_panel, STRIP_PANELS)
    bytes_per_slot = _SLOT_BYTES if head.uses_bfloat16_pairs else element_bytes(weight.dtype_code)
    prefetch_step = ceil_div(UNROLL * STRIP_TOKENS * bytes_per_slot, uses_per_weight)

    slots = slots_per_row(head)
    panel_stride = round_up(slots, UNROLL) * LANES
    for first_slot in range(0, slots, CHUNK_COLUMNS):
        slot_count = min(CHUNK_COLUMNS, slots - first_slot)
        depth = round_up(slot_count, UNROLL)
        for token in range(token_count):
            staged_row = staged_weights[token * CHUNK_COLUMNS :]
            staged_row[depth - 1] = 0  # If the last slot is padding, the copy leaves this zero.
            _stage_weights(head, first_token + token, first_slot, slot_count, staged_row)
        for panel in range(first_panel, end_panel, STRIP_PANELS):
            hidden = packed_hidden[panel * panel_stride + first_slot * LANES :]
            is_full_strip = panel + STRIP_PANELS <= end_panel
            for token in range(0, token_count, STRIP_TOKENS):
                strip = tile[panel * TILE_PANEL_STRIDE + token * LANES :]
                weights = staged_weights[token * CHUNK_COLUMNS :]
                operands = (strip, weights, hidden, panel_stride, depth, head.uses_bfloat16_pairs)
                if is_full_strip:
                    _multiply_strip(*operands, prefetch_address, prefetch_step)
                else:
                    _multiply_one_panel(*operands, prefetch_address, prefetch_step)
                prefetch_address += prefetch_step * depth // UNROLL


def make_microkernel(
    panels: int,
    *,
    token_stride: int = CHUNK_COLUMNS,
    term_stride: int = 1,
    run_stride: int = LANES,
    max_prefetch_step: int = CACHE_LINE_BYTES,
) -> Any:
    """Return a primitive that runs the innermost loop of a matrix product, for one strip.

    For `panels` panels and `STRIP_TOKENS` tokens, and for each `term` below `depth`, it does

        out[panel, token, :] += scalars[token, term] * vectors[panel, term, :]

    In the projection, `scalars` are weights and `vectors` are hidden states. The products in
    `training_products.py` pass other matrices, so the layout of `scalars` is given by three
    strides. Tokens are `token_stride` apart. Terms come in runs of `LANES`, which start
    `run_stride` apart, and the terms of a run are `term_stride` apart.

    If the primitive's `uses_pairs` is true, both operands hold a pair of bfloat16 in each slot, and
    a term is the sum of the two products.

    Every sum adds its terms in the same order, so a logit does not depend on its place in a tile.
    The loop also prefetches memory for the caller: it starts at `prefetch_address`, and advances
    by `prefetch_step` bytes for every `UNROLL` terms. It skips no cache line as long as that step
    is at most `max_prefetch_step`.
    """

    def emit_strip(
        emit_multiply_add: Callable[..., IrValue],
        builder: IrBuilder,
        out: IrValue,
        scalars: IrValue,
        vectors: IrValue,
        vectors_panel_stride: IrValue,
        depth: IrValue,
        prefetch_address: IrValue,
        prefetch_step: IrValue,
    ) -> None:
        # The Python loops run at compile time, so they are unrolled and LLVM can keep each sum in
        # a register. Starting the sums from zero, and not from `out`, loses less to rounding.
        sums = {}
        for panel in range(panels):
            for token in range(STRIP_TOKENS):
                sums[panel, token] = cgutils.alloca_once(builder, F32_VECTOR)
                builder.store(F32_VECTOR(None), sums[panel, token])  # None stands for zeros.

        # If this loop is unrolled much further, LLVM loads scalars too early and must spill them.
        with cgutils.for_range(builder, builder.sdiv(depth, I64(UNROLL))) as loop:
            address = builder.add(prefetch_address, builder.mul(loop.index, prefetch_step))
            for line_offset in range(0, max_prefetch_step, CACHE_LINE_BYTES):
                prefetch(builder, builder.add(address, I64(line_offset)))
            first_term = builder.mul(loop.index, I64(UNROLL))
            run_offset = builder.mul(builder.udiv(first_term, I64(LANES)), I64(run_stride))
            offset_in_run = builder.mul(builder.urem(first_term, I64(LANES)), I64(term_stride))
            first_scalar = builder.gep(scalars, [builder.add(run_offset, offset_in_run)])
            for step in range(UNROLL):
                term = builder.add(first_term, I64(step))
                term_offset = builder.mul(term, I64(LANES))
                panel_vectors = []
                for panel in range(panels):
                    offset = builder.add(term_offset, builder.mul(vectors_panel_stride, I64(panel)))
                    panel_vectors.append(load(builder, vectors, offset))
                for token in range(STRIP_TOKENS):
                    offset = I64(token * token_stride + step * term_stride)
                    scalar = broadcast(builder, builder.load(builder.gep(first_scalar, [offset])))
                    for panel in range(panels):
                        total = builder.load(sums[panel, token])
                        total = emit_multiply_add(builder, scalar, panel_vectors[panel], total)
                        builder.store(total, sums[panel, token])

        for (panel, token), sum_pointer in sums.items():
            offset = I64(panel * TILE_PANEL_STRIDE + token * LANES)
            total = builder.fadd(load(builder, out, offset), builder.load(sum_pointer))
            store(builder, out, offset, total)

    @primitive(VOID(ARRAY, ARRAY, ARRAY, INTEGER, INTEGER, BOOLEAN, INTEGER, INTEGER))
    def microkernel(builder: IrBuilder, *arguments: IrValue) -> None:
        *operands, uses_pairs, prefetch_address, prefetch_step = arguments
        operands += [prefetch_address, prefetch_step]
        # The sums need nearly every register. Inlined beside other loops, some would be spilled.
        with builder.if_else(uses_pairs) as (with_pairs, with_float32):
            with with_pairs:
                emit_out_of_line(builder, partial(emit_strip, multiply_add_pairs), operands)
            with with_float32:
                emit_out_of_line(builder, partial(emit_strip, multiply_add), operands)

    return microkernel


# The step is this long in a block of so few rows that each weight is used only once.
_MAX_PREFETCH_STEP = UNROLL * STRIP_TOKENS * _SLOT_BYTES
_multiply_strip = make_microkernel(STRIP_PANELS, max_prefetch_step=_MAX_PREFETCH_STEP)
_multiply_one_panel = make_microkernel(1, max_prefetch_step=_MAX_PREFETCH_STEP)


# Copying the operands


@kernel
def pack_hidden(hidden: RawMatrix, head: RawHead, block: PromptBlock) -> None:
    """Copy a block's hidden states to `block.packed_hidden`, with zeros as padding."""
    if block.uses_dot_products:
        # numba would compile the helper a second time for a literal 0.
        first_column: Any = np.int64(0)
        for row in range(block.rows):
            packed_row = block.packed_hidden[row * head.width :]
            copy_to_float32(hidden, row, first_column, head.width, packed_row)
        return
    slots = slots_per_row(head)
    padded_slots = round_up(slots, UNROLL)
    for row in range(round_up(block.rows, LANES)):
        panel = row // LANES
        start = panel * padded_slots * LANES + row % LANES
        for slot in range(padded_slots):
            block.packed_hidden[start + slot * LANES] = 0
        if row < block.rows:
            for slot in range(slots):
                block.packed_hidden[start + slot * LANES] = _read_slot(head, hidden, row, slot)


@kernel_helper
def slots_per_row(head: RawHead) -> int:
    """Return the number of slots that a row of the hidden states or of the weight fills."""
    return ceil_div(head.width, 2) if head.uses_bfloat16_pairs else head.width


@kernel_helper
def pack_bfloat16_pair(first: Any, second: Any) -> Any:
    """Return a slot that holds two float32 values as bfloat16. They must need no rounding."""
    return get_lane(pack_pairs(broadcast(first), broadcast(second)), 0)


@kernel_helper
def _read_slot(head: RawHead, matrix: RawMatrix, row: int, slot: int) -> Any:
    """Return one slot of a row of `matrix`, which is the hidden states or the weight."""
    if not head.uses_bfloat16_pairs:
        return read_element(matrix, row, slot)
    column = 2 * slot
    has_second = column + 1 < head.width
    second = read_element(matrix, row, column + 1) if has_second else np.float32(0)
    return pack_bfloat16_pair(read_element(matrix, row, column), second)


@kernel_helper
def _stage_weights(
    head: RawHead, token: int, first_slot: int, slot_count: int, out: Float32Array
) -> None:
    """Copy `slot_count` slots of one token's weights to the start of `out`."""
    weight = head.weight
    if not head.uses_bfloat16_pairs:
        copy_to_float32(weight, token, first_slot, slot_count, out)
        return
    # A contiguous row of bfloat16 is already laid out in pairs, so its bits are copied as they are.
    vectorised_count = 0
    if weight.column_stride_bytes == _BFLOAT16_BYTES:
        complete_pairs = min(slot_count, head.width // 2 - first_slot)
        vectorised_count = complete_pairs - complete_pairs % LANES
    address = address_of(weight, token, 2 * first_slot)
    for i in range(0, vectorised_count, LANES):
        store(out, i, read_float32(address + i * _SLOT_BYTES))
    for i in range(vectorised_count, slot_count):
        out[i] = _read_slot(head, weight, token, first_slot + i)


# The product for a few rows. Here the lanes of a vector are consecutive columns, and not rows.

FourTokens = tuple[int, int, int, int]
FourVectors = tuple[Vector, Vector, Vector, Vector]


@kernel_helper
def multiply_by_dot_products(
    head: RawHead, block: PromptBlock, tile: Float32Array, first_token: int, token_count: int
) -> None:
    """Set the first panel of `tile` to hidden @ weight.T, reading the weights once and in place.

    Every sum adds its terms in the same order, so a logit does not depend on the other rows.
    """
    width = head.width
    vectorised_width = width - width % LANES
    zeros = (broadcast(0.0), broadcast(0.0), broadcast(0.0), broadcast(0.0))
    for token in range(token_count):
        store(tile, token * LANES, broadcast(0.0))

    # It takes four streams of reads to keep memory busy, so four tokens go together, one from each
    # quarter of the tile. The last token is repeated where a quarter runs past the end.
    quarter = ceil_div(token_count, 4)
    last_token = first_token + token_count - 1
    for token in range(first_token, first_token + quarter):
        tokens = (
            token,
            min(token + quarter, last_token),
            min(token + 2 * quarter, last_token),
            min(token + 3 * quarter, last_token),
        )
        if HAS_AVX512 and block.rows > 1:
            # AVX-512 has enough registers for the sums of four rows. The block's last row is
            # repeated to make up four, and the repeats go to lanes that are ignored.
            last_row = block.rows - 1
            for row in range(0, block.rows, 4):
                hidden0 = block.packed_hidden[row * width :]
                hidden1 = block.packed_hidden[min(row + 1, last_row) * width :]
                hidden2 = block.packed_hidden[min(row + 2, last_row) * width :]
                hidden3 = block.packed_hidden[min(row + 3, last_row) * width :]
                sums0 = sums1 = sums2 = sums3 = zeros
                for column in range(0, vectorised_width, LANES):
                    weights = _read_four_weights(head.weight, tokens, column)
                    sums0 = _multiply_add_four(load(hidden0, column), weights, sums0)
                    sums1 = _multiply_add_four(load(hidden1, column), weights, sums1)
                    sums2 = _multiply_add_four(load(hidden2, column), weights, sums2)
                    sums3 = _multiply_add_four(load(hidden3, column), weights, sums3)
                _finish_dot_products(sums0, head, hidden0, tokens, first_token, tile[row:])
                _finish_dot_products(sums1, head, hidden1, tokens, first_token, tile[row + 1 :])
                _finish_dot_products(sums2, head, hidden2, tokens, first_token, tile[row + 2 :])
                _finish_dot_products(sums3, head, hidden3, tokens, first_token, tile[row + 3 :])
        else:
            for row in range(block.rows):
                hidden = block.packed_hidden[row * width :]
                sums = zeros
                for column in range(0, vectorised_width, LANES):
                    weights = _read_four_weights(head.weight, tokens, column)
                    sums = _multiply_add_four(load(hidden, column), weights, sums)
                _finish_dot_products(sums, head, hidden, tokens, first_token, tile[row:])


@kernel_helper
def _read_and_prefetch(weight: RawMatrix, token: int, column: int) -> Vector:
    """Read `LANES` of a token's weights from `column` on, and prefetch some that follow."""
    address = address_of(weight, token, column)
    prefetch(address + _DOT_PRODUCT_PREFETCH_BYTES)
    return read_vector(address, weight.dtype_code)


@kernel_helper
def _read_four_weights(weight: RawMatrix, tokens: FourTokens, column: int) -> FourVectors:
    """Read a vector of weights for each of four tokens."""
    return (
        _read_and_prefetch(weight, tokens[0], column),
        _read_and_prefetch(weight, tokens[1], column),
        _read_and_prefetch(weight, tokens[2], column),
        _read_and_prefetch(weight, tokens[3], column),
    )


@kernel_helper
def _multiply_add_four(hidden: Vector, weights: FourVectors, sums: FourVectors) -> FourVectors:
    """Return `hidden * weights[i] + sums[i]` for each of four tokens."""
    return (
        multiply_add(hidden, weights[0], sums[0]),
        multiply_add(hidden, weights[1], sums[1]),
        multiply_add(hidden, weights[2], sums[2]),
        multiply_add(hidden, weights[3], sums[3]),
    )


@kernel_helper
def _finish_dot_products(
    sums: FourVectors,
    head: RawHead,
    hidden_row: Float32Array,
    tokens: FourTokens,
    first_token: int,
    out: Float32Array,
) -> None:
    """Complete one row's dot products with four tokens, and write them to the row's lane of a tile.

    `sums` lacks the last columns, which do not fill a vector. `out` starts at the row's lane.
    """
    for i in range(4):
        total = sum_lanes(sums[i])
        for column in range(head.width - head.width % LANES, head.width):
            total += hidden_row[column] * read_element(head.weight, tokens[i], column)
        out[(tokens[i] - first_token) * LANES] = total


# The steps after the product


@kernel_helper
def finish_logits(head: RawHead, logits: Float32Array, first_token: int, token_count: int) -> None:
    """Apply the bias, soft cap and scale in place to one panel of a tile, `logits` [token, lane].

    The result of each step is rounded to the logits' dtype, as it is in `Head.logits`.
    """
    dtype_code = head.logits_dtype_code
    if dtype_code != FLOAT32:
        for offset in range(0, token_count * LANES, LANES):
            store(logits, offset, round_to_dtype(load(logits, offset), dtype_code))
    if head.bias.address:
        for token in range(token_count):
            address = head.bias.address + (first_token + token) * head.bias.row_stride_bytes
            biased = load(logits, token * LANES) + read_broadcast(address, head.bias.dtype_code)
            store(logits, token * LANES, round_to_dtype(biased, dtype_code))
    if head.softcap:
        softcap = broadcast(head.softcap)
        for offset in range(0, token_count * LANES, LANES):
            divided = round_to_dtype(load(logits, offset) / softcap, dtype_code)
            squashed = round_to_dtype(tanh(divided), dtype_code)
            store(logits, offset, round_to_dtype(squashed * softcap, dtype_code))
    if head.scale != 1:
        for offset in range(0, token_count * LANES, LANES):
            scaled = load(logits, offset) * broadcast(head.scale)
            store(logits, offset, round_to_dtype(scaled, dtype_code))
