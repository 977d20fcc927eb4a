"""`driver`, for Numba's simulator: a tiny GPU in host memory that does each thing at once."""

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_kernels.cuda.arguments import Entry, Machine
from bnserve_kernels.cuda.target import simulated_instructions
from bnserve_kernels.cuda.target.toolchain import cuda
from bnserve_kernels.errors import ResourceExhausted


class Driver:
    # So small that tensors of a few hundred elements need every kind of schedule.
    machine = Machine(threads=8, warp=4, multiprocessors=2, cache_bytes=2**15, memory_bytes=2**28)

    def __init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._one_kernel_at_a_time = threading.Lock()

    def load(self, entry: Entry) -> Any:
        return entry

    def launch(self, kernel: Any, blocks: int, shared_bytes: int, arguments: bytes) -> None:
        words = (arguments[at : at + 8] for at in range(0, len(arguments), 8))
        body = functools.partial(kernel.function, *_unpacked(kernel.example, words))
        simulated = cuda.jit(simulated_instructions.as_thread)
        with self._one_kernel_at_a_time:
            # The simulator polls its threads, and would keep each waiting for 5 ms at a barrier.
            interval = sys.getswitchinterval()
            sys.setswitchinterval(1e-5)
            try:
                simulated[blocks, kernel.threads, 0, shared_bytes](body)
            finally:
                sys.setswitchinterval(interval)

    def allocate(self, size: int) -> int:
        if size + sum(map(len, list(self._memory.values()))) > self.machine.memory_bytes:
            raise ResourceExhausted("the simulated GPU is out of memory", "DEVICE_MEMORY")
        # All ones is NaN in every float dtype, which exposes a read of what was never written.
        memory = np.full(size, 0xFF, np.uint8)
        self._memory[memory.ctypes.data] = memory
        return memory.ctypes.data

    allocate_pinned = allocate

    def free(self, address: int) -> None:
        del self._memory[address]

    def owns(self, address: int) -> bool:
        return any(0 <= address - at < len(memory) for at, memory in list(self._memory.items()))

    def to_device(self, target: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(target, source, size)

    to_host = to_device

    def new_stream(self) -> int:
        return 0

    def order(self, earlier: int, later: int) -> None:
        pass

    def synchronize(self, stream: int) -> None:
        pass


def _unpacked(example: Any, words: Iterator[bytes]) -> Any:
    """The next `words`, in the shape and types of `example`."""
    if isinstance(example, tuple):
        return getattr(example, "_make", tuple)([_unpacked(field, words) for field in example])
    if isinstance(example, float):
        return np.frombuffer(next(words), np.float64)[0]
    return struct.unpack("q", next(words))[0]
