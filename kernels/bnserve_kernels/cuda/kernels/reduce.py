"""The first pass: (count, shift, Σu, Σu·(x − shift)) for each channel, u being x − shift or dy.

Sums go from a thread's registers to its block's table, and from there to a merger's. Each step
adds in an order that the shape fixes. In Forward every partial sum has a shift of its own, taken
from the data, so no offset and no outlier can cancel the variance's digits.
"""

from typing import Any

from bnserve_kernels.cuda.arguments import F64, Tiling, Variant
from bnserve_kernels.cuda.kernels import records, ring, walk
from bnserve_kernels.cuda.kernels.records import NOTHING, Record
from bnserve_kernels.cuda.kernels.ring import Feed, Pass
from bnserve_kernels.cuda.kernels.walk import Cursor, Strip
from bnserve_kernels.cuda.target import gpu


@gpu.function
def _shifted(sums: Record, shift: float) -> Record:
    """Return the sums of the same values about another shift."""
    count, old, total, squares = sums
    gap = old - shift
    moved = gpu.fma(count, gap, total)
    return count, shift, moved, gpu.fma(gap, total + moved, squares)


@gpu.function
def joined(variant: Variant, sums: Record, other: Record) -> Record:
    """Add two records, about the first one's shift."""
    count, _, total, squares = other if variant.backward else _shifted(other, sums[1])
    return sums[0] + count, sums[1], sums[2] + total, sums[3] + squares


@gpu.function
def _add_vector(variant: Variant, slots: Any, x: Any, dy: Any, lanes: int, singly: bool) -> None:
    """Add `lanes` of one vector. `singly` counts each, and lets it be its slot's first value."""
    for lane in range(variant.lanes):
        if lanes >> lane & 1:
            count, shift, total, squares = slots[lane & (variant.slots - 1)]
            value = gpu.lane(x, variant.kind, lane)
            if singly and count == 0 and not variant.backward:
                shift = value
            gap = value - shift
            u = gpu.lane(dy, variant.kind, lane) if variant.backward else gap
            sums = gpu.int32(count + singly), shift, total + u, gpu.fma(u, gap, squares)
            slots[lane & (variant.slots - 1)] = sums


@gpu.function
def _record(variant: Variant, slots: Any, slot: int, vectors: int) -> Record:
    """Return a slot's sums, counting `vectors` whole ones besides what was counted singly."""
    count, shift, total, squares = slots[slot]
    return (
        float(gpu.int32(count + vectors * (variant.lanes // variant.slots))),
        shift,
        total,
        squares,
    )


@gpu.function
def _follow_mean(variant: Variant, slots: Any, vectors: int) -> None:
    """Move each shift to about the mean so far: float64 data has no digits to spare."""
    for slot in range(variant.slots):
        sums = _record(variant, slots, slot, vectors)
        if sums[0] > 0:
            sums = _shifted(sums, gpu.fma(sums[2], gpu.rough_inverse(sums[0]), sums[1]))
            slots[slot] = slots[slot][0], sums[1], sums[2], sums[3]


@gpu.function
def _leave_records(
    variant: Variant, tiling: Tiling, strip: Strip, slots: Any, vectors: int, table: int
) -> None:
    """Add up each run of this thread's slots that lies in one plane, and put it in the table."""
    place, inside = walk.places(variant, tiling, strip)
    run, item = NOTHING, gpu.int32(0)
    for slot in range(variant.slots):
        if inside >> slot & 1:
            record = _record(variant, slots, slot, vectors)
            if slot == 0 or place.position == 0:
                run, item = record, gpu.int32((place.position + variant.lanes - 1) // variant.lanes)
            else:
                run = joined(variant, run, record) if run[0] else record
            index = gpu.int32(place.channel * tiling.items + place.row * tiling.pieces + item)
            place = walk.next_place(tiling, strip, place)
            ends_plane = place.position == 0 and not variant.planes
            if ends_plane or slot == variant.slots - 1:
                records.store(table, index, run)
            if ends_plane and item + 1 < tiling.pieces:
                records.store(table, index + 1, NOTHING)


@gpu.function
def accumulate(work: Pass, cursor: Cursor, feed: Feed, table: int) -> None:
    """Sum one part of a strip, and leave `tiling.items` records for each channel in `table`."""
    variant, tiling, route, tensors, strip, _ = work
    slots = gpu.registers((gpu.int32(0), 0.0, 0.0, 0.0))
    xs, dys = gpu.registers(gpu.BLANK), gpu.registers(gpu.BLANK)
    if variant.backward:
        parameters = gpu.registers(NOTHING)
        gpu.barrier()
        records.spread(variant, tiling, strip, parameters)
        for slot in range(variant.slots):
            slots[slot] = gpu.int32(0), parameters[slot][2], 0.0, 0.0
    elif not variant.ragged and feed.left > 0:
        ring.arrive(variant, feed, xs, dys)
        for slot in range(variant.slots):
            slots[slot] = gpu.int32(0), gpu.lane(xs[0], variant.kind, slot), 0.0, 0.0

    whole, vectors = walk.all_lanes(variant), gpu.int32(0)
    shifted = bool(variant.backward or not variant.ragged)
    while feed.left > 0:
        ring.arrive(variant, feed, xs, dys)
        for step in range(variant.group):
            if step == 0 or step < feed.left:
                lanes = walk.counted(
                    variant, tensors, cursor, walk.live(variant, tiling, strip, cursor)
                )
                if shifted and lanes == whole:
                    _add_vector(variant, slots, xs[step], dys[step], whole, False)
                    vectors = gpu.int32(vectors + 1)
                else:
                    _add_vector(variant, slots, xs[step], dys[step], lanes, True)
                    shifted = shifted or lanes == whole
                if variant.kind == F64 and not variant.backward:
                    _follow_mean(variant, slots, vectors)
            cursor = walk.advance(variant, route, cursor)
        feed = ring.advance(work, feed)

    # The table may lie over the ring.
    gpu.barrier()
    _leave_records(variant, tiling, strip, slots, vectors, table)
    gpu.barrier()


@gpu.function
def _add_records(
    variant: Variant, table: int, first: int, items: int, subwarp: int, shift: float
) -> Record:
    """Add `items` records about `shift`. All `subwarp` threads get the same bits."""
    sums, member = (0.0, shift, 0.0, 0.0), gpu.int32(gpu.thread() & (subwarp - 1))
    while member < items:
        sums = joined(variant, sums, records.load(table, first + member))
        member = gpu.int32(member + subwarp)
    count, _, total, squares = sums
    members = ((1 << subwarp) - 1) << (gpu.thread() & (variant.warp - subwarp) & 31)
    gpu.subwarp_barrier(members)
    while subwarp > 1:
        subwarp = gpu.int32(subwarp >> 1)
        count += gpu.shuffle(count, subwarp, members)
        total += gpu.shuffle(total, subwarp, members)
        squares += gpu.shuffle(squares, subwarp, members)
    return count, shift, total, squares


@gpu.function
def gather(variant: Variant, table: int, first: int, items: int, subwarp: int) -> Record:
    """Add up one channel's records. If the first one's shift is far off, go again from the mean."""
    # How much of Σ(x − shift)² may be due to the shift, and so cancel.
    tolerated = 1 / 16 if variant.kind == F64 else 63 / 64
    shift, again = records.load(table, first)[1], not variant.backward
    while True:
        sums = _add_records(variant, table, first, items, subwarp, shift)
        count, _, total, squares = sums
        if not again or total == 0 or total * total < tolerated * count * squares:
            return sums
        shift, again = shift + total / count, False
