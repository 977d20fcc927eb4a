"""Which elements a thread visits.

A thread loads aligned vectors only. Where a strip's row starts or ends inside one, the vector's
other lanes are dead. An aligned vector that starts inside the tensor never leaves the tensor's
last page, so it is safe to read whole.
"""

from typing import NamedTuple

from bnserve_kernels.cuda.arguments import Tensors, Tiling, Variant, Walk
from bnserve_kernels.cuda.target import gpu


class Strip(NamedTuple):
    first: int
    """Its first channel."""
    channels: int


class Cursor(NamedTuple):
    position: int
    """An element of the tensor, in the thread's vector."""
    along: int
    """Elements from the start of the strip's row to there: a multiple of the lanes."""


class Place(NamedTuple):
    """Where a lane is within one step."""

    row: int
    channel: int
    """Counted from the strip's first."""
    position: int
    """In its plane."""


@gpu.function
def strip_at(tiling: Tiling, number: int) -> Strip:
    first = number * tiling.strip
    return Strip(first, gpu.int32(min(tiling.strip, tiling.channels - first)))


@gpu.function
def _width(variant: Variant, tiling: Tiling, strip: Strip) -> int:
    if variant.planes:
        return tiling.inner
    return gpu.int32(tiling.fold * strip.channels * tiling.inner)


@gpu.function
def start(
    variant: Variant, tiling: Tiling, route: Walk, strip: Strip, part: int
) -> tuple[Cursor, int]:
    """Return this thread's first vector in `part`, and how many it has there."""
    ordinal = part * route.spacing * tiling.active + gpu.thread()
    row, vector = gpu.divide(ordinal, tiling.across)
    along = vector * variant.lanes
    cursor = Cursor(row * tiling.pitch + strip.first * tiling.inner + along, along)
    if route.stride > 1:
        steps = route.whole + (ordinal < route.rest)
    else:
        steps = min(route.whole + (gpu.thread() < route.rest) - part * route.spacing, route.steps)
    outside = along >= _width(variant, tiling, strip) and not variant.ragged
    if not variant.planes and (outside or gpu.thread() >= tiling.active):
        steps = 0
    return cursor, gpu.int32(steps)


@gpu.function
def advance(variant: Variant, route: Walk, cursor: Cursor) -> Cursor:
    position, along = cursor
    if not variant.planes:
        return Cursor(position + route.jump, along)
    wraps = along >= route.turn
    position += route.long_jump if wraps else route.jump
    return Cursor(position, along - route.turn if wraps else along + route.slide)


@gpu.function
def element(variant: Variant, cursor: Cursor) -> int:
    """Return the index of the vector's first element."""
    return cursor.position & -variant.lanes if variant.ragged else cursor.position


@gpu.function
def all_lanes(variant: Variant) -> int:
    return (1 << variant.lanes) - 1


@gpu.function
def live(variant: Variant, tiling: Tiling, strip: Strip, cursor: Cursor) -> int:
    """Return a bit for each lane of the vector that belongs to the strip."""
    if not variant.ragged:
        return gpu.int32(all_lanes(variant))
    lead, left = (
        cursor.position & (variant.lanes - 1),
        _width(variant, tiling, strip) - cursor.along,
    )
    if not variant.planes:
        # A folded row can reach past the tensor's end.
        left = min(left, tiling.size - cursor.position)
    end = max(
        gpu.int32(gpu.int32(max(min(left, variant.lanes), -variant.lanes)) + lead), gpu.int32(0)
    )
    lanes = (1 << (end & 31)) - (1 << lead if cursor.along == 0 and end > lead else 1)
    return gpu.int32(lanes & all_lanes(variant) if cursor.along or end > lead else 0)


@gpu.function
def counted(variant: Variant, tensors: Tensors, cursor: Cursor, lanes: int) -> int:
    """Keep those of `lanes` that the mask lets through."""
    if not (variant.ragged and tensors.mask and lanes):
        return lanes
    flags, passed = gpu.load_bits(tensors.mask + element(variant, cursor)), 0
    for lane in range(variant.lanes):
        passed |= ((flags >> 8 * lane & 0xFF) != 0) << lane
    return gpu.int32(passed & lanes)


@gpu.function
def places(variant: Variant, tiling: Tiling, strip: Strip) -> tuple[Place, int]:
    """Return the place of this thread's first slot, and a bit for each slot inside the strip."""
    if variant.planes:
        return Place(gpu.thread(), gpu.int32(0), gpu.int32(0)), gpu.int32(1)
    row, vector = gpu.divide32(gpu.thread(), tiling.across)
    lead = (
        (row * tiling.pitch + strip.first * tiling.inner) & (variant.lanes - 1)
        if variant.ragged
        else 0
    )
    column = gpu.int32(vector * variant.lanes - lead)
    slots = 0
    if gpu.thread() < tiling.active:
        width = _width(variant, tiling, strip)
        for slot in range(variant.slots):
            slots |= (0 <= gpu.int32(column + slot) < width) << slot
    plane, position = gpu.divide32(max(column, 0), tiling.inner)
    folded, channel = gpu.divide32(plane, strip.channels)
    return Place(gpu.int32(row * tiling.fold + folded), channel, position), gpu.int32(slots)


@gpu.function
def next_place(tiling: Tiling, strip: Strip, place: Place) -> Place:
    row, channel, position = place
    position = gpu.int32(position + 1)
    if position == gpu.int32(tiling.inner):
        channel, position = gpu.int32(channel + 1), gpu.int32(0)
    if channel == strip.channels:
        row, channel = gpu.int32(row + 1), gpu.int32(0)
    return Place(row, channel, position)
