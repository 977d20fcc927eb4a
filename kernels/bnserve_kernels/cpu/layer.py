"""A framework's layer as one compiled call each way, on the framework's own tensors.

Each call returns 0, having done nothing, unless it can read every tensor where it lies. Only the
PyTorch layers need this, so it compiles apart.
"""

import numpy as np

from bnserve_kernels.arrays import Array
from bnserve_kernels.cpu.jit.compile import entry, inline, native
from bnserve_kernels.cpu.jit.dlpack import Tensor, address_of, read_vector, vector_of, write_vector
from bnserve_kernels.cpu.jit.memory import address, allocate, free, pointer_at, reference
from bnserve_kernels.cpu.tiling import TilingRef, tiling_of
from bnserve_kernels.cpu.workers import run_job
from bnserve_kernels.job import (
    FROZEN_GRADIENT,
    GRADIENT_SUMS,
    INPUT_GRADIENT,
    MOMENTS,
    NORMALIZE,
    Doubles,
    Integers,
    Job,
)
from bnserve_kernels.layout import Layout

SAVED_ROWS = 3
"""What Backward needs of its Forward: the mean, the biased variance and the scale, in float64."""
_SCRATCH_ROWS = 4


def tilings(layout: Layout, training: bool, threads: int) -> tuple[Array, Array]:
    """Work out how `forward` and `backward` cut up tensors of one layout."""
    operation, spinning = (MOMENTS | NORMALIZE, 0) if training else (NORMALIZE, threads)
    there = tiling_of(layout, operation, spinning)
    back = tiling_of(layout, GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT))
    return np.array(there, np.int64), np.array(back, np.int64)


@native
def _read(exporter: int, tensor: Tensor, channels: int, target: Doubles, absent: float) -> int:
    """Widen a per-channel tensor into `target`, and say whether it could be read."""
    if not tensor:
        for channel in range(channels):
            target[channel] = absent
        return 1
    vector = vector_of(exporter, tensor, channels)
    if vector.address:
        read_vector(vector, channels, target)
    return vector.address != 0


@inline
def _job(
    tiling: TilingRef,
    operation: int,
    tensors: tuple[int, int, int],
    saved: Doubles,
    epsilon: float,
) -> Job:
    """Describe a call on x, dy and out. Its `bias` starts new scratch memory, or is null.

    Forward and Backward use the scratch rows differently. The slabs' partial sums follow them.
    """
    channels, rows = tiling.channels, _SCRATCH_ROWS + 3 * tiling.slabs
    scratch = pointer_at(np.float64, allocate(8 * rows * channels))
    return Job(
        operation=operation,
        x=pointer_at(np.uint8, tensors[0]),
        dy=pointer_at(np.uint8, tensors[1]),
        mask=pointer_at(np.uint8, 0),
        out=pointer_at(np.uint8, tensors[2]),
        mean=saved,
        variance=saved + channels,
        scale=saved + 2 * channels,
        bias=scratch,
        epsilon=epsilon,
        epsilon_outside=0,
        inv_std=scratch + channels,
        dscale=scratch,
        dbias=scratch + channels,
        dmean=scratch + 2 * channels,
        dvariance=scratch + 3 * channels,
        values=tiling.outer * tiling.inner,
        counts=pointer_at(np.int64, 0),
        partials=scratch + _SCRATCH_ROWS * channels,
    )


@entry
def forward(
    exporter: int,
    form: Integers,
    tiling: TilingRef,
    workers: Integers,
    threads: int,
    saved: Doubles,
    epsilon: float,
    x: Tensor,
    y: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
) -> int:
    """Write y and the rows of `saved`. Without a `mean` the statistics are the batch's own."""
    tensors = address_of(exporter, x, form), 0, address_of(exporter, y, form)
    channels = tiling.channels
    job = _job(tiling, NORMALIZE if mean else MOMENTS | NORMALIZE, tensors, saved, epsilon)
    is_ready = bool(job.bias) and tensors[0] != 0 and tensors[2] != 0
    is_ready = is_ready and _read(exporter, scale, channels, job.scale, 1.0) != 0
    is_ready = is_ready and _read(exporter, bias, channels, job.bias, 0.0) != 0
    if mean:
        is_ready = is_ready and _read(exporter, mean, channels, job.mean, 0.0) != 0
        is_ready = is_ready and _read(exporter, variance, channels, job.variance, 1.0) != 0
    if is_ready:
        run_job(tiling, reference(job), workers, threads)
    free(address(job.bias))
    return is_ready


@entry
def backward(
    exporter: int,
    form: Integers,
    tiling: TilingRef,
    workers: Integers,
    threads: int,
    saved: Doubles,
    epsilon: float,
    training: int,
    x: Tensor,
    dy: Tensor,
    dx: Tensor,
    dscale: Tensor,
    dbias: Tensor,
) -> int:
    """Write the gradients of the `forward` that filled `saved`. The last two may be absent."""
    tensors = (
        address_of(exporter, x, form),
        address_of(exporter, dy, form),
        address_of(exporter, dx, form),
    )
    channels = tiling.channels
    operation = GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT)
    job = _job(tiling, operation, tensors, saved, epsilon)
    scales, biases = vector_of(exporter, dscale, channels), vector_of(exporter, dbias, channels)
    is_ready = bool(job.bias) and tensors[0] != 0 and tensors[1] != 0 and tensors[2] != 0
    is_ready &= bool(dscale) == bool(scales.address) and bool(dbias) == bool(biases.address)
    if is_ready:
        run_job(tiling, reference(job), workers, threads)
        if dscale:
            write_vector(scales, channels, job.dscale)
        if dbias:
            write_vector(biases, channels, job.dbias)
    free(address(job.bias))
    return is_ready
