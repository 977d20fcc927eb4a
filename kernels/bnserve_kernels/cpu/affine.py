"""The affine pass: out = a·dy + b·(x − mean) + c, with the terms that the operation needs.

float64 data is computed in float64, and the rest in float32 at twice the lanes. float32 could not
hold every a, b and mean, so `narrow` splits each into parts that it can.
"""

import math

import numpy as np

from bnserve_kernels.cpu.compile import inline, native, specialized
from bnserve_kernels.cpu.elements import itemsize, load, store
from bnserve_kernels.cpu.job import (
    FROZEN_GRADIENT,
    NORMALIZE,
    Job,
    counted,
    lanes_in,
    variant_of,
)
from bnserve_kernels.cpu.memory import LINE, Doubles, Pointer, address, fence, pointer_to, prefetch
from bnserve_kernels.cpu.plan import (
    DTYPE,
    FLOAT64,
    PITCH,
    PLANAR,
    READS_DY,
    READS_X,
    Block,
    Plan,
)
from bnserve_kernels.cpu.simd import LANES, Lanes, astype, multiply_add, read, splat, where

# The rows of a table of terms: out = A·(dy·DY_SCALE) + B·(x·X_SCALE − MEAN) + C.
A, B, C, MEAN, X_SCALE, DY_SCALE = range(0, 6 * PITCH, PITCH)
TERMS_SIZE = 6 * PITCH
_LARGEST = float(np.finfo(np.float32).max)

Terms = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]


@inline
def _clamp(value: float) -> float:
    return math.copysign(_LARGEST, value) if _LARGEST < abs(value) < math.inf else value


@inline
def _prescale(factor: float, mean: float) -> float:
    """A power of two to move from `factor` onto the data, so that both stay in float32's range."""
    size, center = abs(factor), abs(mean)
    if 0 < size < 2.0**-120:
        return 2.0**-64 if size > 2.0**-184 else 2.0**-126
    if center > 2.0**100:
        return 0.5
    if size > 2.0**127:
        return 2.0**120 if center < 1 else 2.0**24
    return 1.0


@native
def narrow(operation: int, channels: int, wide: Doubles, table: Doubles) -> None:
    """Fill a table with float32 terms that give the results of `wide` to a few roundings."""
    terms = pointer_to(np.float32, table)
    for channel in range(channels if not operation & FROZEN_GRADIENT else 0):
        b, mean = wide[B + channel], wide[MEAN + channel]
        nearest, scale = np.float64(np.float32(_clamp(mean))), _prescale(b, mean)
        terms[X_SCALE + channel], terms[MEAN + channel] = scale, nearest * scale
        terms[B + channel] = _clamp(b / scale)
        # No x is closer to the mean than `nearest`, so the rest of the mean can move into c.
        rest = (
            0.0
            if mean == nearest
            else b * (mean - _clamp(nearest) if abs(mean) < math.inf else mean)
        )
        terms[C + channel] = wide[C + channel] - rest
    for channel in range(channels if not operation & NORMALIZE else 0):
        scale = _prescale(wide[A + channel], 0.0)
        terms[DY_SCALE + channel], terms[A + channel] = scale, _clamp(wide[A + channel] / scale)


@inline
def _term(variant: int, table: Pointer) -> Lanes:
    return splat(table[0]) if variant & PLANAR else read(table, LANES)


@inline
def _terms(variant: int, table: Pointer) -> Terms:
    return (
        _term(variant, table + A),
        _term(variant, table + B),
        _term(variant, table + C),
        _term(variant, table + MEAN),
        _term(variant, table + X_SCALE),
        _term(variant, table + DY_SCALE),
    )


@inline
def _result(variant: int, job: Job, terms: Terms, at: int, lanes: int) -> Lanes:
    a, b, out, mean, x_scale, dy_scale = terms
    scaled = variant & DTYPE != FLOAT64
    if variant & READS_X:
        x = astype(a, load(variant, job.x, at, lanes))
        out = multiply_add(multiply_add(x, x_scale, mean * -1.0) if scaled else x - mean, b, out)
    if variant & READS_DY:
        dy = astype(a, load(variant, job.dy, at, lanes))
        dy = dy * dy_scale if scaled else dy
        out = multiply_add(dy, a, out) if variant & READS_X else dy * a
    return where(counted(variant, job, at, lanes), out, 0.0)


@inline
def _write_run(
    variant: int,
    job: Job,
    table: Pointer,
    start: int,
    length: int,
    lanes: int,
    ahead: int,
    streamed: bool,
) -> None:
    """Both ends overlap the vectors between, so they are read first in case out is an input."""
    size, last, terms = itemsize(variant), length - lanes, _terms(variant, table)
    skip = -(address(job.out) + start * size) % min(LINE, LANES * size) // size if streamed else 0
    head = _result(variant, job, terms, start, lanes)
    ending = terms if variant & PLANAR else _terms(variant, table + last)
    tail = _result(variant, job, ending, start + last, lanes)
    for offset in range(skip, last + 1 if streamed else last, LANES):
        at = start + offset
        if variant & READS_X:
            prefetch(job.x + (at + ahead) * size)
        if variant & READS_DY:
            prefetch(job.dy + (at + ahead) * size)
        here = terms if variant & PLANAR else _terms(variant, table + offset)
        store(variant, job.out, at, _result(variant, job, here, at, LANES), LANES, streamed)
    if skip:
        store(variant, job.out, start, head, lanes, False)
    if not streamed or (last - skip) % LANES:
        store(variant, job.out, start + last, tail, lanes, False)


@inline
def _write_block(variant: int, job: Job, block: Block, table: Pointer, streamed: bool) -> None:
    lanes = lanes_in(variant, block)
    ahead = block.stride if block.runs * block.length * itemsize(variant) < 32768 else 1024
    ahead = max(ahead, 1024)
    for row in range(block.rows):
        for run in range(block.runs):
            start = block.start + row * block.stride + run * block.run_stride
            _write_run(variant, job, table + run, start, block.length, lanes, ahead, streamed)


_FLAGS = [
    shape | reads for shape in (0, PLANAR) for reads in (READS_X, READS_DY, READS_X | READS_DY)
]
_narrow_block = specialized(_write_block, [dtype | f for dtype in range(FLOAT64) for f in _FLAGS])
_wide_block = specialized(_write_block, [FLOAT64 | flags for flags in _FLAGS])


@native
def write_block(plan: Plan, job: Job, block: Block, table: Doubles) -> None:
    variant = variant_of(plan, job, block)
    variant |= 0 if job.operation & FROZEN_GRADIENT else READS_X
    variant |= 0 if job.operation & NORMALIZE else READS_DY
    out, size = address(job.out), itemsize(variant)
    fresh = out != address(job.x) and out != address(job.dy) and out % size == 0
    streamed = plan.streamed != 0 and fresh and block.length * size >= 1024
    if variant & DTYPE == FLOAT64:
        _wide_block(variant, job, block, table, streamed)
    else:
        _narrow_block(variant, job, block, pointer_to(np.float32, table), streamed)
    if streamed:
        fence()
