"""One GPU, through CUDA's driver API.

Allocations go on the legacy default stream, 0, which orders them among threads. So do the kernels
that use them; one that uses only its caller's memory may go on the caller's stream. Every call
leaves the thread's current context, and so torch's current device, as it found it.
"""

import functools
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from bnserve_kernels.cuda.arguments import HOPPER, SYMBOL, THREADS, Entry, Grid, Machine
from bnserve_kernels.cuda.target import Cache, api, native
from bnserve_kernels.errors import Error, FailedPrecondition, ResourceExhausted

_OLDEST = (8, 0)
_API_VERSION = 12000
_DEFAULT = cu.CUstream(0)
_NO_ROOM = cu.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE


def checked(status: Any, *values: Any) -> Any:
    """Raise the error for a status of the driver, or return the first value that came with it."""
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise ResourceExhausted("the GPU is out of memory", "DEVICE_MEMORY")
    if status:
        raise Error(f"CUDA failed with {cu.CUresult(status).name}")
    return values[0] if values else None


def gpu_of(address: int) -> int | None:
    """Return the number of the GPU whose memory `address` is in, or None if no GPU can read it."""
    wanted = [
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    ]
    kind, gpu = checked(*api.cuPointerGetAttributes(len(wanted), wanted, address))
    return int(gpu) if kind else None


class Driver:
    def __init__(self, gpu: int) -> None:
        checked(*api.cuInit(0))
        self._device = device = checked(*api.cuDeviceGet(gpu))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(checked(*api.cuDeviceGetAttribute(key, device)))

        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < _OLDEST:
            raise FailedPrecondition(f"its compute capability is {capability}, below {_OLDEST}")
        if not attribute("COOPERATIVE_LAUNCH"):
            raise FailedPrecondition("its driver has no cooperative launch")
        self._overlaps = capability >= HOPPER
        self._most_shared = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._cache = Cache(capability)
        self._functions = [
            int(checked(*api.cuGetProcAddress(name.encode(), _API_VERSION, 0)))
            for name in native.FUNCTIONS
        ]
        self.machine = Machine(
            threads=min(THREADS, attribute("MAX_THREADS_PER_BLOCK")),
            warp=attribute("WARP_SIZE"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"),
            memory_bytes=checked(*api.cuDeviceTotalMem(device)),
        )

    @functools.cached_property
    def _context(self) -> Any:
        """Made on first use: it takes memory, and a process may use only some other GPU."""
        return checked(*api.cuDevicePrimaryCtxRetain(self._device))

    def _call(self, function: Any, *arguments: Any) -> Any:
        checked(*api.cuCtxPushCurrent(self._context))
        try:
            return checked(*function(*arguments))
        finally:
            api.cuCtxPopCurrent()

    def load(self, entry: Entry) -> Any:
        module = self._call(api.cuModuleLoadData, self._cache.cubin(entry))
        function = self._call(api.cuModuleGetFunction, module, SYMBOL.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call(api.cuFuncSetAttribute, function, limit, self._most_shared)
        return function

    def resident_blocks(self, kernel: Any, shared_bytes: int) -> int:
        """Count the blocks of `kernel` that the whole GPU can run at one time."""
        occupancy, machine = api.cuOccupancyMaxActiveBlocksPerMultiprocessor, self.machine
        each = self._call(occupancy, kernel, machine.threads, shared_bytes)
        return max(int(each) * machine.multiprocessors, 1)

    def launcher(self, kernel: Any, grid: Grid, stream: int = 0) -> Callable[[bytes], int]:
        """Return a function that queues `kernel` on its packed arguments, and gives the status."""
        config, attributes = cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = grid.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.machine.threads, 1, 1
        config.sharedMemBytes, config.hStream = grid.shared_bytes, cu.CUstream(stream)

        def attribute(name: str) -> Any:
            attributes.append(cu.CUlaunchAttribute())
            attributes[-1].id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attributes[-1].value

        if grid.together > 1:
            attribute("COOPERATIVE").cooperative = 1
        if self._overlaps:
            attribute(
                "PROGRAMMATIC_STREAM_SERIALIZATION"
            ).programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        launch = native.pack_launch(
            self._functions, int(self._context), config.getPtr(), int(kernel)
        )
        start = functools.partial(native.start, launch)
        vars(start)["config"] = config  # `launch` has only its address.
        return start

    def require_smaller_grid(self, status: int, grid: Grid) -> None:
        """Raise a launch's error, unless it is that so many blocks cannot run together.

        MPS and green contexts give a stream only some of the multiprocessors.
        """
        if status != _NO_ROOM or grid.together == 1:
            checked(status)

    def allocate(self, size: int) -> int:
        return int(self._call(api.cuMemAllocAsync, size, _DEFAULT))

    def free(self, address: int) -> None:
        self._call(api.cuMemFreeAsync, address, _DEFAULT)

    def allocate_pinned(self, size: int) -> int:
        return int(self._call(api.cuMemHostAlloc, size, 0))

    def to_device(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(api.cuMemcpyHtoDAsync, target, source, size, stream)

    def to_host(self, target: int, source: int, size: int, stream: int) -> None:
        self._call(api.cuMemcpyDtoHAsync, target, source, size, stream)

    def new_stream(self) -> int:
        return int(self._call(api.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def order(self, earlier: int, later: int) -> None:
        """Make what is queued on `later` from now on wait for what is on `earlier` now."""
        event = self._call(api.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        try:
            self._call(api.cuEventRecord, event, earlier)
            self._call(api.cuStreamWaitEvent, later, event, 0)
        finally:
            self._call(api.cuEventDestroy, event)

    def synchronize(self, stream: int) -> None:
        self._call(api.cuStreamSynchronize, stream)
