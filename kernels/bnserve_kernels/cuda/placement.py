"""The memory half of the `Device` protocol: getting arrays to the kernels, and results back."""

import itertools
import math

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import FLOAT64, FLOATS, DType, Shape, TensorLike, as_array
from bnserve_kernels.cuda.arguments import (
    COPY_GROUPS,
    COPY_RANK,
    KINDS,
    VECTOR_BYTES,
    Grid,
    packing,
)
from bnserve_kernels.cuda.array import DeviceArray, empty, uploaded
from bnserve_kernels.cuda.borrow import borrow
from bnserve_kernels.cuda.launch import output_for, vector_strides
from bnserve_kernels.cuda.runtime import Runtime
from bnserve_kernels.device import Buffer
from bnserve_kernels.errors import invalid
from bnserve_kernels.layout import (
    Layout,
    Order,
    arranged,
    fits,
    is_dense,
    memory_order,
)
from bnserve_kernels.layout import empty as host_empty

_COPY = packing(*COPY_GROUPS)
_PACKED = {dtype: (dtype.itemsize,) for dtype in FLOATS}


class Placement:
    """Results go where `out` is. Without it they stay on the GPU if x and dy were both there."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def upload(self, value: TensorLike) -> DeviceArray:
        host = as_array("array", value)
        return uploaded(host, host.dtype, memory_order(host.shape, host.strides))

    def adopt(self, name: str, value: TensorLike) -> Buffer:
        array = borrow(name, value)
        return as_array(name, value) if array is None else array

    def vector(self, name: str, value: TensorLike, channels: Shape) -> Buffer:
        """Kernels read floats of any width. Host values stay on the host until a launch."""
        array = borrow(name, value)
        if array is None:
            return checks.vector(name, value, channels)
        shape = array.shape
        if shape == channels and array.strides == _PACKED.get(array.dtype):
            return array
        checks.vector_shape(name, shape, channels)
        packed = self._converted(array, shape, FLOAT64, tuple(range(len(shape))))
        packed.shape, packed.strides = channels, vector_strides(channels)
        return packed

    def arrange(self, buffer: Buffer, shape: Shape, dtype: DType, order: Order) -> Buffer:
        if type(buffer) is DeviceArray:
            if buffer.shape == shape and _fits(buffer, dtype, order):
                return buffer
            return self._converted(buffer, shape, dtype, order)
        if buffer.shape == shape:
            array = uploaded(buffer, dtype, order)
        else:
            array = self._converted(self.upload(buffer), shape, dtype, order)
        array.for_host = True
        return array

    def output(self, layout: Layout, out: TensorLike | None, *inputs: Buffer) -> Buffer:
        target = None if out is None else self._target(layout, out)
        if target is not None and _fits(target, layout.dtype, layout.order):
            gaps = (abs(target.address - array.address) for array in inputs)
            if all(gap == 0 or gap >= target.nbytes for gap in gaps):
                return target
        array = output_for(layout).take()
        if out is None:
            array.for_host = inputs[0].for_host or inputs[-1].for_host
            array.stream = inputs[0].stream
        else:
            array.for_host = target is None
        return array

    def deliver(self, layout: Layout, written: Buffer, out: TensorLike | None) -> Buffer:
        if written.for_host:
            direct = out is not None and fits(out, layout.dtype, layout.order)
            host: Buffer = out if direct else host_empty(layout.shape, layout.dtype, layout.order)
            written.download(host)
            if out is None:
                return arranged(host, layout.result_dtype, layout.result_order)
            if not direct:
                with np.errstate(over="ignore"):
                    np.copyto(out, host, casting="unsafe")
        elif out is None:
            if layout.result_dtype != layout.dtype or layout.result_order != layout.order:
                result = layout.shape, layout.result_dtype, layout.result_order
                written = self._converted(written, *result)
            written.stream = 0
            return written
        elif written is not out and written.owner is not out:
            self._copy(written, self.adopt("out", out))
        return out

    def _target(self, layout: Layout, out: TensorLike) -> DeviceArray | None:
        """`out`, checked: a view of it if it is on the GPU."""
        target = borrow("out", out)
        if target is None:
            checks.out(out, layout.shape, layout.result_dtype)
            return None
        checks.same_shape("out", target.shape, layout.shape)
        if target.dtype != layout.result_dtype:
            raise invalid("out", f"dtype {layout.result_dtype}", target.dtype)
        if not target.writable:
            raise invalid("out", "a writable array", "a read-only one")
        return target

    def _converted(
        self, source: DeviceArray, shape: Shape, dtype: DType, order: Order
    ) -> DeviceArray:
        target = empty(shape, dtype, order)
        target.stream = source.stream
        self._copy(source, target)
        return target

    def _copy(self, source: DeviceArray, target: DeviceArray) -> None:
        """Broadcast `source` into `target`. Axes beyond the kernel's rank take a launch each."""
        if not target.size:
            return
        runtime = self.runtime
        axes = _joined_axes(source, target) + [(1, 0, 0)] * COPY_RANK
        fast = axes[:COPY_RANK]
        grid = Grid(-(-math.prod(axis[0] for axis in fast) // runtime.machine.threads), 1, 0)
        fixed = KINDS[source.dtype], KINDS[target.dtype], *itertools.chain(*fast)
        start = runtime.driver.launcher(runtime.kernel(None), grid)
        slow = [[(i * read, i * write) for i in range(n)] for n, read, write in axes[COPY_RANK:]]
        with runtime.ordered_with({source.stream, target.stream}):
            for offsets in itertools.product(*slow):
                ends = map(sum, zip((source.address, target.address), *offsets, strict=True))
                start(_COPY.pack(*ends, *fixed))


def _fits(array: DeviceArray, dtype: DType, order: Order) -> bool:
    return (
        array.dtype == dtype
        and not array.address % VECTOR_BYTES
        and is_dense(array.shape, array.strides, order, dtype.itemsize)
    )


def _joined_axes(source: DeviceArray, target: DeviceArray) -> list[tuple[int, int, int]]:
    """(size, source stride, target stride), the target's fastest first, and as few as possible."""
    given = (
        step if size > 1 else 0 for size, step in zip(source.shape, source.strides, strict=True)
    )
    reads = (0,) * (target.ndim - source.ndim) + tuple(given)
    axes: list[tuple[int, int, int]] = []
    for axis in reversed(memory_order(target.shape, target.strides)):
        size, read, write = target.shape[axis], reads[axis], target.strides[axis]
        if axes and (read, write) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        elif size > 1:
            axes.append((size, read, write))
    return axes
