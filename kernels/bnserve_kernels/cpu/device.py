"""The `Device` protocol on NumPy arrays."""

from typing import Any

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels import layout as layouts
from bnserve_kernels.arrays import Array, DType, Shape, TensorLike, Vector, as_array
from bnserve_kernels.batch import Batch
from bnserve_kernels.cpu.call import POOL, call_for, new_output
from bnserve_kernels.cpu.job import (
    FROZEN_GRADIENT,
    GRADIENT_SUMS,
    INPUT_GRADIENT,
    MOMENTS,
    NORMALIZE,
)
from bnserve_kernels.device import Epsilon
from bnserve_kernels.layout import Layout, Order
from bnserve_kernels.results import Count
from bnserve_kernels.threads import get_threads


class Cpu:
    adopt = staticmethod(as_array)
    vector = staticmethod(checks.vector)

    def warm(self) -> None:
        POOL.seats(get_threads())

    def arrange(self, buffer: Array, shape: Shape, dtype: DType, order: Order) -> Array:
        whole = buffer if buffer.shape == shape else np.broadcast_to(buffer, shape)
        return layouts.arranged(whole, dtype, order)

    def output(self, layout: Layout, out: TensorLike | None, *inputs: Array) -> Array:
        if out is not None:
            array = checks.out(out, layout.shape, layout.result_dtype)
            if layouts.fits(array, layout.dtype, layout.order) and all(
                _same_or_apart(array, other) for other in inputs
            ):
                return array
        return new_output(layout)

    def deliver(self, layout: Layout, written: Array, out: Array | None) -> Array:
        if out is None:
            if layout.native:
                return written
            return layouts.arranged(written, layout.result_dtype, layout.result_order)
        if written is not out:
            with np.errstate(over="ignore"):
                np.copyto(out, written, casting="unsafe")
        return out

    def moments(self, batch: Batch) -> tuple[Count, Vector, Vector]:
        mean, variance = _vector(batch), _vector(batch)
        return _run(MOMENTS, batch, None, mean, variance), mean, variance

    def normalize(
        self,
        batch: Batch,
        mean: Vector,
        variance: Vector,
        scale: Vector | None,
        bias: Vector | None,
        epsilon: Epsilon,
        y: Array,
    ) -> Vector:
        inv_std = _vector(batch)
        _run(NORMALIZE, batch, y, mean, variance, scale, bias, *epsilon, inv_std)
        return inv_std

    def forward(
        self, batch: Batch, scale: Vector | None, bias: Vector | None, epsilon: Epsilon, y: Array
    ) -> tuple[Count, Vector, Vector, Vector]:
        mean, variance, inv_std = _vector(batch), _vector(batch), _vector(batch)
        count = _run(MOMENTS | NORMALIZE, batch, y, mean, variance, scale, bias, *epsilon, inv_std)
        return count, mean, variance, inv_std

    def gradient_sums(
        self, batch: Batch, mean: Vector, variance: Vector, epsilon: Epsilon
    ) -> tuple[Count, Vector, Vector]:
        dscale, dbias = _vector(batch), _vector(batch)
        given = (mean, variance, None, None, *epsilon)
        return _run(GRADIENT_SUMS, batch, None, *given, None, dscale, dbias), dscale, dbias

    def input_gradient(
        self,
        batch: Batch,
        mean: Vector,
        variance: Vector,
        scale: Vector | None,
        epsilon: Epsilon,
        sums: tuple[Count, Vector, Vector],
        dx: Array,
    ) -> None:
        given, (count, dscale, dbias) = (mean, variance, scale, None, *epsilon), sums
        _run(INPUT_GRADIENT, batch, dx, *given, None, dscale, dbias, count=count)

    def backward(
        self,
        batch: Batch,
        mean: Vector,
        variance: Vector,
        scale: Vector | None,
        epsilon: Epsilon,
        training: bool,
        dx: Array,
    ) -> tuple[Vector, Vector, Vector | None, Vector | None]:
        dscale, dbias = _vector(batch), _vector(batch)
        dmean, dvariance = (None, None) if training else (_vector(batch), _vector(batch))
        operation = GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT)
        gradients = (dscale, dbias, dmean, dvariance)
        _run(operation, batch, dx, mean, variance, scale, None, *epsilon, None, *gradients)
        return gradients


def _same_or_apart(out: Array, other: Array) -> bool:
    """The kernels read each element before they write it, but in no set order."""
    apart = out is other or not np.may_share_memory(out, other)
    return apart or out.ctypes.data == other.ctypes.data


def _vector(batch: Batch) -> Vector:
    return np.empty(batch.layout.channel_shape)


def _run(operation: int, batch: Batch, *fields: Any, **named: Any) -> Count:
    """`fields` are those of `Call.run`, from `out` on."""
    return call_for(batch.layout, operation).run(batch.x, batch.dy, batch.mask, *fields, **named)
