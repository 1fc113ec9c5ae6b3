"""A vector of `LANES` float32 for numba, so that no kernel depends on auto-vectorisation.

Each primitive emits portable LLVM IR, which LLVM splits to fit the CPU's registers.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from .layout import LANES

Vector = Any  # exists only inside compiled code
Value = Any  # an LLVM value
Builder = Any

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
HAS_AVX512 = "+avx512f" in _FEATURES.split(",")
# Only AMD's CPUs, the ones with SSE4a, multiply pairs of bfloat16 faster than float32.
MULTIPLIES_PAIRS = {"+avx512bf16", "+sse4a"} <= set(_FEATURES.split(","))
_CONVERTS_HALF = "+f16c" in _FEATURES.split(",") or platform.machine() in ("aarch64", "arm64")

F32, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS, SHORTS = (ir.VectorType(element, LANES) for element in (F32, I32, I16))


class VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="lanes")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector, array, integer, real = VectorType(), types.float32[::1], types.int64, types.float32


def primitive(signature: Any, key: Any = None) -> Callable[[Callable[..., Value]], Any]:
    """Turn an IR emitter into a function for compiled code. Arrays arrive as data pointers."""

    def register(emit: Callable[..., Value]) -> Any:
        function = key or emit

        def lower(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
            values = [
                context.make_array(kind)(context, builder, value).data if kind == array else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            result = emit(builder, *values)
            return context.get_dummy_value() if result is None else result

        typing = type("Typing", (ConcreteTemplate,), {"key": function, "cases": [signature]})
        infer_global(function, types.Function(typing))
        lower_builtin(function, *signature.args)(lower)
        return function

    return register


def call(b: Builder, name: str, result: Value, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), values)


def _ints(value: int) -> Value:
    return ir.Constant(INTS, [value] * LANES)


def _floats(value: float) -> Value:
    return ir.Constant(FLOATS, [value] * LANES)


def _broadcast(b: Builder, value: Value) -> Value:
    empty = ir.Constant(ir.VectorType(value.type, LANES), None)
    return b.shuffle_vector(b.insert_element(empty, value, I32(0)), empty, _ints(0))


def _read(b: Builder, address: Value, kind: Value) -> Value:
    return b.load(b.inttoptr(address, kind.as_pointer()), align=1)


for _key, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    primitive(vector(vector, vector), _key)(getattr(ir.IRBuilder, _name))


@primitive(vector(real))
def splat(b: Builder, value: Value) -> Value:
    return _broadcast(b, value)


@primitive(real(vector, integer))
def lane(b: Builder, x: Value, index: Value) -> Value:
    return b.extract_element(x, index)


@primitive(real(vector))
def lane_sum(b: Builder, x: Value) -> Value:
    half = LANES // 2
    while half:
        partners = ir.Constant(INTS, [i ^ half for i in range(LANES)])
        x, half = b.fadd(x, b.shuffle_vector(x, x, partners)), half // 2
    return b.extract_element(x, I32(0))


@primitive(vector(array, integer))
def load(b: Builder, data: Value, index: Value) -> Value:
    return b.load(b.bitcast(b.gep(data, [index]), FLOATS.as_pointer()), align=4)


@primitive(types.void(array, integer, vector))
def save(b: Builder, data: Value, index: Value, x: Value) -> None:
    b.store(x, b.bitcast(b.gep(data, [index]), FLOATS.as_pointer()), align=4)


@primitive(vector(vector, vector, vector))
def multiply_add(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def multiply_add_pairs(b: Builder, x: Value, y: Value, z: Value) -> Value:
    """Each lane of `x` and `y` holds two bfloat16, and both products are added in float32."""
    pairs = b.bitcast(x, INTS), b.bitcast(y, INTS)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, z, *pairs)


@primitive(vector(vector, vector, vector, vector))
def where_less(b: Builder, x: Value, y: Value, then: Value, otherwise: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), then, otherwise)


@primitive(vector(vector, vector))
def at_least(b: Builder, x: Value, y: Value) -> Value:
    """1 where x >= y, else 0."""
    return b.select(b.fcmp_ordered(">=", x, y), _floats(1), _floats(0))


@primitive(integer(vector, vector))
def lanes_above(b: Builder, x: Value, y: Value) -> Value:
    """A bit for each lane where x > y or either is NaN."""
    return b.zext(b.bitcast(b.fcmp_unordered(">", x, y), ir.IntType(LANES)), I64)


@primitive(integer(integer))
def lowest_bit(b: Builder, mask: Value) -> Value:
    return b.cttz(mask, ir.IntType(1)(0))


@primitive(vector(vector))
def magnitude(b: Builder, x: Value) -> Value:
    return call(b, f"llvm.fabs.v{LANES}f32", FLOATS, x)


@primitive(vector(vector, vector))
def with_sign(b: Builder, x: Value, sign: Value) -> Value:
    return call(b, f"llvm.copysign.v{LANES}f32", FLOATS, x, sign)


@primitive(vector(vector))
def low_bits_as_exponent(b: Builder, x: Value) -> Value:
    return b.bitcast(b.shl(b.bitcast(x, INTS), _ints(23)), FLOATS)


@primitive(vector(vector))
def binade(b: Builder, x: Value) -> Value:
    """The power of two at or below |x|."""
    return b.bitcast(b.and_(b.bitcast(x, INTS), _ints(0x7F800000)), FLOATS)


@primitive(vector(vector))
def round_bfloat16(b: Builder, x: Value) -> Value:
    bits = b.bitcast(x, INTS)
    half = b.add(b.and_(b.lshr(bits, _ints(16)), _ints(1)), _ints(0x7FFF))  # ties to even
    rounded = b.bitcast(b.and_(b.add(bits, half), _ints(-0x10000)), FLOATS)
    return b.select(b.fcmp_unordered("uno", x, x), x, rounded)


@primitive(integer(real))
def bits_of(b: Builder, value: Value) -> Value:
    return b.sext(b.bitcast(value, I32), I64)


@primitive(real(integer))
def from_bits(b: Builder, bits: Value) -> Value:
    return b.bitcast(b.trunc(bits, I32), F32)


def _widen_bfloat16(b: Builder, shorts: Value) -> Value:
    return b.bitcast(b.shl(b.zext(shorts, INTS), _ints(16)), FLOATS)


def _widen_float16(b: Builder, shorts: Value) -> Value:
    if _CONVERTS_HALF:
        return b.fpext(b.bitcast(shorts, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Without the instruction LLVM would call a runtime library that numba does not link.
    bits = b.shl(b.and_(b.zext(shorts, INTS), _ints(0x7FFF)), _ints(13))
    finite = b.fmul(b.bitcast(bits, FLOATS), _floats(2.0**112))
    special = b.bitcast(b.or_(bits, _ints(0x7F800000)), FLOATS)
    size = b.select(b.icmp_signed(">=", bits, _ints(0x7C00 << 13)), special, finite)
    return with_sign(b, size, _widen_bfloat16(b, shorts))


def _readers(element: Value, widen: Callable[[Builder, Value], Value]) -> tuple[Any, Any]:
    """Primitives that read `LANES` values at an address, and one value into every lane."""
    define = primitive(vector(integer))
    return (
        define(lambda b, address: widen(b, _read(b, address, ir.VectorType(element, LANES)))),
        define(lambda b, address: widen(b, _broadcast(b, _read(b, address, element)))),
    )


read_float32, read_one_float32 = _readers(F32, lambda _, floats: floats)
read_float16, read_one_float16 = _readers(I16, _widen_float16)
read_bfloat16, read_one_bfloat16 = _readers(I16, _widen_bfloat16)


def _narrow_bfloat16(b: Builder, x: Value) -> Value:
    return b.trunc(b.lshr(b.bitcast(x, INTS), _ints(16)), SHORTS)


def _narrow_float16(b: Builder, x: Value) -> Value:
    if _CONVERTS_HALF:
        return b.bitcast(b.fptrunc(x, ir.VectorType(ir.HalfType(), LANES)), SHORTS)
    bits = b.lshr(b.bitcast(b.fmul(magnitude(b, x), _floats(2.0**-112)), INTS), _ints(13))
    sign = b.and_(b.lshr(b.bitcast(x, INTS), _ints(16)), _ints(0x8000))
    return b.trunc(b.or_(b.and_(bits, _ints(0x7FFF)), sign), SHORTS)


def _writers(narrow: Callable[[Builder, Value], Value]) -> tuple[Any, Any]:
    """Primitives that write every lane at an address, and the first. They do not round."""

    def write(b: Builder, address: Value, value: Value) -> None:
        b.store(value, b.inttoptr(address, value.type.as_pointer()), align=1)

    define = primitive(types.void(integer, vector))
    return (
        define(lambda b, address, x: write(b, address, narrow(b, x))),
        define(lambda b, address, x: write(b, address, b.extract_element(narrow(b, x), I32(0)))),
    )


write_float32, write_one_float32 = _writers(lambda _, floats: floats)
write_float16, write_one_float16 = _writers(_narrow_float16)
write_bfloat16, write_one_bfloat16 = _writers(_narrow_bfloat16)


@primitive(integer(integer))
def claim(b: Builder, address: Value) -> Value:
    """The next number of a counter that threads share."""
    return b.atomic_rmw("add", b.inttoptr(address, I64.as_pointer()), I64(1), "monotonic")


@primitive(types.void(integer))
def prefetch(b: Builder, address: Value) -> None:
    """Start reading a line into L2. Any address is safe."""
    pointer = b.inttoptr(address, ir.IntType(8).as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))
