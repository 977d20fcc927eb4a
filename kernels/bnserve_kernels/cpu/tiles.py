"""The work on one tile: its sums, the per-channel algebra, and its output."""

import math

import numpy as np
from numba import types

from bnserve_kernels import formulas
from bnserve_kernels.cpu.affine import MEAN, TERMS_SIZE, A, B, C, narrow, write_block
from bnserve_kernels.cpu.compile import inline, native
from bnserve_kernels.cpu.job import FROZEN_GRADIENT, MOMENTS, NORMALIZE, Job
from bnserve_kernels.cpu.memory import Doubles, Pointer, address, copy_bytes, pointer_to, stack
from bnserve_kernels.cpu.plan import (
    DTYPE,
    FLOAT64,
    PITCH,
    PLANAR,
    Block,
    Plan,
    Tile,
    blocks_of,
    sample_of,
    tile_at,
)
from bnserve_kernels.cpu.reduce import (
    COUNT,
    LOST,
    PRODUCTS,
    SHIFT,
    TABLE_SIZE,
    TOTAL,
    bank,
    sum_block,
)
from bnserve_kernels.cpu.stream import stream_block

# The steps of an operation, in order.
GUESS, SUM, SETTLE, WRITE = 1, 2, 4, 8

for _formula in (
    formulas.moments_from_sums,
    formulas.inv_std,
    formulas.inv_root,
    formulas.input_gradient,
    formulas.statistics_gradient,
):
    inline(_formula)

_scratch = stack(types.float64, TABLE_SIZE + TERMS_SIZE)


@inline
def _spread(plan: Plan, channels: int, columns: int, row: Pointer) -> None:
    """Turn a row of one value for each channel into one for each column."""
    inner = 1 if plan.variant & PLANAR else plan.inner
    for channel in range(channels - 1 if inner > 1 else -1, -1, -1):
        value = row[channel]
        for column in range(channel * inner, (channel + 1) * inner):
            row[column] = value
    done = channels * inner
    while done < columns:
        more = min(done, columns - done)
        copy_bytes(row + done, row, address(row + more) - address(row))
        done += more


@inline
def _gather(plan: Plan, channels: int, columns: int, row: Doubles) -> None:
    """Turn a row of one sum for each column into one for each channel, folds first and pairwise."""
    inner = 1 if plan.variant & PLANAR else plan.inner
    width = channels * inner
    while columns > width:
        upper = columns // width // 2 * width
        columns -= upper
        for column in range(upper):
            row[column] += row[columns + column]
    for channel in range(channels if inner > 1 else 0):
        total = 0.0
        for column in range(channel * inner, (channel + 1) * inner):
            total += row[column]
        row[channel] = total


@inline
def _columns(plan: Plan, block: Block) -> int:
    return block.runs if plan.variant & PLANAR else block.length


@inline
def _sum_rows(job: Job) -> range:
    return range(0, LOST if job.mask else COUNT, PITCH)


@native
def _clear(plan: Plan, job: Job, columns: int, table: Doubles) -> None:
    for row in _sum_rows(job):
        for column in range(columns):
            table[row + column] = 0.0
        for column in range(columns if plan.variant & DTYPE == FLOAT64 else 0):
            table[LOST + row + column] = 0.0


@native
def _restore(plan: Plan, job: Job, columns: int, table: Doubles) -> None:
    """Give back to the sums what rounding dropped, which is NaN beside an infinite one."""
    for row in _sum_rows(job):
        for at in range(row, row + columns if plan.variant & DTYPE == FLOAT64 else 0):
            table[at] += table[LOST + at] if math.isfinite(table[at]) else 0.0


@native
def _sum(plan: Plan, job: Job, tile: Tile, block: Block, rest: Block, table: Doubles) -> None:
    """Leave in the table one column of sums for each channel, taken about `job.mean`."""
    columns = _columns(plan, block)
    for channel in range(tile.channels):
        shift = job.mean[tile.first + channel]
        lost = job.operation & MOMENTS and not math.isfinite(shift)
        table[SHIFT + channel] = 0.0 if lost else shift
    _spread(plan, tile.channels, columns, table + SHIFT)
    _clear(plan, job, columns, table)
    sum_block(plan, job, block, table)
    if rest.rows:
        sum_block(plan, job, rest, table)
    _restore(plan, job, columns, table)
    for row in _sum_rows(job):
        _gather(plan, tile.channels, columns, table + row)


@inline
def _partials(plan: Plan, job: Job, tile: Tile, slab: int, row: int) -> Doubles:
    return job.partials + ((slab * 3 + row // PITCH) * plan.channels + tile.first)


@native
def _sum_slab(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    whole, rest = blocks_of(plan, tile, plan.sum_ahead)
    _sum(plan, job, tile, whole, rest, table)
    if plan.slabs > 1:
        for row in _sum_rows(job):
            partials = _partials(plan, job, tile, tile.slab, row)
            for channel in range(tile.channels):
                partials[channel] = table[row + channel]


@native
def _merge_slabs(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    if plan.slabs > 1:
        _clear(plan, job, tile.channels, table)
        for row in _sum_rows(job):
            for slab in range(plan.slabs):
                partials = _partials(plan, job, tile, slab, row)
                for channel in range(tile.channels):
                    bank(plan.variant, table + row + channel, partials[channel])
        _restore(plan, job, tile.channels, table)
    if job.mask:
        for channel in range(tile.channels):
            job.counts[tile.first + channel] = table[COUNT + channel]


@native
def _set_moments(plan: Plan, job: Job, tile: Tile, count: int, table: Doubles) -> int:
    """Move the mean from the shift to its place. Returns how many channels lost digits that way."""
    # variance = squares − offset² magnifies rounding by 1 + offset²/variance.
    allowed, far = 1.0 if plan.variant & DTYPE == FLOAT64 else 256.0, 0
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
def _guess_means(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    for channel in range(tile.channels):
        job.mean[tile.first + channel] = 0.0
    sample = sample_of(plan, tile)
    _sum(plan, job, tile, sample, Block(0, 0, 0, 0, 0, 0, 0, 0), table)
    count = sample.rows * sample.runs * sample.length // tile.channels
    _set_moments(plan, job, tile, count, table)


@inline
def _settle_moments(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    for attempts_left in (2, 1, 0):
        _merge_slabs(plan, job, tile, table)
        if not _set_moments(plan, job, tile, job.values, table) or not attempts_left:
            return
        for slab in range(plan.slabs):
            _sum_slab(plan, job, Tile(tile.first, tile.channels, slab), table)


@inline
def _factors(job: Job, channel: int) -> tuple[float, float, float]:
    """(inv_std, gain, inv_root)."""
    variance, outside = job.variance[channel], job.epsilon_outside != 0
    inv_std = formulas.inv_std(variance, job.epsilon, outside)
    gain = inv_std * job.scale[channel] if job.scale else inv_std
    return inv_std, gain, formulas.inv_root(variance, inv_std, outside)


@native
def _settle_gradients(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    _merge_slabs(plan, job, tile, table)
    for at in range(tile.channels):
        channel = tile.first + at
        job.dscale[channel] = table[PRODUCTS + at] * _factors(job, channel)[0]
        job.dbias[channel] = table[TOTAL + at]
    if job.operation & FROZEN_GRADIENT:
        for channel in range(tile.first, tile.first + tile.channels):
            _, gain, inv_root = _factors(job, channel)
            job.dmean[channel], job.dvariance[channel] = formulas.statistics_gradient(
                gain, inv_root, job.dscale[channel], job.dbias[channel]
            )


@native
def _set_terms(job: Job, tile: Tile, terms: Doubles) -> None:
    if job.operation & NORMALIZE:
        # Every slab finds the same inv_std, and the first reports it.
        inv_stds = job.inv_std + tile.first if tile.slab == 0 else terms + A
        for at in range(tile.channels):
            channel = tile.first + at
            inv_stds[at], terms[B + at], _ = _factors(job, channel)
            terms[C + at] = job.bias[channel] if job.bias else 0.0
    else:
        for at in range(tile.channels):
            channel = tile.first + at
            _, gain, inv_root = _factors(job, channel)
            count = float(job.counts[channel] if job.counts else job.values)
            terms[A + at] = gain
            terms[B + at], terms[C + at] = formulas.input_gradient(
                count, gain, inv_root, job.dscale[channel], job.dbias[channel]
            )
    for at in range(tile.channels):
        terms[MEAN + at] = job.mean[tile.first + at]


@native
def _write(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    blocks = blocks_of(plan, tile, plan.write_ahead)
    columns = _columns(plan, blocks[0])
    _set_terms(job, tile, table)
    if plan.variant & DTYPE == FLOAT64:
        for row in range(A, MEAN + 1, PITCH):
            _spread(plan, tile.channels, columns, table + row)
    else:
        narrow(job.operation, tile.channels, table, table + TABLE_SIZE)
        table = table + TABLE_SIZE
        for row in range(0, TERMS_SIZE, PITCH):
            _spread(plan, tile.channels, columns, pointer_to(np.float32, table) + row)
    in_place = address(job.out) in (address(job.x), address(job.dy))
    for block in blocks:
        if block.rows and plan.streamed and not in_place:
            stream_block(plan.variant, job, block, table)
        elif block.rows:
            write_block(plan.variant, job, block, table, 0, job.out)


@native
def work_on(plan: Plan, job: Job, steps: int, task: int) -> None:
    """Take one tile through `steps`. Tasks count the groups of slab 0, of slab 1, and so on."""
    tile, table = tile_at(plan, task % plan.groups, task // plan.groups), _scratch()
    if steps & GUESS:
        _guess_means(plan, job, tile, table)
    if steps & SUM:
        _sum_slab(plan, job, tile, table)
    if steps & SETTLE:
        if job.operation & MOMENTS:
            _settle_moments(plan, job, tile, table)
        else:
            _settle_gradients(plan, job, tile, table)
    if steps & WRITE:
        _write(plan, job, tile, table)
