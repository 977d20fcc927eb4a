"""The reduce pass: Σu and Σu·(x − shift) in float64, where u is x − shift or dy.

A short chain of values is summed in registers, then added to a table with one column for each
column of the matrix, or for each planar channel. For float64 data that addition is compensated,
so the error does not grow with the count.
"""

import math

from bnserve_kernels import formulas
from bnserve_kernels.cpu.jit import simd
from bnserve_kernels.cpu.jit.compile import inline, native, specialized
from bnserve_kernels.cpu.jit.simd import DTYPE, FLOAT64, LANES, Lanes
from bnserve_kernels.cpu.tiling import (
    PITCH,
    PLANAR,
    RAGGED,
    READS_DY,
    READS_X,
    Block,
    Tile,
    Tiling,
    blocks_of,
    columns_of,
    counted,
    divide_up,
    fetch,
    gather,
    lanes_in,
    raggedness,
    sample_of,
    spread,
)
from bnserve_kernels.job import FROZEN_GRADIENT, GRADIENT_SUMS, MOMENTS, Doubles, Job

# The rows of the table. What rounding dropped from a sum lies LOST further on.
TOTAL, PRODUCTS, COUNT, LOST, SHIFT = 0, PITCH, 2 * PITCH, 3 * PITCH, 6 * PITCH
TABLE_SIZE = 7 * PITCH

Sums = tuple[Lanes, Lanes, Lanes]
"""(total, products, count)."""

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
def _add(variant: int, job: Job, sums: Sums, shift: Lanes, at: int, lanes: int, seen: int) -> Sums:
    """Add the vector at element `at` to `sums`, but for its first `seen` lanes."""
    live = counted(variant, job, at, lanes) & simd.lanes_between(seen, LANES)
    u = centered = simd.where(live, _minus(simd.load(variant, job.x, at, lanes), shift), 0.0)
    if variant & READS_DY:
        u = simd.where(live, simd.load(variant, job.dy, at, lanes), 0.0)
    return (
        sums[0] + u,
        simd.multiply_add(u, centered, sums[1]),
        sums[2] + simd.where(live, simd.splat(1.0), 0.0),
    )


@inline
def _accumulate_lanes(variant: int, sums: Doubles, more: Lanes, fresh: Lanes) -> None:
    before, more = simd.read(sums, LANES), simd.where(fresh, more, 0.0)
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
def _sum_columns(variant: int, job: Job, block: Block, table: Doubles) -> None:
    # The rows of a chain lie far apart, so that each place in it reads memory in order.
    lanes, gap = lanes_in(variant, block), divide_up(block.rows, block.depth)
    for top in range(gap):
        depth = divide_up(block.rows - top, gap)
        for left in range(0, block.length, LANES):
            # The last vector of a row steps back over the one before, to stay inside the row.
            column = min(left, block.length - lanes)
            shift, sums = (
                simd.read(table + SHIFT + column, LANES),
                (simd.splat(0.0), simd.splat(0.0), simd.splat(0.0)),
            )
            at = block.start + top * block.stride + column
            for _ in range(depth):
                fetch(variant, job, at + block.ahead)
                sums = _add(variant, job, sums, shift, at, lanes, 0)
                at += gap * block.stride
            fresh = simd.lanes_between(left - column, lanes)
            _accumulate_lanes(variant, table + TOTAL + column, sums[0], fresh)
            _accumulate_lanes(variant, table + PRODUCTS + column, sums[1], fresh)
            if variant & RAGGED:
                _accumulate_lanes(variant, table + COUNT + column, sums[2], fresh)


@inline
def _sum_planes(variant: int, job: Job, block: Block, table: Doubles) -> None:
    lanes, chain = lanes_in(variant, block), (32 if variant & DTYPE == FLOAT64 else 256) * LANES
    for top in range(0, block.rows, block.depth):
        for run in range(block.runs):
            shift = simd.splat(table[SHIFT + run])
            for left in range(0, block.length, chain):
                length = min(chain, block.length - left)
                start = block.start + top * block.stride + run * block.run_stride + left
                # Two sets of sums take turns, so that an addition need not wait for the last.
                sums = others = (simd.splat(0.0), simd.splat(0.0), simd.splat(0.0))
                for _ in range(min(block.depth, block.rows - top)):
                    for at in range(start, start + length - LANES + 1, LANES):
                        fetch(variant, job, at + block.ahead)
                        sums, others = others, _add(variant, job, sums, shift, at, LANES, 0)
                    if length % LANES:
                        at, seen = start + length - lanes, lanes - length % LANES
                        fetch(variant, job, at + block.ahead)
                        sums, others = others, _add(variant, job, sums, shift, at, lanes, seen)
                    start += block.stride
                _accumulate(variant, table + TOTAL + run, simd.total(sums[0] + others[0]))
                _accumulate(variant, table + PRODUCTS + run, simd.total(sums[1] + others[1]))
                if variant & RAGGED:
                    table[COUNT + run] += simd.total(sums[2] + others[2])


_VARIANTS = [dtype | READS_X | dy for dtype in range(DTYPE + 1) for dy in (0, READS_DY)]
_columns = specialized(_sum_columns, _VARIANTS)
_planes = specialized(_sum_planes, [variant | PLANAR for variant in _VARIANTS])


@native
def _sum_block(tiling: Tiling, job: Job, block: Block, table: Doubles) -> None:
    """Add a block to the table, whose SHIFT row is filled."""
    variant = tiling.variant | raggedness(job, block) | READS_X
    variant |= READS_DY if job.operation & GRADIENT_SUMS else 0
    if variant & PLANAR:
        _planes(variant, job, block, table)
    else:
        _columns(variant, job, block, table)


@inline
def _sum_rows(job: Job) -> range:
    return range(0, LOST if job.mask else COUNT, PITCH)


@native
def _clear(tiling: Tiling, job: Job, columns: int, table: Doubles) -> None:
    for row in _sum_rows(job):
        for column in range(columns):
            table[row + column] = 0.0
        for column in range(columns if tiling.variant & DTYPE == FLOAT64 else 0):
            table[LOST + row + column] = 0.0


@native
def _restore(tiling: Tiling, job: Job, columns: int, table: Doubles) -> None:
    """Give back to the sums what rounding dropped. Beside an infinite sum that is NaN."""
    for row in _sum_rows(job):
        for at in range(row, row + columns if tiling.variant & DTYPE == FLOAT64 else 0):
            table[at] += table[LOST + at] if math.isfinite(table[at]) else 0.0


@native
def _sum_blocks(
    tiling: Tiling, job: Job, tile: Tile, block: Block, rest: Block, table: Doubles
) -> None:
    """Leave in the table one column of sums for each channel, taken about `job.mean`."""
    columns = columns_of(tiling, block)
    for channel in range(tile.channels):
        shift = job.mean[tile.first + channel]
        # An infinite shift would turn an infinite mean into NaN.
        useless = job.operation & MOMENTS and not math.isfinite(shift)
        table[SHIFT + channel] = 0.0 if useless else shift
    spread(tiling, tile.channels, columns, table + SHIFT)
    _clear(tiling, job, columns, table)
    _sum_block(tiling, job, block, table)
    if rest.rows:
        _sum_block(tiling, job, rest, table)
    _restore(tiling, job, columns, table)
    for row in _sum_rows(job):
        gather(tiling, tile.channels, columns, table + row)


@inline
def _partials(tiling: Tiling, job: Job, tile: Tile, slab: int, row: int) -> Doubles:
    return job.partials + ((slab * 3 + row // PITCH) * tiling.channels + tile.first)


@native
def sum_slab(tiling: Tiling, job: Job, tile: Tile, table: Doubles) -> None:
    """Sum a tile into the table, and into `job.partials` where there are several slabs."""
    whole, rest = blocks_of(tiling, tile, tiling.sum_ahead)
    _sum_blocks(tiling, job, tile, whole, rest, table)
    if tiling.slabs > 1:
        for row in _sum_rows(job):
            partials = _partials(tiling, job, tile, tile.slab, row)
            for channel in range(tile.channels):
                partials[channel] = table[row + channel]


@native
def _merge_slabs(tiling: Tiling, job: Job, tile: Tile, table: Doubles) -> None:
    """Leave in the table the sums over all slabs, and report a mask's counts."""
    if tiling.slabs > 1:
        _clear(tiling, job, tile.channels, table)
        for row in _sum_rows(job):
            for slab in range(tiling.slabs):
                partials = _partials(tiling, job, tile, slab, row)
                for channel in range(tile.channels):
                    _accumulate(tiling.variant, table + row + channel, partials[channel])
        _restore(tiling, job, tile.channels, table)
    if job.mask:
        for channel in range(tile.channels):
            job.counts[tile.first + channel] = table[COUNT + channel]


@native
def _set_moments(tiling: Tiling, job: Job, tile: Tile, count: int, table: Doubles) -> int:
    """Turn the sums into means and variances. Return how many channels lost digits that way."""
    # variance = squares − offset² magnifies rounding by 1 + offset²/variance.
    allowed, far = 1.0 if tiling.variant & DTYPE == FLOAT64 else 256.0, 0
    means, variances = job.mean + tile.first, job.variance + tile.first
    for channel in range(tile.channels):
        shift = means[channel] if math.isfinite(means[channel]) else 0.0
        values = table[COUNT + channel] if job.mask else float(count)
        mean, variance = formulas.moments_from_sums(
            values, shift, table[TOTAL + channel], table[PRODUCTS + channel]
        )
        means[channel], variances[channel] = mean, variance
        near = ((mean - shift) ** 2 <= allowed * variance) & (variance < math.inf)
        far += math.isfinite(mean) & (not near)
    return far


@native
def estimate_means(tiling: Tiling, job: Job, tile: Tile, table: Doubles) -> None:
    """Set `job.mean` to the means of a sample, for the sums to be taken about."""
    for channel in range(tile.channels):
        job.mean[tile.first + channel] = 0.0
    sample = sample_of(tiling, tile)
    _sum_blocks(tiling, job, tile, sample, Block(0, 0, 0, 0, 0, 0, 0, 0), table)
    count = sample.rows * sample.runs * sample.length // tile.channels
    _set_moments(tiling, job, tile, count, table)


@inline
def finalize_moments(tiling: Tiling, job: Job, tile: Tile, table: Doubles) -> None:
    """Set the means and variances, summing again where an estimate was too far from its mean."""
    for attempts_left in (2, 1, 0):
        _merge_slabs(tiling, job, tile, table)
        if not _set_moments(tiling, job, tile, job.values, table) or not attempts_left:
            return
        for slab in range(tiling.slabs):
            sum_slab(tiling, job, Tile(tile.first, tile.channels, slab), table)


@inline
def factors(job: Job, channel: int) -> tuple[float, float, float]:
    """Return one channel's (inv_std, gain, inv_root), where gain is scale·inv_std."""
    variance, outside = job.variance[channel], job.epsilon_outside != 0
    inv_std = formulas.inv_std(variance, job.epsilon, outside)
    gain = inv_std * job.scale[channel] if job.scale else inv_std
    return inv_std, gain, formulas.inv_root(variance, inv_std, outside)


@native
def finalize_gradients(tiling: Tiling, job: Job, tile: Tile, table: Doubles) -> None:
    """Set dscale and dbias from the sums, and dmean and dvariance if the job asks for them."""
    _merge_slabs(tiling, job, tile, table)
    for at in range(tile.channels):
        channel = tile.first + at
        job.dscale[channel] = table[PRODUCTS + at] * factors(job, channel)[0]
        job.dbias[channel] = table[TOTAL + at]
    if job.operation & FROZEN_GRADIENT:
        for channel in range(tile.first, tile.first + tile.channels):
            _, gain, inv_root = factors(job, channel)
            job.dmean[channel], job.dvariance[channel] = formulas.statistics_gradient(
                gain, inv_root, job.dscale[channel], job.dbias[channel]
            )
