"""A SIMD vector of `LANES` float32 values for numba, and the primitive operations on it.

With explicit vectors, no kernel depends on the compiler's auto-vectorisation. Each primitive emits
portable LLVM IR, and LLVM splits the vector to fit the CPU's registers.

A function marked `@primitive` runs at compile time, and its first parameter is LLVM's IR builder.
A kernel calls it without that parameter, as in `load(array, index)`. Another primitive calls it
with the builder, as in `load(builder, data, index)`.
"""

import operator
import platform
import sys
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from .layout import LANES

# These aliases are only for annotations, because numba and llvmlite have no type stubs.
Vector = Any  # A vector exists only inside compiled code.
IrBuilder = Any
IrType = Any
IrValue = Any


def _cpu_features() -> set[str]:
    """Return the features of the CPU that numba compiles for, in LLVM's form, such as "+f16c"."""
    features = config.CPU_FEATURES
    if features is None:
        features = codegen.get_host_cpu_features()
    return set(features.split(","))


_CPU_FEATURES = _cpu_features()
HAS_AVX512 = "+avx512f" in _CPU_FEATURES
# Only AMD's CPUs, which are the ones with SSE4a, multiply pairs of bfloat16 faster than float32.
HAS_FAST_BFLOAT16_PAIRS = "+avx512bf16" in _CPU_FEATURES and "+sse4a" in _CPU_FEATURES
_HAS_FLOAT16_CONVERSION = "+f16c" in _CPU_FEATURES or platform.machine() in ("aarch64", "arm64")

# These are LLVM's types. Calling one makes a constant, as in `I64(1)`.
F32 = ir.FloatType()
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32_VECTOR = ir.VectorType(F32, LANES)
F16_VECTOR = ir.VectorType(ir.HalfType(), LANES)
I32_VECTOR = ir.VectorType(I32, LANES)
I16_VECTOR = ir.VectorType(I16, LANES)

_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_MASK = 0x7F800000
_FLOAT16_SIGN_MASK = 0x8000
_FLOAT16_MAGNITUDE_MASK = 0x7FFF
_FLOAT16_EXPONENT_MASK = 0x7C00
FLOAT16_MISSING_BITS = 13  # The mantissa of a float16 is this much shorter than a float32's.
_EXPONENT_BIAS_DIFFERENCE = 127 - 15  # These are the exponent biases of float32 and float16.


class _NumbaVectorType(types.Type):
    """This is the type that numba's type inference gives to a vector."""

    def __init__(self) -> None:
        super().__init__(name="lanes")


@register_model(_NumbaVectorType)
class _NumbaVectorModel(models.PrimitiveModel):
    """This model tells numba to represent a vector as one LLVM vector value."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, F32_VECTOR)


# These are numba's types, for signatures. A signature reads `RESULT(ARGUMENT, ...)`.
VECTOR = _NumbaVectorType()
ARRAY = types.float32[::1]
INTEGER = types.int64
FLOAT = types.float32
BOOLEAN = types.boolean
VOID = types.void


def primitive(signature: Any, implements: Any = None) -> Callable[[Callable[..., IrValue]], Any]:
    """Return a decorator that makes a function that emits LLVM IR callable from compiled code.

    The function receives an array argument as a pointer to the array's data. With `implements`,
    compiled code reaches it through that existing function, such as `operator.add`.
    """

    def register(emit: Callable[..., IrValue]) -> Any:
        function = emit if implements is None else implements

        def lower(context: Any, builder: IrBuilder, _: Any, arguments: list[IrValue]) -> IrValue:
            operands = []
            for numba_type, argument in zip(signature.args, arguments, strict=True):
                if numba_type == ARRAY:
                    operands.append(context.make_array(ARRAY)(context, builder, argument).data)
                else:
                    operands.append(argument)
            result = emit(builder, *operands)
            return context.get_dummy_value() if result is None else result

        # numba needs a template to infer the type of a call, and `lower` to generate its code.
        template = type("Typing", (ConcreteTemplate,), {"key": function, "cases": [signature]})
        infer_global(function, types.Function(template))
        lower_builtin(function, *signature.args)(lower)
        return function

    return register


def emit_out_of_line(
    builder: IrBuilder, emit: Callable[..., None], operands: list[IrValue]
) -> None:
    """Emit `emit(builder, *operands)` as a function that LLVM will not inline, and a call to it."""
    function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    name = builder.module.get_unique_name("out_of_line")
    function = ir.Function(builder.module, function_type, name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner_builder = ir.IRBuilder(function.append_basic_block())
    emit(inner_builder, *function.args)
    inner_builder.ret_void()
    builder.call(function, operands)


def _call_function(
    builder: IrBuilder, name: str, result_type: IrType, *operands: IrValue
) -> IrValue:
    """Emit a call to the function of that name, which is built into LLVM or the system."""
    function_type = ir.FunctionType(result_type, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, operands)


def _int_constant(value: int) -> IrValue:
    """Return a constant vector with this int32 in every lane."""
    return ir.Constant(I32_VECTOR, [value] * LANES)


def _float_constant(value: float) -> IrValue:
    """Return a constant vector with this float32 in every lane."""
    return ir.Constant(F32_VECTOR, [value] * LANES)


# Moving values into and out of vectors


@primitive(VECTOR(FLOAT))
def broadcast(builder: IrBuilder, value: IrValue) -> IrValue:
    """Return a vector with `value` in every lane."""
    zeros = ir.Constant(ir.VectorType(value.type, LANES), None)
    in_first_lane = builder.insert_element(zeros, value, I32(0))
    return builder.shuffle_vector(in_first_lane, zeros, _int_constant(0))


@primitive(FLOAT(VECTOR, INTEGER))
def get_lane(builder: IrBuilder, x: IrValue, lane: IrValue) -> IrValue:
    """Return `x[lane]`."""
    return builder.extract_element(x, lane)


@primitive(VECTOR(ARRAY, INTEGER))
def load(builder: IrBuilder, data: IrValue, index: IrValue) -> IrValue:
    """Return `data[index : index + LANES]` as a vector. The bounds are not checked."""
    pointer = builder.bitcast(builder.gep(data, [index]), F32_VECTOR.as_pointer())
    return builder.load(pointer, align=4)


@primitive(VOID(ARRAY, INTEGER, VECTOR))
def store(builder: IrBuilder, data: IrValue, index: IrValue, x: IrValue) -> None:
    """Write `x` to `data[index : index + LANES]`. The bounds are not checked."""
    pointer = builder.bitcast(builder.gep(data, [index]), F32_VECTOR.as_pointer())
    builder.store(x, pointer, align=4)


# Arithmetic and comparisons

primitive(VECTOR(VECTOR, VECTOR), implements=operator.add)(ir.IRBuilder.fadd)
primitive(VECTOR(VECTOR, VECTOR), implements=operator.sub)(ir.IRBuilder.fsub)
primitive(VECTOR(VECTOR, VECTOR), implements=operator.mul)(ir.IRBuilder.fmul)
primitive(VECTOR(VECTOR, VECTOR), implements=operator.truediv)(ir.IRBuilder.fdiv)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR))
def multiply_add(builder: IrBuilder, x: IrValue, y: IrValue, z: IrValue) -> IrValue:
    """Return `x * y + z`, in one instruction if the CPU has it."""
    return _call_function(builder, f"llvm.fmuladd.v{LANES}f32", F32_VECTOR, x, y, z)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR))
def multiply_add_pairs(builder: IrBuilder, x: IrValue, y: IrValue, z: IrValue) -> IrValue:
    """Return `x[0] * y[0] + x[1] * y[1] + z`, where each lane of `x` and `y` holds two bfloat16.

    The sum is in float32, and the CPU's instruction treats denormals as 0. Without
    `HAS_FAST_BFLOAT16_PAIRS` this takes two steps, which gains nothing but lets the tests run the
    kernels for pairs anywhere.
    """
    x_pairs = builder.bitcast(x, I32_VECTOR)
    y_pairs = builder.bitcast(y, I32_VECTOR)
    if HAS_FAST_BFLOAT16_PAIRS:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return _call_function(builder, name, F32_VECTOR, z, x_pairs, y_pairs)

    def first_of(pairs: IrValue) -> IrValue:
        return builder.bitcast(builder.shl(pairs, _int_constant(16)), F32_VECTOR)

    def second_of(pairs: IrValue) -> IrValue:
        return builder.bitcast(builder.and_(pairs, _int_constant(~0xFFFF)), F32_VECTOR)

    z = multiply_add(builder, second_of(x_pairs), second_of(y_pairs), z)
    return multiply_add(builder, first_of(x_pairs), first_of(y_pairs), z)


@primitive(FLOAT(VECTOR))
def sum_lanes(builder: IrBuilder, x: IrValue) -> IrValue:
    """Return the sum of all lanes, which are added in pairs in a fixed order."""
    distance = LANES // 2
    while distance > 0:
        partner_lanes = ir.Constant(I32_VECTOR, [lane ^ distance for lane in range(LANES)])
        x = builder.fadd(x, builder.shuffle_vector(x, x, partner_lanes))
        distance //= 2
    return builder.extract_element(x, I32(0))


@primitive(VECTOR(VECTOR))
def absolute(builder: IrBuilder, x: IrValue) -> IrValue:
    """Return the absolute value of each lane."""
    return _call_function(builder, f"llvm.fabs.v{LANES}f32", F32_VECTOR, x)


@primitive(VECTOR(VECTOR, VECTOR))
def copysign(builder: IrBuilder, magnitude: IrValue, sign: IrValue) -> IrValue:
    """Return `magnitude` with the sign of `sign` in each lane."""
    return _call_function(builder, f"llvm.copysign.v{LANES}f32", F32_VECTOR, magnitude, sign)


@primitive(VECTOR(VECTOR, VECTOR, VECTOR, VECTOR))
def where_less(
    builder: IrBuilder, x: IrValue, y: IrValue, if_less: IrValue, otherwise: IrValue
) -> IrValue:
    """Return the equivalent of `torch.where(x < y, if_less, otherwise)`."""
    return builder.select(builder.fcmp_ordered("<", x, y), if_less, otherwise)


@primitive(VECTOR(VECTOR, VECTOR))
def maximum(builder: IrBuilder, x: IrValue, y: IrValue) -> IrValue:
    """Return the larger of `x` and `y` in each lane, or `x` where either is NaN."""
    return where_less(builder, x, y, y, x)


@primitive(VECTOR(VECTOR, VECTOR))
def one_if_at_least(builder: IrBuilder, x: IrValue, y: IrValue) -> IrValue:
    """Return 1 in the lanes where `x >= y`, and 0 in the others."""
    return builder.select(builder.fcmp_ordered(">=", x, y), _float_constant(1), _float_constant(0))


@primitive(INTEGER(VECTOR, VECTOR))
def mask_of_greater(builder: IrBuilder, x: IrValue, y: IrValue) -> IrValue:
    """Return an integer whose bit i is set if `x[i] > y[i]`, or if either of them is NaN."""
    is_greater = builder.fcmp_unordered(">", x, y)
    return builder.zext(builder.bitcast(is_greater, ir.IntType(LANES)), I64)


# Operations on bits


@primitive(INTEGER(INTEGER))
def count_trailing_zeros(builder: IrBuilder, mask: IrValue) -> IrValue:
    """Return the position of the lowest bit that is set."""
    is_undefined_for_zero = ir.IntType(1)(0)
    return builder.cttz(mask, is_undefined_for_zero)


@primitive(INTEGER(FLOAT))
def float_to_bits(builder: IrBuilder, value: IrValue) -> IrValue:
    """Return the 32 bits of a float32 as a signed integer."""
    return builder.sext(builder.bitcast(value, I32), I64)


@primitive(FLOAT(INTEGER))
def float_from_bits(builder: IrBuilder, bits: IrValue) -> IrValue:
    """Return the float32 that has the low 32 bits of an integer."""
    return builder.bitcast(builder.trunc(bits, I32), F32)


@primitive(VECTOR(VECTOR))
def low_bits_as_exponent(builder: IrBuilder, x: IrValue) -> IrValue:
    """Return 2 ** (n - 127) in each lane, where n is the number in the lane's lowest bits."""
    bits = builder.shl(builder.bitcast(x, I32_VECTOR), _int_constant(_FLOAT32_MANTISSA_BITS))
    return builder.bitcast(bits, F32_VECTOR)


@primitive(VECTOR(VECTOR))
def floor_power_of_two(builder: IrBuilder, x: IrValue) -> IrValue:
    """Return the largest power of two that is at most `abs(x)` in each lane."""
    bits = builder.and_(builder.bitcast(x, I32_VECTOR), _int_constant(_FLOAT32_EXPONENT_MASK))
    return builder.bitcast(bits, F32_VECTOR)


# Conversion between float32 and half precision. A bfloat16 is the upper 16 bits of a float32.


@primitive(VECTOR(VECTOR))
def round_to_bfloat16(builder: IrBuilder, x: IrValue) -> IrValue:
    """Round each lane to the nearest value that bfloat16 can hold, with ties to even."""
    bits = builder.bitcast(x, I32_VECTOR)
    # Adding 0x7FFF, just under half a bfloat16 ulp, and then truncating would round ties toward
    # zero. A value whose last kept bit is odd gets 1 more, so that its tie rounds to the even
    # neighbour.
    is_odd = builder.and_(builder.lshr(bits, _int_constant(16)), _int_constant(1))
    increment = builder.add(is_odd, _int_constant(0x7FFF))
    rounded_bits = builder.and_(builder.add(bits, increment), _int_constant(~0xFFFF))
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.select(is_nan, x, builder.bitcast(rounded_bits, F32_VECTOR))


@primitive(VECTOR(VECTOR, VECTOR))
def pack_pairs(builder: IrBuilder, first: IrValue, second: IrValue) -> IrValue:
    """Put two values into each lane as a pair of bfloat16. They must need no rounding."""
    low_halves = builder.lshr(builder.bitcast(first, I32_VECTOR), _int_constant(16))
    high_halves = builder.and_(builder.bitcast(second, I32_VECTOR), _int_constant(~0xFFFF))
    return builder.bitcast(builder.or_(low_halves, high_halves), F32_VECTOR)


def _bfloat16_to_float32(builder: IrBuilder, half_bits: IrValue) -> IrValue:
    bits = builder.shl(builder.zext(half_bits, I32_VECTOR), _int_constant(16))
    return builder.bitcast(bits, F32_VECTOR)


def _float32_to_bfloat16(builder: IrBuilder, x: IrValue) -> IrValue:
    bits = builder.lshr(builder.bitcast(x, I32_VECTOR), _int_constant(16))
    return builder.trunc(bits, I16_VECTOR)


def _float16_to_float32(builder: IrBuilder, half_bits: IrValue) -> IrValue:
    if _HAS_FLOAT16_CONVERSION:
        return builder.fpext(builder.bitcast(half_bits, F16_VECTOR), F32_VECTOR)
    # Without the instruction, LLVM would call a runtime library that numba does not link. So move
    # the exponent and mantissa to their places in a float32, and correct the exponent's bias.
    bits = builder.and_(builder.zext(half_bits, I32_VECTOR), _int_constant(_FLOAT16_MAGNITUDE_MASK))
    bits = builder.shl(bits, _int_constant(FLOAT16_MISSING_BITS))
    bias_correction = _float_constant(2.0**_EXPONENT_BIAS_DIFFERENCE)
    finite = builder.fmul(builder.bitcast(bits, F32_VECTOR), bias_correction)
    # In both formats, an exponent of all ones marks infinity or NaN.
    infinity_bits = _int_constant(_FLOAT16_EXPONENT_MASK << FLOAT16_MISSING_BITS)
    is_not_finite = builder.icmp_signed(">=", bits, infinity_bits)
    not_finite_bits = builder.or_(bits, _int_constant(_FLOAT32_EXPONENT_MASK))
    magnitude = builder.select(is_not_finite, builder.bitcast(not_finite_bits, F32_VECTOR), finite)
    # Reading the bits as a bfloat16 gives the right sign, as both formats keep it in the top bit.
    return copysign(builder, magnitude, _bfloat16_to_float32(builder, half_bits))


def _float32_to_float16(builder: IrBuilder, x: IrValue) -> IrValue:
    if _HAS_FLOAT16_CONVERSION:
        return builder.bitcast(builder.fptrunc(x, F16_VECTOR), I16_VECTOR)
    # These are the steps of `_float16_to_float32` in reverse.
    bias_correction = _float_constant(2.0**-_EXPONENT_BIAS_DIFFERENCE)
    bits = builder.bitcast(builder.fmul(absolute(builder, x), bias_correction), I32_VECTOR)
    bits = builder.lshr(bits, _int_constant(FLOAT16_MISSING_BITS))
    magnitude = builder.and_(bits, _int_constant(_FLOAT16_MAGNITUDE_MASK))
    upper_half = builder.lshr(builder.bitcast(x, I32_VECTOR), _int_constant(16))
    sign = builder.and_(upper_half, _int_constant(_FLOAT16_SIGN_MASK))
    return builder.trunc(builder.or_(magnitude, sign), I16_VECTOR)


def _no_conversion(builder: IrBuilder, x: IrValue) -> IrValue:
    return x


# Access to memory by address

Conversion = Callable[[IrBuilder, IrValue], IrValue]


def _make_readers(element_type: IrType, to_float32: Conversion) -> tuple[Any, Any]:
    """Return two primitives that read one dtype at an address: a whole vector, and one value."""

    @primitive(VECTOR(INTEGER))
    def read_vector(builder: IrBuilder, address: IrValue) -> IrValue:
        pointer = builder.inttoptr(address, ir.VectorType(element_type, LANES).as_pointer())
        return to_float32(builder, builder.load(pointer, align=1))

    @primitive(VECTOR(INTEGER))
    def read_into_every_lane(builder: IrBuilder, address: IrValue) -> IrValue:
        pointer = builder.inttoptr(address, element_type.as_pointer())
        return to_float32(builder, broadcast(builder, builder.load(pointer, align=1)))

    return read_vector, read_into_every_lane


def _make_writers(from_float32: Conversion) -> tuple[Any, Any]:
    """Return two primitives that write one dtype at an address: a whole vector, and its first lane.

    The caller must already have rounded the values to that dtype.
    """

    def write(builder: IrBuilder, address: IrValue, value: IrValue) -> None:
        builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)

    @primitive(VOID(INTEGER, VECTOR))
    def write_vector(builder: IrBuilder, address: IrValue, x: IrValue) -> None:
        write(builder, address, from_float32(builder, x))

    @primitive(VOID(INTEGER, VECTOR))
    def write_first_lane(builder: IrBuilder, address: IrValue, x: IrValue) -> None:
        write(builder, address, builder.extract_element(from_float32(builder, x), I32(0)))

    return write_vector, write_first_lane


read_float32, read_one_float32 = _make_readers(F32, _no_conversion)
read_float16, read_one_float16 = _make_readers(I16, _float16_to_float32)
read_bfloat16, read_one_bfloat16 = _make_readers(I16, _bfloat16_to_float32)
write_float32, write_one_float32 = _make_writers(_no_conversion)
write_float16, write_one_float16 = _make_writers(_float32_to_float16)
write_bfloat16, write_one_bfloat16 = _make_writers(_float32_to_bfloat16)


@primitive(INTEGER(INTEGER))
def take_next(builder: IrBuilder, counter_address: IrValue) -> IrValue:
    """Atomically add 1 to an int64 counter that threads share, and return its previous value.

    Threads divide numbered tasks this way: each number goes to exactly one of them.
    """
    pointer = builder.inttoptr(counter_address, I64.as_pointer())
    return builder.atomic_rmw("add", pointer, I64(1), "acq_rel")


@primitive(INTEGER(INTEGER))
def read_counter(builder: IrBuilder, counter_address: IrValue) -> IrValue:
    """Return a shared counter. What a thread wrote before it added to it can then be read too."""
    return builder.load_atomic(builder.inttoptr(counter_address, I64.as_pointer()), "acquire", 8)


@primitive(VOID())
def yield_processor(builder: IrBuilder) -> None:
    """Let the system run another thread, if one is waiting for this core."""
    _call_function(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


@primitive(VOID(INTEGER))
def prefetch(builder: IrBuilder, address: IrValue) -> None:
    """Start loading the cache line at `address` into L2. An invalid address does no harm."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    for_reading = I32(0)
    into_l2 = I32(2)
    as_data = I32(1)
    _call_function(
        builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, into_l2, as_data
    )
