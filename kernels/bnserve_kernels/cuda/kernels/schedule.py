"""One launch for a whole operation: each block finds its role from its number.

*Reducers* sum one part of a strip, *mergers* turn a channel's parts into its statistics, and
*writers* write one part of a strip. A round's counter says how many of its blocks are through.
A block waits only for blocks with lower numbers, which the GPU has already started and which never
wait for it. Writers trail reducers closely enough to find their input still in the L2 cache.
"""

from bnserve_kernels.cuda.arguments import (
    COUNTER_BYTES,
    Schedule,
    Statistics,
    Tensors,
    Tiling,
    Variant,
    Walk,
)
from bnserve_kernels.cuda.kernels import affine, channels, reduce, walk
from bnserve_kernels.cuda.kernels.walk import Strip
from bnserve_kernels.cuda.target import gpu

REDUCER, MERGER, WRITER = range(3)


@gpu.function
def _role(schedule: Schedule) -> tuple[int, int, int]:
    """(role, round, number among the round's blocks of that role)."""
    early = schedule.reducers + schedule.mergers
    round_, number = gpu.divide32(gpu.block(), early + schedule.writers)
    if number < schedule.reducers:
        return REDUCER, round_, number
    if number < early:
        return MERGER, round_ - schedule.merge_lag, number - schedule.reducers
    return WRITER, round_ - schedule.write_lag, number - early


@gpu.function
def _wait(counter: int, blocks: int) -> None:
    if gpu.thread() == 0:
        while gpu.observe(counter) < blocks:
            gpu.pause()
    gpu.barrier()


@gpu.function
def _gather_strip(
    variant: Variant,
    size: int,
    statistics: Statistics,
    strip: Strip,
    source: tuple[int, int, int],
    partials: tuple[int, int, int],
) -> None:
    """Add up `source` (table, first record, records a channel), a team of threads to a channel.

    The sums go to `partials` (table, part, parts), or with one part straight to the statistics.
    """
    table, first, items = source
    destination, part, parts = partials
    team, teams = 1, variant.threads
    while team < min(variant.warp, items) and teams >= 2 * strip.channels:
        team, teams = team * 2, teams >> 1
    index, member = gpu.divide32(gpu.thread(), team)
    while index < strip.channels:
        sums = reduce.gather(variant, table, first + index * items, items, team)
        if member == 0 and parts == 1:
            reduce.finish(variant, statistics, size, strip.first + index, sums)
        elif member == 0:
            channels.store_record(destination, (strip.first + index) * parts + part, sums)
        index += teams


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
    role, round_, number = _role(schedule)
    if round_ < 0 or round_ >= schedule.rounds:
        return
    counter = tensors.counters + round_ * COUNTER_BYTES
    # The round's last block takes the counter back to 0, ready for the next launch.
    last = schedule.reducers + schedule.mergers + schedule.writers - 1
    part, place = gpu.divide32(number, schedule.strips)
    strip = walk.strip_at(tiling, round_ * schedule.strips + place)

    if role != WRITER:
        if role == REDUCER:
            if strip.channels:
                policy, mean = gpu.cache_policy(schedule.reread & 1), statistics.mean
                reduce.accumulate(variant, tiling, reading, tensors, mean, strip, part, policy)
            gpu.barrier()
            source, parts = (gpu.shared_memory(), 0, tiling.items), reading.parts
        else:
            first = round_ * schedule.strips * tiling.strip + number * schedule.share
            end = min((round_ + 1) * schedule.strips * tiling.strip, tiling.channels)
            strip = Strip(first, min(schedule.share, end - first), 0)
            source, parts = (tensors.partials, first * reading.parts, reading.parts), 1
            _wait(counter, schedule.reducers)
        partials = tensors.partials, part, parts
        _gather_strip(variant, tiling.channels, statistics, strip, source, partials)
        gpu.barrier()
        if schedule.mergers and gpu.thread() == 0:
            gpu.signal(counter, last)
        if not schedule.then_write:
            return
    elif schedule.mergers:
        _wait(counter, schedule.reducers + schedule.mergers)
        if gpu.thread() == 0:
            gpu.acknowledge(counter, last)

    index = gpu.thread()
    while index < strip.channels:
        channel = strip.first + index
        record = affine.coefficients(variant, statistics, tiling.channels, channel, part == 0)
        channels.store_record(gpu.shared_memory(), index, record)
        index += variant.threads
    gpu.barrier()
    if strip.channels:
        # Last part first: the reducers' last reads are the likeliest to be in the cache.
        part = writing.parts - 1 - part
        reads_x = not variant.backward or statistics.training != 0
        policy = gpu.cache_policy(schedule.reread & 2)
        affine.write(variant, tiling, writing, tensors, strip, part, reads_x, policy)
