"""The `Device` protocol on a GPU. Each job is one launch, which nothing waits for."""

import itertools
import math
from typing import Any

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import FLOAT64, FLOATS, DType, Shape, TensorLike, as_array
from bnserve_kernels.cuda import fastpath
from bnserve_kernels.cuda.arguments import (
    COPY_GROUPS,
    COPY_RANK,
    DTYPES,
    I64,
    INPUTS,
    KINDS,
    VECTOR_BYTES,
    Grid,
    kinds_of,
    packing,
)
from bnserve_kernels.cuda.array import Allocator, DeviceArray, borrow, uploaded
from bnserve_kernels.cuda.launch import Launch, launch_for, output_for, vector_strides
from bnserve_kernels.cuda.runtime import runtime
from bnserve_kernels.cuda.target.driver import checked
from bnserve_kernels.device import Buffer
from bnserve_kernels.errors import invalid
from bnserve_kernels.job import INPUT_GRADIENT, Job
from bnserve_kernels.layout import Layout, Order, delivered, fits, is_dense, memory_order
from bnserve_kernels.layout import empty as host_empty
from bnserve_kernels.results import simplest

_COPY = packing(*COPY_GROUPS)
_PACKED = {dtype: (dtype.itemsize,) for dtype in FLOATS}


class Cuda:
    """The back end on one GPU.

    Results go where `out` is. Without it they stay on the GPU if x and dy were both there.
    """

    fastpath = fastpath

    def __init__(self, gpu: int) -> None:
        self.gpu, self.runtime = gpu, runtime(gpu)

    def warm(self) -> None:
        self.runtime.warm()

    def upload(self, value: TensorLike) -> DeviceArray:
        host = as_array("array", value)
        return uploaded(self.gpu, host, host.dtype, memory_order(host.shape, host.strides))

    def adopt(self, name: str, value: TensorLike) -> Buffer:
        array = borrow(name, value)
        return as_array(name, value) if array is None else array

    def holding(self, x: Buffer) -> "Cuda":
        return Cuda(x.gpu) if isinstance(x, DeviceArray) and x.gpu != self.gpu else self

    def vector(self, name: str, value: TensorLike, channels: Shape) -> Buffer:
        """Check a vector. It keeps its float dtype on the GPU, or its place on the host."""
        array = borrow(name, value)
        if array is None:
            return checks.vector(name, value, channels)
        self._require_here(name, array)
        shape = array.shape
        if shape == channels and array.strides == _PACKED.get(array.dtype):
            return array
        checks.vector_shape(name, shape, channels)
        packed = self._converted(array, shape, FLOAT64, tuple(range(len(shape))))
        packed.form = packed.form._replace(shape=channels, strides=vector_strides(channels))
        return packed

    def arrange(self, buffer: Buffer, shape: Shape, dtype: DType, order: Order) -> Buffer:
        if isinstance(buffer, DeviceArray):
            self._require_here("dy and mask", buffer)
            if buffer.shape == shape and _fits(buffer, dtype, order):
                return buffer
            return self._converted(buffer, shape, dtype, order)
        if buffer.shape == shape:
            array = uploaded(self.gpu, buffer, dtype, order)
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
        array = output_for(self.gpu, layout).take()
        if out is None:
            array.for_host = inputs[0].for_host or inputs[-1].for_host
            array.stream = inputs[0].stream
        else:
            array.for_host = target is None
        return array

    def run(self, layout: Layout, job: Job) -> list[Any]:
        x, dy, mask, out, counts = job.x, job.dy, job.mask, job.out, job.counts
        if type(job.variance) is np.ndarray:
            checks.not_negative("variance", job.variance)
        if job.operation == INPUT_GRADIENT and counts is None:
            counts = np.full(layout.channel_shape, job.values)
        given = job.scale, job.bias, job.mean, job.variance, job.dscale, job.dbias, counts
        vectors: list[Buffer] = [self.upload(v) if type(v) is np.ndarray else v for v in given]
        kinds = kinds_of(vector and vector.dtype for vector in vectors)
        launch = launch_for(self.gpu, layout, job.operation, kinds, masked=mask is not None)
        arrays = out, mask, x, dy, *vectors
        target, *inputs = (array.address if array else 0 for array in arrays)
        with self.runtime.ordered_with({array.stream for array in arrays if array}):
            results = launch.queue(
                target, INPUTS.pack(*inputs), job.epsilon, bool(job.epsilon_outside)
            )

        first = results[0]
        if out.for_host if out else x.for_host or (dy and dy.for_host):
            return self._download(launch, first.address)
        if not launch.counted:
            return [launch.count, *results[: launch.rows]]
        form = launch.form._replace(dtype=DTYPES[I64])
        return [DeviceArray(first, first.address + launch.counted, form), *results]

    def deliver(self, layout: Layout, written: Buffer, out: TensorLike | None) -> Buffer:
        if written.for_host:
            direct = out is not None and fits(out, layout.dtype, layout.order)
            host: Buffer = out if direct else host_empty(layout.shape, layout.dtype, layout.order)
            written.download(host)
            return delivered(layout, host, out)
        if out is None:
            if layout.result_dtype != layout.dtype or layout.result_order != layout.order:
                result = layout.shape, layout.result_dtype, layout.result_order
                written = self._converted(written, *result)
            written.stream = 0
            return written
        if written is not out and written.owner is not out:
            self._copy(written, self.adopt("out", out))
        return out

    def _download(self, launch: Launch, results: int) -> list[Any]:
        """Bring a launch's count and per-channel results to the host, in one copy."""
        host = np.empty((launch.rows + bool(launch.counted), *launch.form.shape))
        self.runtime.transfers.download(host, results)
        rows = [host[index, ...] for index in range(len(host))]
        return [simplest(rows.pop().view(np.int64)) if launch.counted else launch.count, *rows]

    def _target(self, layout: Layout, out: TensorLike) -> DeviceArray | None:
        """Check `out`, and return a view of it if it is on the GPU."""
        target = borrow("out", out)
        if target is None:
            checks.out(out, layout.shape, layout.result_dtype)
            return None
        self._require_here("out", target)
        checks.same_shape("out", target.shape, layout.shape)
        if target.dtype != layout.result_dtype:
            raise invalid("out", f"dtype {layout.result_dtype}", target.dtype)
        if not target.writable:
            raise invalid("out", "a writable array", "a read-only one")
        return target

    def _require_here(self, name: str, array: DeviceArray) -> None:
        if array.gpu != self.gpu and array.size:
            raise invalid(name, f"GPU {self.gpu}, where x is, or the host", f"GPU {array.gpu}")

    def _converted(
        self, source: DeviceArray, shape: Shape, dtype: DType, order: Order
    ) -> DeviceArray:
        target = Allocator(self.gpu, shape, dtype, order).take()
        target.stream = source.stream
        self._copy(source, target)
        return target

    def _copy(self, source: DeviceArray, target: DeviceArray) -> None:
        """Broadcast `source` into `target`. Axes beyond the kernel's rank take a launch each."""
        if not target.size:
            return
        axes = _joined_axes(source, target) + [(1, 0, 0)] * COPY_RANK
        fast = axes[:COPY_RANK]
        grid = Grid(-(-math.prod(axis[0] for axis in fast) // self.runtime.machine.threads), 1, 0)
        fixed = KINDS[source.dtype], KINDS[target.dtype], *itertools.chain(*fast)
        start = self.runtime.driver.launcher(self.runtime.kernel(None), grid)
        slow = [[(i * read, i * write) for i in range(n)] for n, read, write in axes[COPY_RANK:]]
        with self.runtime.ordered_with({source.stream, target.stream}):
            for offsets in itertools.product(*slow):
                ends = map(sum, zip((source.address, target.address), *offsets, strict=True))
                checked(start(_COPY.pack(*ends, *fixed)))


def _fits(array: DeviceArray, dtype: DType, order: Order) -> bool:
    return (
        array.dtype == dtype
        and not array.address % VECTOR_BYTES
        and is_dense(array.shape, array.strides, order, dtype.itemsize)
    )


def _joined_axes(source: DeviceArray, target: DeviceArray) -> list[tuple[int, int, int]]:
    """List a copy's fewest axes as (size, source stride, target stride), the fastest first."""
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
