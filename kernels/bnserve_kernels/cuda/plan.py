"""How a launch shares out its work. That depends on the shape and the GPU, and on nothing else.

The constants were measured on an H100. A *load* is one vector for each of a block's threads.
"""

import struct
from typing import NamedTuple

from bnserve_kernels.cuda.arguments import (
    BACKWARD,
    LETTER_BYTES,
    MASKED,
    RECORD_BYTES,
    REDUCE,
    VECTOR_BYTES,
    WRITE,
    Grid,
    Machine,
    Schedule,
    Tiling,
    Variant,
    Walk,
    packing,
)
from bnserve_kernels.cuda.tiling import pieces, team_bits, tiled
from bnserve_kernels.layout import Layout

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
_PACKING = struct.Struct(packing(Tiling, Walk, Walk, Schedule).format + "0q")
"""Padded, since 64-bit arguments follow."""


class Plan(NamedTuple):
    variant: Variant
    grid: Grid
    mail_bytes: int
    schedule: Schedule
    arguments: bytes
    """The `Tiling`, both `Walk`s and the `Schedule`, packed."""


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
        """The parts in which a strip stays on the chip between the passes; 0 if it should not."""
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
        """Interleaved parts sweep the strip side by side, from its first row to its last."""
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


def plan_for(machine: Machine, layout: Layout, operation: int) -> Plan:
    """Whatever the operation, a tensor's sums are cut up and added in the same way."""
    variant, tiling = tiled(machine, layout, bool(operation & BACKWARD), bool(operation & MASKED))
    work = _Work(machine, variant, tiling)
    reduces, writes, held = bool(operation & REDUCE), bool(operation & WRITE), work.held_parts()
    together = bool(held and reduces and writes)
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
    schedule = Schedule(
        strips=work.strips,
        reducers=reducers,
        mergers=mergers,
        together=together,
        local=local,
        share=share,
        span=span,
        team_bits=team_bits(machine, span, share),
        totals=totals,
        sums_table=sums_table,
        lookahead=max(round(work.resident * LOOKAHEAD / parts), 1) if prefetches else 0,
    )
    writers = work.strips * writing.parts if writes and not together else 0
    return Plan(
        variant,
        Grid(reducers + mergers + writers, parts if together else 1, shared_bytes),
        (totals + tiling.channels * (not local)) * LETTER_BYTES * reduces,
        schedule,
        _PACKING.pack(*tiling, *reading, *writing, *schedule),
    )


def _table_bytes(records: int) -> int:
    """Records are shuffled within lines of four."""
    return pieces(records, 4) * 4 * RECORD_BYTES
