"""Raw pointers for compiled code: they index and add as in C, and are false when null."""

import operator
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from bnserve_kernels.cpu.compile import Emitter, Type, llvm_type, operator_for, primitive

LINE = 64
"""Bytes in a cache line."""
_INT32 = ir.IntType(32)


class PointerType(types.CPointer):  # type: ignore[misc]
    """From Python it is passed as a NumPy array, or as None for null."""

    def __init__(self, dtype: Type) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


register_model(PointerType)(models.PointerModel)

Pointer: TypeAlias = Any
Bytes: TypeAlias = Annotated[Pointer, PointerType(types.uint8)]
Integers: TypeAlias = Annotated[Pointer, PointerType(types.int64)]
Doubles: TypeAlias = Annotated[Pointer, PointerType(types.float64)]


def _unbox(pointer: Type, array: Any, boxing: Any) -> Any:
    # In NumPy's stable ABI the data pointer is the first field after the object header. Reading
    # it serves every rank, dtype and flag with one signature.
    builder, null = boxing.builder, llvm_type(pointer)(None)
    data = cgutils.alloca_once_value(builder, null)
    with builder.if_then(builder.icmp_unsigned("!=", array, boxing.pyapi.borrow_none())):
        field = cgutils.pointer_add(builder, array, object.__basicsize__, data.type)
        builder.store(builder.load(field), data)
    return NativeValue(builder.load(data))


unbox(PointerType)(_unbox)
operator_for(PointerType, operator.add, lambda p, _: (p, lambda b, base, n: b.gep(base, [n])))
operator_for(PointerType, bool, lambda _: (types.boolean, cgutils.is_not_null))


def element_of(like: Type) -> Type:
    """The element type that a NumPy scalar class or a pointer stands for."""
    return like.instance_type if isinstance(like, types.NumberClass) else like.dtype


@primitive
def pointer_to(like: Type, pointer: Type) -> Emitter:
    """`pointer`, as one to the elements that `like` stands for."""
    result = PointerType(element_of(like))
    return result, lambda builder, _, value: builder.bitcast(value, llvm_type(result))


@primitive
def pointer_at(like: Type, _: Type) -> Emitter:
    """An address as a pointer to the elements that `like` stands for. 0 gives null."""
    result = PointerType(element_of(like))
    return result, lambda builder, _, value: builder.inttoptr(value, llvm_type(result))


@primitive
def address(pointer: Type) -> Emitter:
    return types.int64, lambda builder, value: builder.ptrtoint(value, ir.IntType(64))


def stack(element: Type, count: int) -> Callable[[], Pointer]:
    """A primitive that gives `count` uninitialized elements, which last as long as its caller."""
    return primitive(
        lambda: (PointerType(element), lambda builder: _reserve(builder, element, count))
    )


def _reserve(builder: Any, element: Type, count: int) -> Any:
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(llvm_type(element), count))
    memory.align = LINE
    return builder.bitcast(memory, llvm_type(PointerType(element)))


def call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    """Emit a call to an LLVM intrinsic or to a function of the C library."""
    prototype = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), values)


def c_function(name: str) -> Callable[..., int]:
    """A C function whose arguments and result, if any, are integers or pointers."""
    return primitive(
        lambda *_: (types.int64, lambda builder, *args: call(builder, name, ir.IntType(64), *args))
    )


copy_bytes = c_function("memcpy")


@primitive
def prefetch(pointer: Type) -> Emitter:
    """Start to load a cache line. Any address is harmless."""
    reading, keep, data = _INT32(0), _INT32(3), _INT32(1)
    return types.none, lambda builder, value: call(
        builder, "llvm.prefetch.p0", ir.VoidType(), value, reading, keep, data
    )


@primitive
def fence() -> Emitter:
    """Make earlier streamed stores visible to other threads."""
    return types.none, lambda builder: builder.fence("seq_cst")
