"""The Triton kernel that stores no logits: the scored ones, then a pass over the vocabulary.

Triton reads annotations as part of a kernel's signature, so only compile-time arguments have one.
"""

import triton
import triton.language as tl

from . import tiling

NO_KEY = tl.constexpr(-(2**63) + 1)  # below the key of any logit
NO_SHORT_KEY = tl.constexpr(-(2**31) + 1)
PLACES = tl.constexpr(tiling.SPLIT_TOKENS)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # as a starting maximum, -inf less it is not NaN


@triton.jit
def do_nothing():
    """Launching it shows that Triton can build."""


@triton.jit
def rounded(x, KIND: tl.constexpr):
    if KIND == 1:
        x = x.to(tl.float16).to(tl.float32)
    if KIND == 2:  # on the bits, which the interpreter and every card do alike
        bits = x.to(tl.int32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def _tanh(x):
    # The card's own tanh is an approximation, and the interpreter has no libdevice.
    square = x * x
    series = 21844 / 6081075 * square - 1382 / 155925
    series = ((series * square + 62 / 2835) * square - 17 / 315) * square + 2 / 15
    series = (series * square - 1 / 3) * square + 1
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    return tl.where(tl.abs(x) < 0.4, x * series, tl.where(x < 0, -far, far))


@triton.jit
def cap_and_scale(x, softcap, scale, KIND: tl.constexpr, HAS_SOFTCAP: tl.constexpr):
    if HAS_SOFTCAP:
        x = rounded(rounded(_tanh(rounded(x / softcap, KIND)), KIND) * softcap, KIND)
    return rounded(x * scale, KIND)


@triton.jit
def _logits(
    hidden_rows, weight_rows, bias_values, hidden_step, weight_step, softcap, scale,
    WIDTH: tl.constexpr, KIND: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
    WIDEN: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """[rows, tokens], from pointers to their starts, rounded as `Head.logits` does."""
    x = tl.zeros((hidden_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for start in range(0, WIDTH, BLOCK_DEPTH):
        column = (start + tl.arange(0, BLOCK_DEPTH)).to(tl.int64)
        inside = column < WIDTH
        h = tl.load(hidden_rows[:, None] + column[None, :] * hidden_step, inside[None, :], 0.0)
        w = tl.load(weight_rows[None, :] + column[:, None] * weight_step, inside[:, None], 0.0)
        if WIDEN:
            h, w = h.to(tl.float32), w.to(tl.float32)
        x = tl.dot(h, w, x, input_precision="ieee")
    x = rounded(x, KIND)
    if HAS_BIAS:
        x = rounded(x + tl.load(bias_values).to(tl.float32)[None, :], KIND)
    return cap_and_scale(x, softcap, scale, KIND, HAS_SOFTCAP)


@triton.jit
def _keys(x, origin, token, KIND: tl.constexpr):
    """As keys.py packs them, or in half the registers for half-precision logits.

    Those leave a float32's lowest bits free, for the token's place after the split's `origin`.
    """
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    ordered = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), NO_SHORT_KEY + 2 * PLACES)
    if KIND == 0:
        keys = (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - token)
    else:
        keys = (ordered | (PLACES - 1)) - (token - origin)
    return keys


@triton.jit
def _widened(keys, origin):
    ordered = tl.where(keys < 0, keys | (PLACES - 1), keys & -PLACES)
    return (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - origin - (~keys & (PLACES - 1)))


@triton.jit
def _keep_best(best, keys, NONE: tl.constexpr):
    """Swap each row's worst kept key for the tile's best, until no row gains."""
    top, worst = tl.max(keys, 1), tl.min(best, 1)
    while tl.max((top > worst).to(tl.int32), 0) > 0:
        best = tl.where(best == worst[:, None], tl.maximum(top, worst)[:, None], best)
        keys = tl.where(keys == top[:, None], NONE, keys)
        top, worst = tl.max(keys, 1), tl.min(best, 1)
    return best


@triton.jit(do_not_specialize=["ids", "scored", "inverses", "scores", "rows"])
def scan_vocabulary(
    hidden, weight, bias, ids, scored, inverses, maxima, totals, counts, candidates,
    scores, rows, vocab,
    hidden_row_step, hidden_step, weight_row_step, weight_step, bias_step, softcap, scale,
    WIDTH: tl.constexpr, KIND: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
    WIDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Maximum, sum of exponentials, rank and candidates, for a block of rows over one split.

    If it `scores`, it only finds the scored logits. They are the diagonal of a tile like the
    others, so that they round alike.
    """
    start, column = tl.program_id(0) * BLOCK_ROWS, tl.arange(0, BLOCK_TOKENS)
    row = start + tl.arange(0, BLOCK_ROWS)
    safe_row = tl.minimum(row, rows - 1)
    hidden_rows = hidden + safe_row.to(tl.int64) * hidden_row_step
    if scores:
        own = tl.load(ids + tl.minimum(start + column, rows - 1))
        own = tl.minimum(tl.maximum(own, 0), vocab - 1)
        tile = _logits(
            hidden_rows, weight + own * weight_row_step, bias + own * bias_step,
            hidden_step, weight_step, softcap, scale,
            WIDTH, KIND, HAS_BIAS, HAS_SOFTCAP, WIDEN, BLOCK_DEPTH,
        )  # fmt: skip
        diagonal = tl.sum(tl.where((row - start)[:, None] == column[None, :], tile, 0.0), 1)
        asked = tl.load(ids + safe_row)
        is_known = (asked >= 0) & (asked < vocab)
        tl.store(scored + row, tl.where(is_known, diagonal, float("nan")), row < rows)
        return
    scored_token, scored_logit = tl.load(ids + safe_row).to(tl.int32), tl.load(scored + safe_row)
    inverse = tl.load(inverses + safe_row)
    maximum = tl.full((BLOCK_ROWS,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    count = tl.zeros((BLOCK_ROWS,), tl.int32)
    NONE: tl.constexpr = NO_SHORT_KEY if KIND else NO_KEY
    if SLOTS > 0:
        slot = tl.arange(0, SLOTS)  # empty slots differ, so that one is replaced at a time
        best = tl.full((BLOCK_ROWS, SLOTS), NONE, tl.int32 if KIND else tl.int64) + slot[None, :]
    split, splits, tiles = tl.program_id(1), tl.num_programs(1), tl.cdiv(vocab, BLOCK_TOKENS)
    low, high = tiles * split // splits, tiles * (split + 1) // splits
    # What would be hoisted out of this loop would fill the registers.
    for number in tl.range(low, high, num_stages=1, disable_licm=True):
        first = number * BLOCK_TOKENS
        token = tl.minimum(first + column, vocab - 1).to(tl.int64)
        x = _logits(
            hidden_rows, weight + token * weight_row_step, bias + token * bias_step,
            hidden_step, weight_step, softcap, scale,
            WIDTH, KIND, HAS_BIAS, HAS_SOFTCAP, WIDEN, BLOCK_DEPTH,
        )  # fmt: skip
        real = column[None, :] < vocab - first
        is_scored = column[None, :] == (scored_token - first)[:, None]
        x = tl.where(real, tl.where(is_scored, scored_logit[:, None], x), float("-inf"))
        highest = tl.maximum(maximum, tl.max(x, 1))
        total *= tl.exp((maximum - highest) * inverse)
        total += tl.sum(tl.exp((x - highest[:, None]) * inverse[:, None]), 1)
        maximum = highest
        count += tl.sum(((x >= scored_logit[:, None]) & real).to(tl.int32), 1)
        if SLOTS > 0:
            keys = _keys(x, low * BLOCK_TOKENS, first + column[None, :], KIND)
            best = _keep_best(best, tl.where(real, keys, NONE), NONE)
    at = row * splits + split
    tl.store(maxima + at, maximum, row < rows)
    tl.store(totals + at, total, row < rows)
    tl.store(counts + at, count, row < rows)
    if SLOTS > 0:
        if KIND:
            best = _widened(best, low * BLOCK_TOKENS)
        tl.store(candidates + at[:, None] * SLOTS + slot[None, :], best, (row < rows)[:, None])
