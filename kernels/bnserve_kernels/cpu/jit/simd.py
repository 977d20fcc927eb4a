"""Vectors of 16 numbers for compiled code, and their loads and stores in the four dtypes.

LLVM spreads a vector over the registers that a CPU has. Every dtype passes through float64, and
LLVM cancels a widening that a narrowing follows.
"""

import functools
import operator
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cpu.jit.compile import (
    CPU_FEATURES,
    TRIPLE,
    Emitter,
    Type,
    convert,
    inline,
    llvm_type,
    operator_for,
    primitive,
)
from bnserve_kernels.cpu.jit.memory import LINE, Pointer, call, element_of, pointer_to
from bnserve_kernels.job import Bytes

LANES = 16
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(len(FLOATS))
DTYPE = 3
"""The bits of a loop's variant that hold one of those dtypes."""
UINT8 = 4
"""A flag beside FLOAT32: what is loaded is uint8."""
SPLIT = 8
"""A flag beside BFLOAT16: vectors hold their even elements first, which spares every shuffle."""
WIDE = "+avx512f" in CPU_FEATURES
"""Whether one register holds a whole vector of float32."""
Lanes: TypeAlias = Any
"""A vector. It takes Python's operators, with a vector or a scalar on the right."""
_INT32 = ir.IntType(32)
_HALF_INSTRUCTIONS = "+f16c" in CPU_FEATURES or TRIPLE.startswith(("aarch64", "arm64"))
_HALVES, _PAIRS = ir.VectorType(ir.HalfType(), LANES), ir.VectorType(ir.FloatType(), LANES // 2)
_REBIAS = (127 - 15) << 23
"""The gap between the exponent fields of float32 and float16."""


class LanesType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Type) -> None:
        super().__init__(manager, lanes, ir.VectorType(llvm_type(lanes.dtype), LANES))


register_model(LanesType)(_Model)
_FLAGS = LanesType(types.boolean)


def _indices(values: range | list[int]) -> Any:
    return ir.VectorType(_INT32, len(values))(list(values))


def _repeat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, _indices([0] * LANES))


def _operand(builder: Any, value: Any, source: Type, lanes: Type) -> Any:
    if isinstance(source, LanesType):
        return value
    return _repeat(builder, convert(builder, value, source, lanes.dtype))


def _suffix(lanes: Type) -> str:
    return f"v{LANES}{llvm_type(lanes.dtype).intrinsic_name}"


def _arithmetic(instruction: str, left: Type, right: Type) -> Emitter:
    name = "f" + instruction if isinstance(left.dtype, types.Float) else instruction
    return left, lambda builder, a, b: getattr(builder, name)(a, _operand(builder, b, right, left))


def _comparison(sign: str, left: Type, right: Type) -> Emitter:
    name = "fcmp_ordered" if isinstance(left.dtype, types.Float) else "icmp_unsigned"
    return _FLAGS, lambda builder, a, b: getattr(builder, name)(
        sign, a, _operand(builder, b, right, left)
    )


for _function, _instruction in {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.and_: "and_",
    operator.or_: "or_",
    operator.lshift: "shl",
    operator.rshift: "lshr",
}.items():
    operator_for(LanesType, _function, functools.partial(_arithmetic, _instruction))
for _function, _sign in {operator.eq: "==", operator.lt: "<", operator.gt: ">"}.items():
    operator_for(LanesType, _function, functools.partial(_comparison, _sign))


@primitive
def splat(scalar: Type) -> Emitter:
    return LanesType(scalar), _repeat


def _first(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", _indices(range(LANES)), _repeat(builder, builder.trunc(count, _INT32))
    )


@primitive
def lanes_between(start: Type, stop: Type) -> Emitter:
    """Return flags that are true in the lanes from `start` up to `stop`."""
    return _FLAGS, lambda builder, a, b: builder.and_(
        builder.not_(_first(builder, a)), _first(builder, b)
    )


@primitive
def where(flags: Type, chosen: Type, other: Type) -> Emitter:
    return chosen, lambda builder, condition, a, b: builder.select(
        condition, a, _operand(builder, b, other, chosen)
    )


@primitive
def multiply_add(a: Type, b: Type, c: Type) -> Emitter:
    """Compute a·b + c, rounded once where the CPU can."""
    return a, lambda builder, *values: call(
        builder, f"llvm.fmuladd.{_suffix(a)}", llvm_type(a), *values
    )


@primitive
def unfoldable(scalar: Type) -> Emitter:
    """Hide a value from the optimizer."""
    return scalar, lambda builder, value: call(
        builder, "llvm.arithmetic.fence.f64", value.type, value
    )


@primitive
def total(lanes: Type) -> Emitter:
    """Add up the lanes, pairwise."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            low = builder.shuffle_vector(value, value, _indices(range(half)))
            high = builder.shuffle_vector(value, value, _indices(range(half, 2 * half)))
            value = builder.fadd(low, high)
        return builder.extract_element(value, _INT32(0))

    return lanes.dtype, emit


@primitive
def astype(like: Type, lanes: Type) -> Emitter:
    """Convert each lane among floats, among unsigned integers, or from those to floats."""
    source, target = lanes.dtype, element_of(like)
    narrow, widen = ("fptrunc", "fpext") if isinstance(source, types.Float) else ("trunc", "zext")
    name, result = widen if target.bitwidth > source.bitwidth else narrow, LanesType(target)
    if isinstance(source, types.Integer) and isinstance(target, types.Float):
        name = "uitofp"
    return result, lambda builder, _, value: getattr(builder, name)(value, llvm_type(result))


@primitive
def view(like: Type, lanes: Type) -> Emitter:
    """Reinterpret each lane's bits as another type."""
    result = LanesType(element_of(like))
    return result, lambda builder, _, value: builder.bitcast(value, llvm_type(result))


@primitive
def widen(singles: Type) -> Emitter:
    """Convert float32 to float64. With AVX2 that is quicker from memory than across a register."""
    result, quarter = LanesType(types.float64), ir.VectorType(ir.FloatType(), LANES // 4)

    def emit(builder: Any, value: Any) -> Any:
        if "+avx2" in CPU_FEATURES and not WIDE:
            slot = cgutils.alloca_once(builder, value.type)
            builder.store(value, slot)
            quarters = builder.bitcast(_hidden(builder, slot), quarter.as_pointer())
            parts = [builder.load(builder.gep(quarters, [_INT32(at)])) for at in range(4)]
            value = _join(builder, _join(builder, *parts[:2]), _join(builder, *parts[2:]))
        return builder.fpext(value, llvm_type(result))

    return result, emit


def _hidden(builder: Any, pointer: Any) -> Any:
    """Return a pointer that the optimizer cannot tell is the same."""
    assembly = ir.InlineAsm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0")
    return builder.call(assembly, [pointer], attrs=("readnone", "nounwind"))


def _join(builder: Any, low: Any, high: Any) -> Any:
    return builder.shuffle_vector(low, high, _indices(range(2 * low.type.count)))


def _shuffle(part: Type, picks: list[int], dtype: Type) -> Any:
    """Make a primitive that cuts a vector into parts, and picks some. Past its end lie zeros."""

    def emit(builder: Any, value: Any) -> Any:
        count = LANES * value.type.element.width // part.bitwidth
        parts = builder.bitcast(value, ir.VectorType(llvm_type(part), count))
        picked = builder.shuffle_vector(parts, parts.type(None), _indices(picks))
        return builder.bitcast(picked, llvm_type(LanesType(dtype)))

    return primitive(lambda _: (LanesType(dtype), emit))


_EVENS_FIRST = [*range(0, LANES, 2), *range(1, LANES, 2)]
split_bytes = _shuffle(types.uint8, _EVENS_FIRST, types.uint8)
_from_split = _shuffle(types.uint16, [at for n in _EVENS_FIRST for at in (LANES, n)], types.float32)
_high_halves = _shuffle(types.uint16, [2 * n + 1 for n in range(LANES)], types.uint16)
_high_halves_of_split = _shuffle(
    types.uint16, [2 * _EVENS_FIRST.index(n) + 1 for n in range(LANES)], types.uint16
)


@primitive
def read_halves(low: Type, high: Type) -> Emitter:
    """Load each half of a vector from a place of its own."""
    half = ir.VectorType(llvm_type(low.dtype), LANES // 2).as_pointer()
    return LanesType(low.dtype), lambda builder, *places: _join(
        builder, *(builder.load(builder.bitcast(place, half), align=1) for place in places)
    )


def _is_masked(element: Type) -> bool:
    """Say whether to move part of a vector under a mask. Emulating one takes much code."""
    return WIDE or element.bitwidth >= 32


def _copy(builder: Any, target: Any, source: Any, element: Type, count: Any) -> None:
    size = builder.mul(count, count.type(element.bitwidth // 8))
    cgutils.raw_memcpy(builder, target, source, size, 1)


@primitive
def read(pointer: Type, count: Type) -> Emitter:
    """Load `count` elements at any alignment, then zeros. A constant 16 makes it a plain load."""
    result = LanesType(pointer.dtype)

    def emit(builder: Any, source: Any, lanes: Any) -> Any:
        zeros, name = llvm_type(result)(None), f"llvm.masked.load.{_suffix(result)}.p0"
        if _is_masked(pointer.dtype):
            return call(builder, name, zeros.type, source, _INT32(1), _first(builder, lanes), zeros)
        slot = cgutils.alloca_once_value(builder, zeros)
        _copy(builder, slot, source, pointer.dtype, lanes)
        return builder.load(slot)

    return result, emit


@primitive
def write(pointer: Type, lanes: Type, count: Type) -> Emitter:
    """Store the first `count` lanes, at any alignment."""

    def emit(builder: Any, target: Any, value: Any, length: Any) -> None:
        if _is_masked(lanes.dtype):
            name = f"llvm.masked.store.{_suffix(lanes)}.p0"
            call(builder, name, ir.VoidType(), value, target, _INT32(1), _first(builder, length))
        else:
            _copy(builder, target, cgutils.alloca_once_value(builder, value), lanes.dtype, length)

    return types.none, emit


@primitive
def write_past_cache(pointer: Type, lanes: Type) -> Emitter:
    """Store an aligned vector, without first loading the cache lines that it goes to."""
    alignment = min(LINE, LANES * lanes.dtype.bitwidth // 8)

    def emit(builder: Any, target: Any, value: Any) -> None:
        store = builder.store(value, builder.bitcast(target, value.type.as_pointer()), alignment)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.none, emit


@inline
def itemsize(variant: int) -> int:
    if variant & UINT8:
        return 1
    return 8 if variant & DTYPE == FLOAT64 else 4 if variant & DTYPE == FLOAT32 else 2


@inline
def load(variant: int, tensor: Bytes, at: int, count: int) -> Lanes:
    """Load `count` elements of a tensor from index `at`, as float64."""
    if variant & DTYPE == FLOAT64:
        return read(pointer_to(np.float64, tensor) + at, count)
    if variant & UINT8:
        return astype(np.float64, astype(np.float32, read(tensor + at, count)))
    if variant & DTYPE == FLOAT32:
        return astype(np.float64, read(pointer_to(np.float32, tensor) + at, count))
    bits = read(pointer_to(np.uint16, tensor) + at, count)
    if variant & SPLIT:
        return astype(np.float64, _from_split(bits))
    if variant & DTYPE == BFLOAT16:
        return astype(np.float64, view(np.float32, astype(np.uint32, bits) << 16))
    return astype(np.float64, _from_float16(bits))


@inline
def _write(target: Pointer, values: Lanes, count: int, past_cache: int) -> None:
    if past_cache:
        write_past_cache(target, values)
    else:
        write(target, values, count)


@inline
def store(variant: int, tensor: Bytes, at: int, values: Lanes, count: int, past_cache: int) -> None:
    """Round `count` values to a tensor's dtype, and store them from index `at`."""
    if variant & DTYPE == FLOAT64:
        _write(pointer_to(np.float64, tensor) + at, astype(np.float64, values), count, past_cache)
    elif variant & DTYPE == FLOAT32:
        _write(pointer_to(np.float32, tensor) + at, astype(np.float32, values), count, past_cache)
    else:
        singles, is_float16 = astype(np.float32, values), variant & DTYPE == FLOAT16
        bits = _to_float16(singles) if is_float16 else _to_bfloat16(variant, singles)
        _write(pointer_to(np.uint16, tensor) + at, bits, count, past_cache)


@inline
def _rounded(bits: Lanes, dropped: int) -> Lanes:
    """Drop the lowest `dropped` bits, rounding to nearest and ties to even."""
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped


@inline
def _to_bfloat16(variant: int, values: Lanes) -> Lanes:
    """Round to bfloat16. A NaN must have no payload in its low half, or it could be lost."""
    bits = view(np.uint32, values)
    bits = where(bits & 0x10000 == 0, bits + 0x7FFF, bits + 0x8000)
    return _high_halves_of_split(bits) if variant & SPLIT else _high_halves(bits)


if _HALF_INSTRUCTIONS:

    @primitive
    def _from_float16(bits: Type) -> Emitter:
        result = LanesType(types.float32)
        return result, lambda b, value: b.fpext(b.bitcast(value, _HALVES), llvm_type(result))

    @primitive
    def _to_float16(values: Type) -> Emitter:
        result = LanesType(types.uint16)

        def emit(builder: Any, value: Any) -> Any:
            # The fence keeps the conversion out of the store, where AMD's cores take longer.
            pairs = builder.bitcast(builder.fptrunc(value, _HALVES), _PAIRS)
            pairs = call(builder, "llvm.arithmetic.fence.v8f32", _PAIRS, pairs)
            return builder.bitcast(pairs, llvm_type(result))

        return result, emit

else:

    @inline
    def _from_float16(halves: Lanes) -> Any:
        bits = astype(np.uint32, halves)
        magnitude = (bits & 0x7FFF) << 13
        finite = view(np.uint32, view(np.float32, magnitude) * 2.0**112)
        widened = where(magnitude < 0x7C00 << 13, finite, magnitude | 0x7F800000)
        return view(np.float32, widened | (bits & 0x8000) << 16)

    @inline
    def _to_float16(values: Lanes) -> Any:
        bits = view(np.uint32, values)
        magnitude = view(np.float32, bits & 0x7FFFFFFF)
        # The last place of 0.5 is the smallest float16, so adding it rounds a denormal.
        denormal = view(np.uint32, magnitude + 0.5) - 0x3F000000
        normal = _rounded(view(np.uint32, magnitude) - _REBIAS, 13)
        half = where(magnitude < 65536.0, where(magnitude < 2.0**-14, denormal, normal), 0x7C00)
        return astype(np.uint16, where(values == values, half, 0x7E00) | bits >> 16 & 0x8000)
