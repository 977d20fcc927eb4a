"""How a tensor is cut into tiles, and a tile into what the loops walk.

A tile is a group of channels over a slab of the reduced axes. With one slab, a thread finishes a
group, sums and output, while it is in cache. With several, the sums of all slabs come first.

A planar tensor, such as NCHW, is read in runs of one channel that fill a vector. Any other is read
as a matrix in which each column belongs to one channel, with short rows folded into longer ones.
"""

import math
from typing import NamedTuple

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cpu.jit.compile import inline
from bnserve_kernels.cpu.jit.memory import LINE, Pointer, address, copy_bytes, prefetch
from bnserve_kernels.cpu.jit.simd import DTYPE, FLOAT64, LANES, Lanes, itemsize, lanes_between, read
from bnserve_kernels.job import GRADIENT_SUMS, REDUCTIONS, Doubles, Job
from bnserve_kernels.layout import Layout

# A variant says which copy of a loop runs: one of the dtypes, and any of the flags.
PLANAR = 4
READS_X = 8
READS_DY = 16
RAGGED = 32
"""There is a mask, or the runs are shorter than a vector."""

WIDTH = 1024
"""The most columns, or planar channels, in a tile: their sums and terms stay in the L1 cache."""
PITCH = WIDTH + LANES
"""Elements between the rows of a scratch table, which an even 1024 would put in one cache set."""

# These sizes were measured on cores with 48 KiB of L1 and 1 MiB of L2 cache.
_KIB, _MIB = 1 << 10, 1 << 20
_SHARED = 256 * _KIB
"""Less work than this many bytes of float32 is over before another core would have helped."""
_SHARED_IF_SPINNING = 32 * _KIB
_CACHED = 256 * _KIB
"""The bytes of a tile that is to stay in the L2 cache, beside its output and the next tile."""
_NEAR = 8 * _MIB
"""Inputs no larger than this are likely to be in some cache already."""
_STREAMED = 48 * _MIB
"""Inputs and output larger than this together are gone from the cache by the end of the call."""
_STRETCH = 2 * _KIB
"""Memory is slow in shorter stretches."""
_FUSED = 3 * _MIB
"""A larger group is gone from the cache before its second pass."""
_MOST_TILES = 64
"""Bounds the partial sums, which are all the memory that a call needs beside its results."""


class Tiling(NamedTuple):
    """How one operation cuts up tensors of one layout."""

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
    """The memory that a loop walks: `rows` rows of `runs` runs of `length` adjacent elements."""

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


def tiling_of(layout: Layout, operation: int, spinning: int = 0) -> Tiling:
    """Choose the tiling for an operation on a layout.

    The cuts of an operation with sums depend neither on the machine, nor on the thread count, nor
    on whether an output follows. So a fused operation gives the bits of its two phases.

    An operation without sums may name how many of its caller's threads are `spinning`. They start
    at once, and each has in its cache an even share of the rows, which becomes its slab.
    """
    channels, itemsize = layout.channels, layout.dtype.itemsize
    outer, inner = (layout.outer, layout.inner) if layout.inner else (0, 1)
    size = outer * channels * inner * itemsize
    sums, inputs = bool(operation & REDUCTIONS), 2 if operation & GRADIENT_SUMS else 1
    by_rows = spinning > 1 and outer >= 4 * spinning and size >= _SHARED_IF_SPINNING
    # A half takes as long as a float32.
    shared = by_rows or size * max(1, 4 // itemsize) >= _SHARED
    near, streamed = size * inputs <= _NEAR, size * (inputs + 1) > _STREAMED
    # More tiles balance better and fewer cost less, so their number grows as the root of the size.
    tiles = min(2 ** max(1, (size // (64 * _KIB)).bit_length() // 2), _MOST_TILES) if shared else 1

    # Small planes waste lanes, so with enough rows to repay the set-up they are summed as columns.
    as_columns = sums and inner <= WIDTH // LANES and outer >= 64
    planar, fold, pieces = inner >= LANES and not as_columns, 1, 1
    if planar:
        group, slabs = _cut_planes(outer, channels, inner * itemsize, tiles, sums)
        if by_rows:
            group, slabs = _even_part(channels, divide_up(channels, WIDTH), 1), spinning
        if outer < 4 * slabs:
            pieces = max(1, min(slabs, inner // 1024))
    else:
        # Terms that fell out of the L1 cache would queue behind the loads from memory.
        width = WIDTH // 2 if streamed and itemsize == 8 else WIDTH
        wanted = 1 if by_rows else tiles
        group, slabs = _cut_columns(outer, channels, inner, itemsize, wanted, width)
        slabs = spinning if by_rows else slabs
        fold = _fold(outer, channels * inner) if group >= channels > 0 else 1
    rows = _even_part(outer, divide_up(slabs, pieces), fold)
    length = min(inner, _even_part(inner, pieces, 2 * LANES))
    slabs = max(1, divide_up(outer, rows) * divide_up(inner, length))
    stride, stretch = channels * inner * fold, max(1, min(group, channels) * length * fold)

    def ahead(distance: int) -> int:
        """Count the elements between one and what the loops reach `distance` bytes later."""
        if stretch == stride or stretch * itemsize >= max(32 * _KIB, 4 * distance):
            return distance // itemsize
        return divide_up(distance // itemsize, stretch) * stride

    if not planar:
        depth, sum_ahead = (8, 512 // itemsize) if near else (4, ahead(2 * _KIB // inputs))
    elif length * itemsize >= _KIB:
        depth, sum_ahead = 1, ahead(4 * _KIB // inputs)
    else:
        depth = 4 if itemsize == 8 else 8
        sum_ahead = 512 // itemsize if near else depth * stride
    write_ahead = ahead(8 * _KIB // inputs**2 if streamed else (2 if near else 4) * _KIB // inputs)
    if streamed and sums and slabs == 1 and itemsize > 2:
        # Load the next group while writing this one. Halves leave time for that as they are summed.
        write_ahead = stretch

    return Tiling(
        variant=FLOATS.index(layout.dtype) | PLANAR * planar,
        outer=outer,
        channels=channels,
        inner=inner,
        fold=fold,
        group=group,
        groups=divide_up(channels, group),
        rows=rows,
        length=length,
        slabs=slabs,
        depth=depth,
        sum_ahead=sum_ahead,
        write_ahead=write_ahead,
        shared=shared,
        streamed=streamed,
    )


def _cut_planes(outer: int, channels: int, plane: int, tiles: int, sums: bool) -> tuple[int, int]:
    """Choose (group, slabs) for planes of `plane` bytes. Without sums, whole rows are quicker."""
    most_groups = channels // divide_up(_STRETCH, plane)
    fits = outer * max(plane, _STRETCH) <= _FUSED
    if most_groups >= min(2 * tiles, 16) and (outer < 4 * tiles or (sums and fits)):
        cached = outer * channels * plane // (2 * _CACHED) * 2 if sums else 0
        return min(WIDTH, _even_part(channels, min(max(tiles, cached), most_groups), 1)), 1
    groups = max(1, divide_up(channels, WIDTH))
    return _even_part(channels, groups, 1), divide_up(tiles, groups)


def _cut_columns(
    outer: int, channels: int, inner: int, itemsize: int, tiles: int, width: int
) -> tuple[int, int]:
    """Choose (group, slabs) for a matrix. Whole rows are quicker, so groups are few."""
    groups = max(1, divide_up(channels, max(LANES, width // inner // LANES * LANES)))
    # Each slab pays for its own sums and terms, which a few rows would not repay.
    most_slabs = outer * inner // 256 * 2
    if not most_slabs:
        groups = max(groups, min(tiles, channels * inner * itemsize // 512))
    slabs = min(divide_up(tiles, groups), most_slabs)
    return _even_part(channels, groups, LANES), max(1, slabs + slabs % 2 * (slabs > 1))


def _fold(rows: int, width: int) -> int:
    """Choose the fold that takes least time, counted in vectors."""

    def cost(fold: int) -> float:
        columns = fold * width
        row = divide_up(columns, LANES) + 1 if columns >= LANES else 10
        return rows / fold * row + (32 + 0.75 * columns if fold > 1 else 0)

    return min(range(1, max(1, min(rows, 256 // width)) + 1), key=cost)


def _even_part(total: int, parts: int, multiple: int) -> int:
    """Find the least positive multiple of `multiple` that cuts `total` into at most `parts`."""
    return max(1, math.ceil(total / (parts * multiple))) * multiple


@inline
def tile_at(tiling: Tiling, group: int, slab: int) -> Tile:
    first = group * tiling.group
    return Tile(first, min(tiling.group, tiling.channels - first), slab)


@inline
def blocks_of(tiling: Tiling, tile: Tile, ahead: int) -> tuple[Block, Block]:
    """Split a tile into its whole rows, and what the fold leaves over."""
    pieces = divide_up(tiling.inner, tiling.length)
    top, left = tile.slab // pieces * tiling.rows, tile.slab % pieces * tiling.length
    rows, stride = min(tiling.rows, tiling.outer - top), tiling.channels * tiling.inner
    start = top * stride + tile.first * tiling.inner + left
    if tiling.variant & PLANAR:
        runs, length = tile.channels, min(tiling.length, tiling.inner - left)
    else:
        runs, length = 1, tile.channels * tiling.inner
    fold, spare = tiling.fold, rows % tiling.fold
    return (
        Block(
            start,
            rows // fold,
            stride * fold,
            runs,
            tiling.inner,
            length * fold,
            tiling.depth,
            ahead,
        ),
        Block(start + (rows - spare) * stride, min(spare, 1), 0, 1, 0, length * spare, 1, 0),
    )


@inline
def sample_of(tiling: Tiling, tile: Tile) -> Block:
    """Pick a few values of each channel from evenly spaced rows. float64 needs more of them."""
    stride, precise = tiling.channels * tiling.inner, tiling.variant & DTYPE == FLOAT64
    if tiling.variant & PLANAR:
        rows, runs, length = 2, tile.channels, min(tiling.inner, 2 * LANES if precise else LANES)
    else:
        rows, runs, length = 32, 1, tile.channels * tiling.inner
    rows = min(rows if precise else 1, tiling.outer)
    spacing = tiling.outer // max(rows, 1) * stride
    return Block(tile.first * tiling.inner, rows, spacing, runs, tiling.inner, length, 8, 0)


@inline
def columns_of(tiling: Tiling, block: Block) -> int:
    return block.runs if tiling.variant & PLANAR else block.length


@inline
def spread(tiling: Tiling, channels: int, columns: int, row: Pointer) -> None:
    """Turn a row of one value for each channel into one for each column."""
    inner = 1 if tiling.variant & PLANAR else tiling.inner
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
def gather(tiling: Tiling, channels: int, columns: int, row: Doubles) -> None:
    """Turn a row of one sum for each column into one for each channel, folds first and pairwise."""
    inner = 1 if tiling.variant & PLANAR else tiling.inner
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
def raggedness(job: Job, block: Block) -> int:
    return RAGGED if job.mask or block.length < LANES else 0


@inline
def fetch(variant: int, job: Job, at: int) -> None:
    """Start to load the inputs' vectors at element `at`."""
    for line in range(0, LANES * itemsize(variant), LINE):
        if variant & READS_X:
            prefetch(job.x + (at * itemsize(variant) + line))
        if variant & READS_DY:
            prefetch(job.dy + (at * itemsize(variant) + line))


@inline
def lanes_in(variant: int, block: Block) -> int:
    return min(block.length, LANES) if variant & RAGGED else LANES


@inline
def counted(variant: int, job: Job, at: int, lanes: int) -> Lanes:
    """Say which of the lanes from element `at` count."""
    if variant & RAGGED and job.mask:
        return read(job.mask + at, lanes) > 0
    return lanes_between(0, lanes)
