"""Starting a kernel from compiled code. Through Python's bindings that takes half as long again."""

import numpy as np
from numba import types

from bnserve_kernels.cpu.jit.compile import entry
from bnserve_kernels.cpu.jit.memory import (
    address,
    c_function,
    call_at,
    release_gil,
    stack,
    take_gil,
)
from bnserve_kernels.cpu.jit.objects import Object
from bnserve_kernels.job import Integers

FUNCTIONS = "cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuLaunchKernelEx"
_GET_CONTEXT, _PUSH_CONTEXT, _POP_CONTEXT, _LAUNCH, _CONTEXT, _CONFIG, _KERNEL = range(7)
_END, _BUFFER, _SIZE = range(3)
"""The driver's tags in the list that hands a kernel its arguments as one buffer."""

_words = stack(types.int64, 5)
_bytes_address = c_function("PyBytes_AsString")
_bytes_size = c_function("PyBytes_Size")


def pack_launch(functions: list[int], context: int, config: int, kernel: int) -> Integers:
    """Gather the addresses that `start` needs. `functions` are those of `FUNCTIONS`."""
    return np.array([*functions, context, config, kernel], np.int64)


@entry
def start(launch: Integers, arguments: Object) -> int:
    """Queue a kernel on a `bytes` of arguments, and return the driver's status.

    The calling thread's current context is afterwards what it was before.
    """
    size, current, extra = _words(), _words(), _words()
    size[0], current[0] = _bytes_size(arguments), 0
    extra[0], extra[1] = _BUFFER, _bytes_address(arguments)
    extra[2], extra[3], extra[4] = _SIZE, address(size), _END
    thread = release_gil()  # A launch blocks while the GPU's queue is full.
    call_at(launch[_GET_CONTEXT], current)
    is_switched = current[0] != launch[_CONTEXT]
    status = call_at(launch[_PUSH_CONTEXT], launch[_CONTEXT]) if is_switched else 0
    if not status:
        status = call_at(launch[_LAUNCH], launch[_CONFIG], launch[_KERNEL], 0, extra)
        if is_switched:
            call_at(launch[_POP_CONTEXT], current)
    take_gil(thread)
    return status
