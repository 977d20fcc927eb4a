"""A framework's layer as one compiled call each way, on tensors that are given by address.

The caller vouches for every address, and 0 stands for an absent scale or bias. Per-channel vectors
come in any float dtype, named by its place in `FLOATS`. Only the PyTorch layers need this, so it
compiles apart.
"""

from typing import NamedTuple

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.compile import entry, native
from bnserve_kernels.cpu.elements import load, store
from bnserve_kernels.cpu.job import (
    FROZEN_GRADIENT,
    GRADIENT_SUMS,
    INPUT_GRADIENT,
    MOMENTS,
    NORMALIZE,
    Job,
)
from bnserve_kernels.cpu.launch import PackedPlan, run_job
from bnserve_kernels.cpu.memory import Doubles, Integers, pointer_at
from bnserve_kernels.cpu.planning import plan_of
from bnserve_kernels.cpu.simd import LANES, read, write
from bnserve_kernels.layout import Layout

_SCRATCH_VECTORS = 4


class Tiling(NamedTuple):
    packed: Array
    scratch: int
    """How many float64 the call needs for its own use."""


def tilings(layout: Layout, training: bool) -> tuple[Tiling, Tiling]:
    """Work out how `forward` and `backward` cut up tensors of one layout."""

    def tiling(operation: int) -> Tiling:
        plan = plan_of(layout, operation)
        partial_sums = 3 * plan.slabs if operation != NORMALIZE else 0
        return Tiling(np.array(plan, np.int64), (_SCRATCH_VECTORS + partial_sums) * plan.channels)

    if training:
        return tiling(MOMENTS | NORMALIZE), tiling(GRADIENT_SUMS | INPUT_GRADIENT)
    return tiling(NORMALIZE), tiling(GRADIENT_SUMS | FROZEN_GRADIENT)


@native
def read_vector(dtype: int, source: int, channels: int, target: Doubles) -> None:
    for at in range(0, channels, LANES):
        lanes = min(LANES, channels - at)
        write(target + at, load(dtype, pointer_at(np.uint8, source), at, lanes), lanes)


@native
def write_vector(dtype: int, target: int, channels: int, source: Doubles) -> None:
    for at in range(0, channels, LANES):
        lanes = min(LANES, channels - at)
        store(dtype, pointer_at(np.uint8, target), at, read(source + at, lanes), lanes)


@native
def _read_parameter(dtype: int, source: int, channels: int, target: Doubles, absent: float) -> None:
    if source:
        read_vector(dtype, source, channels, target)
    else:
        for channel in range(channels):
            target[channel] = absent


@entry
def forward(
    packed: PackedPlan,
    seats: Integers,
    threads: int,
    scratch: Doubles,
    saved: Doubles,
    x: int,
    y: int,
    epsilon: float,
    parameter_dtype: int,
    scale: int,
    bias: int,
    statistics_dtype: int,
    mean: int,
    variance: int,
) -> None:
    """Write y, and leave the mean, variance and scale that it used in the three rows of `saved`.

    Without a `mean` the statistics are the batch's own.
    """
    plan = packed[0]
    channels, none = plan.channels, pointer_at(np.float64, 0)
    _read_parameter(parameter_dtype, scale, channels, saved + 2 * channels, 1.0)
    _read_parameter(parameter_dtype, bias, channels, scratch, 0.0)
    if mean:
        read_vector(statistics_dtype, mean, channels, saved)
        read_vector(statistics_dtype, variance, channels, saved + channels)
    operation = NORMALIZE if mean else MOMENTS | NORMALIZE
    job = Job(
        operation=operation,
        x=pointer_at(np.uint8, x),
        dy=pointer_at(np.uint8, 0),
        mask=pointer_at(np.uint8, 0),
        out=pointer_at(np.uint8, y),
        mean=saved,
        variance=saved + channels,
        scale=saved + 2 * channels,
        bias=scratch,
        epsilon=epsilon,
        epsilon_outside=0,
        inv_std=scratch + channels,
        dscale=none,
        dbias=none,
        dmean=none,
        dvariance=none,
        values=plan.outer * plan.inner,
        counts=pointer_at(np.int64, 0),
        partials=scratch + _SCRATCH_VECTORS * channels,
    )
    run_job(plan, job, seats, threads)


@entry
def backward(
    packed: PackedPlan,
    seats: Integers,
    threads: int,
    scratch: Doubles,
    saved: Doubles,
    x: int,
    dy: int,
    dx: int,
    epsilon: float,
    training: int,
    parameter_dtype: int,
    dscale: int,
    dbias: int,
) -> None:
    """Write the gradients of the `forward` that filled `saved`."""
    plan = packed[0]
    channels, none = plan.channels, pointer_at(np.float64, 0)
    operation = GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT)
    job = Job(
        operation=operation,
        x=pointer_at(np.uint8, x),
        dy=pointer_at(np.uint8, dy),
        mask=pointer_at(np.uint8, 0),
        out=pointer_at(np.uint8, dx),
        mean=saved,
        variance=saved + channels,
        scale=saved + 2 * channels,
        bias=none,
        epsilon=epsilon,
        epsilon_outside=0,
        inv_std=none,
        dscale=scratch,
        dbias=scratch + channels,
        dmean=scratch + 2 * channels,
        dvariance=scratch + 3 * channels,
        values=plan.outer * plan.inner,
        counts=pointer_at(np.int64, 0),
        partials=scratch + _SCRATCH_VECTORS * channels,
    )
    run_job(plan, job, seats, threads)
    if dscale:
        write_vector(parameter_dtype, dscale, channels, job.dscale)
    if dbias:
        write_vector(parameter_dtype, dbias, channels, job.dbias)
