"""The compiled entry points. Each releases the GIL and allocates nothing."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .coarse_sort import Words, coarse_sort
from .compiling import helper, kernel
from .dots import by_dots
from .layout import (
    FLOAT32,
    LANES,
    TILE_TOKENS,
    Block,
    Floats,
    Integers,
    Layer,
    Matrix,
    Parts,
    Selection,
    Share,
)
from .normalising import add_exponentials
from .projection import PANEL, by_panels, finish_logits, widen
from .selection import keep_best, logit_of, pack, radix_sort
from .vectors import at_least, claim, lane, lanes_above, load, lowest_bit, splat, where_less

Dots = bool | None  # None for panels. numba then compiles only the product that a call needs.


@helper
def _accumulate(
    logits: Floats, count: int, base: int, block: Block, share: Share, parts: Parts, part: int
) -> None:
    """Add one panel to its rows' maximum, sum of exponentials and rank."""
    maxima, totals = parts.maxima[part], parts.totals[part]
    maximum, scored, ranks = load(maxima, base), load(block.scored, base), splat(0.0)
    for at in range(0, count * LANES, LANES):
        x = load(logits, at)
        maximum = where_less(maximum, x, x, maximum)
        ranks = ranks + at_least(x, scored)
    add_exponentials(logits, count, base, maximum, block.inverse, maxima, totals)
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


@helper
def _take_products(
    products: Matrix, row: int, count: int, base: int, rows: int, logits: Floats
) -> None:
    for token in range(count):
        widen(products, row + token, base, rows, logits[token * LANES :])


@helper
def _put_scored(block: Block, first: int, count: int, base: int, rows: int, logits: Floats) -> None:
    """torch's sums ran in another order, and a token must equal itself."""
    for i in range(rows):
        token = block.tokens[base + i] - first
        if 0 <= token < count:
            logits[token * LANES + i] = block.scored[base + i]


@helper
def _write_dense(logits: Floats, count: int, base: int, rows: int, dense: Floats, at: int) -> None:
    for i in range(rows):
        out = dense[base + i, at:]
        for token in range(count):
            out[token] = logits[token * LANES + i]


@kernel
def scan(
    layer: Layer,
    block: Block,
    share: Share,
    dots: Dots,
    parts: Parts,
    products: Matrix,
    top: Selection,
    dense: Floats,
    dense_start: int,
) -> None:
    """Take parts of the vocabulary until none is left.

    It multiplies, unless `products` [tokens, rows] is given. It keeps candidates for the top k,
    or, if `dense` has rows, writes every logit there from column `dense_start` on.

    Given no parts, it finds the scored logits by the same sums, and passes over a token below 0.
    A kernel of its own for that would compile the product a second time.
    """
    one: Any = np.int64(1)  # so would a literal
    zero: Any = np.int64(0)
    tile = share.tile
    for row in range(0 if len(parts.edges) else block.rows):
        panel, token = row // LANES, block.tokens[row]
        if token < 0:
            continue
        if dots is None:
            by_panels(layer, block.hidden, share.staging, tile, token, one, panel, panel + 1)
        else:
            by_dots(layer, block, share, token, one)
        finish_logits(layer, tile[panel * PANEL :], token, one)
        block.scored[row] = tile[panel * PANEL + row % LANES]
    panels = (block.rows + LANES - 1) // LANES
    for _ in parts.edges:
        part = claim(parts.counter.ctypes.data)
        if part >= len(parts.edges) - 1:
            break
        start, stop = parts.edges[part], parts.edges[part + 1]
        for first in range(start, stop, TILE_TOKENS):
            count = min(TILE_TOKENS, stop - first)
            if not products.address:
                if dots is None:
                    by_panels(layer, block.hidden, share.staging, tile, first, count, zero, panels)
                else:
                    by_dots(layer, block, share, first, count)
            for panel in range(panels):
                logits, base = tile[panel * PANEL :], panel * LANES
                rows = min(LANES, block.rows - base)
                if products.address:
                    _take_products(products, first - start, count, base, rows, logits)
                finish_logits(layer, logits, first, count)
                if products.address:
                    _put_scored(block, first, count, base, rows, logits)
                _accumulate(logits, count, base, block, share, parts, part)
                if len(dense):
                    _write_dense(logits, count, base, rows, dense, dense_start + first)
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
        keys = candidates[row]
        count: Any = np.int64(0)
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
    counter: Integers,
) -> None:
    """Take rows of `dense` and sort them into the outputs. `dense` may be `logprobs` itself.

    `scratch` is one buffer, viewed three ways. `applied` is the normaliser that the outputs get.
    """
    keys, words, floats = scratch
    for _ in range(len(ids)):
        row = claim(counter.ctypes.data)
        if row >= len(ids):
            break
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
