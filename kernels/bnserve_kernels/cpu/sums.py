"""From a tile to its channels' sums: in the table, and by way of `job.partials` across slabs."""

import math

from bnserve_kernels.cpu.columns import columns_of, gather, spread
from bnserve_kernels.cpu.compile import inline, native
from bnserve_kernels.cpu.job import MOMENTS, Job
from bnserve_kernels.cpu.memory import Doubles
from bnserve_kernels.cpu.plan import DTYPE, FLOAT64, PITCH, Block, Plan, Tile, blocks_of
from bnserve_kernels.cpu.reduce import COUNT, LOST, SHIFT, bank, sum_block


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
def sum_blocks(plan: Plan, job: Job, tile: Tile, block: Block, rest: Block, table: Doubles) -> None:
    """Leave in the table one column of sums for each channel, taken about `job.mean`."""
    columns = columns_of(plan, block)
    for channel in range(tile.channels):
        shift = job.mean[tile.first + channel]
        # An infinite shift would turn an infinite mean into NaN.
        useless = job.operation & MOMENTS and not math.isfinite(shift)
        table[SHIFT + channel] = 0.0 if useless else shift
    spread(plan, tile.channels, columns, table + SHIFT)
    _clear(plan, job, columns, table)
    sum_block(plan, job, block, table)
    if rest.rows:
        sum_block(plan, job, rest, table)
    _restore(plan, job, columns, table)
    for row in _sum_rows(job):
        gather(plan, tile.channels, columns, table + row)


@inline
def _partials(plan: Plan, job: Job, tile: Tile, slab: int, row: int) -> Doubles:
    return job.partials + ((slab * 3 + row // PITCH) * plan.channels + tile.first)


@native
def sum_slab(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
    whole, rest = blocks_of(plan, tile, plan.sum_ahead)
    sum_blocks(plan, job, tile, whole, rest, table)
    if plan.slabs > 1:
        for row in _sum_rows(job):
            partials = _partials(plan, job, tile, tile.slab, row)
            for channel in range(tile.channels):
                partials[channel] = table[row + channel]


@native
def merge_slabs(plan: Plan, job: Job, tile: Tile, table: Doubles) -> None:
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
