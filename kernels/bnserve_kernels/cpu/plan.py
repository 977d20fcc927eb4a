"""How a tensor is cut into tiles, and a tile into what the loops walk.

A tile is a group of channels over a slab of the reduced axes. With one slab, a thread finishes a
group, sums and output, while it is in cache. With several, the sums of all slabs come first.

A planar tensor, such as NCHW, is read in runs of one channel that fill a vector. Any other is read
as a matrix in which each column belongs to one channel, with short rows folded into longer ones.
"""

from typing import NamedTuple

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cpu.compile import inline
from bnserve_kernels.cpu.simd import LANES

# A variant says which copy of a loop runs: one of the dtypes, and any of the flags.
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = range(len(FLOATS))
DTYPE = 3
PLANAR = 4
READS_X = 8
READS_DY = 16
RAGGED = 32
"""There is a mask, or the runs are shorter than a vector."""

WIDTH = 1024
"""The most columns, or planar channels, in a tile: their sums and terms stay in the L1 cache."""
PITCH = WIDTH + LANES
"""Elements between the rows of a scratch table, which an even 1024 would put in one cache set."""


class Plan(NamedTuple):
    variant: int
    outer: int
    channels: int
    inner: int
    fold: int
    """Rows of the tensor in one row of the matrix."""
    group: int
    """Channels in a tile."""
    groups: int
    rows: int
    """Rows in a tile."""
    length: int
    """Elements of the inner axis in a tile."""
    slabs: int
    depth: int
    """Rows that are summed in registers before the table is touched."""
    sum_ahead: int
    write_ahead: int
    """How many elements ahead each pass prefetches."""
    shared: int
    """Whether the tensor is large enough to be worth other threads."""
    streamed: int
    """Whether the output would only push the input out of the cache."""


class Tile(NamedTuple):
    first: int
    """The first channel."""
    channels: int
    slab: int


class Block(NamedTuple):
    """What the loops walk: `rows` rows, each of `runs` runs of `length` adjacent elements."""

    start: int
    rows: int
    stride: int
    runs: int
    run_stride: int
    length: int
    depth: int
    ahead: int


@inline
def divide_up(total: int, part: int) -> int:
    return (total + part - 1) // part


@inline
def tile_at(plan: Plan, group: int, slab: int) -> Tile:
    first = group * plan.group
    return Tile(first, min(plan.group, plan.channels - first), slab)


@inline
def blocks_of(plan: Plan, tile: Tile, ahead: int) -> tuple[Block, Block]:
    """The tile's whole rows, and what the fold leaves over."""
    pieces = divide_up(plan.inner, plan.length)
    top, left = tile.slab // pieces * plan.rows, tile.slab % pieces * plan.length
    rows, stride = min(plan.rows, plan.outer - top), plan.channels * plan.inner
    start = top * stride + tile.first * plan.inner + left
    if plan.variant & PLANAR:
        runs, length = tile.channels, min(plan.length, plan.inner - left)
    else:
        runs, length = 1, tile.channels * plan.inner
    fold, spare = plan.fold, rows % plan.fold
    return (
        Block(
            start, rows // fold, stride * fold, runs, plan.inner, length * fold, plan.depth, ahead
        ),
        Block(start + (rows - spare) * stride, min(spare, 1), 0, 1, 0, length * spare, 1, 0),
    )


@inline
def sample_of(plan: Plan, tile: Tile) -> Block:
    """A few values of each channel, from evenly spaced rows. float64 needs the better estimate."""
    stride, precise = plan.channels * plan.inner, plan.variant & DTYPE == FLOAT64
    if plan.variant & PLANAR:
        rows, runs, length = 2, tile.channels, min(plan.inner, 2 * LANES if precise else LANES)
    else:
        rows, runs, length = 32, 1, tile.channels * plan.inner
    rows = min(rows if precise else 1, plan.outer)
    spacing = plan.outer // max(rows, 1) * stride
    return Block(tile.first * plan.inner, rows, spacing, runs, plan.inner, length, 8, 0)
