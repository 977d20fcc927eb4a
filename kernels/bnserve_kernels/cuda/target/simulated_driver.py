"""The driver for Numba's simulator: a tiny GPU in host memory that does each thing at once."""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import cuda

from bnserve_kernels.arrays import Array
from bnserve_kernels.cuda.arguments import Entry, Grid, Machine, packing
from bnserve_kernels.cuda.target.simulated_instructions import Block, as_thread
from bnserve_kernels.errors import ResourceExhausted


class Driver:
    # So small that tensors of a few hundred elements need every kind of schedule.
    machine = Machine(
        threads=8,
        warp=4,
        multiprocessors=2,
        shared_bytes=228 * 32,
        memory_bytes=2**28,
    )

    def __init__(self) -> None:
        self._memory: dict[int, Array] = {}
        self._one_kernel_at_a_time = threading.Lock()

    def load(self, entry: Entry) -> Any:
        return entry

    def launcher(self, kernel: Any, grid: Grid, stream: int = 0) -> Callable[[bytes], None]:
        return functools.partial(self._launch, kernel, grid)

    def _launch(self, kernel: Any, grid: Grid, arguments: bytes) -> None:
        blocks, together, shared_bytes = grid
        words = iter(packing(*kernel.groups).unpack(arguments))
        body = functools.partial(
            kernel.function, *(_unpacked(group, words) for group in kernel.groups)
        )
        shared = [Block(kernel.threads) for _ in range(together)]
        simulated = cuda.jit(as_thread)
        with self._one_kernel_at_a_time:
            # The simulator polls its threads, and would keep each waiting for 5 ms at a barrier.
            interval = sys.getswitchinterval()
            sys.setswitchinterval(1e-5)
            try:
                simulated[
                    blocks // together, (kernel.threads, together), 0, together * shared_bytes
                ](body, shared, shared_bytes)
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


def _unpacked(group: Any, words: Iterator[Any]) -> Any:
    """Read the next `words` as a `group`. Floats are NumPy's, which divide by 0 as a GPU does."""
    fields = (next(words) for _ in group._fields)
    return group(*(np.float64(field) if type(field) is float else field for field in fields))
