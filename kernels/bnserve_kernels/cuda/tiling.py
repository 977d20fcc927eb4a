"""How a tensor is cut up: which kernel suits it, and how that kernel's blocks share the work.

That depends on the shape and the GPU, and on nothing else. The constants were measured on an H100.
A *load* is one vector for each of a block's threads.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from bnserve_kernels.arrays import FLOATS
from bnserve_kernels.cuda.arguments import (
    BACKWARD,
    FIXED_ARGUMENTS,
    KINDS,
    MASKED,
    RECORD_BYTES,
    REDUCE,
    SLOT_BYTES,
    VECTOR_BYTES,
    WRITE,
    Grid,
    Machine,
    Schedule,
    Tiling,
    Variant,
    Walk,
)
from bnserve_kernels.layout import Layout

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
FEWEST_LOADS = 4
"""A smaller part is not worth its block."""
MOST_LOADS = 512
"""Bounds the length, and so the rounding error, of a thread's running sum."""
WRITER_LOADS = 8
"""Short writers keep the memory that is being touched close together."""
ONE_WAVE_LOADS = 32
"""Up to here it is quicker still for every writer to start at once."""
LOOKAHEAD = 0.4
"""How far ahead blocks prefetch, as a share of the blocks that run at one time."""


def variants(machine: Machine) -> list[Variant]:
    choices = itertools.product(range(len(FLOATS)), (0, 1), (0, 1), (0, 1))
    return [_variant(machine, *choice) for choice in choices]


def _choose_tiling(
    machine: Machine, layout: Layout, backward: bool, masked: bool
) -> tuple[Variant, Tiling]:
    """Give each block one channel where planes are long, and otherwise the best strips."""
    channels, inner, threads = max(layout.channels, 1), max(layout.inner, 1), machine.threads
    size, itemsize = math.prod(layout.shape), layout.dtype.itemsize
    lanes = VECTOR_BYTES // itemsize
    across, ragged = _covering(inner, lanes, math.gcd(inner, lanes))
    planes = True
    shape = 1, 1, across, threads, 1, threads, subwarp_bits(machine, threads, 1)
    tiling = Tiling(size, channels, inner, channels * inner, *shape)
    if across < (LONG_RAGGED_PLANE if ragged else LONG_PLANE) * threads:
        options = list(_strips(machine, size, channels, inner, itemsize))
        if options:
            planes, (_, ragged, tiling) = False, max(options)
    kind = KINDS[layout.dtype]
    return _variant(machine, kind, int(backward), int(planes), int(ragged or masked)), tiling


def pieces(whole: int, piece: int) -> int:
    return -(-whole // piece)


def subwarp_bits(machine: Machine, records: int, channels: int) -> int:
    """Return log₂ of the threads, within one warp, that add up one channel's `records`."""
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
    """Yield (merit, whether ragged, tiling) for each way that a block can lie across channels."""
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
        shape = (
            fold,
            strip,
            across,
            across * down,
            touched,
            items,
            subwarp_bits(machine, items, strip),
        )
        yield merit, ragged, Tiling(size, channels, inner, fold * row, *shape)


def _covering(width: int, lanes: int, alignment: int) -> tuple[int, bool]:
    """Count the vectors that cover `width` elements from any multiple of `alignment`.

    The second result says whether they are ragged.
    """
    return pieces(width + lanes - alignment, lanes), alignment < lanes


class LaunchConfig(NamedTuple):
    """All that a launch needs and that depends only on the layout and the operation."""

    variant: Variant
    group: int
    """Consecutive tasks that wait for each other, and so need a block each."""
    shared_bytes: int
    partials_bytes: int
    schedule: Schedule
    arguments: bytes
    """The `Tiling`, both `Walk`s and the `Schedule`, packed."""

    def grid(self, resident: int) -> Grid:
        """Return the grid where `resident` blocks, at least a `group`, can run at one time."""
        tasks = self.schedule.tasks
        if not self.partials_bytes:
            return Grid(tasks, 1, self.shared_bytes)
        blocks = min(tasks, resident // self.group * self.group)
        return Grid(blocks, blocks, self.shared_bytes)


class _Work:
    """The sizes of one tiled tensor."""

    def __init__(self, machine: Machine, variant: Variant, tiling: Tiling) -> None:
        self.machine, self.variant, self.tiling = machine, variant, tiling
        self.strips = pieces(tiling.channels, tiling.strip)
        self.vectors = pieces(tiling.size, tiling.pitch) * tiling.across
        self.steps = max(pieces(self.vectors, tiling.active), 1)
        self.tensors = 1 + variant.backward
        self.stage_bytes = self.tensors * machine.threads * VECTOR_BYTES
        self.sums_bytes = _table_bytes(max(tiling.strip * tiling.items, machine.threads))
        self.resident = machine.multiprocessors * variant.blocks
        self.one_wave = max(self.resident // self.strips, 1)
        """Parts for each strip that leave every block running at once."""
        self.most_parts = pieces(self.steps * self.tensors, FEWEST_LOADS)

    def held_parts(self) -> int:
        """Count the parts in which a strip stays on the chip between the passes, or return 0."""
        machine, variant = self.machine, self.variant
        # The system takes 4 bytes of shared memory for each thread: 1 KiB of a block's.
        room = machine.shared_bytes // variant.blocks - 4 * machine.threads
        room -= self.sums_bytes + _table_bytes(self.tiling.strip)
        stages = room // (self.stage_bytes * variant.group) * variant.group
        if stages < 1:
            return 0
        parts = pieces(self.steps, stages)
        # Blocks that wait for each other must all be running, with room to spare.
        if parts * self.strips <= self.resident and parts <= self.resident // 2:
            return (
                parts
                if parts == 1
                else max(parts, min(self.one_wave, self.most_parts, self.resident // 2))
            )
        # Over many waves, a block must not spend its time on per-channel work instead of loading.
        light = 2 * self.sums_bytes < stages * self.stage_bytes and variant.slots <= 4
        return parts if light and parts <= max(self.resident // 4, 1) else 0

    def streamed_parts(self) -> int:
        waves = pieces(self.strips * self.steps * self.tensors, MOST_LOADS * self.resident)
        return min(max(waves * self.resident // self.strips, 1), self.most_parts)

    def writer_parts(self) -> int:
        if self.steps * self.tensors <= self.one_wave * ONE_WAVE_LOADS:
            return min(self.one_wave, self.most_parts)
        # A thread that has more channels to set up for needs more steps to pay for them.
        loads = WRITER_LOADS * (
            1 if self.variant.planes else self.tensors * max(self.variant.slots // 4, 1)
        )
        return pieces(self.steps * self.tensors, loads)

    def walk(self, parts: int, ring: int, *, interleaved: bool, held: bool = False) -> Walk:
        """Share a strip's steps among `parts`. Interleaved ones sweep it side by side."""
        variant, tiling, each = self.variant, self.tiling, pieces(self.steps, parts)
        parts, trips = pieces(self.steps, each), pieces(each, variant.group)
        spacing, stride = (1, parts) if interleaved else (each, 1)
        whole, rest = divmod(self.vectors, stride * tiling.active)
        rows, vectors = divmod(stride * tiling.active, tiling.across)
        slide, turn = vectors * variant.lanes, (tiling.across - vectors) * variant.lanes
        return Walk(
            parts=parts,
            spacing=spacing,
            stride=stride,
            steps=each,
            stages=variant.group * (trips if held else min(trips, variant.depth)),
            ring=ring,
            whole=whole,
            rest=rest,
            jump=rows * tiling.pitch + slide,
            slide=slide,
            turn=turn,
            long_jump=(rows + 1) * tiling.pitch - turn,
        )


def configure(
    machine: Machine, layout: Layout, operation: int, may_hold: bool = True
) -> LaunchConfig:
    """Choose the kernel, grid and schedule. The order of the sums is that of any operation."""
    variant, tiling = _choose_tiling(
        machine, layout, bool(operation & BACKWARD), bool(operation & MASKED)
    )
    work = _Work(machine, variant, tiling)
    reduces, writes, held = bool(operation & REDUCE), bool(operation & WRITE), work.held_parts()
    together = bool(held and reduces and writes and may_hold)
    parts = pieces(work.steps, pieces(work.steps, held or work.streamed_parts()))

    share = max(machine.threads // parts, pieces(tiling.strip, parts) if held else 1)
    share = min(share, machine.threads)
    span = min(parts, machine.threads // share)
    reducers = work.strips * parts * reduces
    mergers = pieces(tiling.channels, share) if reduces and parts > 1 and not together else 0
    local = not writes or (together and (parts == 1 or tiling.strip <= share))
    totals = tiling.channels * parts if parts > 1 else 0

    # Shared memory: the channels table, the ring, and the sums table, after the ring or over it.
    ring = _table_bytes(max(tiling.strip, share if mergers else 0))
    reading = work.walk(parts, ring, interleaved=True, held=together)
    writing = reading if together else work.walk(work.writer_parts(), ring, interleaved=False)
    read_end, write_end = (ring + walk.stages * work.stage_bytes for walk in (reading, writing))
    sums_table = read_end if together else ring
    shared_bytes = max(max(read_end, sums_table + work.sums_bytes) * reduces, write_end * writes)

    prefetches = together and reducers > work.resident
    writers = work.strips * writing.parts if writes and not together else 0
    schedule = Schedule(
        tasks=reducers + mergers + writers,
        strips=work.strips,
        reducers=reducers,
        mergers=mergers,
        together=together,
        local=local,
        share=share,
        span=span,
        subwarp_bits=subwarp_bits(machine, span, share),
        totals=totals,
        sums_table=sums_table,
        lookahead=max(round(work.resident * LOOKAHEAD / parts), 1) if prefetches else 0,
    )
    waits = reduces and (parts > 1 or not local)
    return LaunchConfig(
        variant,
        parts if together else 1,
        shared_bytes,
        (totals + tiling.channels) * SLOT_BYTES if waits else 0,
        schedule,
        FIXED_ARGUMENTS.pack(*tiling, *reading, *writing, *schedule),
    )


def _table_bytes(records: int) -> int:
    """Return the bytes in a table of `records`, which are shuffled within lines of four."""
    return pieces(records, 4) * 4 * RECORD_BYTES
