"""Argument checks. Numba has no bounds checks, so nothing reaches a kernel without these."""

import math
import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy import ndarray

from bnserve_kernels.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Shape,
    TensorLike,
    Vector,
    as_array,
)
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Count, simplest

MAX_COUNT = 2**62 - 1
"""So that two counts add up inside an int64."""

Axes: TypeAlias = int | Sequence[int]
"""The kept axes: those that index the channels. Every other axis is reduced."""


def integers(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    """Convert one integer or several to a tuple."""
    several = value if isinstance(value, (tuple, Sequence)) or np.ndim(value) else (value,)
    try:
        return tuple(map(operator.index, several))  # type: ignore[arg-type]
    except TypeError:
        raise invalid(name, "an integer or a sequence of integers", repr(value)) from None


def kept_axes(axes: Axes, shape: Shape) -> tuple[int, ...]:
    """Check `axes` against a shape, and return them counted from the front, in increasing order."""
    given, rank = integers("axes", axes), len(shape)
    if not all(-rank <= axis < rank for axis in given):
        raise invalid("axes", f"axes of x, which has rank {rank} and shape {shape}", axes)
    kept = tuple(sorted({axis % rank for axis in given}))
    if len(kept) != len(given):
        raise invalid("axes", "distinct axes", axes)
    return kept


def number(name: str, value: float, at_most: float = math.inf) -> float:
    """Check that `value` is a finite number from 0 to `at_most`, and return it as a float."""
    try:
        if 0.0 <= value <= at_most and value < math.inf:
            return float(value)
    except (TypeError, ValueError):
        pass
    span = "a finite number ≥ 0" if at_most == math.inf else f"a number from 0 to {at_most:g}"
    raise invalid(name, span, repr(value))


def vector_shape(name: str, shape: Shape, channels: Shape) -> None:
    """Check that a per-channel vector has the shape of the kept axes, or that shape flattened."""
    if shape != channels and shape != (math.prod(channels),):
        raise invalid(name, f"shape {channels}, one value for each channel", f"shape {shape}")


def vector(name: str, value: TensorLike, channels: Shape) -> Vector:
    """Convert `value` to a contiguous, aligned float64 array of shape `channels`."""
    usual = type(value) is ndarray and (value.dtype is FLOAT64 or value.dtype is FLOAT32)
    array: Vector = value if usual else as_array(name, value)
    if array.shape != channels:
        vector_shape(name, array.shape, channels)
        array = array.reshape(channels)
    if array.dtype is FLOAT64 and array.flags.carray:
        return array
    return array.astype(FLOAT64, "C")


def count(name: str, value: TensorLike, channels: Shape) -> Count:
    """Check a count from 0 to `MAX_COUNT`, which is one for all channels or one for each."""
    if type(value) is int and 0 <= value <= MAX_COUNT:
        return value
    counts = np.asarray(value)
    if counts.dtype.kind not in "iu" or (counts < 0).any() or (counts > MAX_COUNT).any():
        raise invalid(name, f"whole numbers from 0 to {MAX_COUNT}", value)
    if not counts.ndim:
        return int(counts)
    vector_shape(name, counts.shape, channels)
    return simplest(counts.astype(np.int64, order="C").reshape(channels))


def not_negative(name: str, values: Array) -> None:
    """Refuse negative values. NaN passes, as it is the variance of a batch that is not finite."""
    if (values < 0).any():
        raise invalid(name, "values ≥ 0", np.nanmin(values))


def same_shape(name: str, shape: Shape, x_shape: Shape) -> None:
    if shape != x_shape:
        raise invalid(name, f"the shape of x, {x_shape}", f"shape {shape}")


def mask(dtype: DType, shape: Shape, x_shape: Shape) -> None:
    if dtype != np.bool_:
        raise invalid("mask", "dtype bool", dtype)
    pairs = zip(reversed(shape), reversed(x_shape), strict=False)
    if len(shape) > len(x_shape) or any(size not in (1, full) for size, full in pairs):
        raise invalid("mask", f"a shape that broadcasts to x's {x_shape}", f"shape {shape}")


def out(array: object, shape: Shape, dtype: DType) -> Array:
    """Check a caller's host array for y or dx, and return it."""
    if not isinstance(array, np.ndarray):
        raise invalid("out", "a NumPy array", type(array).__name__)
    same_shape("out", array.shape, shape)
    if array.dtype != dtype:
        raise invalid("out", f"dtype {dtype}", array.dtype)
    if not array.flags.writeable:
        raise invalid("out", "a writable array", "a read-only one")
    return array
