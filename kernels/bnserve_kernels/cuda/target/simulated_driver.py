"""CUDA's driver for Numba's simulator: two tiny GPUs in host memory that do each thing at once.

It promises no more than CUDA does. Only the blocks of a cooperative launch run
together, and the others run one at a time, last first. A kernel may touch only its own GPU.
"""

import ctypes
import functools
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numba import cuda

from bnserve_kernels.arrays import Array
from bnserve_kernels.cuda.arguments import Entry, packing
from bnserve_kernels.cuda.target.simulated_instructions import Block, as_thread

Reply = tuple[Any, ...]
"""A status, and any values."""
_OK = cu.CUresult.CUDA_SUCCESS
_GPUS, _MEMORY_BYTES = 2, 2**28
# So small that tensors of a few hundred elements need every kind of schedule.
_ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "COOPERATIVE_LAUNCH": 1,
    "MAX_THREADS_PER_BLOCK": 8,
    "WARP_SIZE": 4,
    "MULTIPROCESSOR_COUNT": 2,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 * 32,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 32,
}
_Word = ctypes.c_int64
_CONFIG, _ATTRIBUTE = struct.Struct("I20xI12xqI"), struct.Struct("i4xi60x")
"""The fields that matter here of a CUlaunchConfig, and of each of its attributes."""


class Cache:
    """Stands in for the compiler: a kernel's machine code is its Python."""

    def __init__(self, capability: tuple[int, int]) -> None:
        pass

    def cubin(self, entry: Entry) -> Entry:
        return entry


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.stack: list[int] = []


class _Api:
    """The functions that `Driver` calls. A GPU's context is its number plus 1."""

    def __init__(self) -> None:
        self.most_together = sys.maxsize
        """The blocks that a launch may run at once, as if MPS had given it a part of the GPU."""
        self.opened: set[int] = set()
        """The GPUs that have a context."""
        self._contexts, self._one_kernel_at_a_time = _Contexts(), threading.Lock()
        self._memory: dict[int, tuple[int, Array]] = {}
        self._kernels: dict[int, tuple[int, Entry]] = {}
        self._callbacks = {
            b"cuCtxGetCurrent": _callback(1, lambda to: _store(to, self.cuCtxGetCurrent())),
            b"cuCtxPushCurrent": _callback(1, lambda context: self.cuCtxPushCurrent(context)[0]),
            b"cuCtxPopCurrent": _callback(1, lambda to: _store(to, self.cuCtxPopCurrent())),
            b"cuLaunchKernelEx": _callback(4, self._launch),
        }

    @property
    def _gpu(self) -> int:
        return self._contexts.stack[-1] - 1

    def _nothing(self, *_: object) -> Reply:
        return _OK, 0

    cuInit = cuFuncSetAttribute = cuStreamCreate = cuStreamSynchronize = _nothing
    cuEventCreate = cuEventRecord = cuStreamWaitEvent = cuEventDestroy = _nothing

    def cuGetProcAddress(self, name: bytes, version: int, flags: int) -> Reply:
        return _OK, ctypes.cast(self._callbacks[name], ctypes.c_void_p).value

    def cuDeviceGet(self, gpu: int) -> Reply:
        return _OK if 0 <= gpu < _GPUS else cu.CUresult.CUDA_ERROR_INVALID_DEVICE, gpu

    def cuDeviceGetAttribute(self, key: Any, gpu: int) -> Reply:
        return _OK, _ATTRIBUTES[key.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceTotalMem(self, gpu: int) -> Reply:
        return _OK, _MEMORY_BYTES

    def cuDevicePrimaryCtxRetain(self, gpu: int) -> Reply:
        self.opened.add(gpu)
        return _OK, gpu + 1

    def cuCtxGetCurrent(self) -> Reply:
        return _OK, self._gpu + 1 if self._contexts.stack else 0

    def cuCtxPushCurrent(self, context: int) -> Reply:
        self._contexts.stack.append(context)
        return (_OK,)

    def cuCtxPopCurrent(self) -> Reply:
        return _OK, self._contexts.stack.pop()

    def cuModuleLoadData(self, entry: Entry) -> Reply:
        self._kernels[id(entry)] = self._gpu, entry
        return _OK, id(entry)

    def cuModuleGetFunction(self, module: int, name: bytes) -> Reply:
        return _OK, module

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, kernel: int, threads: int, shared_bytes: int
    ) -> Reply:
        room = _ATTRIBUTES["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"] // (shared_bytes + 4 * threads)
        return _OK, min(self._kernels[kernel][1].blocks, room)

    def cuMemAllocAsync(self, size: int, _: object) -> Reply:
        held = sum(len(each) for gpu, each in list(self._memory.values()) if gpu == self._gpu)
        if held + size > _MEMORY_BYTES:
            return (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
        # All ones is NaN in every float dtype, which exposes a read of what was never written.
        memory = np.full(size, 0xFF, np.uint8)
        self._memory[memory.ctypes.data] = self._gpu, memory
        return _OK, memory.ctypes.data

    cuMemHostAlloc = cuMemAllocAsync

    def cuMemFreeAsync(self, address: int, _: object) -> Reply:
        del self._memory[address]
        return (_OK,)

    def cuPointerGetAttributes(self, count: int, wanted: object, address: int) -> Reply:
        gpu = self._owner(address)
        return _OK, [gpu is not None, gpu]

    def cuMemcpyHtoDAsync(self, target: int, source: int, size: int, _: object) -> Reply:
        if {self._owner(target), self._owner(source)} - {None, self._gpu}:
            return (cu.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
        ctypes.memmove(target, source, size)
        return (_OK,)

    cuMemcpyDtoHAsync = cuMemcpyHtoDAsync

    def _owner(self, address: int) -> int | None:
        blocks = list(self._memory.items())
        return next((gpu for at, (gpu, each) in blocks if 0 <= address - at < len(each)), None)

    def _launch(self, config_address: int, kernel: int, _: int, extra: int) -> Any:
        gpu, entry = self._kernels[kernel]
        _, buffer, _, size, _ = (_Word * 5).from_address(extra)
        arguments = ctypes.string_at(buffer, _Word.from_address(size).value)
        words = packing(*entry.groups).unpack(arguments)
        if {self._gpu, *(self._owner(word) for word in words if word > 2**32)} - {None, gpu}:
            return cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        config = ctypes.string_at(config_address, _CONFIG.size)
        (blocks, shared_bytes, attributes, count), together = _CONFIG.unpack(config), 1
        each = self.cuOccupancyMaxActiveBlocksPerMultiprocessor(kernel, entry.threads, shared_bytes)
        room = min(each[1] * _ATTRIBUTES["MULTIPROCESSOR_COUNT"], self.most_together)
        for name, value in _ATTRIBUTE.iter_unpack(
            ctypes.string_at(attributes, count * _ATTRIBUTE.size)
        ):
            if name == cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE and value:
                together = blocks
        if together > room:
            return cu.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
        rest = iter(words)
        body = functools.partial(entry.function, *(_unpacked(g, rest) for g in entry.groups))
        shared = [Block(entry.threads) for _ in range(together)]
        shape = blocks // together, (entry.threads, together), 0, together * shared_bytes
        with self._one_kernel_at_a_time:
            # The simulator polls its threads, and would keep each waiting for 5 ms at a barrier.
            interval = sys.getswitchinterval()
            sys.setswitchinterval(1e-5)
            try:
                cuda.jit(as_thread)[shape](body, shared, shared_bytes)
            finally:
                sys.setswitchinterval(interval)
        return _OK


def _callback(arity: int, function: Callable[..., Any]) -> Any:
    """Make a C function of words from `function`, which returns a status."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[_Word] * arity)
    return prototype(functools.partial(_status_of, function))


def _status_of(function: Callable[..., Any], *words: int) -> int:
    try:
        return int(function(*words))
    except BaseException:  # It cannot pass through C.
        traceback.print_exc()
        return int(cu.CUresult.CUDA_ERROR_LAUNCH_FAILED)


def _store(address: int, reply: Reply) -> Any:
    status, _Word.from_address(address).value = reply
    return status


def _unpacked(group: Any, words: Iterator[Any]) -> Any:
    """Read the next `words` as a `group`. Floats are NumPy's, which divide by 0 as a GPU does."""
    fields = (next(words) for _ in group._fields)
    return group(*(np.float64(field) if type(field) is float else field for field in fields))


api = _Api()
