"""Vector functions: reading, rounding and writing in the head's dtype, exp and tanh."""

import math

from .compiling import helper
from .layout import BFLOAT16, FLOAT16, FLOAT32, Matrix
from .vectors import (
    Vector,
    binade,
    lane,
    low_bits_as_exponent,
    magnitude,
    multiply_add,
    read_bfloat16,
    read_float16,
    read_float32,
    read_one_bfloat16,
    read_one_float16,
    read_one_float32,
    round_bfloat16,
    splat,
    where_less,
    with_sign,
    write_bfloat16,
    write_float16,
    write_float32,
    write_one_bfloat16,
    write_one_float16,
    write_one_float32,
)

_LN2_HIGH = 355 / 512  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a biased whole number in the low bits
_EXP_SERIES = tuple(1 / math.factorial(n) for n in range(6, -1, -1))
_EXP_LEADING = 1 / math.factorial(7)  # the next term is under 6e-9 for |x| <= ln(2) / 2
_TANH_SERIES = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
_TANH_LEADING = 21844 / 6081075  # the next term is under 4e-9 of the result for |x| < 0.4


@helper
def item_bytes(kind: int) -> int:
    return 4 if kind == FLOAT32 else 2


@helper
def read(address: int, kind: int) -> Vector:
    if kind == FLOAT32:
        return read_float32(address)
    return read_float16(address) if kind == FLOAT16 else read_bfloat16(address)


@helper
def read_one(address: int, kind: int) -> Vector:
    if kind == FLOAT32:
        return read_one_float32(address)
    return read_one_float16(address) if kind == FLOAT16 else read_one_bfloat16(address)


@helper
def element(matrix: Matrix, row: int, column: int) -> float:
    address = matrix.address + row * matrix.row_step + column * matrix.column_step
    return lane(read_one(address, matrix.kind), 0)


@helper
def rounded(x: Vector, kind: int) -> Vector:
    """The nearest value of the head's dtype, ties to even."""
    if kind == FLOAT32:
        return x
    if kind == BFLOAT16:
        return round_bfloat16(x)
    size = magnitude(x)
    # Adding 2**13 times the binade pushes out the 13 bits that float16 lacks.
    smallest = splat(2.0**-14)
    shift = where_less(size, smallest, smallest, binade(x)) * splat(2.0**13)
    largest = splat(65520.0 - 2.0**-8)  # the last float32 that does not round to infinity
    return with_sign(where_less(largest, size, splat(math.inf), (size + shift) - shift), x)


@helper
def write(address: int, kind: int, x: Vector) -> None:
    if kind == FLOAT32:
        write_float32(address, x)
    elif kind == FLOAT16:
        write_float16(address, rounded(x, kind))
    else:
        write_bfloat16(address, rounded(x, kind))


@helper
def write_one(address: int, kind: int, value: float) -> None:
    x = rounded(splat(value), kind)
    if kind == FLOAT32:
        write_one_float32(address, x)
    elif kind == FLOAT16:
        write_one_float16(address, x)
    else:
        write_one_bfloat16(address, x)


@helper
def exp(x: Vector) -> Vector:
    """For x <= 0, minus infinity included. NaN stays NaN."""
    lowest = splat(-80.0)  # adds nothing to a sum that holds a 1, and keeps clear of denormals
    clamped = where_less(x, lowest, lowest, x)
    shifted = multiply_add(clamped, splat(1 / math.log(2)), splat(_ROUNDER))
    whole = shifted - splat(_ROUNDER)
    rest = multiply_add(whole, splat(-_LN2_LOW), multiply_add(whole, splat(-_LN2_HIGH), clamped))
    series = splat(_EXP_LEADING)
    for coefficient in _EXP_SERIES:
        series = multiply_add(series, rest, splat(coefficient))
    return series * low_bits_as_exponent(shifted)


@helper
def tanh(x: Vector) -> Vector:
    size, one = magnitude(x), splat(1.0)
    series = splat(_TANH_LEADING)
    for coefficient in _TANH_SERIES:
        series = multiply_add(series, x * x, splat(coefficient))
    decay = exp(size * splat(-2.0))
    return with_sign(where_less(size, splat(0.4), size * series, (one - decay) / (one + decay)), x)
