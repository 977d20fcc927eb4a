"""Kernels for pooling samples in the caller's process. They compile apart, and quickly.

x is (rows, channels), of float64, float32 or uint8, which its `itemsize` tells apart.
"""

import math

import numpy as np
from numba import types

from bnserve_kernels import formulas
from bnserve_kernels.cpu.jit.compile import entry, inline
from bnserve_kernels.cpu.jit.memory import Pointer, pointer_to, stack
from bnserve_kernels.job import Bytes, Doubles, Integers

inline(formulas.merge)
inline(formulas.inv_std)
inline(formulas.moments_from_sums)

_BLOCK = 512
"""Channels at a time, so that their sums stay in the first-level cache."""
_block = stack(types.float64, _BLOCK)
_FARTHEST = 32.0
"""The squared distance of a good shift from the mean, in variances."""


@entry
def merge(
    channels: int,
    count: int,
    mean: Doubles,
    variance: Doubles,
    other_count: int,
    other_mean: Doubles,
    other_variance: Doubles,
    new_mean: Doubles,
    new_variance: Doubles,
) -> int:
    """Do `Moments.__add__`, to the same bits. Return how many of the results are not finite."""
    share, faults = min(count, other_count) / (count + other_count), 0
    if other_count > count:
        mean, variance, other_mean, other_variance = other_mean, other_variance, mean, variance
    for at in range(channels):
        both = formulas.merge(mean[at], variance[at], other_mean[at], other_variance[at], share)
        new_mean[at], new_variance[at] = both
        faults += (not abs(both[0]) < math.inf) + (not abs(both[1]) < math.inf)
    return faults


@entry
def merge_uneven(
    channels: int,
    count: Integers,
    mean: Doubles,
    variance: Doubles,
    other_count: Integers,
    other_mean: Doubles,
    other_variance: Doubles,
    new_mean: Doubles,
    new_variance: Doubles,
) -> int:
    """Do the same with a count for each channel."""
    faults = 0
    for at in range(channels):
        larger, smaller = (mean[at], variance[at]), (other_mean[at], other_variance[at])
        if other_count[at] > count[at]:
            larger, smaller = smaller, larger
        fewer = min(count[at], other_count[at])
        if fewer > 0:
            share = fewer / (count[at] + other_count[at])
            larger = formulas.merge(larger[0], larger[1], smaller[0], smaller[1], share)
        new_mean[at], new_variance[at] = larger
        faults += (not abs(larger[0]) < math.inf) + (not abs(larger[1]) < math.inf)
    return faults


@inline
def _sum_rows(
    rows: int,
    channels: int,
    size: int,
    x: Pointer,
    shift: Pointer,
    total: Pointer,
    squares: Pointer,
) -> None:
    """Sum x − shift and its square in `size` channels, with the first row as the shift."""
    for at in range(size):
        shift[at], total[at], squares[at] = x[at], 0.0, 0.0
    for first in range(channels, rows * channels, channels):
        for at in range(size):
            gap = x[first + at] - shift[at]
            total[at] += gap
            squares[at] += gap * gap


@inline
def _load(x: Bytes, itemsize: int, at: int) -> float:
    if itemsize == 1:
        return float(x[at])
    return float(pointer_to(np.float32, x)[at] if itemsize == 4 else pointer_to(np.float64, x)[at])


@inline
def _finite_sums(
    rows: int, channels: int, x: Bytes, itemsize: int, channel: int, shift: float
) -> tuple[int, float, float]:
    count, total, squares = 0, 0.0, 0.0
    for at in range(channel, rows * channels, channels):
        value = _load(x, itemsize, at)
        if abs(value) < math.inf:
            count, total, squares = (
                count + 1,
                total + (value - shift),
                squares + (value - shift) ** 2,
            )
    return count, total, squares


@entry
def finite_moments(
    rows: int,
    channels: int,
    x: Bytes,
    itemsize: int,
    count: Integers,
    mean: Doubles,
    variance: Doubles,
) -> int:
    """Write the moments of each channel's finite values. Return how many values are not finite."""
    shift, total, squares, faults = _block(), _block(), _block(), 0
    for start in range(0, channels, _BLOCK):
        size = min(_BLOCK, channels - start)
        if itemsize == 8:
            _sum_rows(
                rows, channels, size, pointer_to(np.float64, x) + start, shift, total, squares
            )
        elif itemsize == 4:
            _sum_rows(
                rows, channels, size, pointer_to(np.float32, x) + start, shift, total, squares
            )
        else:
            _sum_rows(rows, channels, size, x + start, shift, total, squares)
        for at in range(size):
            both = formulas.moments_from_sums(rows, shift[at], total[at], squares[at])
            count[start + at], mean[start + at], variance[start + at] = rows, both[0], both[1]
        for at in range(start, start + size):
            # A shift that was far from the mean has cost digits, and a NaN fails this test too.
            if not (mean[at] - shift[at - start]) ** 2 <= _FARTHEST * variance[at]:
                mean[at] = 0.0
                for _ in range(2):
                    count[at], first, second = _finite_sums(
                        rows, channels, x, itemsize, at, mean[at]
                    )
                    both = formulas.moments_from_sums(count[at], mean[at], first, second)
                    mean[at], variance[at] = both
                faults += rows - count[at]
    return faults


@inline
def _affine(
    rows: int,
    channels: int,
    size: int,
    x: Pointer,
    mean: Pointer,
    gain: Pointer,
    bias: Pointer,
    clip: float,
    y: Pointer,
) -> None:
    for first in range(0, rows * channels, channels):
        for at in range(size):
            value = (x[first + at] - mean[at]) * gain[at] + bias[at]
            value = clip if value > clip else value
            y[first + at] = -clip if value < -clip else value


@entry
def normalize(
    rows: int,
    channels: int,
    x: Bytes,
    itemsize: int,
    mean: Doubles,
    variance: Doubles,
    scale: Doubles,
    bias: Doubles,
    epsilon: float,
    epsilon_outside: int,
    clip: float,
    inv_std: Doubles,
    y: Bytes,
    y_itemsize: int,
) -> None:
    """Write inv_std, and y within ±clip: as float32, or for an x of float64 as that."""
    gain = _block()
    for start in range(0, channels, _BLOCK):
        size, center, offset = min(_BLOCK, channels - start), mean + start, bias + start
        for at in range(size):
            inv_std[start + at] = formulas.inv_std(
                variance[start + at], epsilon, epsilon_outside != 0
            )
            gain[at] = inv_std[start + at] * scale[start + at]
        wide, narrow = pointer_to(np.float64, x) + start, pointer_to(np.float32, x) + start
        out = pointer_to(np.float32, y) + start
        if y_itemsize == 8:
            _affine(
                rows,
                channels,
                size,
                wide,
                center,
                gain,
                offset,
                clip,
                pointer_to(np.float64, y) + start,
            )
        elif itemsize == 8:
            _affine(rows, channels, size, wide, center, gain, offset, clip, out)
        elif itemsize == 4:
            _affine(rows, channels, size, narrow, center, gain, offset, clip, out)
        else:
            _affine(rows, channels, size, x + start, center, gain, offset, clip, out)
