"""Pooling in compiled calls, for `local()`. Nothing else needs them, so they compile apart."""

import math

import numpy as np

from bnserve_kernels import formulas
from bnserve_kernels.cpu.jit.compile import entry, inline
from bnserve_kernels.cpu.jit.memory import pointer_to
from bnserve_kernels.job import Bytes, Doubles

inline(formulas.merge)
inline(formulas.inv_std)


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
    """`Moments.__add__`, to the same bits. Returns how many of the results are not finite."""
    share, faults = min(count, other_count) / (count + other_count), 0
    if other_count > count:
        mean, variance, other_mean, other_variance = other_mean, other_variance, mean, variance
    for at in range(channels):
        both = formulas.merge(mean[at], variance[at], other_mean[at], other_variance[at], share)
        new_mean[at], new_variance[at] = both
        faults += (not abs(both[0]) < math.inf) + (not abs(both[1]) < math.inf)
    return faults


@entry
def normalize_sample(
    channels: int,
    x: Doubles,
    mean: Doubles,
    variance: Doubles,
    scale: Doubles,
    bias: Doubles,
    epsilon: float,
    epsilon_outside: int,
    inv_std: Doubles,
    y: Bytes,
    itemsize: int,
) -> None:
    """Write inv_std, and y as float32 or float64, for one value in each channel."""
    for at in range(channels):
        inv_std[at] = formulas.inv_std(variance[at], epsilon, epsilon_outside != 0)
    for at in range(channels):
        value = (x[at] - mean[at]) * (inv_std[at] * scale[at]) + bias[at]
        if itemsize == 4:
            pointer_to(np.float32, y)[at] = value
        else:
            pointer_to(np.float64, y)[at] = value
