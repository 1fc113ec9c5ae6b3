"""Triton kernels: the scored logits, then one pass over tiles of the vocabulary.

Triton reads annotations as part of a kernel's signature, so only compile-time arguments have one.
"""

import triton
import triton.language as tl

NO_KEY = tl.constexpr(-(2**63) + 1)  # below the key of any logit
LOWEST = tl.constexpr(-3.4028234663852886e38)  # as a starting maximum, -inf less it is not NaN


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
def score_tokens(
    hidden, weight, bias, ids, scored, rows, vocab,
    hidden_row_step, hidden_step, weight_row_step, weight_step, bias_step, softcap, scale,
    WIDTH: tl.constexpr, KIND: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
    WIDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """Each row's scored logit: the diagonal of a product, so that it rounds as the scan's do."""
    offset = tl.arange(0, BLOCK_ROWS)
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + offset
    safe_row = tl.minimum(row, rows - 1)
    token = tl.load(ids + safe_row)
    safe_token = tl.minimum(tl.maximum(token, 0), vocab - 1)
    x = _logits(
        hidden + safe_row * hidden_row_step, weight + safe_token * weight_row_step,
        bias + safe_token * bias_step, hidden_step, weight_step, softcap, scale,
        WIDTH, KIND, HAS_BIAS, HAS_SOFTCAP, WIDEN, BLOCK_DEPTH,
    )  # fmt: skip
    diagonal = tl.sum(tl.where(offset[:, None] == offset[None, :], x, 0.0), 1)
    tl.store(scored + row, tl.where(token == safe_token, diagonal, float("nan")), row < rows)


@triton.jit
def _keep_best(best, x, token, real):
    """Swap each row's worst kept key for the tile's best, until no row gains. See keys.py."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    ordered = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64)
    keys = tl.where(real, (ordered << 32) | (0x7FFFFFFF - token)[None, :], NO_KEY)
    top, worst = tl.max(keys, 1), tl.min(best, 1)
    while tl.max((top > worst).to(tl.int32), 0) > 0:
        best = tl.where((best == worst[:, None]) & (top > worst)[:, None], top[:, None], best)
        keys = tl.where(keys == top[:, None], NO_KEY, keys)
        top, worst = tl.max(keys, 1), tl.min(best, 1)
    return best


@triton.jit
def scan_vocabulary(
    hidden, weight, bias, ids, scored, rows, vocab,
    hidden_row_step, hidden_step, weight_row_step, weight_step, bias_step, softcap, scale,
    inverses, maxima, totals, counts, candidates, split_tiles,
    WIDTH: tl.constexpr, KIND: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
    WIDEN: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, SLOTS: tl.constexpr, TEMPERED: tl.constexpr,
):  # fmt: skip
    """Maximum, sum of exponentials, rank and candidates, for a block of rows over one split."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    safe_row = tl.minimum(row, rows - 1)
    scored_token, scored_logit = tl.load(ids + safe_row), tl.load(scored + safe_row)
    inverse = tl.full((BLOCK_ROWS,), 1, tl.float32)
    if TEMPERED:
        inverse = tl.load(inverses + safe_row)
    maximum = tl.full((BLOCK_ROWS,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    count = tl.zeros((BLOCK_ROWS,), tl.int32)
    if SLOTS > 0:
        slot = tl.arange(0, SLOTS)  # empty slots differ, so that one is replaced at a time
        best = tl.full((BLOCK_ROWS, SLOTS), NO_KEY, tl.int64) + slot[None, :]
    first = tl.program_id(1).to(tl.int64) * split_tiles * BLOCK_TOKENS
    stop = tl.minimum(first + split_tiles * BLOCK_TOKENS, vocab)
    while first < stop:
        token = first + tl.arange(0, BLOCK_TOKENS)
        safe_token, real = tl.minimum(token, vocab - 1), (token < vocab)[None, :]
        x = _logits(
            hidden + safe_row * hidden_row_step, weight + safe_token * weight_row_step,
            bias + safe_token * bias_step, hidden_step, weight_step, softcap, scale,
            WIDTH, KIND, HAS_BIAS, HAS_SOFTCAP, WIDEN, BLOCK_DEPTH,
        )  # fmt: skip
        x = tl.where(token[None, :] == scored_token[:, None], scored_logit[:, None], x)
        x = tl.where(real, x, float("-inf"))
        highest = tl.maximum(maximum, tl.max(x, 1))
        total *= tl.exp((maximum - highest) * inverse)
        total += tl.sum(tl.exp((x - highest[:, None]) * inverse[:, None]), 1)
        maximum = highest
        count += tl.sum(((x >= scored_logit[:, None]) & real).to(tl.int32), 1)
        if SLOTS > 0:
            best = _keep_best(best, x, token, real)
        first += BLOCK_TOKENS
    at = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(maxima + at, maximum, row < rows)
    tl.store(totals + at, total, row < rows)
    tl.store(counts + at, count, row < rows)
    if SLOTS > 0:
        tl.store(candidates + at[:, None] * SLOTS + slot[None, :], best, (row < rows)[:, None])
