"""The usual call, in half the time: dense float arrays, one kept axis, no mask and no `out`.

Below 100 KiB, checking the arguments one by one in Python takes longer than the arithmetic. These
functions recognize arguments that would pass those checks unchanged, and return None for any
others, which then take the general way and get its conversions and its errors.
"""

import functools
from math import inf
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox
from numpy import empty, ndarray

from bnserve_kernels.arrays import FLOAT32, FLOAT64, FLOATS, DType, Shape
from bnserve_kernels.cpu.call import Call, call_for, new_output
from bnserve_kernels.cpu.compile import entry, llvm_type, type_of
from bnserve_kernels.cpu.job import GRADIENT_SUMS, INPUT_GRADIENT, MOMENTS, NORMALIZE
from bnserve_kernels.cpu.memory import Integers, PointerType, pointer_to
from bnserve_kernels.layout import layout_of
from bnserve_kernels.results import Gradients, Moments, Normalized

_TRAINING, _BACKWARD = MOMENTS | NORMALIZE, GRADIENT_SUMS | INPUT_GRADIENT


def moments(x: Any, axes: Any) -> Moments | None:
    if type(x) is not ndarray or type(axes) is not int:
        return None
    call = _call(x.shape, x.strides, x.dtype, axes, MOMENTS)
    if call is None:
        return None
    mean, variance = empty(call.layout.channels), empty(call.layout.channels)
    return Moments(call.run(x, None, None, None, mean, variance), mean, variance)


def forward(
    x: Any, axes: Any, mean: Any, variance: Any, scale: Any, bias: Any, epsilon: Any, outside: bool
) -> Normalized | None:
    if type(x) is not ndarray or type(axes) is not int or type(epsilon) is not float:
        return None
    training = mean is None
    call = _call(x.shape, x.strides, x.dtype, axes, _TRAINING if training else NORMALIZE)
    if call is None or not 0.0 <= epsilon < inf:
        return None
    channels = call.layout.channels
    itemsize = _narrowest(_KNOWN, channels, (mean, variance, scale, bias))
    if itemsize != 8:
        if not itemsize:
            return None
        mean, variance, scale, bias = _widened(mean, variance, scale, bias)
    if training:
        mean, variance = empty(channels), empty(channels)
    y, inv_std = new_output(call.layout), empty(channels)
    count = call.run(x, None, None, y, mean, variance, scale, bias, epsilon, outside, inv_std)
    return Normalized(y, mean, variance, inv_std, count if training else 0)


def backward(
    x: Any, dy: Any, mean: Any, variance: Any, axes: Any, scale: Any, epsilon: Any, outside: bool
) -> Gradients | None:
    if not (type(x) is type(dy) is ndarray and type(axes) is int and type(epsilon) is float):
        return None
    shape, strides, dtype = x.shape, x.strides, x.dtype
    if dy.shape != shape or dy.strides != strides or dy.dtype is not dtype:
        return None
    call = _call(shape, strides, dtype, axes, _BACKWARD)
    if call is None or not 0.0 <= epsilon < inf or mean is None or variance is None:
        return None
    channels = call.layout.channels
    itemsize = _narrowest(_KNOWN, channels, (mean, variance, scale, None))
    if itemsize != 8:
        if not itemsize:
            return None
        mean, variance, scale = _widened(mean, variance, scale)
    dx, dscale, dbias = new_output(call.layout), empty(channels), empty(channels)
    call.run(x, dy, None, dx, mean, variance, scale, None, epsilon, outside, None, dscale, dbias)
    return Gradients(dx, dscale, dbias)


@functools.lru_cache(maxsize=4096)
def _call(shape: Shape, strides: Shape, dtype: DType, axis: int, operation: int) -> Call | None:
    layout = layout_of(shape, strides, dtype, axis, None) if dtype in FLOATS else None
    return call_for(layout, operation) if layout and layout.native else None


def _widened(*vectors: Any) -> list[Any]:
    return [None if vector is None else vector.astype(FLOAT64) for vector in vectors]


class _ArrayObject(NamedTuple):
    """An ndarray in NumPy's stable ABI, from the last word of the header that all objects have."""

    type: int
    data: int
    rank: Annotated[int, types.int32]
    shape: Integers
    strides: Integers
    base: int
    dtype: int


_TYPE_OFFSET = object.__basicsize__ - 8


class _ObjectType(PointerType):
    """Any Python object, as a pointer to its type field."""

    def __init__(self) -> None:
        super().__init__(type_of(_ArrayObject))
        self.name = "Object"


def _unbox(pointer: Any, value: Any, boxing: Any) -> Any:
    return NativeValue(cgutils.pointer_add(boxing.builder, value, _TYPE_OFFSET, llvm_type(pointer)))


register_model(_ObjectType)(models.PointerModel)
unbox(_ObjectType)(_unbox)
_KNOWN = np.array([id(ndarray), id(type(None)), id(FLOAT32), id(FLOAT64)])


@entry
def _narrowest(
    known: Integers, channels: int, vectors: Annotated[Any, types.UniTuple(_ObjectType(), 4)]
) -> int:
    """The least item size, if all `vectors` but None are dense float32 or float64. Otherwise 0."""
    least = 8
    for vector in vectors:
        kind = pointer_to(np.int64, vector)[0]
        if kind == known[0]:
            array = vector[0]
            size = 4 if array.dtype == known[2] else 8 if array.dtype == known[3] else 0
            if not size or array.rank != 1 or array.data % size:
                return 0
            least = min(
                least, size if array.shape[0] == channels and array.strides[0] == size else 0
            )
        elif kind != known[1]:
            return 0
    return least
