"""How a tensor is cut into tiles. It depends on the layout alone, and so do the bits of a result.

A tile is a group of channels over a slab of the reduced axes. With one slab, a thread finishes a
group, sums and output, while it is in cache. With several, the sums of all slabs come first.

Planar tensors, such as NCHW, have runs of one channel that fill a vector. The others are read as
a matrix in which each column belongs to one channel, with short rows folded into longer ones.
"""

from typing import NamedTuple

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cpu.compile import inline
from bnserve_kernels.cpu.simd import LANES
from bnserve_kernels.layout import Layout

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

_SHARED_BYTES = 160 << 10
_TILE_BYTES = 256 << 10
_STREAMED_BYTES = 32 << 20
_MOST_SLABS = 64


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


def plan_of(layout: Layout) -> Plan:
    outer, channels, inner = layout.outer, layout.channels, layout.inner
    if not outer * inner:
        outer, inner = 0, 1
    itemsize = layout.dtype.itemsize
    size = outer * channels * inner * itemsize
    shared = size >= _SHARED_BYTES
    tiles = max(8, size // _TILE_BYTES) if shared else 1
    planar, fold, pieces = inner >= LANES, 1, 1
    if planar:
        # Shorter stretches of memory than these defeat the prefetchers.
        least = _divide_up(2048, inner * itemsize)
        group = min(WIDTH, _even_part(channels, min(tiles, channels // least), 1))
        groups = _divide_up(channels, group)
        slabs = 1 if groups >= min(tiles, 16) else min(tiles // max(groups, 1), _MOST_SLABS)
        pieces = max(1, min(slabs // outer, inner // 1024))
    else:
        most = WIDTH // 2 // inner // LANES * LANES
        group = _even_part(channels, _divide_up(channels, most), LANES)
        groups = _divide_up(channels, group)
        if groups == 1:
            fold = _fold(outer, channels * inner)
        slabs = min(_divide_up(tiles, max(groups, 1)), _MOST_SLABS, outer * inner // 64)
    rows, length = (
        _even_part(outer, slabs // pieces, fold),
        min(inner, _even_part(inner, pieces, 32)),
    )
    return Plan(
        variant=FLOATS.index(layout.dtype) | PLANAR * planar,
        outer=outer,
        channels=channels,
        inner=inner,
        fold=fold,
        group=group,
        groups=groups,
        rows=rows,
        length=length,
        slabs=max(1, _divide_up(outer, rows) * _divide_up(inner, length)),
        shared=shared,
        streamed=size >= _STREAMED_BYTES,
    )


@inline
def _divide_up(total: int, part: int) -> int:
    return (total + part - 1) // part


def _even_part(total: int, parts: int, multiple: int) -> int:
    """The size, a positive multiple of `multiple`, that cuts `total` into at most `parts`."""
    return max(1, _divide_up(total, max(parts, 1) * multiple)) * multiple


def _fold(rows: int, width: int) -> int:
    """The fold that wastes the fewest lanes, counting the start of a row and the final merge."""

    def cost(fold: int) -> float:
        return rows / fold * (_divide_up(fold * width, LANES) + 1) + (fold > 1) * 8 * fold * width

    return min(range(1, max(1, min(rows, WIDTH // 2 // width)) + 1), key=cost)


@inline
def tile_at(plan: Plan, group: int, slab: int) -> Tile:
    first = group * plan.group
    return Tile(first, min(plan.group, plan.channels - first), slab)


@inline
def blocks_of(plan: Plan, tile: Tile) -> tuple[Block, Block]:
    """The tile's whole rows, and what the fold leaves over."""
    pieces = _divide_up(plan.inner, plan.length)
    top, left = tile.slab // pieces * plan.rows, tile.slab % pieces * plan.length
    rows, stride = min(plan.rows, plan.outer - top), plan.channels * plan.inner
    start = top * stride + tile.first * plan.inner + left
    if plan.variant & PLANAR:
        length = min(plan.length, plan.inner - left)
        return Block(start, rows, stride, tile.channels, plan.inner, length), Block(
            0, 0, 0, 0, 0, 0
        )
    width, spare = tile.channels * plan.inner, rows % plan.fold
    whole = Block(start, rows // plan.fold, stride * plan.fold, 1, 0, width * plan.fold)
    return whole, Block(start + (rows - spare) * stride, min(spare, 1), 0, 1, 0, width * spare)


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
    return Block(tile.first * plan.inner, rows, spacing, runs, plan.inner, length)
