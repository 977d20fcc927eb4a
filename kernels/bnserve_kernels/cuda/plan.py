"""How a tensor is cut into blocks' work. That depends on its shape and the GPU, and nothing else.

The constants were measured on an H100.
"""

import functools
import itertools
import math
import struct
from typing import NamedTuple

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cuda.arguments import (
    KINDS,
    MOST_ROUNDS,
    RECORD_BYTES,
    VECTOR_BYTES,
    Machine,
    Schedule,
    Tiling,
    Variant,
    Walk,
)
from bnserve_kernels.layout import Layout

REDUCE, WRITE, BACKWARD, MASKED = 1, 2, 4, 8
"""The flags of an operation."""

SHAPES = {
    # (planes, backward, half): lanes cap, depth, blocks
    (1, 0, 0): (8, 4, 4),
    (1, 0, 1): (8, 4, 4),
    (1, 1, 0): (8, 2, 4),
    (1, 1, 1): (8, 2, 4),
    (0, 0, 0): (4, 4, 3),
    (0, 0, 1): (4, 8, 3),
    (0, 1, 0): (4, 2, 3),
    (0, 1, 1): (4, 4, 3),
}
PLANE_VECTORS = 32
RAGGED_PLANE_VECTORS = 128
STRIP_PENALTY = 1000
WHOLE_LOADS = 16
TILE_LOADS = 16
COLUMN_TILE_LOADS = 32
WRITE_LOADS = 16
COLUMN_WRITE_LOADS = 32
MOST_LOADS = 256
WAVES = 1
PIPE_STRIP = 1 / 8
PIPE_COLUMNS = 0
ROUND = 1 / 32
MERGE_LAG = 1 / 6
WRITE_LAG = 1 / 4
KEEP = 1


class Plan(NamedTuple):
    variant: Variant
    blocks: int
    shared_bytes: int
    partials_bytes: int
    arguments: bytes
    """The `Tiling`, both `Walk`s and the `Schedule`, packed."""


def variants(machine: Machine) -> list[Variant]:
    choices = itertools.product(range(len(FLOATS)), (0, 1), (0, 1), (0, 1))
    return [_variant(machine, *choice) for choice in choices]


def table_bytes(variant: Variant) -> int:
    return variant.threads * variant.slots * RECORD_BYTES


@functools.lru_cache(maxsize=4096)
def plan_for(machine: Machine, layout: Layout, operation: int) -> Plan:
    variant, tiling = _tiling(machine, layout, operation)
    strips = _pieces(tiling.channels, tiling.strip)
    rows = _pieces(tiling.size, tiling.fold * tiling.channels * tiling.inner)
    trips = _pieces(rows * tiling.across, tiling.active * variant.depth)
    trip_loads = variant.depth * (1 + variant.backward)
    strip_bytes = tiling.size * variant.itemsize * (1 + variant.backward) / strips
    resident = machine.multiprocessors * variant.blocks
    cache = machine.cache_bytes

    # Strips are finished one after another where the cache can hold a few of them but not all.
    pipelined = strip_bytes <= cache * PIPE_STRIP and strip_bytes * strips > cache / 2
    pipelined = pipelined and bool(variant.planes or PIPE_COLUMNS)
    if trips * trip_loads <= WHOLE_LOADS:
        parts = 1
    elif pipelined:
        parts = _pieces(trips * trip_loads, TILE_LOADS if variant.planes else COLUMN_TILE_LOADS)
    else:
        waves = max(_pieces(strips * trips * trip_loads, MOST_LOADS * resident), WAVES)
        parts = max(waves * resident // strips, 1)
    each = _pieces(trips, parts)
    parts = _pieces(trips, each) if each else 1
    reading = _walk(variant, tiling, parts, each, interleaved=True)

    alone = parts == 1 and operation & REDUCE
    most = (WRITE_LOADS if variant.planes else COLUMN_WRITE_LOADS) // trip_loads
    each = max(min(trips * strips // resident, most), 1)
    parts = max(_pieces(trips, each), 1)
    writing = _walk(variant, tiling, parts, _pieces(trips, parts), interleaved=False)
    if alone:
        writing = reading

    both = operation & REDUCE and operation & WRITE
    in_round, merge_lag, write_lag = strips, 0, 0
    if pipelined and both and not alone:
        in_round = max(round(cache * ROUND / strip_bytes), _pieces(strips, MOST_ROUNDS))
        merge_lag = math.ceil(cache * MERGE_LAG / (in_round * strip_bytes))
        write_lag = max(math.ceil(cache * WRITE_LAG / (in_round * strip_bytes)), merge_lag)
    merges = operation & REDUCE and not alone
    share = variant.threads // min(variant.warp, 1 << (reading.parts // 2).bit_length())
    schedule = Schedule(
        strips=in_round,
        rounds=_pieces(strips, in_round),
        reducers=in_round * reading.parts if operation & REDUCE else 0,
        mergers=_pieces(in_round * tiling.strip, share) if merges else 0,
        writers=in_round * writing.parts if operation & WRITE and not alone else 0,
        merge_lag=merge_lag,
        write_lag=write_lag,
        share=share,
        then_write=bool(alone and both),
        reread=KEEP if both or KEEP != 1 else 0,
    )
    numbers = (*tiling, *reading, *writing, *schedule)
    return Plan(
        variant,
        (schedule.rounds + write_lag) * (schedule.reducers + schedule.mergers + schedule.writers),
        table_bytes(variant) if operation & REDUCE else _lines(tiling.strip),
        _lines(tiling.channels * reading.parts) if merges else 0,
        struct.pack(f"{len(numbers)}q", *numbers),
    )


def _variant(machine: Machine, kind: int, backward: int, planes: int, ragged: int) -> Variant:
    itemsize = FLOATS[kind].itemsize
    lanes, depth, blocks = SHAPES[planes, backward, itemsize == 2]
    lanes = min(lanes, VECTOR_BYTES // itemsize)
    slots = 1 if planes else lanes
    return Variant(
        kind, itemsize, backward, planes, ragged, lanes, slots, depth, machine.threads,
        machine.warp, blocks,
    )  # fmt: skip


def _tiling(machine: Machine, layout: Layout, operation: int) -> tuple[Variant, Tiling]:
    """Planes where they are long, and otherwise the best strips of neighbouring channels."""
    kind, backward = KINDS[layout.dtype], int(bool(operation & BACKWARD))
    channels, inner, threads = layout.channels, max(layout.inner, 1), machine.threads
    size = layout.outer * channels * layout.inner
    lanes = _variant(machine, kind, backward, 1, 0).lanes
    across, ragged = _covering(inner, lanes, math.gcd(inner, lanes))
    tiling, planes = Tiling(size, channels, inner, 1, 1, across, threads, threads), 1
    if across * 256 < (RAGGED_PLANE_VECTORS if ragged else PLANE_VECTORS) * threads:
        strips = _strips(_variant(machine, kind, backward, 0, 0), size, channels, inner)
        if strips:
            (_, ragged, tiling), planes = max(strips), 0
    return _variant(machine, kind, backward, planes, int(ragged or operation >= MASKED)), tiling


def _strips(
    variant: Variant, size: int, channels: int, inner: int
) -> list[tuple[float, bool, Tiling]]:
    """(merit, whether ragged, tiling) for the ways in which a block can lie across channels."""
    lanes, threads, row = variant.lanes, variant.threads, channels * inner
    # Rows this far apart are aligned alike, so that a thread's lanes keep their channels.
    period = lanes // math.gcd(row, lanes)
    unit = lanes // math.gcd(inner, lanes)
    shapes = {(period, channels)}
    for down in {threads // across for across in range(1, threads + 1)}:
        widest = (threads // down - (period > 1)) * lanes // inner
        if 0 < widest < channels:
            even = _pieces(channels, _pieces(channels, widest))
            shapes |= {(1, even), (1, _pieces(even, unit) * unit), (1, widest // unit * unit or 1)}
    options = []
    for fold, strip in shapes:
        width = fold * strip * inner
        across, ragged = _covering(width, lanes, math.gcd(fold * row, width, lanes))
        down = threads // across // (period // fold) * (period // fold)
        if not down or strip > channels:
            continue
        ragged = ragged or size % lanes != 0
        busy = min(down * fold * row, max(size, row)) / _pieces(channels, strip)
        run = math.inf if strip == channels else width * variant.itemsize
        merit = busy / (1 + 32 / run) / (1 + strip / STRIP_PENALTY) / (1.3 if ragged else 1)
        tiling = Tiling(
            size, channels, inner, fold, strip, across, across * down, down * fold * inner
        )
        options.append((merit, ragged, tiling))
    return options


def _covering(width: int, lanes: int, alignment: int) -> tuple[int, bool]:
    """(vectors that cover `width` elements from any multiple of `alignment`, whether ragged)."""
    return _pieces(width + lanes - alignment, lanes), alignment < lanes


def _walk(variant: Variant, tiling: Tiling, parts: int, trips: int, interleaved: bool) -> Walk:
    """Interleaved parts sweep the strip together, from its first row to its last."""
    spacing, stride = (1, parts) if interleaved else (trips * variant.depth, 1)
    rows, vectors = divmod(stride * tiling.active, tiling.across)
    pitch = tiling.fold * tiling.channels * tiling.inner
    return Walk(parts, spacing, trips, rows * pitch, vectors * variant.lanes)


def _lines(records: int) -> int:
    """Bytes for a table, whose records are shuffled within lines of four."""
    return _pieces(records, 4) * 4 * RECORD_BYTES


def _pieces(whole: int, piece: int) -> int:
    return -(-whole // piece)
