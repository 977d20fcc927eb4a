"""The `Device` protocol on a GPU. Each operation is one launch, which nothing waits for."""

from typing import TYPE_CHECKING, Any

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.cuda.arguments import (
    BACKWARD,
    DTYPES,
    FIXED,
    I64,
    MASKED,
    REDUCE,
    WRITE,
    kinds_of,
)
from bnserve_kernels.cuda.array import DeviceArray
from bnserve_kernels.cuda.launch import Launch, launch_for
from bnserve_kernels.cuda.placement import Placement
from bnserve_kernels.device import Buffer, Epsilon
from bnserve_kernels.results import Count, simplest

if TYPE_CHECKING:
    from bnserve_kernels.batch import Batch

_VECTORS, _VARIANCE = 7, 3
"""How many vectors `Statistics` has, and which is the variance."""


class Cuda(Placement):
    def warm(self) -> None:
        self.runtime.warm()

    def moments(self, batch: "Batch") -> tuple[Count, Buffer, Buffer]:
        count, mean, variance = self._run(REDUCE, batch, [], (0.0, False))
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
        return self._run(WRITE, batch, [scale, bias, mean, variance], epsilon, y)[1]

    def forward(
        self, batch: "Batch", scale: Buffer | None, bias: Buffer | None, epsilon: Epsilon, y: Buffer
    ) -> tuple[Count, Buffer, Buffer, Buffer]:
        count, mean, variance, inv_std = self._run(REDUCE | WRITE, batch, [scale, bias], epsilon, y)
        return count, mean, variance, inv_std

    def gradient_sums(
        self, batch: "Batch", mean: Buffer, variance: Buffer, epsilon: Epsilon
    ) -> tuple[Count, Buffer, Buffer]:
        given = [None, None, mean, variance]
        count, dscale, dbias = self._run(BACKWARD | REDUCE, batch, given, epsilon)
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
        count, dscale, dbias = sums
        counts = np.full(batch.layout.channel_shape, count) if type(count) is int else count
        given = [scale, None, mean, variance, dscale, dbias, counts]
        self._run(BACKWARD | WRITE, batch, given, epsilon, dx)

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
        operation, given = BACKWARD | REDUCE | WRITE, [scale, None, mean, variance]
        if training:
            _, dscale, dbias = self._run(operation, batch, given, epsilon, dx)
            return dscale, dbias, None, None
        _, dscale, dbias, dmean, dvariance = self._run(operation | FIXED, batch, given, epsilon, dx)
        return dscale, dbias, dmean, dvariance

    def _run(
        self,
        operation: int,
        batch: "Batch",
        given: list[Any],
        epsilon: Epsilon,
        out: Buffer | None = None,
    ) -> list[Any]:
        """[count, *results]. `given` are the leading vectors of `Statistics`, on either side."""
        x, dy, mask = batch.x, batch.dy, batch.mask
        given += [None] * (_VECTORS - len(given))
        if type(given[_VARIANCE]) is np.ndarray:
            checks.not_negative("variance", given[_VARIANCE])
        launch = launch_for(batch.layout, operation if mask is None else operation | MASKED)
        vectors: list[Buffer] = [self.upload(v) if type(v) is np.ndarray else v for v in given]
        arrays = out, mask, x, dy, *vectors
        addresses = [array.address if array else 0 for array in arrays]
        with self.runtime.ordered_with({array.stream for array in arrays if array}):
            results = launch.queue(addresses, kinds_of(v and v.dtype for v in vectors), epsilon)

        if out.for_host if out else x.for_host or (dy and dy.for_host):
            return self._on_host(launch, results.address)
        if not launch.counted:
            return [launch.count, *launch.vectors(results)]
        place = results.address + launch.counted, launch.shape, launch.strides
        return [DeviceArray(results, *place, DTYPES[I64]), *launch.vectors(results)]

    def _on_host(self, launch: Launch, results: int) -> list[Any]:
        """[count, *results], in one copy."""
        host = np.empty((len(launch.offsets) + bool(launch.counted), *launch.shape))
        self.runtime.transfers.download(host, results)
        rows = [host[index, ...] for index in range(len(host))]
        return [simplest(rows.pop().view(np.int64)) if launch.counted else launch.count, *rows]
