"""The affine pass: out = a·dy + b·(x − mean) + c, with the terms that the operation needs.

float64 data is computed in float64, and the rest in float32 at twice the lanes. float32 could not
hold every a, b and mean, so `narrow` splits each into parts that it can.
"""

import math

import numpy as np

from bnserve_kernels.cpu.compile import inline, native, specialized
from bnserve_kernels.cpu.elements import load, store
from bnserve_kernels.cpu.job import (
    FROZEN_GRADIENT,
    NORMALIZE,
    Job,
    counted,
    fetch,
    lanes_in,
    raggedness,
)
from bnserve_kernels.cpu.memory import Bytes, Doubles, Pointer, pointer_to
from bnserve_kernels.cpu.plan import (
    DTYPE,
    FLOAT64,
    PITCH,
    PLANAR,
    READS_DY,
    READS_X,
    Block,
)
from bnserve_kernels.cpu.simd import LANES, Lanes, astype, multiply_add, read, splat, where

# The rows of a table of terms: out = A·(dy·DY_SCALE) + B·(x·X_SCALE + MEAN) + C in
# float32, and A·dy + B·(x − MEAN) + C in float64.
A, B, C, MEAN, X_SCALE, DY_SCALE = range(0, 6 * PITCH, PITCH)
TERMS_SIZE = 6 * PITCH
NARROW_TERMS = MEAN + PITCH
"""Where the float32 terms follow the float64 ones."""
_LARGEST = float(np.finfo(np.float32).max)

Terms = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]


@inline
def _plain(value: float) -> float:
    """The same, but a NaN loses its payload, which rounding to bfloat16 could carry away."""
    return value if value == value else math.nan


@inline
def _clamp(value: float) -> float:
    return math.copysign(_LARGEST, value) if _LARGEST < abs(value) < math.inf else _plain(value)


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
        scale = _prescale(b, mean)
        nearest = np.float64(np.float32(_clamp(mean) if math.isfinite(mean) else 0.0))
        terms[X_SCALE + channel], terms[MEAN + channel] = scale, nearest * -scale
        terms[B + channel] = _clamp(b / scale)
        # No x is closer to the mean than `nearest`, so the rest of the mean can move into c.
        rest = 0.0 if mean == nearest else b * (mean - nearest)
        terms[C + channel] = _plain(wide[C + channel] - rest)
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
        out = multiply_add(multiply_add(x, x_scale, mean) if scaled else x - mean, b, out)
    if variant & READS_DY:
        dy = astype(a, load(variant, job.dy, at, lanes))
        dy = dy * dy_scale if scaled else dy
        out = multiply_add(dy, a, out) if variant & READS_X else dy * a
    return where(counted(variant, job, at, lanes), out, 0.0)


@inline
def _write_run(
    variant: int, job: Job, block: Block, table: Pointer, out: Bytes, start: int, twin: int
) -> None:
    """Write the run at `start`, and one `twin` elements further on unless that is 0."""
    lanes = lanes_in(variant, block)
    last = start + block.length - lanes
    terms = _terms(variant, table if variant & PLANAR else table + (last - start))
    # The last vector steps back over the one before, so it is read first: out may be an input.
    ending = _result(variant, job, terms, last, lanes)
    twin_ending = _result(variant, job, terms, last + twin, lanes)
    for at in range(start, last, LANES):
        if not variant & PLANAR:
            terms = _terms(variant, table + (at - start))
        fetch(variant, job, at + block.ahead)
        store(variant, out, at, _result(variant, job, terms, at, LANES), LANES)
        if twin:
            fetch(variant, job, at + twin + block.ahead)
            store(variant, out, at + twin, _result(variant, job, terms, at + twin, LANES), LANES)
    fetch(variant, job, last + block.ahead)
    store(variant, out, last, ending, lanes)
    if twin:
        fetch(variant, job, last + twin + block.ahead)
        store(variant, out, last + twin, twin_ending, lanes)


@inline
def _write_block(variant: int, job: Job, block: Block, table: Pointer, out: Bytes) -> None:
    # Columns load more terms than data, so two rows share them.
    pairs = 0 if variant & PLANAR else block.rows // 2
    for row in range(block.rows - pairs):
        twin = (block.rows - pairs) * block.stride if row < pairs else 0
        for run in range(block.runs if variant & PLANAR else 1):
            start = block.start + row * block.stride + run * block.run_stride
            _write_run(variant, job, block, table + run, out, start, twin)


_READS = (READS_X, READS_DY, READS_X | READS_DY)
_FLAGS = [shape | reads for shape in (0, PLANAR) for reads in _READS]
_narrow_block = specialized(_write_block, [dtype | f for dtype in range(FLOAT64) for f in _FLAGS])
_wide_block = specialized(_write_block, [FLOAT64 | flags for flags in _FLAGS])


@native
def write_block(
    variant: int, job: Job, block: Block, table: Doubles, column: int, out: Bytes
) -> None:
    """Write a block whose terms start at `column` of the table."""
    variant |= raggedness(job, block)
    variant |= 0 if job.operation & FROZEN_GRADIENT else READS_X
    variant |= 0 if job.operation & NORMALIZE else READS_DY
    if variant & DTYPE == FLOAT64:
        _wide_block(variant, job, block, table + column, out)
    else:
        _narrow_block(variant, job, block, pointer_to(np.float32, table) + column, out)
