"""How a launch shares out its work. That depends on the shape and the GPU, and on nothing else.

The constants were measured on an H100.
"""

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

WRITE_LOADS = 8
COLUMN_WRITE_LOADS = 8
MOST_LOADS = 512
LEAST_LOADS = 4
HOLD_LOADS = 64
HOLD_PARTS = 0.5
HOLD_WIDE = 1
PREFETCH = 0.5
LOOK = 1
PREFETCH_PARTS = 0


class Plan(NamedTuple):
    variant: Variant
    grid: Grid
    mail_bytes: int
    arguments: bytes
    """The `Tiling`, both `Walk`s and the `Schedule`, packed."""


def plan_for(machine: Machine, layout: Layout, operation: int) -> Plan:
    """Whatever the operation, a tensor's sums are cut into the same parts."""
    variant, tiling = tiled(machine, layout, bool(operation & BACKWARD), bool(operation & MASKED))
    reduces, writes = bool(operation & REDUCE), bool(operation & WRITE)
    tensors = 1 + variant.backward
    strips = pieces(tiling.channels, tiling.strip)
    rows = pieces(tiling.size, tiling.pitch)
    steps = max(pieces(rows * tiling.across, tiling.active), 1)
    stage_bytes = tensors * machine.threads * VECTOR_BYTES
    sums_bytes = _table(max(tiling.strip * tiling.items, machine.threads))
    resident = machine.multiprocessors * variant.blocks

    held = _held_parts(machine, variant, strips, steps, sums_bytes, _table(tiling.strip))
    waves = pieces(strips * steps * tensors, MOST_LOADS * resident)
    parts = held or min(max(waves * resident // strips, 1), pieces(steps * tensors, LEAST_LOADS))
    parts = pieces(steps, pieces(steps, parts))
    together = bool(held and reduces and writes)
    share = max(machine.threads // parts, pieces(tiling.strip, parts) if held else 1)
    share = min(share, machine.threads)
    span = min(parts, machine.threads // share)
    mergers = pieces(tiling.channels, share) if reduces and parts > 1 and not together else 0
    ring = _table(max(tiling.strip, share if mergers else 0))
    reading = writing = _walk(variant, tiling, steps, parts, ring, together, True)
    if not together:
        most = (
            WRITE_LOADS
            if variant.planes
            else COLUMN_WRITE_LOADS * (1 + (variant.itemsize == 2)) * tensors
        ) // tensors
        each = max(min(steps * strips // resident, most), 1)
        writing = _walk(variant, tiling, steps, pieces(steps, each), ring, False, False)

    reducers = strips * parts * reduces
    writers = strips * writing.parts * (writes and not together)
    local = not writes or (together and (parts == 1 or tiling.strip <= share))
    sums_table = ring + reading.stages * stage_bytes * together
    shared_bytes = max(
        max(sums_table + sums_bytes, ring + reading.stages * stage_bytes) * reduces,
        (ring + writing.stages * stage_bytes) * writes,
    )
    totals = tiling.channels * parts if parts > 1 else 0
    schedule = Schedule(
        strips=strips,
        reducers=reducers,
        mergers=mergers,
        together=together,
        local=local,
        share=share,
        span=span,
        team_bits=team_bits(machine, span, share),
        totals=totals,
        sums_table=sums_table,
        prefetch=int(reading.steps * PREFETCH) * together * (parts > PREFETCH_PARTS),
        lookahead=max(round(resident * LOOK / parts), 1),
    )
    numbers = (*tiling, *reading, *writing, *schedule)
    return Plan(
        variant,
        Grid(reducers + mergers + writers, parts if together else 1, shared_bytes),
        (totals + tiling.channels * (not local)) * LETTER_BYTES * reduces,
        packing(Tiling, Walk, Walk, Schedule).pack(*numbers),
    )


def _held_parts(
    machine: Machine,
    variant: Variant,
    strips: int,
    steps: int,
    sums_bytes: int,
    channels_bytes: int,
) -> int:
    """The parts that a strip needs to stay in shared memory between the passes, or 0 if it can't."""
    stage_bytes = (1 + variant.backward) * machine.threads * VECTOR_BYTES
    # The system takes 1 KiB of each block's shared memory.
    room = (
        machine.shared_bytes // variant.blocks - machine.threads * 4 - sums_bytes - channels_bytes
    )
    stages = (
        min(room // stage_bytes, HOLD_LOADS // (1 + variant.backward))
        // variant.group
        * variant.group
    )
    if stages < 1:
        return 0
    parts, resident = pieces(steps, stages), machine.multiprocessors * variant.blocks
    if parts > 1 and parts > resident * HOLD_PARTS:
        return 0
    if parts * strips <= resident * HOLD_WIDE:
        if parts > 1:
            spread = min(resident // strips, pieces(steps * (1 + variant.backward), LEAST_LOADS))
            parts = max(parts, min(spread, int(resident * HOLD_PARTS)))
        return parts
    return parts if 2 * sums_bytes < stages * stage_bytes else 0


def _walk(
    variant: Variant,
    tiling: Tiling,
    steps: int,
    parts: int,
    ring: int,
    held: bool,
    interleaved: bool,
) -> Walk:
    """Interleaved parts sweep the strip side by side, from its first row to its last."""
    each = pieces(steps, parts)
    parts = pieces(steps, each)
    spacing, stride = (1, parts) if interleaved else (each, 1)
    rows, vectors = divmod(stride * tiling.active, tiling.across)
    slide, turn = vectors * variant.lanes, (tiling.across - vectors) * variant.lanes
    trips = pieces(each, variant.group)
    return Walk(
        parts,
        spacing,
        stride,
        each,
        variant.group * (trips if held else min(trips, variant.depth)),
        ring,
        *divmod(pieces(tiling.size, tiling.pitch) * tiling.across, stride * tiling.active),
        rows * tiling.pitch + slide,
        slide,
        turn,
        (rows + 1) * tiling.pitch - turn,
    )


def _table(records: int) -> int:
    """Bytes for records, which are shuffled within lines of four."""
    return pieces(records, 4) * 4 * RECORD_BYTES
