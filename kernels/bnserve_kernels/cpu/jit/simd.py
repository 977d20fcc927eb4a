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
from bnserve_kernels.cpu.jit.memory import LINE, call, element_of, pointer_to
from bnserve_kernels.job import Bytes

LANES = 16
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(len(FLOATS))
DTYPE = 3
"""The bits of a loop's variant that hold one of those dtypes."""
Lanes: TypeAlias = Any
"""A vector. It takes Python's operators, with a vector or a scalar on the right."""
_INT32 = ir.IntType(32)
_HALF_INSTRUCTIONS = "+f16c" in CPU_FEATURES or TRIPLE.startswith(("aarch64", "arm64"))
_HALVES = ir.VectorType(ir.HalfType(), LANES)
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
    """Widen or narrow each lane, among floats or among unsigned integers."""
    source, target = lanes.dtype, element_of(like)
    narrow, widen = ("fptrunc", "fpext") if isinstance(source, types.Float) else ("trunc", "zext")
    name, result = widen if target.bitwidth > source.bitwidth else narrow, LanesType(target)
    return result, lambda builder, _, value: getattr(builder, name)(value, llvm_type(result))


@primitive
def view(like: Type, lanes: Type) -> Emitter:
    """Reinterpret each lane's bits as another type."""
    result = LanesType(element_of(like))
    return result, lambda builder, _, value: builder.bitcast(value, llvm_type(result))


@primitive
def high_halves(words: Type) -> Emitter:
    """Keep the upper 16 of each 32 bits."""

    def emit(builder: Any, value: Any) -> Any:
        halves = builder.bitcast(value, ir.VectorType(ir.IntType(16), 2 * LANES))
        return builder.shuffle_vector(halves, halves, _indices(range(1, 2 * LANES, 2)))

    return LanesType(types.uint16), emit


@primitive
def read(pointer: Type, count: Type) -> Emitter:
    """Load `count` elements at any alignment, then zeros. A constant 16 makes it a plain load."""
    result = LanesType(pointer.dtype)

    def emit(builder: Any, source: Any, lanes: Any) -> Any:
        zeros, name = llvm_type(result)(None), f"llvm.masked.load.{_suffix(result)}.p0"
        return call(builder, name, zeros.type, source, _INT32(1), _first(builder, lanes), zeros)

    return result, emit


@primitive
def write(pointer: Type, lanes: Type, count: Type) -> Emitter:
    """Store the first `count` lanes, at any alignment."""
    name = f"llvm.masked.store.{_suffix(lanes)}.p0"
    return types.none, lambda builder, target, value, length: call(
        builder, name, ir.VoidType(), value, target, _INT32(1), _first(builder, length)
    )


@primitive
def write_past_cache(pointer: Type, lanes: Type) -> Emitter:
    """Store a whole, aligned cache line without first loading it."""

    def emit(builder: Any, target: Any, value: Any) -> None:
        store = builder.store(value, builder.bitcast(target, value.type.as_pointer()), LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))

    return types.none, emit


@inline
def itemsize(variant: int) -> int:
    return 8 if variant & DTYPE == FLOAT64 else 4 if variant & DTYPE == FLOAT32 else 2


@inline
def load(variant: int, tensor: Bytes, at: int, count: int) -> Lanes:
    """Load `count` elements of a tensor from index `at`, as float64."""
    if variant & DTYPE == FLOAT64:
        return read(pointer_to(np.float64, tensor) + at, count)
    if variant & DTYPE == FLOAT32:
        return astype(np.float64, read(pointer_to(np.float32, tensor) + at, count))
    bits = read(pointer_to(np.uint16, tensor) + at, count)
    if variant & DTYPE == BFLOAT16:
        return astype(np.float64, view(np.float32, astype(np.uint32, bits) << 16))
    return astype(np.float64, _from_float16(bits))


@inline
def store(variant: int, tensor: Bytes, at: int, values: Lanes, count: int) -> None:
    """Round `count` values to a tensor's dtype, and store them from index `at`."""
    if variant & DTYPE == FLOAT64:
        write(pointer_to(np.float64, tensor) + at, astype(np.float64, values), count)
    elif variant & DTYPE == FLOAT32:
        write(pointer_to(np.float32, tensor) + at, astype(np.float32, values), count)
    else:
        singles = astype(np.float32, values)
        bits = _to_float16(singles) if variant & DTYPE == FLOAT16 else _to_bfloat16(singles)
        write(pointer_to(np.uint16, tensor) + at, bits, count)


@inline
def _rounded(bits: Lanes, dropped: int) -> Lanes:
    """Drop the lowest `dropped` bits, rounding to nearest and ties to even."""
    return (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped


@inline
def _to_bfloat16(values: Lanes) -> Lanes:
    """Round to bfloat16. A NaN must have no payload in its low half, or it could be lost."""
    bits = view(np.uint32, values)
    return high_halves(where(bits & 0x10000 == 0, bits + 0x7FFF, bits + 0x8000))


if _HALF_INSTRUCTIONS:

    @primitive
    def _from_float16(bits: Type) -> Emitter:
        result = LanesType(types.float32)
        return result, lambda b, value: b.fpext(b.bitcast(value, _HALVES), llvm_type(result))

    @primitive
    def _to_float16(values: Type) -> Emitter:
        result = LanesType(types.uint16)
        return result, lambda b, value: b.bitcast(b.fptrunc(value, _HALVES), llvm_type(result))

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
