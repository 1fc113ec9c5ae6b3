"""Triton kernels for one row of stored logits. by_torch.py does the same in plain torch."""

import triton
import triton.language as tl

from ..kernels import LOWEST


@triton.jit(do_not_specialize=["scored", "inverses", "sums", "ranks"])
def add_up(logits, row_step, step, length, scored, inverses, sums, ranks, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_step
    own, inverse = tl.load(scored + row).to(tl.float32), tl.load(inverses + row)
    maximum = tl.full((), LOWEST, tl.float32)
    terms, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    at = 0
    while at < length:
        column = at + tl.arange(0, BLOCK)
        real = column < length
        x = tl.where(real, tl.load(logits + column * step, real).to(tl.float32), float("-inf"))
        highest = tl.maximum(maximum, tl.max(x, 0))
        terms = terms * tl.exp((maximum - highest) * inverse) + tl.exp((x - highest) * inverse)
        counts += ((x >= own) & real).to(tl.int32)
        maximum = highest
        at += BLOCK
    tl.store(sums + 2 * row, maximum)
    tl.store(sums + 2 * row + 1, tl.sum(terms, 0))
    tl.store(ranks + row, tl.sum(counts, 0).to(tl.int64))


@triton.jit
def _ordered(values):
    """Integers in the values' order, of as many bits. -0 is 0."""
    if values.dtype == tl.float32:
        bits = values.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
    else:
        bits = values.to(tl.int16, bitcast=True).to(tl.int32)
        size = bits & 0x7FFF
    return tl.where(bits < 0, -size, size)


@triton.jit
def _kth(values, step, length, k, BLOCK: tl.constexpr):
    """The kth highest as `_ordered` gives it, and how many of its equals are among the k.

    Each pass counts one byte of the values that share the bytes found so far.
    """
    BITS: tl.constexpr = values.dtype.element_ty.primitive_bitwidth
    lowest, wanted = tl.full((), -128, tl.int32), k
    for shift in tl.static_range(BITS - 8, -8, -8):
        counts = tl.zeros((256,), tl.int32)
        at = 0
        while at < length:
            column = at + tl.arange(0, BLOCK)
            digit = (_ordered(tl.load(values + column * step, column < length)) >> shift) - lowest
            counts += tl.histogram(digit & 255, 256, (column < length) & (digit >> 8 == 0))
            at += BLOCK
        is_reached = tl.sum(counts, 0) - tl.cumsum(counts, 0) + counts >= wanted
        wanted -= tl.sum(tl.where(is_reached, 0, counts), 0)
        kth = lowest + tl.sum(is_reached.to(tl.int32), 0) - 1
        lowest = kth << 8
    return kth, wanted


@triton.jit(do_not_specialize=["k"])
def select(values, row_step, step, length, found, places, k, BLOCK: tl.constexpr):
    """The row's k highest values and their places, in the row's order. Ties go to the first."""
    row = tl.program_id(0).to(tl.int64)
    values += row * row_step
    kth, ties = _kth(values, step, length, k, BLOCK)
    at, taken = 0, 0
    while at < length:
        column = at + tl.arange(0, BLOCK)
        x = tl.load(values + column * step, column < length)
        is_above = (column < length) & (_ordered(x) > kth)
        is_equal = (column < length) & (_ordered(x) == kth)
        both = is_above.to(tl.int32) + (is_equal.to(tl.int32) << 16)  # counted in one scan
        before, in_all = tl.cumsum(both, 0) - both, tl.sum(both, 0)
        is_taken = is_above | (is_equal & (before >> 16 < ties))
        place = row * k + taken + (before & 0xFFFF) + tl.minimum(before >> 16, ties)
        tl.store(found + place, x, is_taken)
        tl.store(places + place, column, is_taken)
        equals = tl.minimum(in_all >> 16, ties)
        taken += (in_all & 0xFFFF) + equals
        ties -= equals
        at += BLOCK
