"""The reduce pass: Σu and Σu·(x − shift) in float64, where u is x − shift or dy.

A short chain of values is summed in registers, then added to a table with one column for each
column of the matrix, or for each planar channel. For float64 data that addition is compensated,
so the error does not grow with the count.

The moments of narrower data are summed with no shift while the means are small beside the spread.
Wherever a shift turns out to be too far from the mean, the sums are taken again about that mean.
"""

import math

import numpy as np

from bnserve_kernels import formulas
from bnserve_kernels.cpu.jit import memory, simd
from bnserve_kernels.cpu.jit.compile import inline, native, specialized
from bnserve_kernels.cpu.jit.simd import DTYPE, FLOAT32, FLOAT64, LANES, UINT8, Lanes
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
    divide_up,
    fetch,
    gather,
    lanes_in,
    sample_of,
    shortness,
    spread,
    tensors_of,
    variant_of,
)
from bnserve_kernels.job import FROZEN_GRADIENT, GRADIENT_SUMS, MOMENTS, Bytes, Doubles

_SHIFTED, _OVERLAPS = 2 * SHORT, 4 * SHORT
"""Flags of a variant: some shift is not zero, and the vector steps back over the one before."""

# The rows of the table. What rounding dropped from a sum lies LOST further on.
TOTAL, PRODUCTS, COUNT, LOST, SHIFT = 0, PITCH, 2 * PITCH, 3 * PITCH, 6 * PITCH
TABLE_SIZE = 7 * PITCH
INV_STD, GAIN, INV_ROOT = range(4 * PITCH, TABLE_SIZE, PITCH)
"""Rows that are filled once the sums are complete."""

Sums = tuple[Lanes, Lanes, Lanes]
"""(total, products, count). The count is uint16, which a chain is too short to overflow."""

inline(formulas.moments_from_sums)
inline(formulas.inv_std)
inline(formulas.inv_root)
inline(formulas.statistics_gradient)


@inline
def _rounding_error(a: Lanes, b: Lanes) -> Lanes:
    """Return exactly what a + b loses, by Knuth's two-sum."""
    from_b = (a + b) - a
    return (a - ((a + b) - from_b)) + (b - from_b)


@inline
def _minus(x: Lanes, shift: Lanes) -> Lanes:
    """Subtract `shift` on the multipliers, since widening and summing keep the adders full."""
    return simd.multiply_add(x, simd.splat(simd.unfoldable(1.0)), shift * -1.0)


@inline
def _load(variant: int, tensor: Bytes, at: int, lanes: int, live: Lanes, fill: Lanes) -> Lanes:
    """Load a vector as float64, with `fill` in the lanes that are not `live`."""
    values = simd.load(variant, tensor, at, lanes)
    is_whole = variant & (DTYPE | UINT8 | MASKED | _OVERLAPS) == FLOAT32
    if is_whole or variant & DTYPE == FLOAT64:
        return simd.where(live, values, fill)
    singles = simd.where(live, simd.astype(np.float32, values), simd.astype(np.float32, fill))
    return simd.widen(singles)


@inline
def _no_sums() -> Sums:
    return simd.splat(0.0), simd.splat(0.0), simd.splat(np.uint16(0))


@inline
def _add(
    variant: int, tensors: Tensors, sums: Sums, shift: Lanes, at: int, lanes: int, seen: int
) -> Sums:
    """Add the vector at element `at` to `sums`, but for its first `seen` lanes."""
    (total, products, count), live, zero = sums, simd.lanes_between(seen, lanes), simd.splat(0.0)
    if variant & MASKED:
        live = live & (simd.astype(np.uint32, simd.read(tensors.mask + at, lanes)) > 0)
        count = count + simd.where(live, simd.splat(np.uint16(1)), 0)
    fill = shift if variant & (_SHIFTED | READS_DY) == _SHIFTED else zero
    x = _load(variant, tensors.x, at, lanes, live, fill)
    u = centered = _minus(x, shift) if variant & _SHIFTED else x
    if variant & READS_DY:
        u = _load(variant & ~UINT8, tensors.dy, at, lanes, live, zero)
    return total + u, simd.multiply_add(u, centered, products), count


@inline
def _accumulate_lanes(variant: int, sums: Doubles, more: Lanes) -> None:
    before = simd.read(sums, LANES)
    simd.write(sums, before + more, LANES)
    if variant & DTYPE == FLOAT64:
        simd.write(
            sums + LOST, simd.read(sums + LOST, LANES) + _rounding_error(before, more), LANES
        )


@inline
def _accumulate(variant: int, sums: Doubles, more: float) -> None:
    """Add `more` to a sum in the table, with compensation for float64 data."""
    if variant & DTYPE == FLOAT64:
        sums[LOST] += _rounding_error(sums[0], more)
    sums[0] += more


@inline
def _sum_columns(variant: int, tensors: Tensors, block: Block, table: Doubles) -> None:
    # The rows of a chain lie far apart, so that each place in it reads memory in order.
    lanes, gap = lanes_in(variant, block), divide_up(block.rows, block.depth)
    for top in range(gap):
        depth = divide_up(block.rows - top, gap)
        for left in range(0, block.length, LANES):
            # The last vector of a row steps back over the one before, to stay inside the row.
            column = min(left, block.length - lanes)
            shift, sums = simd.read(table + SHIFT + column, LANES), _no_sums()
            at = block.start + top * block.stride + column
            for _ in range(depth):
                fetch(variant, tensors, at + block.ahead)
                sums = _add(variant, tensors, sums, shift, at, lanes, 0)
                at += gap * block.stride
            if left != column or variant & SHORT:
                fresh = simd.lanes_between(left - column, lanes)
                total, products = simd.where(fresh, sums[0], 0.0), simd.where(fresh, sums[1], 0.0)
                sums = total, products, simd.where(fresh, sums[2], 0)
            _accumulate_lanes(variant, table + TOTAL + column, sums[0])
            _accumulate_lanes(variant, table + PRODUCTS + column, sums[1])
            if variant & MASKED:
                _accumulate_lanes(0, table + COUNT + column, simd.astype(np.float64, sums[2]))


@inline
def _sum_planes(variant: int, tensors: Tensors, block: Block, table: Doubles) -> None:
    lanes, chain = lanes_in(variant, block), (32 if variant & DTYPE == FLOAT64 else 256) * LANES
    for top in range(0, block.rows, block.depth):
        for run in range(block.runs):
            shift = simd.splat(table[SHIFT + run])
            for left in range(0, block.length, chain):
                length = min(chain, block.length - left)
                start = block.start + top * block.stride + run * block.run_stride + left
                sums = others = _no_sums()
                for _ in range(min(block.depth, block.rows - top)):
                    for at in range(start, start + length - LANES + 1, LANES):
                        fetch(variant, tensors, at + block.ahead)
                        sums = _add(variant, tensors, sums, shift, at, LANES, 0)
                        # With few registers to a vector, an addition would wait for the last.
                        sums, others = (others, sums) if simd.WIDE else (sums, others)
                    if length % LANES:
                        at, seen = start + length - lanes, lanes - length % LANES
                        fetch(variant, tensors, at + block.ahead)
                        sums = _add(variant | _OVERLAPS, tensors, sums, shift, at, lanes, seen)
                    start += block.stride
                if simd.WIDE:
                    sums = sums[0] + others[0], sums[1] + others[1], sums[2] + others[2]
                _accumulate(variant, table + TOTAL + run, simd.total(sums[0]))
                _accumulate(variant, table + PRODUCTS + run, simd.total(sums[1]))
                if variant & MASKED:
                    table[COUNT + run] += simd.total(simd.astype(np.float64, sums[2]))


_NARROW = [FLOAT32 | UINT8, *(dtype | mask for dtype in range(FLOAT64) for mask in (0, MASKED))]
_READS = [*_NARROW, FLOAT64, FLOAT64 | MASKED]
_VARIANTS = [*_NARROW, *(read | _SHIFTED | dy for read in _READS for dy in (0, READS_DY))]
_columns = specialized(_sum_columns, _VARIANTS)
_planes = specialized(_sum_planes, [variant | PLANAR for variant in _VARIANTS])


@native
def _sum_block(tiling: TilingRef, job: JobRef, block: Block, table: Doubles, shifts: int) -> None:
    """Add a block to the table, whose SHIFT row is filled if it has any `shifts`."""
    variant, tensors = variant_of(tiling, job) | shortness(block), tensors_of(job)
    variant |= (READS_DY if job.operation & GRADIENT_SUMS else 0) | (_SHIFTED if shifts else 0)
    if variant & PLANAR:
        _planes(variant, tensors, block, table)
    else:
        _columns(variant, tensors, block, table)


@inline
def _sum_rows(job: JobRef) -> range:
    return range(0, LOST if job.mask else COUNT, PITCH)


@native
def _clear(tiling: TilingRef, job: JobRef, columns: int, table: Doubles) -> None:
    for row in _sum_rows(job):
        for column in range(columns):
            table[row + column] = 0.0
        for column in range(columns if tiling.variant & DTYPE == FLOAT64 else 0):
            table[LOST + row + column] = 0.0


@native
def _restore(tiling: TilingRef, columns: int, table: Doubles) -> None:
    """Give back to the sums what rounding dropped. Beside an infinite sum that is NaN."""
    for row in (TOTAL, PRODUCTS):
        for at in range(row, row + columns if tiling.variant & DTYPE == FLOAT64 else 0):
            total, lost = table[at], table[LOST + at]
            table[at] = total + lost if abs(total) < math.inf else total


@inline
def _shift(is_wide: bool, estimate: float) -> float:
    """Choose what to sum moments about: a value that the loops can put in place of a masked one."""
    shift = estimate if is_wide else np.float64(np.float32(estimate))
    # An infinite shift would turn an infinite mean into NaN.
    return float(shift) if abs(shift) < math.inf else 0.0


@native
def _sum_blocks(
    tiling: TilingRef, job: JobRef, tile: Tile, block: Block, rest: Block, table: Doubles
) -> None:
    """Leave in the table one column of sums for each channel, taken about `job.mean`."""
    columns, means = columns_of(tiling, block), job.mean + tile.first
    is_wide, is_estimate = tiling.variant & DTYPE == FLOAT64, job.operation & MOMENTS
    shifts = int(is_wide or not is_estimate)
    for channel in range(tile.channels):
        shift = _shift(is_wide, means[channel]) if is_estimate else means[channel]
        table[SHIFT + channel] = shift
        shifts += shift != 0
    if shifts:
        spread(tiling, tile.channels, columns, table + SHIFT)
    _clear(tiling, job, columns, table)
    _sum_block(tiling, job, block, table, shifts)
    if rest.rows:
        _sum_block(tiling, job, rest, table, shifts)
    _restore(tiling, columns, table)
    for row in _sum_rows(job):
        gather(tiling, tile.channels, columns, table + row)


@inline
def _partials(tiling: TilingRef, job: JobRef, tile: Tile, slab: int, row: int) -> Doubles:
    return job.partials + ((slab * 3 + row // PITCH) * tiling.channels + tile.first)


@native
def sum_slab(tiling: TilingRef, job: JobRef, tile: Tile, table: Doubles) -> None:
    """Sum a tile into the table, and into `job.partials` where there are several slabs."""
    whole, rest = blocks_of(tiling, tile, tiling.sum_ahead)
    _sum_blocks(tiling, job, tile, whole, rest, table)
    if tiling.slabs > 1:
        for row in _sum_rows(job):
            partials = _partials(tiling, job, tile, tile.slab, row)
            memory.copy_bytes(partials, table + row, 8 * tile.channels)


@native
def _merge_slabs(tiling: TilingRef, job: JobRef, tile: Tile, table: Doubles) -> None:
    """Leave in the table the sums over all slabs, and report a mask's counts."""
    if tiling.slabs > 1:
        _clear(tiling, job, tile.channels, table)
        for row in _sum_rows(job):
            for slab in range(tiling.slabs):
                partials, variant = _partials(tiling, job, tile, slab, row), tiling.variant
                for channel in range(tile.channels):
                    _accumulate(variant, table + row + channel, partials[channel])
        _restore(tiling, tile.channels, table)
    if job.mask:
        for channel in range(tile.channels):
            job.counts[tile.first + channel] = table[COUNT + channel]
            if not table[COUNT + channel]:  # Its mean may be anything, even NaN.
                table[PRODUCTS + channel] = 0.0


@native
def _set_moments(tiling: TilingRef, job: JobRef, tile: Tile, count: int, table: Doubles) -> int:
    """Turn the sums into means and variances. Return how many channels lost digits that way."""
    # variance = squares − offset² magnifies rounding by 1 + offset²/variance.
    is_wide, far = tiling.variant & DTYPE == FLOAT64, 0
    allowed = 1.0 if is_wide else 64.0
    means, variances = job.mean + tile.first, job.variance + tile.first
    for channel in range(0 if job.mask else tile.channels):
        table[COUNT + channel] = count
    for channel in range(tile.channels):
        shift = _shift(is_wide, means[channel])
        mean, variance = formulas.moments_from_sums(
            table[COUNT + channel], shift, table[TOTAL + channel], table[PRODUCTS + channel]
        )
        means[channel], variances[channel] = mean, variance
        near = ((mean - shift) * (mean - shift) <= allowed * variance) & (variance < math.inf)
        far += (abs(mean) < math.inf) & (not near)
    return far


@native
def estimate_means(tiling: TilingRef, job: JobRef, tile: Tile, table: Doubles) -> None:
    """Set `job.mean` to what the sums are to be taken about: 0, or the means of a sample."""
    means = job.mean + tile.first
    memory.set_bytes(means, 0, 8 * tile.channels)
    if not tiling.sample:
        return
    sample = sample_of(tiling, tile)
    _sum_blocks(tiling, job, tile, sample, Block(0, 0, 0, 0, 0, 0, 0, 0), table)
    count = sample.rows * sample.runs * sample.length // tile.channels
    if not _set_moments(tiling, job, tile, count, table) and tiling.variant & DTYPE != FLOAT64:
        memory.set_bytes(means, 0, 8 * tile.channels)


@inline
def _fill_factors(outside: int, job: JobRef, tile: Tile, table: Doubles) -> None:
    variances, epsilon = job.variance + tile.first, job.epsilon
    for at in range(tile.channels):
        inv_std = formulas.inv_std(variances[at], epsilon, outside != 0)
        table[INV_ROOT + at] = formulas.inv_root(variances[at], inv_std, outside != 0)
        table[INV_STD + at] = table[GAIN + at] = inv_std


_factors = specialized(_fill_factors, [0, 1])


@native
def set_factors(job: JobRef, tile: Tile, table: Doubles) -> None:
    """Fill the table's rows of inv_std, of inv_root and of the gain, which is scale·inv_std."""
    _factors(job.epsilon_outside, job, tile, table)
    scales = job.scale + tile.first
    for at in range(tile.channels if job.scale else 0):
        table[GAIN + at] *= scales[at]


@native
def finalize(tiling: TilingRef, job: JobRef, tile: Tile, table: Doubles) -> int:
    """Set a tile's per-channel results from its sums. Return how many need to be summed again."""
    _merge_slabs(tiling, job, tile, table)
    if job.operation & MOMENTS:
        return _set_moments(tiling, job, tile, job.values, table)
    set_factors(job, tile, table)
    dscale, dbias = job.dscale + tile.first, job.dbias + tile.first
    for at in range(tile.channels):
        dscale[at], dbias[at] = table[PRODUCTS + at] * table[INV_STD + at], table[TOTAL + at]
    dmean, dvariance = job.dmean + tile.first, job.dvariance + tile.first
    for at in range(tile.channels if job.operation & FROZEN_GRADIENT else 0):
        dmean[at], dvariance[at] = formulas.statistics_gradient(
            table[GAIN + at], table[INV_ROOT + at], dscale[at], dbias[at]
        )
    return 0
