"""The fast path for the usual call: dense float arrays, one kept axis, no mask and no `out`.

Below 100 KiB, checking the arguments one by one in Python takes longer than the arithmetic. These
functions recognize arguments that would pass those checks unchanged, and return None for any
others, which then take the general path and get its conversions and its errors. They write
out a `Job` as a plain tuple, which is several times quicker to build.
"""

import functools
from math import inf
from typing import Any

from numpy import empty, ndarray

from bnserve_kernels.arrays import FLOAT64, FLOATS, DType, Shape
from bnserve_kernels.cpu.jit.ndarrays import KNOWN, narrowest
from bnserve_kernels.cpu.launch import Launch, launch_for, new_output
from bnserve_kernels.job import GRADIENT_SUMS, INPUT_GRADIENT, MOMENTS, NORMALIZE
from bnserve_kernels.layout import layout_of
from bnserve_kernels.results import Gradients, Moments, Normalized

_TRAINING, _BACKWARD = MOMENTS | NORMALIZE, GRADIENT_SUMS | INPUT_GRADIENT


def moments(x: Any, axes: Any) -> Moments | None:
    if type(x) is not ndarray or type(axes) is not int:
        return None
    launch = _launch_for(x.shape, x.strides, x.dtype, axes, MOMENTS)
    if launch is None:
        return None
    count, mean, variance = launch.values, empty(launch.channels), empty(launch.channels)
    launch.call((
        MOMENTS, x, None, None, None, mean, variance, None, None, 0.0, 0,
        None, None, count, None, None, None, None, launch.partials and empty(launch.partials),
    ))  # fmt: skip
    return Moments(count, mean, variance)


def forward(
    x: Any, axes: Any, mean: Any, variance: Any, scale: Any, bias: Any, epsilon: Any, outside: bool
) -> Normalized | None:
    if type(x) is not ndarray or type(axes) is not int or type(epsilon) is not float:
        return None
    operation = _TRAINING if mean is None else NORMALIZE
    launch = _launch_for(x.shape, x.strides, x.dtype, axes, operation)
    if launch is None or not 0.0 <= epsilon < inf:
        return None
    channels, count = launch.channels, 0
    itemsize = narrowest(KNOWN, channels, (mean, variance, scale, bias))
    if itemsize != 8:
        if not itemsize:
            return None
        mean, variance, scale, bias = _widened(mean, variance, scale, bias)
    if mean is None:
        count, mean, variance = launch.values, empty(channels), empty(channels)
    y, inv_std = new_output(launch.layout), empty(channels)
    launch.call((
        operation, x, None, None, y, mean, variance, scale, bias, epsilon, 1 if outside else 0,
        None, None, count, None, inv_std, None, None, launch.partials and empty(launch.partials),
    ))  # fmt: skip
    return Normalized(y, mean, variance, inv_std, count)


def backward(
    x: Any, dy: Any, mean: Any, variance: Any, axes: Any, scale: Any, epsilon: Any, outside: bool
) -> Gradients | None:
    if not (type(x) is type(dy) is ndarray and type(axes) is int and type(epsilon) is float):
        return None
    shape, strides, dtype = x.shape, x.strides, x.dtype
    if dy.shape != shape or dy.strides != strides or dy.dtype is not dtype:
        return None
    launch = _launch_for(shape, strides, dtype, axes, _BACKWARD)
    if launch is None or not 0.0 <= epsilon < inf or mean is None or variance is None:
        return None
    channels, count = launch.channels, launch.values
    itemsize = narrowest(KNOWN, channels, (mean, variance, scale, None))
    if itemsize != 8:
        if not itemsize:
            return None
        mean, variance, scale = _widened(mean, variance, scale)
    dx, dscale, dbias = new_output(launch.layout), empty(channels), empty(channels)
    launch.call((
        _BACKWARD, x, dy, None, dx, mean, variance, scale, None, epsilon, 1 if outside else 0,
        dscale, dbias, count, None, None, None, None, launch.partials and empty(launch.partials),
    ))  # fmt: skip
    return Gradients(dx, dscale, dbias)


@functools.lru_cache(maxsize=4096)
def _launch_for(
    shape: Shape, strides: Shape, dtype: DType, axis: int, operation: int
) -> Launch | None:
    layout = layout_of(shape, strides, dtype, axis, None) if dtype in FLOATS else None
    return launch_for(layout, operation) if layout and layout.native else None


def _widened(*vectors: Any) -> list[Any]:
    return [None if vector is None else vector.astype(FLOAT64) for vector in vectors]
