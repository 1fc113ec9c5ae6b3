"""Triton kernels for one tile of products. by_torch.py does the same in plain torch."""

import triton
import triton.language as tl

from ..kernels import cap_and_scale, rounded
from . import by_torch

NEGLIGIBLE = tl.constexpr(by_torch.NEGLIGIBLE)


@triton.jit
def _logits(
    products, bias, bias_step, softcap, scale, column, real,
    KIND: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
):  # fmt: skip
    x = tl.load(products + column, real, 0.0).to(tl.float32)
    if HAS_BIAS:
        x = rounded(x + tl.load(bias + column * bias_step, real, 0.0).to(tl.float32), KIND)
    return cap_and_scale(x, softcap, scale, KIND, HAS_SOFTCAP)


@triton.jit
def _exp_or_zero(x):
    is_small = x < NEGLIGIBLE
    return tl.where(is_small, 0.0, tl.exp(x)), tl.where(is_small, NEGLIGIBLE, x)


@triton.jit
def _write(out, values, logits, real, softcap, scale, HAS_SOFTCAP: tl.constexpr):
    if HAS_SOFTCAP:
        squashed = logits / (softcap * scale)
        values *= (1 - squashed) * (1 + squashed)
    if out.dtype.element_ty == tl.bfloat16:  # the interpreter's own conversion cuts bits off
        values = rounded(values, 2)
    tl.store(out, values.to(out.dtype.element_ty), real)


@triton.jit(do_not_specialize=["first"])
def fold(
    products, products_step, out, out_step, first, count, bias, bias_step, softcap, scale,
    tokens, anchors, inverses, maxima, totals, weighted_totals, chosen, falls,
    KIND: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr, WEIGHS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    products, out = products + row * products_step, out + row * out_step
    bias += first.to(tl.int64) * bias_step
    for start in range(0, CHOSEN, 32):
        k = start + tl.arange(0, 32)
        place = tl.load(tokens + row * CHOSEN + k, k < CHOSEN, -1) - first
        is_here = (place >= 0) & (place < count)
        found = _logits(
            products, bias, bias_step, softcap, scale, place, is_here, KIND, HAS_BIAS, HAS_SOFTCAP
        )
        tl.store(chosen + row * CHOSEN + k, found, is_here)
    anchor, inverse = tl.load(anchors + row) - first, tl.load(inverses + row)
    before, total = tl.load(maxima + row), tl.load(totals + row)
    weighted = tl.load(weighted_totals + row)
    highest = tl.zeros((BLOCK,), tl.float32) + before
    at = 0
    while at < count:
        column = at + tl.arange(0, BLOCK)
        real = column < count
        x = _logits(
            products, bias, bias_step, softcap, scale, column, real, KIND, HAS_BIAS, HAS_SOFTCAP
        )
        highest = tl.where(real & (column != anchor) & (x > highest), x, highest)
        at += BLOCK
    maximum = tl.max(highest, 0)
    tl.debug_barrier()  # `out` may be the products, which other threads have been reading
    terms, weighted_terms = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    at = 0
    while at < count:
        column = at + tl.arange(0, BLOCK)
        real = column < count
        x = _logits(
            products, bias, bias_step, softcap, scale, column, real, KIND, HAS_BIAS, HAS_SOFTCAP
        )
        term, shifted = _exp_or_zero(
            tl.where(real & (column != anchor), (x - maximum) * inverse, float("-inf"))
        )
        terms += term
        weighted_terms += term * shifted
        if WEIGHS:
            _write(out + column, term, x, real, softcap, scale, HAS_SOFTCAP)
        at += BLOCK
    fall, shift = _exp_or_zero((before - maximum) * inverse)
    tl.store(weighted_totals + row, fall * (weighted + shift * total) + tl.sum(weighted_terms, 0))
    tl.store(totals + row, fall * total + tl.sum(terms, 0))
    tl.store(maxima + row, maximum)
    tl.store(falls + row, fall)


@triton.jit(do_not_specialize=["first"])
def differentiate(
    products, products_step, out, out_step, first, count, bias, bias_step, softcap, scale,
    tokens, anchors, inverses, maxima, log_totals, constants, linears, of_anchors, added,
    KIND: tl.constexpr, HAS_BIAS: tl.constexpr, HAS_SOFTCAP: tl.constexpr,
    CHOSEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    products, out = products + row * products_step, out + row * out_step
    bias += first.to(tl.int64) * bias_step
    anchor, inverse = tl.load(anchors + row) - first, tl.load(inverses + row)
    maximum, log_total = tl.load(maxima + row), tl.load(log_totals + row)
    constant, linear = tl.load(constants + row), tl.load(linears + row)
    of_anchor = tl.load(of_anchors + row)
    at = 0
    while at < count:
        column = at + tl.arange(0, BLOCK)
        real = column < count
        x = _logits(
            products, bias, bias_step, softcap, scale, column, real, KIND, HAS_BIAS, HAS_SOFTCAP
        )
        probability, logprob = _exp_or_zero((x - maximum) * inverse - log_total)
        gradient = tl.where(
            column == anchor, of_anchor, probability * (constant + linear * logprob)
        )
        if CHOSEN > 1:
            for k in range(CHOSEN):
                place = tl.load(tokens + row * CHOSEN + k) - first
                more = tl.load(added + row * CHOSEN + k)
                if (place >= at) & (place < at + BLOCK):
                    gradient += tl.where(column == place, more, 0.0)
        _write(out + column, gradient, x, real, softcap, scale, HAS_SOFTCAP)
        at += BLOCK
