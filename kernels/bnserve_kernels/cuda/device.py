"""The `Device` protocol on a GPU. Each operation is one launch, which nothing waits for."""

import functools
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import FLOAT64, Shape
from bnserve_kernels.cuda.arguments import DTYPES, F64, I64, KIND_BITS, KINDS
from bnserve_kernels.cuda.array import DeviceArray
from bnserve_kernels.cuda.placement import Placement
from bnserve_kernels.cuda.plan import BACKWARD, MASKED, REDUCE, WRITE, Plan, plan_for
from bnserve_kernels.cuda.runtime import Runtime
from bnserve_kernels.device import Buffer, Epsilon
from bnserve_kernels.layout import Layout, dense_strides
from bnserve_kernels.results import Count, simplest

if TYPE_CHECKING:
    from bnserve_kernels.batch import Batch

_CALL = struct.Struct("6q7q2d5q")
"""`Tensors` and `Statistics`."""
_NO_SUMS = 0, None, None


class Cuda(Placement):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._prepared = functools.lru_cache(maxsize=4096)(self._prepare)

    def warm(self) -> None:
        self.runtime.warm()

    def moments(self, batch: "Batch") -> tuple[Count, Buffer, Buffer]:
        count, (mean, variance) = self._run(REDUCE, batch, 2, (None,) * 4, (0.0, False))
        return count, mean, variance

    def normalize(
        self,
        batch: "Batch",
        mean: Buffer,
        variance: Buffer,
        scale: Buffer | None,
        bias: Buffer | None,
        epsilon: Epsilon,
        y: Buffer,
    ) -> Buffer:
        return self._run(WRITE, batch, 1, (mean, variance, scale, bias), epsilon, y)[1][0]

    def forward(
        self, batch: "Batch", scale: Buffer | None, bias: Buffer | None, epsilon: Epsilon, y: Buffer
    ) -> tuple[Count, Buffer, Buffer, Buffer]:
        count, vectors = self._run(REDUCE | WRITE, batch, 3, (None, None, scale, bias), epsilon, y)
        return count, vectors[0], vectors[1], vectors[2]

    def gradient_sums(
        self, batch: "Batch", mean: Buffer, variance: Buffer, epsilon: Epsilon
    ) -> tuple[Count, Buffer, Buffer]:
        given = mean, variance, None, None
        count, (dscale, dbias) = self._run(BACKWARD | REDUCE, batch, 2, given, epsilon)
        return count, dscale, dbias

    def input_gradient(
        self,
        batch: "Batch",
        mean: Buffer,
        variance: Buffer,
        scale: Buffer | None,
        epsilon: Epsilon,
        sums: tuple[Count, Buffer, Buffer],
        dx: Buffer,
    ) -> None:
        self._run(BACKWARD | WRITE, batch, 0, (mean, variance, scale, None), epsilon, dx, sums)

    def backward(
        self,
        batch: "Batch",
        mean: Buffer,
        variance: Buffer,
        scale: Buffer | None,
        epsilon: Epsilon,
        training: bool,
        dx: Buffer,
    ) -> tuple[Buffer, Buffer, Buffer | None, Buffer | None]:
        operation, given = BACKWARD | REDUCE | WRITE, (mean, variance, scale, None)
        _, vectors = self._run(operation, batch, 2 if training else 4, given, epsilon, dx)
        dscale, dbias, dmean, dvariance = vectors + [None, None] if training else vectors
        return dscale, dbias, dmean, dvariance

    def _prepare(self, layout: Layout, operation: int) -> tuple[Plan | None, Any, Shape]:
        """(plan, kernel, strides of a per-channel vector)."""
        shape = layout.channel_shape
        strides = dense_strides(shape, tuple(range(len(shape))), FLOAT64.itemsize)
        if not layout.channels:
            return None, None, strides
        plan = plan_for(self.runtime.machine, layout, operation)
        return plan, self.runtime.kernel(plan.variant), strides

    def _run(
        self,
        operation: int,
        batch: "Batch",
        rows: int,
        given: tuple[Buffer | None, ...],
        epsilon: Epsilon,
        out: Buffer | None = None,
        sums: tuple[Count, Buffer | None, Buffer | None] | None = None,
    ) -> tuple[Count, list[Buffer]]:
        """Launch on the `given` (mean, variance, scale, bias): (count, `rows` new vectors)."""
        runtime, layout, x, dy, mask = self.runtime, batch.layout, batch.x, batch.dy, batch.mask
        if type(given[1]) is np.ndarray:
            checks.not_negative("variance", given[1])
        plan, kernel, strides = self._prepared(layout, operation + MASKED * (mask is not None))
        count: Any = layout.outer * layout.inner
        counted = bool(mask is not None and operation & REDUCE)
        row = layout.channels * FLOAT64.itemsize
        results = runtime.pool.take((rows + counted) * row)
        first = results.address

        # Whatever is uploaded must live until the launch is queued.
        arrays = [x, dy, mask, out, *given]
        if sums is not None:
            count = sums[0]
            arrays += sums[1], sums[2], None if type(count) is int else count
        addresses, streams = [0] * 11, set()
        for index, array in enumerate(arrays):
            if array is not None:
                if type(array) is not DeviceArray:
                    arrays[index] = array = self.upload(array)
                address = array.address
                addresses[index] = (
                    address << KIND_BITS | KINDS[array.dtype] if 3 < index < 10 else address
                )
                if array.stream:
                    streams.add(array.stream)
        if operation & REDUCE:
            at = 8 if operation & BACKWARD else 4
            addresses[at : at + 2] = first << KIND_BITS | F64, (first + row) << KIND_BITS | F64
            addresses[10] = first + rows * row if counted else 0

        if plan is not None:
            partials = runtime.pool.take(plan.partials_bytes) if plan.partials_bytes else results
            arguments = _CALL.pack(
                *addresses[:4], partials.address, runtime.counters, *addresses[4:],
                count if type(count) is int else 0, epsilon[0], bool(epsilon[1]), rows != 4,
                first, addresses[10], first + 2 * row if operation & REDUCE else first,
            )  # fmt: skip
            runtime.launch(
                kernel, plan.blocks, plan.shared_bytes, plan.arguments + arguments, streams
            )

        shape = layout.channel_shape
        if (x.for_host or (dy is not None and dy.for_host)) if out is None else out.for_host:
            host = np.empty((rows + counted, *shape))
            runtime.transfers.download(host, first)
            count = simplest(host[-1, ...].view(np.int64)) if counted else count
            return count, [host[index, ...] for index in range(rows)]
        if counted:
            count = DeviceArray(runtime, results, addresses[10], shape, strides, DTYPES[I64])
        return count, [
            DeviceArray(runtime, results, first + index * row, shape, strides, FLOAT64)
            for index in range(rows)
        ]
