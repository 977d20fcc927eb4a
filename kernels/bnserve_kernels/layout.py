"""How a tensor of any rank, kept axes and strides is viewed as (outer, channels, inner)."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, DType, Shape, result_dtype, working_dtype

Order = tuple[int, ...]
"""A memory order: every axis once, from the slowest to the fastest."""


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """The dense arrangement in which the kernels read x and dy and write their output."""

    shape: Shape
    axes: tuple[int, ...]
    channel_shape: Shape
    outer: int
    channels: int
    inner: int
    dtype: DType
    order: Order
    result_dtype: DType
    result_order: Order
    """x's own memory order, which differs from `order` where that splits the kept axes."""
    strides: Shape | None
    """The strides of a dense array in `order`, or None for C order, which NumPy makes quicker."""
    native: bool
    """Whether x is already dense in `dtype` and `order`, so that neither it nor y needs a copy."""


@functools.lru_cache(maxsize=4096)
def layout_of(
    shape: Shape, strides: Shape, dtype: DType, axes: int | tuple[int, ...], dy: DType | None = None
) -> Layout:
    """Choose the layout for an x of this shape, strides and dtype, and a dy of dtype `dy`."""
    kept = checks.kept_axes(axes, shape)
    order = result_order = memory_order(shape, strides)
    walked = [axis for axis in order if shape[axis] != 1]
    run = [axis for axis in kept if shape[axis] != 1]
    start = walked.index(run[0]) if run else 0
    if walked[start : start + len(run)] == run:
        outer, inner = walked[:start], walked[start + len(run) :]
    else:
        outer, inner = [axis for axis in order if axis not in kept], []
        order = (*outer, *kept)
    channel_shape = tuple(shape[axis] for axis in kept)
    working = working_dtype(dtype, dtype if dy is None else dy)
    return Layout(
        shape=shape,
        axes=kept,
        channel_shape=channel_shape,
        outer=math.prod(shape[axis] for axis in outer),
        channels=math.prod(channel_shape),
        inner=math.prod(shape[axis] for axis in inner),
        dtype=working,
        order=order,
        result_dtype=result_dtype(dtype),
        result_order=result_order,
        strides=None
        if list(order) == sorted(order)
        else dense_strides(shape, order, working.itemsize),
        native=dtype == working
        and order == result_order
        and is_dense(shape, strides, order, dtype.itemsize),
    )


@functools.lru_cache(maxsize=4096)
def memory_order(shape: Shape, strides: Shape) -> Order:
    """Sort the axes by falling stride. Those of size 1, and broadcast ones, stay put."""
    order = list(range(len(shape)))
    telling = [axis for axis in order if shape[axis] > 1 and strides[axis] and 0 not in shape]
    by_stride = sorted(telling, key=lambda axis: -abs(strides[axis]))
    for place, axis in zip(telling, by_stride, strict=True):
        order[place] = axis
    return tuple(order)


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Shape, order: Order, itemsize: int) -> Shape:
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def is_dense(shape: Shape, strides: Shape, order: Order, itemsize: int) -> bool:
    """Say whether `strides` pack `shape` in `order` with no gaps."""
    wanted = dense_strides(shape, order, itemsize)
    return all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))


def empty(shape: Shape, dtype: DType, order: Order) -> Array:
    return np.ndarray(shape, dtype, None, 0, dense_strides(shape, order, dtype.itemsize))


def fits(array: Array, dtype: DType, order: Order) -> bool:
    """Say whether a host array is already aligned, of `dtype` and dense in `order`."""
    return (
        array.dtype == dtype
        and is_dense(array.shape, array.strides, order, dtype.itemsize)
        and array.flags.aligned
    )


def arranged(array: Array, dtype: DType, order: Order) -> Array:
    """Return a host array itself if it `fits`, and otherwise a copy that does."""
    if fits(array, dtype, order):
        return array
    copy = empty(array.shape, dtype, order)
    with np.errstate(over="ignore"):
        np.copyto(copy, array, casting="unsafe")
    return copy


def delivered(layout: Layout, written: Array, out: Array | None) -> Array:
    """Hand over a host output that is dense in `layout`: in `out`, or as the result should be."""
    if out is None:
        if layout.native:
            return written
        return arranged(written, layout.result_dtype, layout.result_order)
    if written is not out:
        with np.errstate(over="ignore"):
            np.copyto(out, written, casting="unsafe")
    return out
