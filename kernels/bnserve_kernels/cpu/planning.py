"""Choosing a plan. Every size here was measured on cores with 48 KiB of L1 and 1 MiB of L2 cache.

Nothing here depends on the machine or the thread count. Nor do the cuts depend on whether an
output follows the sums, so a fused operation gives the bits of its two phases.
"""

import math

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cpu.job import GRADIENT_SUMS, REDUCTIONS
from bnserve_kernels.cpu.plan import PLANAR, WIDTH, Plan, divide_up
from bnserve_kernels.cpu.simd import LANES
from bnserve_kernels.layout import Layout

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


def plan_of(layout: Layout, operation: int, spinning: int = 0) -> Plan:
    """Choose the tiles of an operation.

    An operation without sums may name how many of its caller's threads are `spinning`. They start
    at once, and each has in its cache an even share of the rows, which becomes its slab.
    """
    channels, itemsize = layout.channels, layout.dtype.itemsize
    outer, inner = (layout.outer, layout.inner) if layout.inner else (0, 1)
    size = outer * channels * inner * itemsize
    sums, inputs = bool(operation & REDUCTIONS), 2 if operation & GRADIENT_SUMS else 1
    # A half takes as long as a float32.
    by_rows = spinning > 1 and outer >= 4 * spinning and size >= _SHARED_IF_SPINNING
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
        group, slabs = _cut_columns(
            outer, channels, inner, itemsize, 1 if by_rows else tiles, width
        )
        slabs = spinning if by_rows else slabs
        fold = _fold(outer, channels * inner) if group >= channels > 0 else 1
    rows = _even_part(outer, divide_up(slabs, pieces), fold)
    length = min(inner, _even_part(inner, pieces, 2 * LANES))
    slabs = max(1, divide_up(outer, rows) * divide_up(inner, length))
    stride, stretch = channels * inner * fold, max(1, min(group, channels) * length * fold)

    def ahead(distance: int) -> int:
        """The elements that lie between one and what the loops reach `distance` bytes later."""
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

    return Plan(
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
    """(group, slabs) for planes of `plane` bytes. With nothing to sum, whole rows are quicker."""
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
    """(group, slabs) for a matrix. Whole rows are quicker, so there are as few groups as can be."""
    groups = max(1, divide_up(channels, max(LANES, width // inner // LANES * LANES)))
    # Each slab pays for its own sums and terms, which a few rows would not repay.
    most_slabs = outer * inner // 256 * 2
    if not most_slabs:
        groups = max(groups, min(tiles, channels * inner * itemsize // 512))
    slabs = min(divide_up(tiles, groups), most_slabs)
    return _even_part(channels, groups, LANES), max(1, slabs + slabs % 2 * (slabs > 1))


def _fold(rows: int, width: int) -> int:
    """The fold that takes least time, counted in vectors."""

    def cost(fold: int) -> float:
        columns = fold * width
        row = divide_up(columns, LANES) + 1 if columns >= LANES else 10
        return rows / fold * row + (32 + 0.75 * columns if fold > 1 else 0)

    return min(range(1, max(1, min(rows, 256 // width)) + 1), key=cost)


def _even_part(total: int, parts: int, multiple: int) -> int:
    """The least positive multiple of `multiple` that cuts `total` into at most `parts`."""
    return max(1, math.ceil(total / (parts * multiple))) * multiple
