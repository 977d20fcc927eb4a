"""The first pass: (count, shift, Σu, Σu·(x − shift)) for each channel, u being x − shift or dy.

Sums go from a thread's registers to its block's table, and from there to the channel's. Each step
adds in an order that the shape fixes. In Forward every partial sum has a shift of its own, taken
from the data, so no offset and no outlier can cancel the variance's digits.
"""

from typing import Any

from bnserve_kernels.cuda.arguments import F64, I64, Statistics, Tensors, Tiling, Variant, Walk
from bnserve_kernels.cuda.kernels import channels, walk
from bnserve_kernels.cuda.kernels.channels import Record
from bnserve_kernels.cuda.kernels.walk import Strip
from bnserve_kernels.cuda.target import gpu


@gpu.function
def _shifted(sums: Record, shift: float) -> Record:
    """The same values, measured from another shift."""
    count, old, total, squares = sums
    gap = old - shift
    moved = gpu.fma(count, gap, total)
    return count, shift, moved, gpu.fma(gap, total + moved, squares)


@gpu.function
def _add_vector(variant: Variant, slots: Any, x: Any, dy: Any, lanes: int, fresh: bool) -> None:
    """Add `lanes` of one vector. Only if `fresh` can a slot still be waiting for its shift."""
    for lane in range(variant.lanes):
        if lanes >> lane & 1:
            count, shift, total, squares = slots[lane & (variant.slots - 1)]
            value = gpu.lane(x, variant.kind, lane)
            if fresh and count == 0 and not variant.backward:
                shift = value
            gap = value - shift
            u = gpu.lane(dy, variant.kind, lane) if variant.backward else gap
            sums = gpu.int32(count + 1), shift, total + u, gpu.fma(u, gap, squares)
            slots[lane & (variant.slots - 1)] = sums


@gpu.function
def _follow_mean(variant: Variant, slots: Any) -> None:
    """Move each shift to about the mean so far: float64 data has no digits to spare."""
    for slot in range(variant.slots):
        count, shift, total, squares = slots[slot]
        mean = gpu.fma(total, gpu.rough_inverse(float(max(count, 1))), shift)
        _, shift, total, squares = _shifted((float(count), shift, total, squares), mean)
        slots[slot] = count, shift, total, squares


@gpu.function
def accumulate(
    variant: Variant,
    tiling: Tiling,
    route: Walk,
    tensors: Tensors,
    mean: int,
    strip: Strip,
    part: int,
    policy: int,
) -> None:
    """Sum one part of a strip, and leave `tiling.items` records for each channel in the table."""
    slots = gpu.registers((gpu.int32(0), 0.0, 0.0, 0.0))
    if variant.backward:
        for slot in range(variant.slots):
            channel = strip.first + max(walk.place(variant, tiling, strip, slot)[0], 0)
            slots[slot] = gpu.int32(0), channels.read(mean, channel, 0.0), 0.0, 0.0

    cursor = walk.start(variant, tiling, strip, part * route.spacing)
    cursors, xs, dys = gpu.registers(cursor), gpu.registers(gpu.BLANK), gpu.registers(gpu.BLANK)
    whole, fresh = walk.all_lanes(variant), not variant.backward
    for _ in range(route.trips):
        for step in range(variant.depth):
            cursors[step], xs[step] = cursor, walk.fetch(variant, tensors.x, cursor, policy)
            if variant.backward:
                dys[step] = walk.fetch(variant, tensors.dy, cursor, policy)
            cursor = walk.advance(variant, tiling, route, cursor)
        for step in range(variant.depth):
            lanes = walk.counted(variant, tensors, cursors[step])
            if variant.ragged and (fresh or lanes != whole):
                _add_vector(variant, slots, xs[step], dys[step], lanes, True)
                fresh = fresh and lanes != whole
            elif lanes:
                # Whole vectors reach every slot at once, so only a trip's first can be the first.
                first = step == 0 and not variant.ragged
                _add_vector(variant, slots, xs[step], dys[step], whole, first)
            if variant.kind == F64 and not variant.backward:
                _follow_mean(variant, slots)

    for slot in range(variant.slots):
        channel, item = walk.place(variant, tiling, strip, slot)
        if channel >= 0:
            count, shift, total, squares = slots[slot]
            record = float(count), shift, total, squares
            channels.store_record(gpu.shared_memory(), channel * tiling.items + item, record)


@gpu.function
def _add_records(
    variant: Variant, table: int, first: int, items: int, team: int, shift: float
) -> Record:
    """The sum of `items` records about `shift`. All `team` threads get the same bits."""
    count = total = squares = 0.0
    member = gpu.thread() & (team - 1)
    while member < items:
        record = channels.load_record(table, first + member)
        if not variant.backward:
            record = _shifted(record, shift)
        count, total, squares = count + record[0], total + record[2], squares + record[3]
        member += team
    members = ((1 << team) - 1) << (gpu.thread() & (variant.warp - team))
    while team > 1:
        team >>= 1
        count += gpu.shuffle(count, team, members)
        total += gpu.shuffle(total, team, members)
        squares += gpu.shuffle(squares, team, members)
    return count, shift, total, squares


@gpu.function
def gather(variant: Variant, table: int, first: int, items: int, team: int) -> Record:
    """One channel's records as one. If the first one's shift is far off, go again from the mean."""
    # How much of Σ(x − shift)² may be due to the shift, and so cancel.
    tolerated = 1 / 16 if variant.kind == F64 else 63 / 64
    shift, again = channels.load_record(table, first)[1], not variant.backward
    while True:
        sums = _add_records(variant, table, first, items, team, shift)
        count, _, total, squares = sums
        if not again or total == 0 or total * total < tolerated * count * squares:
            return sums
        shift, again = shift + total / count, False


@gpu.function
def finish(variant: Variant, statistics: Statistics, size: int, channel: int, sums: Record) -> None:
    """Write one of `size` channels' mean and variance, or its dscale and dbias."""
    count, shift, total, squares = sums
    if variant.backward:
        inv_std = channels.inv_std(statistics, channels.read(statistics.variance, channel, 1.0))
        first, second = squares * inv_std if count else 0.0, total
    else:
        first, second = channels.moments_from_sums(count, shift, total, squares)
    channels.write(statistics.reduced, channel, first)
    channels.write(statistics.reduced, size + channel, second)
    if statistics.counted:
        gpu.store(statistics.counted + 8 * channel, I64, count)
