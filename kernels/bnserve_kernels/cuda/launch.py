"""Starting a kernel, and allocating what it writes."""

import functools

from bnserve_kernels import job
from bnserve_kernels.arrays import FLOAT64, DType, Shape
from bnserve_kernels.cuda.arguments import (
    BACKWARD,
    FIXED,
    KINDS,
    MASKED,
    REDUCE,
    WRITE,
    Grid,
    batchnorm_packing,
)
from bnserve_kernels.cuda.array import Allocator, DeviceArray, Form, PooledArray
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.cuda.tiling import configure
from bnserve_kernels.device import Buffer
from bnserve_kernels.layout import Layout, dense_strides

_pack = batchnorm_packing().pack
_FLAGS = {
    job.MOMENTS: REDUCE,
    job.NORMALIZE: WRITE,
    job.GRADIENT_SUMS: BACKWARD | REDUCE,
    job.INPUT_GRADIENT: BACKWARD | WRITE,
    job.FROZEN_GRADIENT: BACKWARD | WRITE | FIXED,
}
"""The kernel's flags for each part of a job's operation."""


class Launch:
    """Runs one operation on tensors of one layout, with its kernel and grid worked out once."""

    def __init__(
        self,
        gpu: int,
        layout: Layout,
        operation: int,
        kinds: int,
        *,
        masked: bool = False,
        stream: int = 0,
        results: DType = FLOAT64,
    ) -> None:
        """`kinds` are those of the per-channel inputs. Only `start` can write other `results`."""
        flags = MASKED if masked else 0
        for part, bits in _FLAGS.items():
            flags |= bits if operation & part else 0
        self._runtime, self._layout, self._stream = runtime(gpu), layout, stream
        self._flags, self._kinds, self._result_kind = flags, kinds, KINDS[results]
        self._launch_ids, pool = self._runtime.launch_ids, self._runtime.pool
        row, self.rows = max(layout.channels, 1) * FLOAT64.itemsize, len(job.results_of(operation))
        self.count = layout.outer * layout.inner
        self.counted = self.rows * row if masked and flags & REDUCE else 0
        """The offset of the counts, which a mask makes the first pass write; otherwise 0."""
        self.form = Form(layout.channel_shape, vector_strides(layout.channel_shape), FLOAT64, gpu)
        self._offsets = tuple(range(row, self.rows * row, row))
        self._results = pool.free_list((self.rows + bool(self.counted)) * row)

        self._config = config = configure(self._runtime.machine, layout, flags)
        self.partials_bytes = config.partials_bytes
        self._partials = pool.free_list(config.partials_bytes) if config.partials_bytes else None
        self._kernel = self._runtime.kernel(config.variant)
        self._fit(self._runtime.driver.resident_blocks(self._kernel, config.shared_bytes))

    def queue(self, out: int, inputs: bytes, epsilon: float, outside: bool) -> list[Buffer]:
        """Start the kernel, and return its per-channel results, which follow each other in memory.

        An operation that has none returns one vector all the same, with nothing written to it.
        """
        results, partials, form = self._results, self._partials, self.form
        address = results.take()
        first = PooledArray(results.idle, address, form)
        if partials is None:
            self.start(out, inputs, epsilon, outside, address, 0)
        else:
            scratch = partials.take()
            try:
                self.start(out, inputs, epsilon, outside, address, scratch)
            finally:
                partials.idle.append(scratch)
        vectors: list[Buffer] = [first]
        for offset in self._offsets:
            vectors.append(DeviceArray(first, address + offset, form))
        return vectors

    def start(
        self, out: int, inputs: bytes, epsilon: float, outside: bool, results: int, partials: int
    ) -> None:
        """Start the kernel, with the caller's memory for its results and for `partials_bytes`."""
        start, fixed, grid = self._fitted
        arguments = _pack(
            fixed, partials, next(self._launch_ids), out, inputs, epsilon, results,
            self.counted, self._kinds, self._result_kind, 1 if outside else 0, self._flags,
        )  # fmt: skip
        if grid and (status := start(arguments)):
            self._runtime.driver.require_smaller_grid(status, grid)
            self._fit(grid.together // 2)
            self.start(out, inputs, epsilon, outside, results, partials)

    def _fit(self, resident: int) -> None:
        """Make do with `resident` blocks at a time. The order of the sums stays the same."""
        config, machine = self._config, self._runtime.machine
        if config.group > resident:
            config = configure(machine, self._layout, self._flags, may_hold=False)
        grid: Grid = config.grid(resident)
        start = self._runtime.driver.launcher(self._kernel, grid, self._stream)
        self._fitted = start, config.arguments, grid if self._layout.channels else None


launch_for = functools.lru_cache(maxsize=4096)(Launch)


@functools.lru_cache(maxsize=4096)
def output_for(gpu: int, layout: Layout) -> Allocator:
    """Return the allocator of y or dx, dense in a layout."""
    return Allocator(gpu, layout.shape, layout.dtype, layout.order)


def vector_strides(channels: Shape) -> Shape:
    return dense_strides(channels, tuple(range(len(channels))), FLOAT64.itemsize)
