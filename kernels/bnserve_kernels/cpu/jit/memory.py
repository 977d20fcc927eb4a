"""Pointers, atomics and calls to C, for compiled code.

Pointers index and add as in C, and are false when null. One to a named tuple has its fields.
"""

import operator
import time
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils, imputils
from numba.core.typing import templates
from numba.extending import NativeValue, models, register_model, unbox

from bnserve_kernels.cpu.jit.compile import (
    Emitter,
    PointerType,
    Type,
    inline,
    llvm_type,
    operator_for,
    primitive,
)

LINE = 64
"""Bytes in a cache line."""
_INT32 = ir.IntType(32)


register_model(PointerType)(models.PointerModel)

Pointer: TypeAlias = Any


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
operator_for(PointerType, operator.not_, lambda _: (types.boolean, cgutils.is_null))


class _Fields(templates.AttributeTemplate):  # type: ignore[misc]
    key = PointerType

    def generic_resolve(self, pointer: Type, name: str) -> Type:
        return pointer.dtype[pointer.dtype.fields.index(name)]


def _read_field(context: Any, builder: Any, pointer: Type, record: Any, name: str) -> Any:
    return builder.load(cgutils.gep_inbounds(builder, record, 0, pointer.dtype.fields.index(name)))


templates.infer_getattr(_Fields)
imputils.lower_getattr_generic(PointerType)(_read_field)


@primitive
def reference(record: Type) -> Emitter:
    """Copy a value to the caller's stack, and return a pointer to it."""
    return PointerType(record), cgutils.alloca_once_value


def element_of(like: Type) -> Type:
    """Return the element type that a NumPy scalar class or a pointer stands for."""
    return like.instance_type if isinstance(like, types.NumberClass) else like.dtype


@primitive
def pointer_to(like: Type, pointer: Type) -> Emitter:
    """Cast `pointer` to one to the elements that `like` stands for."""
    result = PointerType(element_of(like))
    return result, lambda builder, _, value: builder.bitcast(value, llvm_type(result))


@primitive
def pointer_at(like: Type, _: Type) -> Emitter:
    """Turn an address into a pointer to the elements that `like` stands for. 0 gives null."""
    result = PointerType(element_of(like))
    return result, lambda builder, _, value: builder.inttoptr(value, llvm_type(result))


@primitive
def address(pointer: Type) -> Emitter:
    return types.int64, lambda builder, value: builder.ptrtoint(value, ir.IntType(64))


def stack(element: Type, count: int) -> Callable[[], Pointer]:
    """Make a primitive that gives `count` uninitialized elements on its caller's stack."""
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


def c_function(name: str, result: Type = types.int64) -> Callable[..., Any]:
    """Declare a C function whose arguments are integers or pointers."""
    return primitive(
        lambda *_: (result, lambda builder, *args: call(builder, name, llvm_type(result), *args))
    )


copy_bytes, set_bytes = c_function("memcpy"), c_function("memset")
allocate, free = c_function("PyMem_RawMalloc"), c_function("PyMem_RawFree")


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


_MONOTONIC = time.CLOCK_MONOTONIC
_timespec = stack(types.int64, 2)


yield_cpu = c_function("sched_yield")
release_gil = c_function("PyEval_SaveThread")
take_gil = c_function("PyEval_RestoreThread")
# CPython's own locks are the one portable semaphore, and they work without the GIL.
new_lock = c_function("PyThread_allocate_lock")
acquire = c_function("PyThread_acquire_lock")
release = c_function("PyThread_release_lock")
_clock_gettime = c_function("clock_gettime")


@inline
def nanoseconds() -> int:
    now = _timespec()
    _clock_gettime(_MONOTONIC, address(now))
    return int(now[0] * 1_000_000_000 + now[1])


@primitive
def call_at(*_: Type) -> Emitter:
    """Call the C function at the first argument's address with the others, for any int it gives."""

    def emit(builder: Any, function: Any, *args: Any) -> Any:
        prototype = ir.FunctionType(_INT32, [arg.type for arg in args])
        return builder.call(builder.inttoptr(function, prototype.as_pointer()), args)

    return types.int32, emit


@primitive
def atomic_load(pointer: Type) -> Emitter:
    return types.int64, lambda builder, word: builder.load_atomic(word, "acquire", 8)


@primitive
def atomic_exchange(pointer: Type, value: Type) -> Emitter:
    """Store `value`, and return what was there."""
    return types.int64, lambda builder, *args: builder.atomic_rmw("xchg", *args, "seq_cst")


@primitive
def atomic_add(pointer: Type, value: Type) -> Emitter:
    """Add `value`, and return what was there."""
    return types.int64, lambda builder, *args: builder.atomic_rmw("add", *args, "seq_cst")


@primitive
def compare_exchange(pointer: Type, old: Type, new: Type) -> Emitter:
    """Store `new` if `old` is there, and say whether it was."""

    def emit(builder: Any, *args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "seq_cst"), 1)

    return types.boolean, emit
