"""How a tensor is cut into tiles, and a tile into what the loops walk.

A tile is a group of channels over a slab of the reduced axes. With one slab, a thread finishes a
group, sums and output, while it is in cache. With several, the sums of all slabs come first.

A planar tensor, such as NCHW, is read in runs of one channel that fill a vector. Any other is read
as a matrix in which each column belongs to one channel, with short rows folded into longer ones.
"""

import math
from typing import Annotated, Any, NamedTuple, TypeAlias

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cpu.jit.compile import PointerType, inline, type_of
from bnserve_kernels.cpu.jit.memory import LINE, Pointer, address, copy_bytes, prefetch
from bnserve_kernels.cpu.jit.simd import LANES, UINT8, itemsize
from bnserve_kernels.job import GRADIENT_SUMS, MOMENTS, REDUCTIONS, Bytes, Doubles, Job
from bnserve_kernels.layout import Layout

# A variant says which copy of a loop runs: one of the dtypes, and any of these flags and simd's.
PLANAR = 16
READS_DY = 32
MASKED = 64
SHORT = 128
"""The runs are shorter than a vector."""

WIDTH = 2048
"""The most columns, or planar channels, in a tile: their terms stay in the L1 cache."""
PITCH = WIDTH + LANES
"""Elements between the rows of a scratch table, which an even 2048 would put in one cache set."""

# These sizes were measured on cores with 32 to 48 KiB of L1 and 512 KiB to 1 MiB of L2 cache.
_KIB, _MIB = 1 << 10, 1 << 20
_SHARED = 256 * _KIB
"""Less work than this many bytes of float32 is over before another core would have helped."""
_SHARED_IF_SPINNING = 32 * _KIB
_CACHED = 256 * _KIB
"""The bytes of a tile that is to stay in the L2 cache, beside its output and the next tile."""
_NEAR = 8 * _MIB
"""Inputs no larger than this are likely to be in some cache already."""
_STREAMED = 28 * _MIB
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
    sample: int
    """Rows from which the means are estimated. With none, the first sums are taken about zero."""
    shared: int
    """Whether the tensor is large enough to be worth other threads."""
    streamed: int
    """Whether the output would only push the input out of the cache."""


TilingRef: TypeAlias = Annotated[Any, PointerType(type_of(Tiling))]
"""Points to a `Tiling`, which Python passes as an int64 array."""
JobRef: TypeAlias = Annotated[Job, PointerType(type_of(Job))]


class Tensors(NamedTuple):
    """What a loop needs of its job."""

    x: Bytes
    dy: Bytes
    mask: Bytes
    out: Bytes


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
    # float64 that comes from memory has lanes to spare, and its columns' sums crowd the L1 cache.
    as_columns = sums and inner <= 4 * LANES and outer >= 64 and (near or itemsize < 8)
    planar, fold, pieces = inner >= LANES and not as_columns, 1, 1
    if planar:
        group, slabs = _cut_planes(outer, channels, inner * itemsize, tiles, sums)
        if by_rows:
            group, slabs = _even_part(channels, divide_up(channels, WIDTH), 1), spinning
        if outer < 4 * slabs:
            pieces = max(1, min(slabs, inner // 1024))
    else:
        wanted = 1 if by_rows else tiles
        group, slabs = _cut_columns(outer, channels, inner, itemsize, wanted)
        slabs = spinning if by_rows else slabs
        fold = _fold(outer, channels * inner, size > _NEAR) if group >= channels > 0 else 1
    rows = _even_part(outer, divide_up(slabs, pieces), fold)
    length = min(inner, _even_part(inner, pieces, 2 * LANES))
    slabs = max(1, divide_up(outer, rows) * divide_up(inner, length))
    stride, stretch = channels * inner * fold, max(1, min(group, channels) * length * fold)

    def ahead(distance: int) -> int:
        """Count the elements between one and what the loops reach `distance` bytes later."""
        if stretch == stride or stretch * itemsize >= max(32 * _KIB, 4 * distance):
            return distance // itemsize
        return divide_up(distance // itemsize, stretch) * stride

    if not planar and size * inputs > _STREAMED:
        depth, sum_ahead = 4, ahead(2 * _KIB // inputs)
    elif not planar:
        # Deeper chains touch the table less often, which tells where widening bounds the loop.
        depth, sum_ahead = 32 // inputs if itemsize == 2 and near else 8, 512 // itemsize
    elif length * itemsize >= _KIB:
        depth, sum_ahead = 1, ahead(4 * _KIB // inputs)
    else:
        depth = 8 if itemsize < 8 else 4 if near else 2
        sum_ahead = 512 // itemsize if near else depth * stride
    write_ahead = ahead(8 * _KIB // inputs**2 if streamed else (2 if near else 4) * _KIB // inputs)
    if streamed and sums and slabs == 1 and itemsize > 2:
        # Load the next group while writing this one. Halves leave time for that as they are summed.
        write_ahead = stretch

    # Sums of float64 need a close estimate. Others seldom need any, and few are soon taken again.
    is_estimated = outer * inner > 128 if itemsize == 8 else outer * inner >= 1024 and size >= _MIB
    sample = min(outer, 2 if planar else 32) if is_estimated and operation & MOMENTS else 0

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
        sample=sample,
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
    outer: int, channels: int, inner: int, itemsize: int, tiles: int
) -> tuple[int, int]:
    """Choose (group, slabs) for a matrix. Whole rows are quicker, so groups are few."""
    width = WIDTH if inner == 1 else WIDTH // 2 // inner
    groups = max(1, divide_up(channels, max(LANES, width // LANES * LANES)))
    # Each slab pays for its own sums and terms, which a few rows would not repay.
    most_slabs = outer * inner // 256 * 2
    if not most_slabs:
        narrow = channels * inner // (WIDTH // 4)  # Their sums stay in the L1 cache.
        groups = max(groups, narrow + narrow % 2, min(tiles, channels * inner * itemsize // 512))
    slabs = min(divide_up(tiles, groups), most_slabs)
    return _even_part(channels, groups, LANES), max(1, slabs + slabs % 2 * (slabs > 1))


def _fold(rows: int, width: int, is_large: bool) -> int:
    """Choose the fold that takes least time, counted in vectors."""
    whole = LANES // math.gcd(width, LANES)
    if is_large and 256 < whole * width <= WIDTH and whole <= rows:
        return whole  # Only rows of whole vectors can be written straight past the cache.

    def cost(fold: int) -> float:
        columns = fold * width
        row = divide_up(columns, LANES) + 1 if columns >= LANES else 10
        return rows / fold * row + (32 + 0.75 * columns if fold > 1 else 0)

    return min(range(1, max(1, min(rows, 256 // width)) + 1), key=cost)


def _even_part(total: int, parts: int, multiple: int) -> int:
    """Find the least positive multiple of `multiple` that cuts `total` into at most `parts`."""
    return max(1, math.ceil(total / (parts * multiple))) * multiple


@inline
def tile_at(tiling: TilingRef, group: int, slab: int) -> Tile:
    first = group * tiling.group
    return Tile(first, min(tiling.group, tiling.channels - first), slab)


@inline
def blocks_of(tiling: TilingRef, tile: Tile, ahead: int) -> tuple[Block, Block]:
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
def sample_of(tiling: TilingRef, tile: Tile) -> Block:
    """Pick a few values of each channel from evenly spaced rows."""
    if tiling.variant & PLANAR:
        runs, length = tile.channels, min(tiling.inner, 2 * LANES)
    else:
        runs, length = 1, tile.channels * tiling.inner
    start, rows = tile.first * tiling.inner, tiling.sample
    spacing = tiling.outer // rows * tiling.channels * tiling.inner
    return Block(start, rows, spacing, runs, tiling.inner, length, 32, 0)


@inline
def columns_of(tiling: TilingRef, block: Block) -> int:
    return block.runs if tiling.variant & PLANAR else block.length


@inline
def spread(tiling: TilingRef, channels: int, columns: int, row: Pointer) -> None:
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
def gather(tiling: TilingRef, channels: int, columns: int, row: Doubles) -> None:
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
def tensors_of(job: JobRef) -> Tensors:
    return Tensors(job.x, job.dy, job.mask, job.out)


@inline
def variant_of(tiling: TilingRef, job: JobRef) -> int:
    return int(tiling.variant) | (MASKED if job.mask else 0)


@inline
def shortness(block: Block) -> int:
    return SHORT if block.length < LANES else 0


@inline
def _fetch(variant: int, tensor: Bytes, at: int) -> None:
    prefetch(tensor + at * itemsize(variant))
    if LANES * itemsize(variant) > LINE:
        prefetch(tensor + (at * itemsize(variant) + LINE))


@inline
def fetch(variant: int, tensors: Tensors, at: int) -> None:
    """Start to load the inputs' vectors at element `at`."""
    _fetch(variant, tensors.x, at)
    if variant & READS_DY:
        _fetch(variant & ~UINT8, tensors.dy, at)


@inline
def lanes_in(variant: int, block: Block) -> int:
    return block.length if variant & SHORT else LANES
