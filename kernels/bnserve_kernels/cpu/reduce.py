"""The reduce pass: Σu and Σu·(x − shift) in float64, where u is x − shift or dy.

A short chain of values is summed in registers, then added to a table with one column for each
column of the matrix, or for each planar channel. For float64 data that addition is compensated,
so the error does not grow with the count.
"""

from bnserve_kernels.cpu.compile import inline, native, specialized
from bnserve_kernels.cpu.elements import load
from bnserve_kernels.cpu.job import GRADIENT_SUMS, Job, counted, fetch, lanes_in, raggedness
from bnserve_kernels.cpu.memory import Doubles
from bnserve_kernels.cpu.plan import (
    DTYPE,
    FLOAT64,
    PITCH,
    PLANAR,
    RAGGED,
    READS_DY,
    READS_X,
    Block,
    Plan,
    divide_up,
)
from bnserve_kernels.cpu.simd import (
    LANES,
    Lanes,
    lanes_between,
    multiply_add,
    read,
    splat,
    total,
    unfoldable,
    where,
    write,
)

# The rows of the table. What rounding dropped from a sum lies LOST further on.
TOTAL, PRODUCTS, COUNT, LOST, SHIFT = 0, PITCH, 2 * PITCH, 3 * PITCH, 6 * PITCH
TABLE_SIZE = 7 * PITCH

Sums = tuple[Lanes, Lanes, Lanes]
"""(total, products, count)."""


@inline
def rounding_error(a: Lanes, b: Lanes) -> Lanes:
    """Knuth's two-sum: exactly what a + b loses."""
    from_b = (a + b) - a
    return (a - ((a + b) - from_b)) + (b - from_b)


@inline
def _minus(x: Lanes, shift: Lanes) -> Lanes:
    """x − shift, on the multipliers: widening and summing keep the adders full."""
    return multiply_add(x, splat(unfoldable(1.0)), shift * -1.0)


@inline
def _add(variant: int, job: Job, sums: Sums, shift: Lanes, at: int, lanes: int, seen: int) -> Sums:
    """`sums` and one more vector, but for its first `seen` lanes."""
    live = counted(variant, job, at, lanes) & lanes_between(seen, LANES)
    u = centered = where(live, _minus(load(variant, job.x, at, lanes), shift), 0.0)
    if variant & READS_DY:
        u = where(live, load(variant, job.dy, at, lanes), 0.0)
    return sums[0] + u, multiply_add(u, centered, sums[1]), sums[2] + where(live, splat(1.0), 0.0)


@inline
def _bank_lanes(variant: int, sums: Doubles, more: Lanes, fresh: Lanes) -> None:
    before, more = read(sums, LANES), where(fresh, more, 0.0)
    write(sums, before + more, LANES)
    if variant & DTYPE == FLOAT64:
        write(sums + LOST, read(sums + LOST, LANES) + rounding_error(before, more), LANES)


@inline
def bank(variant: int, sums: Doubles, more: float) -> None:
    if variant & DTYPE == FLOAT64:
        sums[LOST] += rounding_error(sums[0], more)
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
            shift, sums = read(table + SHIFT + column, LANES), (splat(0.0), splat(0.0), splat(0.0))
            at = block.start + top * block.stride + column
            for _ in range(depth):
                fetch(variant, job, at + block.ahead)
                sums = _add(variant, job, sums, shift, at, lanes, 0)
                at += gap * block.stride
            fresh = lanes_between(left - column, lanes)
            _bank_lanes(variant, table + TOTAL + column, sums[0], fresh)
            _bank_lanes(variant, table + PRODUCTS + column, sums[1], fresh)
            if variant & RAGGED:
                _bank_lanes(variant, table + COUNT + column, sums[2], fresh)


@inline
def _sum_planes(variant: int, job: Job, block: Block, table: Doubles) -> None:
    lanes, chain = lanes_in(variant, block), (32 if variant & DTYPE == FLOAT64 else 256) * LANES
    for top in range(0, block.rows, block.depth):
        for run in range(block.runs):
            shift = splat(table[SHIFT + run])
            for left in range(0, block.length, chain):
                length = min(chain, block.length - left)
                start = block.start + top * block.stride + run * block.run_stride + left
                # Two sets of sums take turns, so that an addition need not wait for the last.
                sums = others = (splat(0.0), splat(0.0), splat(0.0))
                for _ in range(min(block.depth, block.rows - top)):
                    for at in range(start, start + length - LANES + 1, LANES):
                        fetch(variant, job, at + block.ahead)
                        sums, others = others, _add(variant, job, sums, shift, at, LANES, 0)
                    if length % LANES:
                        at, seen = start + length - lanes, lanes - length % LANES
                        fetch(variant, job, at + block.ahead)
                        sums, others = others, _add(variant, job, sums, shift, at, lanes, seen)
                    start += block.stride
                bank(variant, table + TOTAL + run, total(sums[0] + others[0]))
                bank(variant, table + PRODUCTS + run, total(sums[1] + others[1]))
                if variant & RAGGED:
                    table[COUNT + run] += total(sums[2] + others[2])


_VARIANTS = [dtype | READS_X | dy for dtype in range(DTYPE + 1) for dy in (0, READS_DY)]
_columns = specialized(_sum_columns, _VARIANTS)
_planes = specialized(_sum_planes, [variant | PLANAR for variant in _VARIANTS])


@native
def sum_block(plan: Plan, job: Job, block: Block, table: Doubles) -> None:
    """Add a block to the table, whose SHIFT row is filled."""
    variant = plan.variant | raggedness(job, block) | READS_X
    variant |= READS_DY if job.operation & GRADIENT_SUMS else 0
    if variant & PLANAR:
        _planes(variant, job, block, table)
    else:
        _columns(variant, job, block, table)
