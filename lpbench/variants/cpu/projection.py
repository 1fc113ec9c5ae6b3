"""From weights to a tile of logits. A vector holds one token's logit for a panel of rows."""

from typing import Any

import numpy as np

from .arithmetic import element, item_bytes, read, read_one, rounded, tanh
from .compiling import helper, kernel
from .layout import DEPTH, FLOAT32, LANES, TILE_TOKENS, Block, Floats, Layer, Matrix
from .microkernel import (
    STRIP_PANELS,
    STRIP_TOKENS,
    UNROLL,
    narrow_pairs,
    narrow_product,
    wide_pairs,
    wide_product,
)
from .vectors import bits_of, from_bits, load, read_float32, save, splat

PANEL = TILE_TOKENS * LANES  # floats that one panel takes in a tile


@helper
def padded(width: int) -> int:
    return (width + UNROLL - 1) // UNROLL * UNROLL


@helper
def widen(matrix: Matrix, row: int, column: int, count: int, out: Floats) -> None:
    """Copy part of a row to float32."""
    step = matrix.column_step
    whole = count - count % LANES if step == item_bytes(matrix.kind) else 0
    address = matrix.address + row * matrix.row_step + column * step
    for i in range(0, whole, LANES):
        save(out, i, read(address + i * step, matrix.kind))
    for i in range(whole, count):
        out[i] = element(matrix, row, column + i)


@helper
def slots(layer: Layer) -> int:
    """That a row takes in a panel."""
    return (layer.width + 1) // 2 if layer.in_pairs else layer.width


@helper
def pair(first: Any, second: Any) -> Any:
    """Two values that bfloat16 holds, in the bits of one float32."""
    return from_bits((bits_of(first) >> 16) & 0xFFFF | bits_of(second) & -0x10000)


@helper
def _in_slot(layer: Layer, matrix: Matrix, row: int, slot: int) -> Any:
    if not layer.in_pairs:
        return element(matrix, row, slot)
    has_second = 2 * slot + 1 < layer.width
    second = element(matrix, row, 2 * slot + 1) if has_second else np.float32(0)
    return pair(element(matrix, row, 2 * slot), second)


@helper
def _stage(layer: Layer, token: int, slot: int, count: int, out: Floats) -> None:
    weight = layer.weight
    if not layer.in_pairs:
        widen(weight, token, slot, count, out)
        return
    address = weight.address + token * weight.row_step + 4 * slot
    full = min(count, layer.width // 2 - slot) if weight.column_step == 2 else 0
    for i in range(0, full - full % LANES, LANES):
        save(out, i, read_float32(address + 4 * i))
    for i in range(full - full % LANES, count):
        out[i] = _in_slot(layer, weight, token, slot + i)


@kernel
def pack_hidden(hidden: Matrix, layer: Layer, block: Block) -> None:
    """Lay the block's rows out for the products. Rows and columns of padding are zero."""
    if block.by_dot:
        zero: Any = np.int64(0)  # a literal would compile the helper a second time
        for row in range(block.rows):
            widen(hidden, row, zero, layer.width, block.hidden[row * layer.width :])
        return
    depth = padded(slots(layer))
    for row in range((block.rows + LANES - 1) // LANES * LANES):
        start = row // LANES * depth * LANES + row % LANES
        for slot in range(depth):
            block.hidden[start + slot * LANES] = 0
        for slot in range(slots(layer) if row < block.rows else 0):
            block.hidden[start + slot * LANES] = _in_slot(layer, hidden, row, slot)


@helper
def by_panels(
    layer: Layer,
    packed: Floats,
    staging: Floats,
    out: Floats,
    first: int,
    count: int,
    low: int,
    high: int,
) -> None:
    weight, width, depth = layer.weight, slots(layer), padded(slots(layer))
    for panel in range(low, high):
        for token in range(count + -count % STRIP_TOKENS):
            save(out, panel * PANEL + token * LANES, splat(0.0))
    ahead = weight.address + (first + count) * weight.row_step
    groups = (high - low + STRIP_PANELS - 1) // STRIP_PANELS
    size = 4 if layer.in_pairs else item_bytes(weight.kind)
    pace = (UNROLL * STRIP_TOKENS * size + groups - 1) // groups
    for column in range(0, width, DEPTH):
        columns = min(DEPTH, width - column)
        steps = padded(columns)
        for token in range(count):
            staged = staging[token * DEPTH :]
            staged[steps - 1] = 0
            _stage(layer, first + token, column, columns, staged)
        for panel in range(low, high, STRIP_PANELS):
            hidden = packed[(panel * depth + column) * LANES :]
            for token in range(0, count, STRIP_TOKENS):
                tile = out[panel * PANEL + token * LANES :]
                staged = staging[token * DEPTH :]
                is_wide = panel + STRIP_PANELS <= high
                if layer.in_pairs and is_wide:
                    wide_pairs(tile, staged, hidden, depth * LANES, steps, ahead, pace)
                elif layer.in_pairs:
                    narrow_pairs(tile, staged, hidden, 0, steps, ahead, pace)
                elif is_wide:
                    wide_product(tile, staged, hidden, depth * LANES, steps, ahead, pace)
                else:
                    narrow_product(tile, staged, hidden, 0, steps, ahead, pace)
                ahead += pace * steps // UNROLL


@helper
def finish_logits(layer: Layer, logits: Floats, first: int, count: int) -> None:
    """Apply the head's other steps to one panel, rounding as `Head.logits` does."""
    kind, bias = layer.rounding, layer.bias
    if kind != FLOAT32:
        for at in range(0, count * LANES, LANES):
            save(logits, at, rounded(load(logits, at), kind))
    if bias.address:
        for token in range(count):
            offset = read_one(bias.address + (first + token) * bias.row_step, bias.kind)
            save(logits, token * LANES, rounded(load(logits, token * LANES) + offset, kind))
    if layer.softcap:
        cap = splat(layer.softcap)
        for at in range(0, count * LANES, LANES):
            squashed = rounded(tanh(rounded(load(logits, at) / cap, kind)), kind)
            save(logits, at, rounded(squashed * cap, kind))
    if layer.scale != 1:
        for at in range(0, count * LANES, LANES):
            save(logits, at, rounded(load(logits, at) * splat(layer.scale), kind))
