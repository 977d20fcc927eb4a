"""The `Device` protocol on NumPy arrays."""

import functools

import numpy as np
from numpy import empty

from bnserve_kernels import checks
from bnserve_kernels import layout as layouts
from bnserve_kernels.arrays import Array, DType, Shape, TensorLike, Vector, as_array
from bnserve_kernels.batch import Batch
from bnserve_kernels.cpu.job import (
    FROZEN_GRADIENT,
    GRADIENT_SUMS,
    INPUT_GRADIENT,
    MOMENTS,
    NORMALIZE,
    REDUCTIONS,
)
from bnserve_kernels.cpu.launch import launch
from bnserve_kernels.cpu.plan import Plan, plan_of
from bnserve_kernels.cpu.pool import Pool
from bnserve_kernels.device import Epsilon
from bnserve_kernels.layout import Layout, Order
from bnserve_kernels.results import Count, simplest
from bnserve_kernels.threads import get_threads

_POOL = Pool()


class Cpu:
    adopt = staticmethod(as_array)
    vector = staticmethod(checks.vector)

    def warm(self) -> None:
        _POOL.seats(get_threads())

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
        return layouts.empty(layout.shape, layout.dtype, layout.order)

    def deliver(self, layout: Layout, written: Array, out: Array | None) -> Array:
        if out is None:
            return layouts.arranged(written, layout.result_dtype, layout.result_order)
        if written is not out:
            with np.errstate(over="ignore"):
                np.copyto(out, written, casting="unsafe")
        return out

    def moments(self, batch: Batch) -> tuple[Count, Vector, Vector]:
        shape = batch.layout.channel_shape
        mean, variance = empty(shape), empty(shape)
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
        inv_std = empty(batch.layout.channel_shape)
        _run(NORMALIZE, batch, y, mean, variance, scale, bias, epsilon, inv_std)
        return inv_std

    def forward(
        self, batch: Batch, scale: Vector | None, bias: Vector | None, epsilon: Epsilon, y: Array
    ) -> tuple[Count, Vector, Vector, Vector]:
        shape = batch.layout.channel_shape
        mean, variance, inv_std = empty(shape), empty(shape), empty(shape)
        count = _run(MOMENTS | NORMALIZE, batch, y, mean, variance, scale, bias, epsilon, inv_std)
        return count, mean, variance, inv_std

    def gradient_sums(
        self, batch: Batch, mean: Vector, variance: Vector, epsilon: Epsilon
    ) -> tuple[Count, Vector, Vector]:
        shape = batch.layout.channel_shape
        dscale, dbias = empty(shape), empty(shape)
        count = _run(
            GRADIENT_SUMS, batch, None, mean, variance, None, None, epsilon, None, dscale, dbias
        )
        return count, dscale, dbias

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
        count, dscale, dbias = sums
        _run(
            INPUT_GRADIENT, batch, dx, mean, variance, scale, None, epsilon,
            dscale=dscale, dbias=dbias, count=count,
        )  # fmt: skip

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
        shape = batch.layout.channel_shape
        dscale, dbias = empty(shape), empty(shape)
        dmean, dvariance = (None, None) if training else (empty(shape), empty(shape))
        operation = GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT)
        _run(
            operation, batch, dx, mean, variance, scale, None, epsilon,
            None, dscale, dbias, dmean, dvariance,
        )  # fmt: skip
        return dscale, dbias, dmean, dvariance


def _same_or_apart(out: Array, other: Array) -> bool:
    return (
        out is other or not np.may_share_memory(out, other) or out.ctypes.data == other.ctypes.data
    )


@functools.lru_cache(maxsize=4096)
def _prepared(layout: Layout) -> tuple[Plan, Array, int]:
    """(plan, the same for compiled code, values in each channel)."""
    plan = plan_of(layout)
    return plan, np.array(plan, np.int64), layout.outer * layout.inner


def _run(
    operation: int,
    batch: Batch,
    out: Array | None,
    mean: Vector,
    variance: Vector,
    scale: Vector | None = None,
    bias: Vector | None = None,
    epsilon: Epsilon = (0.0, False),
    inv_std: Vector | None = None,
    dscale: Vector | None = None,
    dbias: Vector | None = None,
    dmean: Vector | None = None,
    dvariance: Vector | None = None,
    count: Count | None = None,
) -> Count:
    """Run one `Job`, and return the batch's count."""
    plan, packed, values = _prepared(batch.layout)
    counts = partials = seats = None
    threads = 1
    if count is not None:
        values, counts = (count, None) if isinstance(count, int) else (0, count)
    elif batch.mask is not None and operation & REDUCTIONS:
        counts = empty(batch.layout.channel_shape, np.int64)
    if plan.shared:
        threads = get_threads()
        seats = _POOL.seats(threads)
        if plan.slabs > 1 and operation & REDUCTIONS:
            partials = empty((plan.slabs, 3, plan.channels))
    # A plain tuple in the order of `Job` is ten times quicker to build than the named one.
    job = (
        operation, batch.x, batch.dy, batch.mask, out, mean, variance, scale, bias,
        epsilon[0], 1 if epsilon[1] else 0, inv_std, dscale, dbias, dmean, dvariance,
        values, counts, partials,
    )  # fmt: skip
    if launch(packed, job, seats, threads):  # type: ignore[arg-type]
        checks.not_negative("variance", variance)
    return values if counts is None else simplest(counts)
