"""Atomics, locks, the clock and the GIL, for compiled code."""

import time
from typing import Any

from llvmlite import ir
from numba import types

from bnserve_kernels.cpu.compile import Emitter, Type, inline, primitive
from bnserve_kernels.cpu.memory import address, c_function, stack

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
        prototype = ir.FunctionType(ir.IntType(32), [arg.type for arg in args])
        return builder.call(builder.inttoptr(function, prototype.as_pointer()), args)

    return types.int32, emit


@primitive
def peek(pointer: Type) -> Emitter:
    return types.int64, lambda builder, word: builder.load_atomic(word, "acquire", 8)


@primitive
def swap(pointer: Type, value: Type) -> Emitter:
    """Store `value`, and return what was there."""
    return types.int64, lambda builder, *args: builder.atomic_rmw("xchg", *args, "seq_cst")


@primitive
def add(pointer: Type, value: Type) -> Emitter:
    """Add `value`, and return what was there."""
    return types.int64, lambda builder, *args: builder.atomic_rmw("add", *args, "seq_cst")


@primitive
def change(pointer: Type, old: Type, new: Type) -> Emitter:
    """Store `new` if `old` is there, and say whether it was."""

    def emit(builder: Any, *args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "seq_cst"), 1)

    return types.boolean, emit
