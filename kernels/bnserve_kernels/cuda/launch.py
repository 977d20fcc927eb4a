"""One operation on one layout, with all that can be worked out before its arrays are known."""

import functools
import math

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
from bnserve_kernels.cuda.plan import plan_for
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.device import Buffer, Epsilon
from bnserve_kernels.layout import Layout, dense_strides

_CALL = packing(Tensors, Statistics)
_RESULTS = {
    REDUCE: 2,
    WRITE: 1,
    REDUCE | WRITE: 3,
    BACKWARD | REDUCE: 2,
    BACKWARD | WRITE: 0,
    BACKWARD | REDUCE | WRITE: 2,
    BACKWARD | REDUCE | WRITE | FIXED: 4,
}
"""The float64 vectors that each operation writes, one after another."""


class Launch:
    def __init__(self, layout: Layout, operation: int, stream: int = 0) -> None:
        gpu, row = runtime(), max(layout.channels, 1) * FLOAT64.itemsize
        plan, end = plan_for(gpu.machine, layout, operation), _RESULTS[operation & ~MASKED] * row
        self.count = layout.outer * layout.inner
        self.offsets = tuple(range(0, end, row))
        self.counted = end if operation & MASKED and operation & REDUCE else 0
        """The offset of the counts, which a mask makes the first pass write; otherwise 0."""
        self.shape, self.strides = layout.channel_shape, vector_strides(layout.channel_shape)
        self._results = gpu.pool.shelf(end + row * bool(self.counted))
        self.mail_bytes = plan.mail_bytes
        self._mail = gpu.pool.shelf(plan.mail_bytes) if plan.mail_bytes else None
        self._operation, self._stamps, self._fixed = operation, gpu.stamps, plan.arguments
        self._start = gpu.driver.launcher(gpu.kernel(plan.variant), plan.grid, stream)
        self._empty = not layout.channels

    def queue(self, addresses: list[int], kinds: int, epsilon: Epsilon) -> Block:
        """Start the kernel, and return the memory of its results.

        `addresses` are those of out, mask, x, dy, and then the vectors of `Statistics`.
        """
        results = self._results.take()
        mail = results if self._mail is None else self._mail.take()
        self.start(addresses, kinds, epsilon, results.address, mail.address)
        return results

    def start(
        self, addresses: list[int], kinds: int, epsilon: Epsilon, results: int, mail: int
    ) -> None:
        """Start the kernel, with the caller's memory for its results and for `mail_bytes`."""
        arguments = _CALL.pack(
            mail, next(self._stamps), *addresses, epsilon[0], results,
            self.counted and results + self.counted, kinds, bool(epsilon[1]), self._operation,
        )  # fmt: skip
        if not self._empty:
            self._start(self._fixed + arguments)

    def vectors(self, results: Block) -> list[Buffer]:
        first, shape, strides = results.address, self.shape, self.strides
        return [DeviceArray(results, first + at, shape, strides, FLOAT64) for at in self.offsets]


class Output:
    """New memory for y or dx, dense in a layout."""

    def __init__(self, layout: Layout) -> None:
        shape, itemsize = layout.shape, layout.dtype.itemsize
        self._shelf = runtime().pool.shelf(math.prod(shape) * itemsize)
        self._shape, self._dtype = shape, layout.dtype
        self._strides = dense_strides(shape, layout.order, itemsize)

    def take(self) -> Buffer:
        block = self._shelf.take()
        return DeviceArray(block, block.address, self._shape, self._strides, self._dtype)


launch_for = functools.lru_cache(maxsize=4096)(Launch)
output_for = functools.lru_cache(maxsize=4096)(Output)


def vector_strides(channels: Shape) -> Shape:
    return dense_strides(channels, tuple(range(len(channels))), FLOAT64.itemsize)
