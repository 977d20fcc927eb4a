"""The work on one tile: its sums, the per-channel algebra, and its output."""

import math

import numpy as np
from numba import types

from bnserve_kernels import formulas
from bnserve_kernels.cpu.affine import MEAN, NARROW_TERMS, TERMS_SIZE, A, B, C, narrow, write_block
from bnserve_kernels.cpu.columns import columns_of, spread
from bnserve_kernels.cpu.compile import inline, native
from bnserve_kernels.cpu.job import FROZEN_GRADIENT, MOMENTS, NORMALIZE, Job
from bnserve_kernels.cpu.memory import Doubles, address, pointer_to, stack
from bnserve_kernels.cpu.plan import (
    DTYPE,
    FLOAT64,
    PITCH,
    Block,
    Plan,
    Tile,
    blocks_of,
    sample_of,
    tile_at,
)
from bnserve_kernels.cpu.reduce import COUNT, PRODUCTS, TABLE_SIZE, TOTAL
from bnserve_kernels.cpu.stream import stream_block
from bnserve_kernels.cpu.sums import merge_slabs, sum_blocks, sum_slab

# The steps of an operation, in order: guess the means to sum about, sum, settle the per-channel
# results, write the output.
GUESS, SUM, SETTLE, WRITE = 1, 2, 4, 8

for _formula in (
    formulas.moments_from_sums,
    formulas.inv_std,
    formulas.inv_root,
    formulas.input_gradient,
    formulas.statistics_gradient,
):
    inline(_formula)

_table = stack(types.float64, TABLE_SIZE)
"""Holds the sums, and then the terms."""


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
    sum_blocks(plan, job, tile, sample, Block(0, 0, 0, 0, 0, 0, 0, 0), table)
    count = sample.rows * sample.runs * sample.length // tile.channels
    _set_moments(plan, job, tile, count, table)


@inline
def _settle_moments(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    """Sum again about the mean where the guess was too far from it."""
    for attempts_left in (2, 1, 0):
        merge_slabs(plan, job, tile, table)
        if not _set_moments(plan, job, tile, job.values, table) or not attempts_left:
            return
        for slab in range(plan.slabs):
            sum_slab(plan, job, Tile(tile.first, tile.channels, slab), table)


@inline
def _factors(job: Job, channel: int) -> tuple[float, float, float]:
    """(inv_std, gain, inv_root)."""
    variance, outside = job.variance[channel], job.epsilon_outside != 0
    inv_std = formulas.inv_std(variance, job.epsilon, outside)
    gain = inv_std * job.scale[channel] if job.scale else inv_std
    return inv_std, gain, formulas.inv_root(variance, inv_std, outside)


@native
def _settle_gradients(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    merge_slabs(plan, job, tile, table)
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
    columns = columns_of(plan, blocks[0])
    _set_terms(job, tile, table)
    if plan.variant & DTYPE == FLOAT64:
        for row in range(A, MEAN + 1, PITCH):
            spread(plan, tile.channels, columns, table + row)
    else:
        narrow(job.operation, tile.channels, table, table + NARROW_TERMS)
        table = table + NARROW_TERMS
        for row in range(0, TERMS_SIZE, PITCH):
            spread(plan, tile.channels, columns, pointer_to(np.float32, table) + row)
    in_place = address(job.out) in (address(job.x), address(job.dy))
    for block in blocks:
        if block.rows and plan.streamed and not in_place:
            stream_block(plan.variant, job, block, table)
        elif block.rows:
            write_block(plan.variant, job, block, table, 0, job.out)


@native
def work_on(plan: Plan, job: Job, steps: int, task: int) -> None:
    """Take one tile through `steps`. Tasks count the groups of slab 0, of slab 1, and so on."""
    tile, table = tile_at(plan, task % plan.groups, task // plan.groups), _table()
    if steps & GUESS:
        _guess_means(plan, job, tile, table)
    if steps & SUM:
        sum_slab(plan, job, tile, table)
    if steps & SETTLE:
        if job.operation & MOMENTS:
            _settle_moments(plan, job, tile, table)
        else:
            _settle_gradients(plan, job, tile, table)
    if steps & WRITE:
        _write(plan, job, tile, table)
