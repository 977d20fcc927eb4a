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
from bnserve_kernels.cpu.jit.simd import (
    BFLOAT16,
    DTYPE,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    LANES,
    SPLIT,
    UINT8,
    Lanes,
)
from bnserve_kernels.cpu.reduce import GAIN, INV_ROOT, INV_STD, set_factors
from bnserve_kernels.cpu.tiling import (
    MASKED,
    PITCH,
    PLANAR,
    READS_DY,
    SHORT,
    Block,
    JobRef,
    Tensors,
    Tile,
    TilingRef,
    blocks_of,
    columns_of,
    fetch,
    lanes_in,
    shortness,
    spread,
    tensors_of,
    variant_of,
)
from bnserve_kernels.job import (
    FROZEN_GRADIENT,
    GRADIENT_SUMS,
    INPUT_GRADIENT,
    NORMALIZE,
    Bytes,
    Doubles,
)

# The rows of a table of terms: out = A·(dy·DY_SCALE) + B·(x·X_SCALE + MEAN) + C in
# float32, and A·dy + B·(x − MEAN) + C in float64.
A, B, C, MEAN, X_SCALE, DY_SCALE = range(0, 6 * PITCH, PITCH)
_NARROW_TERMS = MEAN + PITCH
"""Where the float32 terms follow the float64 ones."""
_ODD = PITCH // 2
"""Where the odd columns follow the even ones in a row of split terms."""
_SCALED = 2 * SHORT
"""A flag of a variant: the loop reads X_SCALE and DY_SCALE, which are otherwise 1."""
_BFLOAT16 = BFLOAT16 if simd.WIDE else BFLOAT16 | SPLIT
_LARGEST = float(np.finfo(np.float32).max)
_CHUNK = 1536
"""Bytes written at a time: few enough that the loads of the next chunk overlap these stores."""
_buffer = memory.stack(types.uint8, 2 * _CHUNK)

Terms = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]

inline(formulas.input_gradient)


@inline
def _is_ordinary(factor: float) -> bool:
    return (factor == 0) | ((abs(factor) >= 2.0**-120) & (abs(factor) <= 2.0**127))


@inline
def _count_extremes(variant: int, channels: int, wide: Doubles) -> int:
    """Count the terms that cannot simply be rounded to float32."""
    ordinary, has_a = 0, variant & READS_DY != 0
    for at in range(channels):
        are_tame = (abs(wide[MEAN + at]) <= 2.0**100) & (abs(wide[C + at]) <= _LARGEST)
        ordinary += (
            are_tame & _is_ordinary(wide[B + at]) & (_is_ordinary(wide[A + at]) | (not has_a))
        )
    return channels - ordinary


@inline
def _plain(extremes: int, value: float) -> float:
    """Drop a NaN's payload, which rounding to bfloat16 could carry out of the NaN range."""
    return math.nan if extremes and value != value else value


@inline
def _clamp(extremes: int, value: float) -> float:
    is_large = (abs(value) > _LARGEST) & (abs(value) < math.inf)
    return math.copysign(_LARGEST, value) if extremes and is_large else _plain(extremes, value)


@inline
def _prescale(extremes: int, factor: float, mean: float) -> float:
    """Choose a power of two to move from `factor` onto the data, so that both fit a float32."""
    size, center = abs(factor), abs(mean)
    if not extremes:
        return 1.0
    if 0 < size < 2.0**-120:
        return 2.0**-64 if size > 2.0**-184 else 2.0**-126
    if center > 2.0**100:
        return 0.5
    if size > 2.0**127:
        return 2.0**120 if center < 1 else 2.0**24
    return 1.0


@inline
def _fill_narrow_terms(extremes: int, variant: int, channels: int, wide: Doubles) -> None:
    """Follow `wide` with float32 terms that give its results to a few roundings."""
    terms = memory.pointer_to(np.float32, wide + _NARROW_TERMS)
    for at in range(channels):
        b, mean = wide[B + at], wide[MEAN + at]
        scale, is_lost = _prescale(extremes, b, mean), extremes != 0 and not abs(mean) < math.inf
        nearest = np.float64(np.float32(0.0 if is_lost else _clamp(extremes, mean)))
        terms[X_SCALE + at], terms[MEAN + at] = scale, nearest * -scale
        terms[B + at] = _clamp(extremes, b / scale)
        # No x is closer to the mean than `nearest`, so the rest of the mean can move into c.
        rest = 0.0 if mean == nearest else b * (mean - nearest)
        terms[C + at] = _plain(extremes, wide[C + at] - rest)
    for at in range(channels if variant & READS_DY else 0):
        scale = _prescale(extremes, wide[A + at], 0.0)
        terms[DY_SCALE + at], terms[A + at] = scale, _clamp(extremes, wide[A + at] / scale)


_narrow_terms = specialized(_fill_narrow_terms, [0])


@inline
def _term(variant: int, row: Pointer, column: int) -> Lanes:
    if variant & PLANAR:
        return simd.splat(row[column])
    if variant & SPLIT:
        even, odd = row + (column + 1 >> 1), row + (_ODD + (column >> 1))
        return simd.read_halves(odd, even) if column & 1 else simd.read_halves(even, odd)
    return simd.read(row + column, LANES)


@inline
def _skip(variant: int, table: Pointer, columns: int) -> Pointer:
    """Move along a table. In split terms that must be by an even number of columns."""
    return table + (columns >> 1 if variant & (SPLIT | PLANAR) == SPLIT else columns)


@inline
def _terms(variant: int, table: Pointer, column: int) -> Terms:
    ones = simd.astype(table, simd.splat(simd.unfoldable(1.0)))
    return (
        _term(variant, table + A, column),
        _term(variant, table + B, column),
        _term(variant, table + C, column),
        _term(variant, table + MEAN, column),
        _term(variant, table + X_SCALE, column) if variant & _SCALED else ones,
        _term(variant, table + DY_SCALE, column) if variant & _SCALED else ones,
    )


@inline
def _result(variant: int, tensors: Tensors, terms: Terms, at: int, lanes: int) -> Lanes:
    """Compute one vector of the output, from element `at`."""
    a, b, c, mean, x_scale, dy_scale = terms
    is_wide = variant & DTYPE == FLOAT64
    x = simd.astype(a, simd.load(variant, tensors.x, at, lanes))
    out = simd.multiply_add(x - mean if is_wide else simd.multiply_add(x, x_scale, mean), b, c)
    if variant & READS_DY:
        dy = simd.astype(a, simd.load(variant & ~UINT8, tensors.dy, at, lanes))
        out = simd.multiply_add(dy * dy_scale if variant & _SCALED else dy, a, out)
    if variant & MASKED:
        mask = simd.read(tensors.mask + at, lanes)
        mask = simd.split_bytes(mask) if variant & SPLIT else mask
        out = simd.where(simd.astype(np.uint32, mask) > 0, out, 0.0)
    return out


@inline
def _write_run(
    variant: int, tensors: Tensors, block: Block, table: Pointer, start: int, twin: int, direct: int
) -> None:
    """Write the run at `start`, and one `twin` elements further on unless that is 0."""
    lanes, out = lanes_in(variant, block), tensors.out
    last = start + block.length - lanes
    terms = _terms(variant, table, 0 if variant & PLANAR else last - start)
    # The last vector steps back over the one before, so it is read first: out may be an input.
    ending = _result(variant, tensors, terms, last, lanes)
    twin_ending = _result(variant, tensors, terms, last + twin, lanes)
    at = start
    while at < last:
        if not variant & PLANAR:
            terms, table = _terms(variant, table, 0), _skip(variant, table, LANES)
        fetch(variant, tensors, at + block.ahead)
        simd.store(variant, out, at, _result(variant, tensors, terms, at, LANES), LANES, direct)
        if twin:
            fetch(variant, tensors, at + twin + block.ahead)
            values = _result(variant, tensors, terms, at + twin, LANES)
            simd.store(variant, out, at + twin, values, LANES, direct)
        at += LANES
    fetch(variant, tensors, last + block.ahead)
    simd.store(variant, out, last, ending, lanes, direct)
    if twin:
        fetch(variant, tensors, last + twin + block.ahead)
        simd.store(variant, out, last + twin, twin_ending, lanes, direct)


@inline
def _write_runs(
    variant: int, tensors: Tensors, block: Block, table: Pointer, column: int, direct: int
) -> None:
    # Columns load more terms than data, so two rows share them. But a vector of halves is half a
    # cache line, and stores past the cache must finish one line before they start another.
    is_single = variant & PLANAR or (direct and simd.itemsize(variant & DTYPE) == 2)
    pairs, table = 0 if is_single else block.rows // 2, _skip(variant, table, column)
    for row in range(block.rows - pairs):
        twin = (block.rows - pairs) * block.stride if row < pairs else 0
        for run in range(block.runs if variant & PLANAR else 1):
            start = block.start + row * block.stride + run * block.run_stride
            _write_run(variant, tensors, block, table + run, start, twin, direct)


_NARROW = [dtype | mask for dtype in (FLOAT16, _BFLOAT16, FLOAT32) for mask in (0, MASKED)]
_narrow_block = specialized(
    _write_runs,
    [
        read | shape | dy
        for read in (*_NARROW, FLOAT32 | UINT8)
        for shape in (0, _SCALED, _SCALED | PLANAR)
        for dy in (0, READS_DY)
    ],
)
_WIDE = [FLOAT64 | mask | shape for mask in (0, MASKED) for shape in (0, PLANAR)]
_wide_block = specialized(_write_runs, [wide | dy for wide in _WIDE for dy in (0, READS_DY)])


@native
def _write_block(
    variant: int, tensors: Tensors, block: Block, table: Doubles, column: int, direct: int
) -> None:
    """Write a block whose terms start at `column` of the table, past the cache if `direct`."""
    if variant & DTYPE == FLOAT64:
        _wide_block(variant, tensors, block, table, column, direct)
    else:
        _narrow_block(variant, tensors, block, memory.pointer_to(np.float32, table), column, direct)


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
def _stream_block(variant: int, tensors: Tensors, block: Block, table: Doubles) -> None:
    """Write a block of an output too large for the cache, without loading its lines first.

    Such stores must be aligned, which this block's vectors are not. So the loops write a little
    at a time into a buffer that stays in the L1 cache, and whole lines go on from there.
    """
    buffer, out, size = _buffer(), tensors.out, simd.itemsize(variant & DTYPE)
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
                buffered = Tensors(tensors.x, tensors.dy, tensors.mask, target)
                _write_block(variant, buffered, chunk, table, run if variant & PLANAR else left, 0)
                begin = _flush(out, buffer, begin, end)
    memory.copy_bytes(out + begin, buffer + memory.address(out + begin) % LINE, end - begin)


@native
def _set_terms(job: JobRef, tile: Tile, table: Doubles) -> None:
    """Fill the table with the a, b, c and mean of a tile's channels, given their factors."""
    size, first = 8 * tile.channels, tile.first
    if job.operation & FROZEN_GRADIENT:
        # dy takes the place of x, and adding −0 changes nothing.
        for at in range(tile.channels):
            table[B + at], table[C + at], table[MEAN + at] = table[GAIN + at], -0.0, 0.0
        return
    memory.copy_bytes(table + MEAN, job.mean + first, size)
    if job.operation & NORMALIZE:
        memory.copy_bytes(table + B, table + GAIN, size)
        if job.bias:
            memory.copy_bytes(table + C, job.bias + first, size)
        else:
            memory.set_bytes(table + C, 0, size)
        if tile.slab == 0:  # Every slab finds the same.
            memory.copy_bytes(job.inv_std + first, table + INV_STD, size)
        return
    counts, values, dscale, dbias = job.counts, job.values, job.dscale + first, job.dbias + first
    for at in range(tile.channels):
        table[A + at] = counts[first + at] if counts else values
    for at in range(tile.channels):
        table[B + at], table[C + at] = formulas.input_gradient(
            table[A + at], table[GAIN + at], table[INV_ROOT + at], dscale[at], dbias[at]
        )
        table[A + at] = table[GAIN + at]


@native
def _arrange_terms(
    tiling: TilingRef, variant: int, tile: Tile, columns: int, table: Doubles
) -> int:
    """Turn the table's terms into those that the loops read. Return _SCALED if they must be."""
    first, channels = A if variant & READS_DY else B, tile.channels
    if variant & DTYPE == FLOAT64:
        for row in range(first, X_SCALE, PITCH):
            spread(tiling, channels, columns, table + row)
        return 0
    extremes = _count_extremes(variant, channels, table)
    _narrow_terms(extremes, variant, channels, table)
    # Only columns, which load terms for every vector, have loops without the scales.
    is_scaled = extremes or variant & PLANAR
    for row in range(first, DY_SCALE + PITCH - first if is_scaled else X_SCALE, PITCH):
        source = memory.pointer_to(np.float32, table + _NARROW_TERMS) + row
        spread(tiling, channels, columns, source)
        target = memory.pointer_to(np.float32, table) + row
        for pair in range(columns + 1 >> 1 if variant & (SPLIT | PLANAR) == SPLIT else 0):
            target[pair], target[_ODD + pair] = source[2 * pair], source[2 * pair + 1]
    return _SCALED if is_scaled else 0


@inline
def _is_aligned(variant: int, out: Bytes, block: Block) -> bool:
    """Say whether each of a block's vectors starts in `out` on a multiple of its size."""
    steps = (
        block.start | block.stride | block.length | (block.run_stride if variant & PLANAR else 0)
    )
    return not (steps % LANES or memory.address(out) % LINE)


@native
def write_tile(tiling: TilingRef, job: JobRef, tile: Tile, table: Doubles) -> None:
    """Write one tile of y or dx."""
    blocks, tensors = blocks_of(tiling, tile, tiling.write_ahead), tensors_of(job)
    variant = variant_of(tiling, job) | (READS_DY if job.operation & INPUT_GRADIENT else 0)
    variant |= _BFLOAT16 if variant & DTYPE == BFLOAT16 else 0
    if job.operation & FROZEN_GRADIENT:
        tensors, variant = Tensors(job.dy, job.dy, job.mask, job.out), variant & ~UINT8
    # A tile that has just summed its own gradients has the factors still.
    if tiling.slabs > 1 or not job.operation & GRADIENT_SUMS:
        set_factors(job, tile, table)
    _set_terms(job, tile, table)
    variant |= _arrange_terms(tiling, variant, tile, columns_of(tiling, blocks[0]), table)
    if variant & DTYPE != FLOAT64 and variant & (SPLIT | PLANAR) != SPLIT:
        table = table + _NARROW_TERMS
    in_place = memory.address(job.out) in (memory.address(job.x), memory.address(job.dy))
    is_streamed = 0 if in_place else tiling.streamed
    for block in blocks:
        if not block.rows:
            continue
        if is_streamed and not _is_aligned(variant, job.out, block):
            _stream_block(variant | shortness(block), tensors, block, table)
        else:
            _write_block(variant | shortness(block), tensors, block, table, 0, is_streamed)
    if is_streamed:
        memory.fence()
