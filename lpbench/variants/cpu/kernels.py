"""The compiled entry points. Each releases the GIL and allocates nothing."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .coarse_sort import Words, coarse_sort
from .compiling import helper, kernel
from .layout import (
    FLOAT32,
    LANES,
    TILE_TOKENS,
    Block,
    Floats,
    Integers,
    Layer,
    Matrix,
    Selection,
    Share,
)
from .normalising import add_exponentials
from .projection import PANEL, finish_logits, multiply, pack_hidden, widen
from .selection import keep_best, logit_of, pack, radix_sort
from .vectors import at_least, lane, lanes_above, load, lowest_bit, splat, where_less


@kernel
def prepare(layer: Layer, hidden: Matrix, block: Block, share: Share) -> None:
    """Pack the rows and find their scored logits, by the same sums that `scan` will take.

    A token below 0 is passed over.
    """
    pack_hidden(hidden, layer, block)
    one: Any = np.int64(1)  # a literal would compile the helpers a second time
    for row in range(block.rows):
        panel, token = row // LANES, block.tokens[row]
        if token < 0:
            continue
        multiply(layer, block, share, token, one, panel, panel + 1)
        finish_logits(layer, share.tile[panel * PANEL :], token, one)
        block.scored[row] = share.tile[panel * PANEL + row % LANES]


@helper
def _accumulate(logits: Floats, count: int, base: int, block: Block, share: Share) -> None:
    """Add one panel to its rows' maximum, sum of exponentials and rank."""
    maximum, scored, ranks = load(share.maximum, base), load(block.scored, base), splat(0.0)
    for at in range(0, count * LANES, LANES):
        x = load(logits, at)
        maximum = where_less(maximum, x, x, maximum)
        ranks = ranks + at_least(x, scored)
    add_exponentials(logits, count, base, maximum, block.inverse, share.maximum, share.total)
    for i in range(LANES):
        share.ranks[base + i] += int(lane(ranks, i))


@helper
def _collect(
    logits: Floats, first: int, count: int, base: int, rows: int, share: Share, top: Selection
) -> None:
    """Keep the logits that beat their row's threshold. A full row drops all but its best k."""
    for token in range(count):
        mask = lanes_above(load(logits, token * LANES), load(share.threshold, base))
        mask &= (1 << rows) - 1
        while mask:
            i = lowest_bit(mask)
            mask &= mask - 1
            row = base + i
            filled = share.filled[row] + 1
            start = row * top.row_step
            share.candidates[start + filled - 1] = pack(logits[token * LANES + i], first + token)
            if filled == top.capacity:
                keep_best(share.candidates[start:], filled, top.k)
                share.threshold[row] = logit_of(share.candidates[start + top.k - 1])
                filled = top.k
            share.filled[row] = filled


@kernel
def scan(
    layer: Layer,
    block: Block,
    share: Share,
    start: int,
    stop: int,
    products: Matrix,
    top: Selection,
    dense: Floats,
    dense_start: int,
) -> None:
    """One pass over tokens `start` to `stop`.

    It multiplies, unless `products` [tokens, rows] is given. It keeps candidates for the top k,
    or, if `dense` has rows, writes every logit there from column `dense_start` on.
    """
    zero: Any = np.int64(0)
    panels = (block.rows + LANES - 1) // LANES
    for first in range(start, stop, TILE_TOKENS):
        count = min(TILE_TOKENS, stop - first)
        if not products.address:
            multiply(layer, block, share, first, count, zero, panels)
        for panel in range(panels):
            logits, base = share.tile[panel * PANEL :], panel * LANES
            rows = min(LANES, block.rows - base)
            if products.address:
                for token in range(count):
                    widen(products, first - start + token, base, rows, logits[token * LANES :])
            finish_logits(layer, logits, first, count)
            if products.address:  # its sums ran in another order, and a token must equal itself
                for i in range(rows):
                    token = block.tokens[base + i] - first
                    if 0 <= token < count:
                        logits[token * LANES + i] = block.scored[base + i]
            _accumulate(logits, count, base, block, share)
            if len(dense):
                for i in range(rows):
                    out = dense[base + i, dense_start + first :]
                    for token in range(count):
                        out[token] = logits[token * LANES + i]
            elif top.k:
                _collect(logits, first, count, base, rows, share, top)


@helper
def _unpack(
    keys: Integers, normaliser: NDArray[np.float64], ids: NDArray[np.int32], logprobs: Floats
) -> None:
    maximum, inverse, log_total = normaliser[0], normaliser[1], normaliser[2]
    for i in range(len(ids)):
        ids[i] = keys[i] & 0xFFFFFFFF
        logprobs[i] = (logit_of(keys[i]) - maximum) * inverse - log_total


@kernel
def gather_candidates(candidates: Integers, filled: Integers, k: int) -> None:
    """Bring each row's best k of `candidates` [row, thread x capacity] to its front."""
    threads = len(filled)
    for row in range(len(candidates)):
        keys, count = candidates[row], 0
        for thread in range(threads):
            for i in range(filled[thread, row]):
                keys[count] = keys[thread * (len(keys) // threads) + i]
                count += 1
        keep_best(keys, count, k)


@kernel
def write_candidates(
    keys: Integers, normaliser: NDArray[np.float64], ids: NDArray[np.int32], logprobs: Floats
) -> None:
    for row in range(len(ids)):
        _unpack(keys[row], normaliser[row], ids[row, 1:], logprobs[row, 1:])


@kernel
def write_sorted(
    dense: Floats,
    dense_start: int,
    kind: int,
    scratch: tuple[Integers, Words, Floats],
    normaliser: NDArray[np.float64],
    applied: NDArray[np.float64],
    ids: NDArray[np.int32],
    logprobs: Floats,
) -> None:
    """Sort each row of `dense` into the outputs. `dense` may be `logprobs` itself.

    `scratch` is one buffer, viewed three ways. `applied` is the normaliser that the outputs get.
    """
    keys, words, floats = scratch
    for row in range(len(ids)):
        logits, top_ids, top = dense[row, dense_start:], ids[row, 1:], logprobs[row, 1:]
        maximum, inverse, log_total = applied[row, 0], applied[row, 1], applied[row, 2]
        is_plain = kind == FLOAT32 and not math.isnan(normaliser[row, 2])
        if is_plain and coarse_sort(logits, normaliser[row, 0], words, floats):
            values = floats[len(logits) :]
            for i in range(len(top)):
                top_ids[i] = words[i]
                top[i] = (values[i] - maximum) * inverse - log_total
        else:
            _unpack(keys[radix_sort(logits, kind, keys) :], applied[row], top_ids, top)
