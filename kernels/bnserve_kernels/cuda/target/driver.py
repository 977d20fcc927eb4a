"""The first visible GPU, through CUDA's driver API.

Allocations go on the legacy default stream, 0, which orders them among threads. So do the kernels
that use them; one that uses only its caller's memory may go on the caller's stream.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from bnserve_kernels.cuda.arguments import THREADS, Entry, Grid, Machine
from bnserve_kernels.cuda.target.compile import SYMBOL, Cache
from bnserve_kernels.errors import Error, FailedPrecondition, ResourceExhausted

_OLDEST = (8, 0)
_DEFAULT = cu.CUstream(0)
_MOST_ARGUMENT_BYTES = 512


def _checked(status: Any, *values: Any) -> Any:
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise ResourceExhausted("the GPU is out of memory", "DEVICE_MEMORY")
    if status:
        raise Error(f"CUDA failed with {status.name}")
    return values[0] if values else None


class _Arguments(threading.local):
    """A launch's arguments as one packed buffer, which the driver copies."""

    def __init__(self) -> None:
        self._bytes = (ctypes.c_char * _MOST_ARGUMENT_BYTES)()
        size = ctypes.c_size_t()
        self._extra = (ctypes.c_size_t * 5)(
            cu.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT,
            ctypes.addressof(self._bytes),
            cu.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
            ctypes.addressof(size),
            cu.CU_LAUNCH_PARAM_END_AS_INT,
        )
        self.parts = self._bytes, size, ctypes.addressof(self._extra)


class Driver:
    def __init__(self) -> None:
        _checked(*cu.cuInit(0))
        device = _checked(*cu.cuDeviceGet(0))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(*cu.cuDeviceGetAttribute(key, device)))

        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < _OLDEST:
            raise FailedPrecondition(f"its compute capability is {capability}, below {_OLDEST}")
        self._context = _checked(*cu.cuDevicePrimaryCtxRetain(device))
        self._arguments = _Arguments()
        self._most_shared = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._cache = Cache(capability)
        self.machine = Machine(
            threads=THREADS,
            warp=attribute("WARP_SIZE"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            memory_bytes=_checked(*cu.cuDeviceTotalMem(device)),
        )

    def _call(self, function: Any, *arguments: Any) -> Any:
        _checked(*cu.cuCtxSetCurrent(self._context))
        return _checked(*function(*arguments))

    def load(self, entry: Entry) -> Any:
        module = self._call(cu.cuModuleLoadData, self._cache.cubin(entry))
        function = self._call(cu.cuModuleGetFunction, module, SYMBOL.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(cu.cuFuncSetAttribute, function, limit, self._most_shared)
        return function

    def launcher(self, kernel: Any, grid: Grid, stream: int = 0) -> Callable[[bytes], None]:
        """Return a function that queues `kernel` on its packed arguments."""
        config, context, local = cu.CUlaunchConfig(), self._context, self._arguments
        config.gridDimX, config.gridDimY, config.gridDimZ = grid.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.machine.threads, 1, 1
        config.sharedMemBytes, config.hStream = grid.shared_bytes, cu.CUstream(stream)
        make_current, launch = cu.cuCtxSetCurrent, cu.cuLaunchKernelEx

        def start(arguments: bytes) -> None:
            buffer, size, extra = local.parts
            buffer.raw, size.value = arguments, len(arguments)
            make_current(context)
            (status,) = launch(config, kernel, 0, extra)
            if status:
                _checked(status)

        return start

    def allocate(self, size: int) -> int:
        return int(self._call(cu.cuMemAllocAsync, size, _DEFAULT))

    def free(self, address: int) -> None:
        self._call(cu.cuMemFreeAsync, address, _DEFAULT)

    def allocate_pinned(self, size: int) -> int:
        return int(self._call(cu.cuMemHostAlloc, size, 0))

    def owns(self, address: int) -> bool:
        """Say whether `address` is in memory that this GPU can read."""
        wanted = [
            cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        ]
        kind, device = self._call(cu.cuPointerGetAttributes, len(wanted), wanted, address)
        return bool(kind and device == 0)

    def to_device(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(cu.cuMemcpyHtoDAsync, target, source, size, stream)

    def to_host(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(cu.cuMemcpyDtoHAsync, target, source, size, stream)

    def new_stream(self) -> int:
        return int(self._call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def order(self, earlier: int, later: int) -> None:
        """Make what is queued on `later` from now on wait for what is on `earlier` now."""
        event = self._call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            self._call(cu.cuEventRecord, event, earlier)
            self._call(cu.cuStreamWaitEvent, later, event, 0)
        finally:
            self._call(cu.cuEventDestroy, event)

    def synchronize(self, stream: int) -> None:
        self._call(cu.cuStreamSynchronize, stream)
