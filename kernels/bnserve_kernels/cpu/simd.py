"""A vector of 16 numbers for compiled code. LLVM spreads it over the registers that a CPU has."""

import functools
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from bnserve_kernels.cpu.compile import Emitter, Type, convert, llvm_type, operator_for, primitive
from bnserve_kernels.cpu.memory import LINE, call, element_of

LANES = 16
Lanes: TypeAlias = Any
"""A vector. It takes Python's operators, with a vector or a scalar on the right."""
_INT32 = ir.IntType(32)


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
    """True in the lanes from `start` up to `stop`."""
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
    """a·b + c, rounded once where the CPU can."""
    return a, lambda builder, *values: call(
        builder, f"llvm.fmuladd.{_suffix(a)}", llvm_type(a), *values
    )


@primitive
def unfoldable(scalar: Type) -> Emitter:
    """The same value, hidden from the optimizer."""
    return scalar, lambda builder, value: call(
        builder, "llvm.arithmetic.fence.f64", value.type, value
    )


@primitive
def total(lanes: Type) -> Emitter:
    """The sum of the lanes, taken pairwise."""

    def emit(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) > 0:
            low = builder.shuffle_vector(value, value, _indices(range(half)))
            high = builder.shuffle_vector(value, value, _indices(range(half, 2 * half)))
            value = builder.fadd(low, high)
        return builder.extract_element(value, _INT32(0))

    return lanes.dtype, emit


@primitive
def astype(like: Type, lanes: Type) -> Emitter:
    """The same values in wider or narrower floats, or in wider or narrower unsigned integers."""
    source, target = lanes.dtype, element_of(like)
    narrow, widen = ("fptrunc", "fpext") if isinstance(source, types.Float) else ("trunc", "zext")
    name, result = widen if target.bitwidth > source.bitwidth else narrow, LanesType(target)
    return result, lambda builder, _, value: getattr(builder, name)(value, llvm_type(result))


@primitive
def view(like: Type, lanes: Type) -> Emitter:
    """The same bits as another type."""
    result = LanesType(element_of(like))
    return result, lambda builder, _, value: builder.bitcast(value, llvm_type(result))


@primitive
def high_halves(words: Type) -> Emitter:
    """The upper 16 of each 32 bits."""

    def emit(builder: Any, value: Any) -> Any:
        halves = builder.bitcast(value, ir.VectorType(ir.IntType(16), 2 * LANES))
        return builder.shuffle_vector(halves, halves, _indices(range(1, 2 * LANES, 2)))

    return LanesType(types.uint16), emit


@primitive
def read(pointer: Type, count: Type) -> Emitter:
    """`count` elements at any alignment, then zeros. A constant 16 makes it a plain load."""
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
