"""Caffe2's SpatialBN and BatchMoments."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from bnserve import Client, GradientSums, Moments, Settings, UpdateWarning
from bnserve.ops.operands import floats, narrowed, parameter_dtype, shaped
from bnserve_kernels import checks, running
from bnserve_kernels.arrays import Array, Shape, TensorLike, Vector, as_array
from bnserve_kernels.errors import invalid

_CHANNEL_AXES = {"NCHW": 1, "nchw": 1, "NHWC": -1, "nhwc": -1}


class SpatialBN(NamedTuple):
    y: Array
    mean: Array
    var: Array
    saved_mean: Array
    saved_var: Array
    """1/√(variance + ε), whatever its name says."""


class SpatialBNGradient(NamedTuple):
    dx: Array
    dscale: Array
    dbias: Array


class BatchMoments(NamedTuple):
    mu: Array
    var: Array
    """E[x²], not centred."""


class Cost(NamedTuple):
    flops: int
    bytes_read: int
    bytes_written: int
    params_bytes: int


class _Geometry(NamedTuple):
    axis: int
    channels: Shape
    values_per_channel: int


def spatial_bn(
    client: Client,
    x: TensorLike,
    scale: TensorLike,
    bias: TensorLike,
    mean: TensorLike,
    var: TensorLike,
    sums: TensorLike | None = None,
    sumsq: TensorLike | None = None,
    *,
    is_test: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    order: str = "NCHW",
    num_batches: int = 1,
    unbiased: bool = False,
    out: Array | None = None,
) -> SpatialBN | Array:
    """Normalize x. `is_test` returns y alone, and training updates `mean` and `var` in place.

    With `num_batches` > 1, training takes its statistics from `sums` and `sumsq`, which are Σx and
    Σx² over that many shards of x's size. `momentum` is the weight kept on the old value.
    If either update would not be finite, neither is made.
    """
    x = floats("x", x)
    axis, channels, count = _geometry("x", x.shape, order)
    scale, bias = shaped("scale", scale, channels), shaped("bias", bias, channels)
    take = shaped if is_test else _in_place
    mean, var = take("mean", mean, channels), take("var", var, channels)
    checks.not_negative("var", var)
    if checks.number("epsilon", epsilon) == 0:
        raise invalid("epsilon", "a finite number > 0", epsilon)
    decay = checks.number("momentum", momentum, at_most=1)
    totals = _totals(1 if is_test else num_batches, channels, sums=sums, sumsq=sumsq)

    given: tuple[Array, Array] | tuple[None, None] = None, None
    if is_test:
        given = mean, var
    else:
        count *= int(num_batches)
        if np.shares_memory(mean, var):
            raise invalid("var", "memory of its own, as training updates it", "that of mean")
        if unbiased and count == 1:
            raise invalid("x", "more than one value in each channel, with unbiased=True", "one")
        if totals and count:
            given = _statistics(count, *totals)
    result = client.forward(
        x,
        axes=axis,
        mean=given[0],
        variance=given[1],
        scale=scale,
        bias=bias,
        epsilon=epsilon,
        keep=False,
        out=out,
    )
    if is_test:
        return result.y

    saved = (result.mean, result.inv_std) if count else np.zeros((2, *channels))
    if count:
        settings = Settings("caffe2", channels, (axis,), epsilon, decay, bool(unbiased))
        _update(mean, var, settings, Moments(count, result.mean, result.variance))
    return SpatialBN(result.y, mean, var, *(narrowed(v, parameter_dtype(x)) for v in saved))


def spatial_bn_gradient(
    client: Client,
    x: TensorLike,
    scale: TensorLike,
    dy: TensorLike,
    saved_mean: TensorLike,
    saved_var: TensorLike,
    dscale: TensorLike | None = None,
    dbias: TensorLike | None = None,
    *,
    order: str = "NCHW",
    num_batches: int = 1,
) -> SpatialBNGradient:
    """Compute the gradients of a training `spatial_bn`.

    With `num_batches` > 1, `dscale` and `dbias` are sums over the shards, and come back divided by
    `num_batches`.
    """
    x = floats("x", x)
    axis, channels, count = _geometry("x", x.shape, order)
    inv_std = shaped("saved_var", saved_var, channels).astype(np.float64)
    checks.not_negative("saved_var", inv_std)
    with np.errstate(divide="ignore", over="ignore"):
        variance_plus_epsilon = inv_std**-2
    totals = _totals(num_batches, channels, dscale=dscale, dbias=dbias)
    gradients = client.gradients(
        x,
        shaped("dy", dy, x.shape),
        shaped("saved_mean", saved_mean, channels),
        variance_plus_epsilon,
        axes=axis,
        scale=shaped("scale", scale, channels),
        epsilon=0,
        sums=GradientSums(count, *(total / num_batches for total in totals)) if totals else None,
    )
    vectors = (narrowed(v, parameter_dtype(x)) for v in (gradients.dscale, gradients.dbias))
    return SpatialBNGradient(gradients.dx, *vectors)


def spatial_bn_shapes(
    x_shape: Sequence[int], *, is_test: bool = False, order: str = "NCHW"
) -> list[Shape]:
    """Return the shape of each output of `spatial_bn`."""
    shape = checks.integers("x_shape", x_shape)
    channels = _geometry("x_shape", shape, order).channels
    return [shape] if is_test else [shape, *[channels] * 4]


def spatial_bn_cost(
    x_shape: Sequence[int],
    *,
    order: str = "NCHW",
    num_batches: int = 1,
    dtype: DTypeLike = np.float32,
) -> Cost:
    """Estimate the cost as Caffe2 does: every input is read in x's dtype, and y is written."""
    _, (channels,), count = _geometry("x_shape", checks.integers("x_shape", x_shape), order)
    vectors = 6 if _is_sharded(num_batches) else 4
    size, itemsize = channels * count, np.dtype(dtype).itemsize
    return Cost(4 * size, (size + vectors * channels) * itemsize, size * itemsize, 2 * channels * 4)


def batch_moments(client: Client, x: TensorLike, *, order: str = "NCHW") -> BatchMoments:
    """Compute E[x] and E[x²] of each channel."""
    x = floats("x", x)
    moments = client.moments(x, axes=_geometry("x", x.shape, order).axis)
    dtype = parameter_dtype(x)
    return BatchMoments(narrowed(moments.mean, dtype), narrowed(moments.mean_square, dtype))


def batch_moments_gradient(
    client: Client, dmu: TensorLike, dvar: TensorLike, x: TensorLike, *, order: str = "NCHW"
) -> Array:
    """Compute dx = (dmu + 2·x·dvar) / n."""
    x = floats("x", x)
    axis, channels, _ = _geometry("x", x.shape, order)
    dmu, dvar = shaped("dmu", dmu, channels), shaped("dvar", dvar, channels)
    return client.moments_backward(x, dmu, dvar, axes=axis)


def _geometry(name: str, shape: Shape, order: str) -> _Geometry:
    if not isinstance(order, str) or order not in _CHANNEL_AXES:
        raise invalid("order", "'NCHW' or 'NHWC'", repr(order))
    if len(shape) < 2:
        raise invalid(name, "rank ≥ 2", f"shape {shape}")
    axis = _CHANNEL_AXES[order] % len(shape)
    if min(shape) < 0 or shape[axis] == 0:
        raise invalid(name, "sizes ≥ 0, and at least one channel", f"shape {shape}")
    return _Geometry(axis, (shape[axis],), math.prod(shape[:axis] + shape[axis + 1 :]))


def _in_place(name: str, value: TensorLike, shape: Shape) -> Array:
    """Return a writable view of `value`."""
    array = shaped(name, value, shape)
    expected = "a writable array in native byte order, as training updates it in place"
    if not array.flags.writeable or (array.size > 1 and array.strides == (0,)):
        raise invalid(name, expected, "a read-only or broadcast one")
    if not np.shares_memory(array, as_array(name, value)):
        raise invalid(name, expected, getattr(value, "dtype", type(value).__name__))
    return array


def _is_sharded(num_batches: int) -> bool:
    if not isinstance(num_batches, int | np.integer) or num_batches < 1:
        raise invalid("num_batches", "an integer ≥ 1", repr(num_batches))
    return bool(num_batches > 1)


def _totals(num_batches: int, channels: Shape, **pair: TensorLike | None) -> list[Vector]:
    """Check two optional sums over shards, and return them unless there is one batch."""
    totals = [
        shaped(name, value, channels).astype(np.float64)
        for name, value in pair.items()
        if value is not None
    ]
    if len(totals) == 1:
        raise invalid(" and ".join(pair), "both or neither", "only one")
    if not _is_sharded(num_batches):
        return []
    if not totals:
        raise invalid(" and ".join(pair), f"both, as num_batches is {num_batches}", "neither")
    return totals


def _statistics(count: int, sums: Vector, sumsq: Vector) -> tuple[Vector, Vector]:
    with np.errstate(all="ignore"):
        mean = sums / count
        return mean, np.maximum(sumsq / count - mean * mean, 0)


def _update(mean: Array, var: Array, settings: Settings, batch: Moments) -> None:
    start = running.initial(settings.channels)
    start.mean, start.variance = mean.astype(np.float64), var.astype(np.float64)
    state = running.update(start, settings, batch)
    if isinstance(state, running.State):
        new = narrowed(state.mean, mean.dtype), narrowed(state.variance, var.dtype)
        if all(np.isfinite(vector).all() for vector in new):
            mean[:], var[:] = new
            return
    problem = "spatial_bn left mean and var as they were, as they would not have been finite"
    warnings.warn(problem, UpdateWarning, stacklevel=3)
