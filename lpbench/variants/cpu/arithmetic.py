"""The numerical building blocks of the CPU kernels: dtype conversion, exp, tanh and log-sum-exp.

The kernels compute in float32, on the SIMD vectors of `vectors.py`. They convert from and to a
tensor's own dtype as they read and write it.
"""

import math

import numpy as np

from ..scoring import LOWEST_FLOAT32
from . import layout, vectors
from .compiling import kernel, kernel_helper
from .layout import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    GROUP_PANEL_STRIDE,
    LANES,
    Float32Array,
    Float64Array,
    RawMatrix,
)
from .vectors import (
    FLOAT16_MISSING_BITS,
    Vector,
    absolute,
    broadcast,
    copysign,
    floor_power_of_two,
    get_lane,
    load,
    low_bits_as_exponent,
    maximum,
    multiply_add,
    round_to_bfloat16,
    where_less,
)

# Compiled code can call only compiled functions, so it needs its own versions of these two.
ceil_div = kernel_helper(layout.ceil_div)
round_up = kernel_helper(layout.round_up)


# Reading, rounding and writing in a tensor's dtype

_MIN_NORMAL_FLOAT16 = 2.0**-14
# This is the largest float32 that does not round to infinity in float16.
_MAX_ROUNDED_TO_FINITE_FLOAT16 = 65520.0 - 2.0**-8


@kernel_helper
def element_bytes(dtype_code: int) -> int:
    """Return the size of one element of the dtype."""
    return 4 if dtype_code == FLOAT32 else 2


@kernel_helper
def read_vector(address: int, dtype_code: int) -> Vector:
    """Read `LANES` consecutive values of the dtype."""
    if dtype_code == FLOAT32:
        return vectors.read_float32(address)
    if dtype_code == FLOAT16:
        return vectors.read_float16(address)
    return vectors.read_bfloat16(address)


@kernel_helper
def read_broadcast(address: int, dtype_code: int) -> Vector:
    """Read one value of the dtype into every lane."""
    if dtype_code == FLOAT32:
        return vectors.read_one_float32(address)
    if dtype_code == FLOAT16:
        return vectors.read_one_float16(address)
    return vectors.read_one_bfloat16(address)


@kernel_helper
def address_of(matrix: RawMatrix, row: int, column: int) -> int:
    """Return the address of `matrix[row, column]`."""
    return matrix.address + row * matrix.row_stride_bytes + column * matrix.column_stride_bytes


@kernel_helper
def hidden_sums_offset(group: int, panel: int, panels: int) -> int:
    """Return where a group's panel starts in `HiddenGradientSums.values`."""
    return (group * panels + panel) * GROUP_PANEL_STRIDE


@kernel_helper
def read_element(matrix: RawMatrix, row: int, column: int) -> float:
    """Return `matrix[row, column]` as a float32."""
    return get_lane(read_broadcast(address_of(matrix, row, column), matrix.dtype_code), 0)


@kernel_helper
def copy_to_float32(
    matrix: RawMatrix, row: int, first_column: int, count: int, out: Float32Array
) -> None:
    """Copy `matrix[row, first_column : first_column + count]` to the start of `out`."""
    stride_bytes = matrix.column_stride_bytes
    is_contiguous = stride_bytes == element_bytes(matrix.dtype_code)
    vectorised_count = count - count % LANES if is_contiguous else 0
    address = address_of(matrix, row, first_column)
    for i in range(0, vectorised_count, LANES):
        vectors.store(out, i, read_vector(address + i * stride_bytes, matrix.dtype_code))
    for i in range(vectorised_count, count):
        out[i] = read_element(matrix, row, first_column + i)


@kernel_helper
def round_to_dtype(x: Vector, dtype_code: int) -> Vector:
    """Round each lane to the nearest value that the dtype can hold, with ties to even."""
    if dtype_code == FLOAT32:
        return x
    if dtype_code == BFLOAT16:
        return round_to_bfloat16(x)
    # Adding a number 2**13 times as large rounds away the 13 bits that float16 lacks, and
    # subtracting that number again leaves the rounded value. Float16's denormals have the same
    # spacing as its smallest normal numbers, so `power_of_two` is at least `_MIN_NORMAL_FLOAT16`.
    magnitude = absolute(x)
    min_normal = broadcast(_MIN_NORMAL_FLOAT16)
    power_of_two = where_less(magnitude, min_normal, min_normal, floor_power_of_two(x))
    large_number = power_of_two * broadcast(2.0**FLOAT16_MISSING_BITS)
    rounded = (magnitude + large_number) - large_number
    max_finite = broadcast(_MAX_ROUNDED_TO_FINITE_FLOAT16)
    return copysign(where_less(max_finite, magnitude, broadcast(math.inf), rounded), x)


@kernel_helper
def write_vector(address: int, dtype_code: int, x: Vector) -> None:
    """Round a vector to the dtype and write it as `LANES` consecutive values."""
    if dtype_code == FLOAT32:
        vectors.write_float32(address, x)
    elif dtype_code == FLOAT16:
        vectors.write_float16(address, round_to_dtype(x, dtype_code))
    else:
        vectors.write_bfloat16(address, round_to_dtype(x, dtype_code))


@kernel_helper
def write_element(address: int, dtype_code: int, value: float) -> None:
    """Round one value to the dtype and write it."""
    x = round_to_dtype(broadcast(value), dtype_code)
    if dtype_code == FLOAT32:
        vectors.write_one_float32(address, x)
    elif dtype_code == FLOAT16:
        vectors.write_one_float16(address, x)
    else:
        vectors.write_one_bfloat16(address, x)


# exp and tanh

# exp(-80) adds nothing to a sum that holds a 1, and it is still far from the slow denormals.
_MIN_EXP_ARGUMENT = -80.0
# This is Cody-Waite range reduction, which splits ln 2 in two. The high part has so few bits that
# its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# A float32 of this size has no bits for a fraction, so adding it rounds a number to a whole one.
# The sum's lowest bits then hold that whole number plus 127, which is the exponent bias of float32.
_ROUNDING_OFFSET = 1.5 * 2**23 + 127

# These are the coefficients of Taylor series, from the highest power down. For exp, the first
# omitted term is under 6e-9 for |x| <= ln(2) / 2. For tanh(x) / x, which is a series in x**2, the
# relative truncation error is under 4e-9 for |x| < 0.4.
_EXP_FIRST_COEFFICIENT = 1 / math.factorial(7)
_EXP_OTHER_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(6, -1, -1))
_TANH_FIRST_COEFFICIENT = 21844 / 6081075
_TANH_OTHER_COEFFICIENTS = (-1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0)
_MAX_TANH_SERIES_ARGUMENT = 0.4


@kernel_helper
def exp(x: Vector) -> Vector:
    """Return e**x for x <= 0, which may be minus infinity. NaN stays NaN."""
    clamped = maximum(x, broadcast(_MIN_EXP_ARGUMENT))
    # With x = exponent * ln 2 + remainder, the result is 2**exponent * e**remainder.
    offset = broadcast(_ROUNDING_OFFSET)
    exponent_with_offset = multiply_add(clamped, broadcast(1 / math.log(2)), offset)
    exponent = exponent_with_offset - offset
    remainder = multiply_add(exponent, broadcast(-_LN2_HIGH), clamped)
    remainder = multiply_add(exponent, broadcast(-_LN2_LOW), remainder)
    series = broadcast(_EXP_FIRST_COEFFICIENT)
    for coefficient in _EXP_OTHER_COEFFICIENTS:
        series = multiply_add(series, remainder, broadcast(coefficient))
    return series * low_bits_as_exponent(exponent_with_offset)


@kernel_helper
def tanh(x: Vector) -> Vector:
    """Return tanh(x): from a series near 0, where 1 - exp(-2|x|) loses bits, and else from exp."""
    magnitude = absolute(x)
    series = broadcast(_TANH_FIRST_COEFFICIENT)
    for coefficient in _TANH_OTHER_COEFFICIENTS:
        series = multiply_add(series, x * x, broadcast(coefficient))
    from_series = magnitude * series
    decay = exp(magnitude * broadcast(-2.0))
    from_exp = (broadcast(1.0) - decay) / (broadcast(1.0) + decay)
    series_limit = broadcast(_MAX_TANH_SERIES_ARGUMENT)
    return copysign(where_less(magnitude, series_limit, from_series, from_exp), x)


# Log-sum-exp
#
# A row's *normaliser* is the three numbers (maximum, inverse temperature, log_total) for which
# logprob = (logit - maximum) * inverse temperature - log_total. Prompt logprobs and training both
# compute it with the functions below, so that with `batch_invariant` they give the same bits.


@kernel_helper
def add_exponentials(
    logits: Float32Array,
    token_count: int,
    first_row: int,
    new_maxima: Vector,
    inverse_temperatures: Float32Array,
    maxima: Float32Array,
    totals: Float64Array,
) -> None:
    """Add `logits` [token, lane] to the running maxima and sums of exponentials of `LANES` rows.

    Lane 0 belongs to `first_row`. `new_maxima` holds the rows' maxima with these logits included.
    """
    inverse_temperature = load(inverse_temperatures, first_row)
    new_terms = broadcast(0.0)
    for offset in range(0, token_count * LANES, LANES):
        new_terms = new_terms + exp((load(logits, offset) - new_maxima) * inverse_temperature)
    for lane in range(LANES):
        row = first_row + lane
        new_maximum = get_lane(new_maxima, lane)
        if new_maximum > maxima[row]:
            shift = (np.float64(maxima[row]) - new_maximum) * inverse_temperatures[row]
            totals[row] *= math.exp(shift)
            maxima[row] = new_maximum
        totals[row] += get_lane(new_terms, lane)


@kernel
def compute_normalisers(
    maxima: Float32Array,
    totals: Float64Array,
    inverse_temperatures: Float32Array,
    out: Float64Array,
) -> None:
    """Merge `maxima` and `totals` [part of the vocabulary, row] into normalisers, `out` [row, 3].

    The log_total is NaN for a row that holds NaN or +inf, and for a row of only -inf. This is a
    kernel because numpy would sum a single row in another order than it sums many rows.
    """
    for row in range(len(out)):
        row_maximum = np.float64(LOWEST_FLOAT32)
        for part in range(len(maxima)):
            row_maximum = max(row_maximum, np.float64(maxima[part, row]))
        total = 0.0
        for part in range(len(maxima)):
            shift = (maxima[part, row] - row_maximum) * inverse_temperatures[row]
            total += totals[part, row] * math.exp(shift)
        out[row, 0] = row_maximum
        out[row, 1] = inverse_temperatures[row]
        out[row, 2] = math.log(total) if row_maximum > LOWEST_FLOAT32 else math.nan


@kernel_helper
def read_normaliser(normalisers: Float64Array, row: int) -> tuple[float, float, float]:
    """Return a row's maximum, inverse temperature and log_total."""
    return normalisers[row, 0], normalisers[row, 1], normalisers[row, 2]


def logits_to_logprobs(logits: Float32Array, normalisers: Float64Array) -> Float64Array:
    """Return the logprobs of `logits` [row, K], given `normalisers` [row, 3]."""
    maxima, inverse_temperatures, log_totals = normalisers.T[:, :, None]  # each [row, 1]
    with np.errstate(all="ignore"):
        return (logits - maxima) * inverse_temperatures - log_totals
