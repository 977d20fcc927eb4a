"""The affine pass: out = a·dy + b·(x − mean) + c, with the terms that the operation needs.

float64 data is computed in float64, and the rest in float32 at twice the lanes. float32 could not
hold every a, b and mean, so `_narrow_terms` splits each into parts that it can.
"""

import math

import numpy as np
from numba import types

from bnserve_kernels import formulas
from bnserve_kernels.cpu.jit import memory, simd
from bnserve_kernels.cpu.jit.compile import inline, native, specialized
from bnserve_kernels.cpu.jit.memory import LINE, Pointer
from bnserve_kernels.cpu.jit.simd import DTYPE, FLOAT64, LANES, Lanes
from bnserve_kernels.cpu.reduce import factors
from bnserve_kernels.cpu.tiling import (
    PITCH,
    PLANAR,
    READS_DY,
    READS_X,
    Block,
    Tile,
    Tiling,
    blocks_of,
    columns_of,
    counted,
    fetch,
    lanes_in,
    raggedness,
    spread,
)
from bnserve_kernels.job import FROZEN_GRADIENT, NORMALIZE, Bytes, Doubles, Job

# The rows of a table of terms: out = A·(dy·DY_SCALE) + B·(x·X_SCALE + MEAN) + C in
# float32, and A·dy + B·(x − MEAN) + C in float64.
A, B, C, MEAN, X_SCALE, DY_SCALE = range(0, 6 * PITCH, PITCH)
TERMS_SIZE = 6 * PITCH
NARROW_TERMS = MEAN + PITCH
"""Where the float32 terms follow the float64 ones."""
_LARGEST = float(np.finfo(np.float32).max)
_CHUNK = 1536
"""Bytes written at a time: few enough that the loads of the next chunk overlap these stores."""
_buffer = memory.stack(types.uint8, 2 * _CHUNK)

Terms = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]

inline(formulas.input_gradient)


@inline
def _plain(value: float) -> float:
    """Drop a NaN's payload, which rounding to bfloat16 could carry out of the NaN range."""
    return value if value == value else math.nan


@inline
def _clamp(value: float) -> float:
    return math.copysign(_LARGEST, value) if _LARGEST < abs(value) < math.inf else _plain(value)


@inline
def _prescale(factor: float, mean: float) -> float:
    """Choose a power of two to move from `factor` onto the data, so that both fit a float32."""
    size, center = abs(factor), abs(mean)
    if 0 < size < 2.0**-120:
        return 2.0**-64 if size > 2.0**-184 else 2.0**-126
    if center > 2.0**100:
        return 0.5
    if size > 2.0**127:
        return 2.0**120 if center < 1 else 2.0**24
    return 1.0


@native
def _narrow_terms(operation: int, channels: int, wide: Doubles, table: Doubles) -> None:
    """Fill a table with float32 terms that give the results of `wide` to a few roundings."""
    terms = memory.pointer_to(np.float32, table)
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
    return simd.splat(table[0]) if variant & PLANAR else simd.read(table, LANES)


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
    """Compute one vector of the output, from element `at`."""
    a, b, out, mean, x_scale, dy_scale = terms
    scaled = variant & DTYPE != FLOAT64
    if variant & READS_X:
        x = simd.astype(a, simd.load(variant, job.x, at, lanes))
        out = simd.multiply_add(simd.multiply_add(x, x_scale, mean) if scaled else x - mean, b, out)
    if variant & READS_DY:
        dy = simd.astype(a, simd.load(variant, job.dy, at, lanes))
        dy = dy * dy_scale if scaled else dy
        out = simd.multiply_add(dy, a, out) if variant & READS_X else dy * a
    return simd.where(counted(variant, job, at, lanes), out, 0.0)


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
        simd.store(variant, out, at, _result(variant, job, terms, at, LANES), LANES)
        if twin:
            fetch(variant, job, at + twin + block.ahead)
            simd.store(
                variant, out, at + twin, _result(variant, job, terms, at + twin, LANES), LANES
            )
    fetch(variant, job, last + block.ahead)
    simd.store(variant, out, last, ending, lanes)
    if twin:
        fetch(variant, job, last + twin + block.ahead)
        simd.store(variant, out, last + twin, twin_ending, lanes)


@inline
def _write_runs(variant: int, job: Job, block: Block, table: Pointer, out: Bytes) -> None:
    # Columns load more terms than data, so two rows share them.
    pairs = 0 if variant & PLANAR else block.rows // 2
    for row in range(block.rows - pairs):
        twin = (block.rows - pairs) * block.stride if row < pairs else 0
        for run in range(block.runs if variant & PLANAR else 1):
            start = block.start + row * block.stride + run * block.run_stride
            _write_run(variant, job, block, table + run, out, start, twin)


_READS = (READS_X, READS_DY, READS_X | READS_DY)
_FLAGS = [shape | reads for shape in (0, PLANAR) for reads in _READS]
_narrow_block = specialized(_write_runs, [dtype | f for dtype in range(FLOAT64) for f in _FLAGS])
_wide_block = specialized(_write_runs, [FLOAT64 | flags for flags in _FLAGS])


@native
def _write_block(
    variant: int, job: Job, block: Block, table: Doubles, column: int, out: Bytes
) -> None:
    """Write a block whose terms start at `column` of the table."""
    variant |= raggedness(job, block)
    variant |= 0 if job.operation & FROZEN_GRADIENT else READS_X
    variant |= 0 if job.operation & NORMALIZE else READS_DY
    if variant & DTYPE == FLOAT64:
        _wide_block(variant, job, block, table + column, out)
    else:
        _narrow_block(variant, job, block, memory.pointer_to(np.float32, table) + column, out)


@inline
def _line(source: Bytes) -> Pointer:
    """View bytes as 16 lanes, which are one cache line."""
    return memory.pointer_to(np.uint32, source)


@inline
def _flush(out: Bytes, buffer: Bytes, begin: int, end: int) -> int:
    """Store out's bytes from `begin` to the last cache line boundary before `end`, and return it.

    The buffer starts at the line that holds `begin`, before and after.
    """
    origin = begin - memory.address(out + begin) % LINE
    stop: int = end - memory.address(out + end) % LINE
    if stop <= begin:
        return begin
    if origin < begin:
        memory.copy_bytes(out + begin, buffer + (begin - origin), origin + LINE - begin)
    for at in range(origin + LINE if origin < begin else origin, stop, LINE):
        simd.write_past_cache(_line(out + at), simd.read(_line(buffer + (at - origin)), LANES))
    simd.write(_line(buffer), simd.read(_line(buffer + (stop - origin)), LANES), LANES)
    return stop


@native
def _stream_block(variant: int, job: Job, block: Block, table: Doubles) -> None:
    """Write a block of an output too large for the cache, without loading its lines first.

    Such stores must be whole, aligned lines, whatever the runs are. So the loops write a little at
    a time into a buffer that stays in the L1 cache, and whole lines go on from there.
    """
    buffer, out, size = _buffer(), job.out, simd.itemsize(variant)
    most = _CHUNK // size
    runs = max(1, most // block.length) if block.length == block.run_stride else 1
    begin = end = 0  # The bytes of out that wait in the buffer.
    for row in range(block.rows):
        for run in range(0, block.runs, runs):
            for left in range(0, max(1, block.length - LANES + 1), most):
                length = block.length - left if block.length - left < most + LANES else most
                start = block.start + row * block.stride + run * block.run_stride + left
                chunk = Block(
                    start, 1, 0, min(runs, block.runs - run), length, length, 0, block.ahead
                )
                if start * size != end:
                    memory.copy_bytes(
                        out + begin, buffer + memory.address(out + begin) % LINE, end - begin
                    )
                    begin = start * size
                end = (start + chunk.runs * length) * size
                target = buffer + (memory.address(out + begin) % LINE - begin)
                _write_block(variant, job, chunk, table, run if variant & PLANAR else left, target)
                begin = _flush(out, buffer, begin, end)
    memory.copy_bytes(out + begin, buffer + memory.address(out + begin) % LINE, end - begin)
    memory.fence()


@native
def _set_terms(job: Job, tile: Tile, terms: Doubles) -> None:
    """Fill a table with the a, b, c and mean of a tile's channels, and report inv_std."""
    if job.operation & NORMALIZE:
        # Every slab finds the same inv_std, and the first reports it.
        inv_stds = job.inv_std + tile.first if tile.slab == 0 else terms + A
        for at in range(tile.channels):
            channel = tile.first + at
            inv_stds[at], terms[B + at], _ = factors(job, channel)
            terms[C + at] = job.bias[channel] if job.bias else 0.0
    else:
        for at in range(tile.channels):
            channel = tile.first + at
            _, gain, inv_root = factors(job, channel)
            count = float(job.counts[channel] if job.counts else job.values)
            terms[A + at] = gain
            terms[B + at], terms[C + at] = formulas.input_gradient(
                count, gain, inv_root, job.dscale[channel], job.dbias[channel]
            )
    for at in range(tile.channels):
        terms[MEAN + at] = job.mean[tile.first + at]


@native
def write_tile(tiling: Tiling, job: Job, tile: Tile, table: Doubles) -> None:
    """Write one tile of y or dx."""
    blocks = blocks_of(tiling, tile, tiling.write_ahead)
    columns = columns_of(tiling, blocks[0])
    _set_terms(job, tile, table)
    if tiling.variant & DTYPE == FLOAT64:
        for row in range(A, MEAN + 1, PITCH):
            spread(tiling, tile.channels, columns, table + row)
    else:
        _narrow_terms(job.operation, tile.channels, table, table + NARROW_TERMS)
        table = table + NARROW_TERMS
        for row in range(0, TERMS_SIZE, PITCH):
            spread(tiling, tile.channels, columns, memory.pointer_to(np.float32, table) + row)
    in_place = memory.address(job.out) in (memory.address(job.x), memory.address(job.dy))
    for block in blocks:
        if block.rows and tiling.streamed and not in_place:
            _stream_block(tiling.variant, job, block, table)
        elif block.rows:
            _write_block(tiling.variant, job, block, table, 0, job.out)
