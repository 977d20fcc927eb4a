"""One call, as compiled code sees it."""

from typing import NamedTuple

from bnserve_kernels.cpu.compile import inline
from bnserve_kernels.cpu.elements import itemsize
from bnserve_kernels.cpu.memory import LINE, Bytes, Doubles, Integers, prefetch
from bnserve_kernels.cpu.plan import RAGGED, READS_DY, READS_X, Block
from bnserve_kernels.cpu.simd import LANES, Lanes, lanes_between, read

# An operation is one of the two reductions, one of the three outputs, or one of each.
MOMENTS = 1
GRADIENT_SUMS = 2
NORMALIZE = 4
INPUT_GRADIENT = 8
FROZEN_GRADIENT = 16
"""dx where the statistics were given."""
REDUCTIONS = MOMENTS | GRADIENT_SUMS


class Job(NamedTuple):
    """Pointers that the operation does not use are null, as are an absent mask, scale and bias."""

    operation: int
    x: Bytes
    dy: Bytes
    mask: Bytes
    out: Bytes
    mean: Doubles
    variance: Doubles
    scale: Doubles
    bias: Doubles
    epsilon: float
    epsilon_outside: int
    inv_std: Doubles
    dscale: Doubles
    dbias: Doubles
    dmean: Doubles
    dvariance: Doubles
    values: int
    """The count of each channel."""
    counts: Integers
    """Each channel's own count, where `values` does not hold for all."""
    partials: Doubles
    """(slabs, 3, channels): the sums of each slab, where there are several."""


@inline
def raggedness(job: Job, block: Block) -> int:
    return RAGGED if job.mask or block.length < LANES else 0


@inline
def fetch(variant: int, job: Job, at: int) -> None:
    """Start to load the inputs' vectors at element `at`."""
    for line in range(0, LANES * itemsize(variant), LINE):
        if variant & READS_X:
            prefetch(job.x + (at * itemsize(variant) + line))
        if variant & READS_DY:
            prefetch(job.dy + (at * itemsize(variant) + line))


@inline
def lanes_in(variant: int, block: Block) -> int:
    return min(block.length, LANES) if variant & RAGGED else LANES


@inline
def counted(variant: int, job: Job, at: int, lanes: int) -> Lanes:
    """Which of the lanes from element `at` count."""
    if variant & RAGGED and job.mask:
        return read(job.mask + at, lanes) > 0
    return lanes_between(0, lanes)
