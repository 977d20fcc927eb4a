"""Which kernel suits a tensor, and how its blocks lie across the channels."""

import itertools
import math
from collections.abc import Iterator

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cuda.arguments import KINDS, VECTOR_BYTES, Machine, Tiling, Variant
from bnserve_kernels.layout import Layout

# Measured on an H100.
TRIP_LOADS = 4
TRIPS_IN_FLIGHT = 2
LONG_PLANE = 1 / 8
LONG_RAGGED_PLANE = 1 / 2
"""The share of a block that a plane's vectors must fill for it to count as long."""
EDGE_BYTES = {128: 16, 32: 64, 1: 256}
"""What the edge of a strip costs in each row, by its alignment."""
CHANNEL_BYTES = 2**18
"""A strip's records double the time once it has a channel for each this many bytes of tensor."""
RAGGED_COST = 1.3


def variants(machine: Machine) -> list[Variant]:
    choices = itertools.product(range(len(FLOATS)), (0, 1), (0, 1), (0, 1))
    return [_variant(machine, *choice) for choice in choices]


def tiled(machine: Machine, layout: Layout, backward: bool, masked: bool) -> tuple[Variant, Tiling]:
    """One channel to a block where planes are long, and otherwise the best strips."""
    channels, inner, threads = max(layout.channels, 1), max(layout.inner, 1), machine.threads
    size, itemsize = math.prod(layout.shape), layout.dtype.itemsize
    lanes = VECTOR_BYTES // itemsize
    across, ragged = _covering(inner, lanes, math.gcd(inner, lanes))
    planes = True
    tiling = Tiling(
        size,
        channels,
        inner,
        channels * inner,
        1,
        1,
        across,
        threads,
        1,
        threads,
        team_bits(machine, threads, 1),
    )
    if across < (LONG_RAGGED_PLANE if ragged else LONG_PLANE) * threads:
        options = list(_strips(machine, size, channels, inner, itemsize))
        if options:
            planes, (_, ragged, tiling) = False, max(options)
    kind = KINDS[layout.dtype]
    return _variant(machine, kind, int(backward), int(planes), int(ragged or masked)), tiling


def pieces(whole: int, piece: int) -> int:
    return -(-whole // piece)


def team_bits(machine: Machine, records: int, channels: int) -> int:
    """log₂ of the threads, within one warp, to add up `records` for each of `channels`."""
    most = min(machine.warp, machine.threads // channels, records)
    return max(most, 1).bit_length() - 1


def _variant(machine: Machine, kind: int, backward: int, planes: int, ragged: int) -> Variant:
    itemsize = FLOATS[kind].itemsize
    lanes = VECTOR_BYTES // itemsize
    return Variant(
        kind=kind,
        itemsize=itemsize,
        backward=backward,
        planes=planes,
        ragged=ragged,
        lanes=lanes,
        slots=1 if planes else lanes,
        group=TRIP_LOADS // (1 + backward),
        depth=TRIPS_IN_FLIGHT,
        threads=machine.threads,
        warp=machine.warp,
        # The coefficients of eight channels alone take 64 registers.
        blocks=3 if planes or lanes <= 4 else 2,
    )


def _strips(
    machine: Machine, size: int, channels: int, inner: int, itemsize: int
) -> Iterator[tuple[float, bool, Tiling]]:
    """(merit, whether ragged, tiling) for each way in which a block can lie across channels."""
    lanes, threads, row = VECTOR_BYTES // itemsize, machine.threads, channels * inner
    # Rows this far apart are aligned alike, so that a thread's lanes keep their channels.
    period = lanes // math.gcd(row, lanes)
    shapes = {(period, channels)}
    for down in {threads // across for across in range(1, threads + 1)}:
        widest = (threads // down - (period > 1)) * lanes // inner
        if 0 < widest < channels:
            even = pieces(channels, pieces(channels, widest))
            for unit in (line // math.gcd(inner * itemsize, line) for line in (1, 16, 32, 128)):
                shapes |= {(1, pieces(even, unit) * unit), (1, widest // unit * unit)}
    for fold, strip in shapes:
        width, repeat = fold * strip * inner, period // fold
        if not 0 < strip <= min(channels, 2 * threads):
            continue
        across, ragged = _covering(width, lanes, math.gcd(fold * row, width, lanes))
        down = threads // across // repeat * repeat
        if not down:
            continue
        ragged = ragged or size % lanes != 0
        busy = min(down * fold * row, max(size, row)) / pieces(channels, strip)
        # An edge wastes part of a cache line, and each channel costs a record for every part.
        run = width * itemsize
        edge = min(
            cost for line, cost in EDGE_BYTES.items() if not math.gcd(run, row * itemsize) % line
        )
        edges = 0 if strip == channels else edge / run
        records = strip / max(size * itemsize / CHANNEL_BYTES, 16)
        merit = busy / (1 + edges) / (1 + records) / (RAGGED_COST if ragged else 1)
        touched = pieces(inner - 1, lanes) + 1
        items = down * fold * touched
        shape = fold, strip, across, across * down, touched, items, team_bits(machine, items, strip)
        yield merit, ragged, Tiling(size, channels, inner, fold * row, *shape)


def _covering(width: int, lanes: int, alignment: int) -> tuple[int, bool]:
    """(vectors that cover `width` elements from any multiple of `alignment`, whether ragged)."""
    return pieces(width + lanes - alignment, lanes), alignment < lanes
