"""Starting a kernel, and allocating what it writes."""

import functools
import math

from bnserve_kernels import job
from bnserve_kernels.arrays import FLOAT64, Shape
from bnserve_kernels.cuda.arguments import (
    BACKWARD,
    FIXED,
    MASKED,
    REDUCE,
    WRITE,
    Statistics,
    Tensors,
    packing,
)
from bnserve_kernels.cuda.array import DeviceArray
from bnserve_kernels.cuda.memory import Block
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.cuda.tiling import configure
from bnserve_kernels.device import Buffer
from bnserve_kernels.layout import Layout, dense_strides

_CALL = packing(Tensors, Statistics)
_FLAGS = {
    job.MOMENTS: REDUCE,
    job.NORMALIZE: WRITE,
    job.GRADIENT_SUMS: BACKWARD | REDUCE,
    job.INPUT_GRADIENT: BACKWARD | WRITE,
    job.FROZEN_GRADIENT: BACKWARD | WRITE | FIXED,
}
"""The kernel's flags for each part of a job's operation."""
Epsilon = tuple[float, bool]
"""ε, and whether it sits outside the root."""


class Launch:
    """Runs one operation on tensors of one layout, with its kernel and grid worked out once."""

    def __init__(
        self, layout: Layout, operation: int, stream: int = 0, masked: bool = False
    ) -> None:
        flags = MASKED if masked else 0
        for part, bits in _FLAGS.items():
            flags |= bits if operation & part else 0
        gpu, row = runtime(), max(layout.channels, 1) * FLOAT64.itemsize
        config, end = configure(gpu.machine, layout, flags), len(job.results_of(operation)) * row
        self.count = layout.outer * layout.inner
        self.offsets = tuple(range(0, end, row))
        self.counted = end if masked and flags & REDUCE else 0
        """The offset of the counts, which a mask makes the first pass write; otherwise 0."""
        self.shape, self.strides = layout.channel_shape, vector_strides(layout.channel_shape)
        self._results = gpu.pool.free_list(end + row * bool(self.counted))
        self.partials_bytes = config.partials_bytes
        self._partials = (
            gpu.pool.free_list(config.partials_bytes) if config.partials_bytes else None
        )
        self._flags, self._launch_ids, self._fixed = flags, gpu.launch_ids, config.arguments
        self._start = gpu.driver.launcher(gpu.kernel(config.variant), config.grid, stream)
        self._empty = not layout.channels

    def queue(self, addresses: list[int], kinds: int, epsilon: Epsilon) -> Block:
        """Start the kernel, and return the memory of its results.

        `addresses` are those of out, mask, x, dy, and then the vectors of `Statistics`.
        """
        results = self._results.take()
        partials = results if self._partials is None else self._partials.take()
        self.start(addresses, kinds, epsilon, results.address, partials.address)
        return results

    def start(
        self, addresses: list[int], kinds: int, epsilon: Epsilon, results: int, partials: int
    ) -> None:
        """Start the kernel, with the caller's memory for its results and for `partials_bytes`."""
        arguments = _CALL.pack(
            partials, next(self._launch_ids), *addresses, epsilon[0], results,
            self.counted and results + self.counted, kinds, bool(epsilon[1]), self._flags,
        )  # fmt: skip
        if not self._empty:
            self._start(self._fixed + arguments)

    def vectors(self, results: Block) -> list[Buffer]:
        first, shape, strides = results.address, self.shape, self.strides
        return [DeviceArray(results, first + at, shape, strides, FLOAT64) for at in self.offsets]


class Output:
    """Allocates y or dx, dense in a layout."""

    def __init__(self, layout: Layout) -> None:
        shape, itemsize = layout.shape, layout.dtype.itemsize
        self._free_list = runtime().pool.free_list(math.prod(shape) * itemsize)
        self._shape, self._dtype = shape, layout.dtype
        self._strides = dense_strides(shape, layout.order, itemsize)

    def take(self) -> Buffer:
        block = self._free_list.take()
        return DeviceArray(block, block.address, self._shape, self._strides, self._dtype)


launch_for = functools.lru_cache(maxsize=4096)(Launch)
output_for = functools.lru_cache(maxsize=4096)(Output)


def vector_strides(channels: Shape) -> Shape:
    return dense_strides(channels, tuple(range(len(channels))), FLOAT64.itemsize)
