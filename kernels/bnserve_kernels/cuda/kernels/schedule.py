"""One launch for a whole operation, as numbered tasks that the blocks take in turn.

*Reducers* sum one part of a strip, *mergers* add up a channel's parts, and *writers* write one
part of a strip. They come in that order, and a task waits only for earlier ones. Where any waits,
the launch is cooperative: all its blocks run at once, so the earliest unfinished task always runs.

Where a strip fits in shared memory, its reducers stay *together*: they merge each other's sums
and write from the copy that they hold, so that the input is read once. They are consecutive, and
no more than the blocks, so each has its own.
"""

from bnserve_kernels.cuda.arguments import (
    CHANNELS_TABLE,
    FIXED,
    REDUCE,
    WRITE,
    Schedule,
    Statistics,
    Tensors,
    Tiling,
    Variant,
    Walk,
)
from bnserve_kernels.cuda.kernels import affine, channels, records, reduce, ring, walk
from bnserve_kernels.cuda.kernels.ring import Pass
from bnserve_kernels.cuda.kernels.walk import Strip
from bnserve_kernels.cuda.target import gpu

REDUCER, MERGER, WRITER = range(3)
_STAY = -1


@gpu.function
def _role(schedule: Schedule, reading: Walk, writing: Walk, number: int) -> tuple[int, int, int]:
    """Return a task's (role, strip, part). A merger has no strip; its part is its number."""
    if schedule.together:
        strip, part = gpu.divide32(number, reading.parts)
        return REDUCER, strip, part
    if number < schedule.reducers:
        part, strip = gpu.divide32(number, schedule.strips)
        return REDUCER, strip, part
    number = gpu.int32(number - schedule.reducers)
    if number < schedule.mergers:
        return MERGER, gpu.int32(0), number
    # Last part first: the reducers' last reads are the likeliest to be in the cache still.
    part, strip = gpu.divide32(number - schedule.mergers, schedule.strips)
    return WRITER, strip, gpu.int32(writing.parts - 1 - part)


@gpu.function
def _share(schedule: Schedule, first: int, end: int, part: int) -> Strip:
    first += part * schedule.share
    return Strip(first, gpu.int32(max(min(schedule.share, end - first), 0)))


@gpu.function
def _collect(
    schedule: Schedule, tensors: Tensors, variant: Variant, share: Strip, parts: int
) -> None:
    """Bring the parts of each channel of `share` into `schedule.span` records of the sums table."""
    index, part = gpu.divide32(gpu.thread(), schedule.span)
    if index < share.channels:
        sums = records.NOTHING
        while part < parts:
            slot = (share.first + index) * parts + part
            partial = records.receive(tensors.partials, slot, tensors.launch_id)
            sums = reduce.joined(variant, sums, partial) if sums[0] else partial
            part = gpu.int32(part + schedule.span)
        records.store(schedule.sums_table, gpu.thread(), sums)
    gpu.barrier()


@gpu.function
def _gather(
    variant: Variant,
    table: int,
    tensors: Tensors,
    count: int,
    items: int,
    subwarp_bits: int,
    destination: tuple[int, int],
) -> None:
    """Add up `items` records for each of `count` channels.

    The sums go to the `destination` slots, (first, step), or `_STAY` in a channel's first record.
    """
    index, member = (
        gpu.int32(gpu.thread() >> subwarp_bits),
        gpu.thread() & ((1 << subwarp_bits) - 1),
    )
    while index < count:
        sums = reduce.gather(variant, table, index * items, items, gpu.int32(1 << subwarp_bits))
        if member == 0 and destination[0] == _STAY:
            records.store(table, index * items, sums)
        elif member == 0:
            records.send(
                tensors.partials, destination[0] + index * destination[1], tensors.launch_id, sums
            )
        index = gpu.int32(index + (variant.threads >> subwarp_bits))
    gpu.barrier()


@gpu.function
def run(
    variant: Variant,
    tiling: Tiling,
    reading: Walk,
    writing: Walk,
    schedule: Schedule,
    tensors: Tensors,
    statistics: Statistics,
) -> None:
    """Do one block's whole work."""
    task = gpu.block()
    while True:
        _run_task(variant, tiling, reading, writing, schedule, tensors, statistics, task)
        task = gpu.int32(task + gpu.blocks())
        if task >= schedule.tasks:
            return
        gpu.barrier()


@gpu.function
def _run_task(
    variant: Variant,
    tiling: Tiling,
    reading: Walk,
    writing: Walk,
    schedule: Schedule,
    tensors: Tensors,
    statistics: Statistics,
    task: int,
) -> None:
    role, number, part = _role(schedule, reading, writing, task)
    strip, parts, table = walk.strip_at(tiling, number), reading.parts, schedule.sums_table
    if role == MERGER:
        strip = _share(schedule, 0, tiling.channels, part)
    # A writer is the last to need what the reducers have read.
    policy = gpu.cache_policy(role != WRITER or not statistics.operation & REDUCE)
    route = writing if role == WRITER else reading
    cursor, steps = walk.start(variant, tiling, route, strip, part)
    gpu.await_previous_kernel()
    gpu.admit_next_kernel()

    # First, or these few loads would queue behind the ring's many.
    index, ahead = gpu.thread(), cursor
    requested = channels.request(statistics, strip.first + min(index, strip.channels - 1))
    if role != MERGER:
        ahead = ring.fill(Pass(variant, tiling, route, tensors, strip, policy), cursor, steps)
    while index < strip.channels:
        records.store(CHANNELS_TABLE, index, channels.parameters(statistics, requested))
        index = gpu.int32(index + variant.threads)
        if index < strip.channels:
            requested = channels.request(statistics, strip.first + index)

    # The sums are in the sums table, this many records apart, or with 0 in `partials`.
    spacing = 0
    if role == REDUCER:
        work = Pass(variant, tiling, reading, tensors, strip, policy)
        reduce.accumulate(work, cursor, ring.begin(reading, ahead, steps), table)
        if schedule.lookahead and number + schedule.lookahead < schedule.strips:
            distance = schedule.lookahead * tiling.strip * tiling.inner
            ring.prefetch(work, cursor, steps, distance)
        stays = parts == 1 and schedule.local
        destination = _STAY if stays else strip.first * parts + part, parts
        _gather(
            variant, table, tensors, strip.channels, tiling.items, tiling.subwarp_bits, destination
        )
        if not (stays or schedule.together):
            return
        spacing = tiling.items

    if role == MERGER or (schedule.together and parts > 1):
        share = strip
        if schedule.together and not schedule.local:
            share = _share(schedule, strip.first, strip.first + strip.channels, part)
        _collect(schedule, tensors, variant, share, parts)
        destination = _STAY if schedule.local else schedule.totals + share.first, 1
        _gather(
            variant,
            table,
            tensors,
            share.channels,
            schedule.span,
            schedule.subwarp_bits,
            destination,
        )
        if not (schedule.local or schedule.together):
            return
        spacing = schedule.span if schedule.local else 0

    index = gpu.thread()
    while index < strip.channels:
        channel, sums = strip.first + index, records.NOTHING
        if spacing:
            sums = records.load(table, index * spacing)
        elif statistics.operation & REDUCE:
            sums = records.receive(tensors.partials, schedule.totals + channel, tensors.launch_id)
        known, publishes = records.load(CHANNELS_TABLE, index), part == 0 or role == MERGER
        record = channels.finalize(
            variant, statistics, tiling.channels, channel, known, sums, publishes
        )
        records.store(CHANNELS_TABLE, index, record)
        index = gpu.int32(index + variant.threads)

    if statistics.operation & WRITE:
        gpu.barrier()
        feed = ring.begin(writing, ahead if role == WRITER else cursor, steps)
        ignores_x = bool(variant.backward and statistics.operation & FIXED)
        work = Pass(variant, tiling, writing, tensors, strip, policy)
        affine.write(work, cursor, feed, ignores_x)
