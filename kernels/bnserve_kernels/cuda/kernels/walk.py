"""Which elements a thread visits.

A thread loads aligned vectors only. Where a strip's row starts or ends inside one, the vector's
other lanes are dead. An aligned vector with one live lane never leaves that lane's page, so it
is safe to read whole.
"""

from typing import Any, NamedTuple

from bnserve_kernels.cuda.arguments import Tensors, Tiling, Variant, Walk
from bnserve_kernels.cuda.target import gpu


class Strip(NamedTuple):
    first: int
    """Its first channel."""
    channels: int
    width: int
    """Elements in one of its rows."""


class Cursor(NamedTuple):
    element: int
    """Where the vector starts in the tensor."""
    live: int
    """A bit for each lane that belongs to the strip."""
    row: int
    """The element at which the strip's current row starts."""
    along: int
    """Elements from the row's first vector to this one."""


@gpu.function
def strip_at(tiling: Tiling, number: int) -> Strip:
    first = number * tiling.strip
    channels = max(min(tiling.strip, tiling.channels - first), 0)
    return Strip(first, channels, tiling.fold * channels * tiling.inner)


@gpu.function
def all_lanes(variant: Variant) -> int:
    return (1 << variant.lanes) - 1


@gpu.function
def _lanes_below(variant: Variant, lane: int) -> int:
    return gpu.int32((1 << gpu.int32(max(min(lane, variant.lanes), 0))) - 1)


@gpu.function
def _cursor(variant: Variant, width: int, row: int, along: int) -> Cursor:
    """The vector `along` a strip's row, were the tensor endless."""
    if not variant.ragged:
        live = all_lanes(variant) if variant.planes or along < width else 0
        return Cursor(row + along, gpu.int32(live), row, along)
    lead = row & (variant.lanes - 1)
    live = _lanes_below(variant, width + lead - along) & (-1 << lead if along == 0 else -1)
    return Cursor(row - lead + along, gpu.int32(live), row, along)


@gpu.function
def _clipped(variant: Variant, size: int, cursor: Cursor) -> Cursor:
    """Without the lanes past the tensor's end. Only a folded row can straddle it."""
    element, live, row, along = cursor
    if variant.ragged and not variant.planes:
        live &= _lanes_below(variant, size - element)
    elif (row if variant.ragged else element) >= size:
        live = 0
    return Cursor(element, gpu.int32(live), row, along)


@gpu.function
def start(variant: Variant, tiling: Tiling, strip: Strip, step: int) -> Cursor:
    """This thread's vector in `step`, counted from the top of the strip."""
    row, vector = gpu.divide(step * tiling.active + gpu.thread(), tiling.across)
    row = (row * tiling.fold * tiling.channels + strip.first) * tiling.inner
    size = tiling.size if variant.planes or gpu.thread() < tiling.active else 0
    return _clipped(variant, size, _cursor(variant, strip.width, row, vector * variant.lanes))


@gpu.function
def advance(variant: Variant, tiling: Tiling, walk: Walk, cursor: Cursor) -> Cursor:
    element, live, row, along = cursor
    if not variant.planes:
        return _clipped(variant, tiling.size, Cursor(element + walk.jump, live, row, along))
    row, along, span = row + walk.jump, along + walk.slide, tiling.across * variant.lanes
    if along >= span:
        row, along = row + tiling.channels * tiling.inner, along - span
    return _clipped(variant, tiling.size, _cursor(variant, tiling.inner, row, along))


@gpu.function
def place(variant: Variant, tiling: Tiling, strip: Strip, slot: int) -> tuple[int, int]:
    """(channel of the strip, which of that channel's items) for one of this thread's slots.

    The channel is −1 for a slot that is always dead.
    """
    if variant.planes:
        return 0, gpu.thread()
    row, vector = gpu.divide32(gpu.thread(), tiling.across)
    lead = (row * tiling.fold * tiling.channels + strip.first) * tiling.inner & (variant.lanes - 1)
    column = vector * variant.lanes - lead + slot
    if gpu.thread() >= tiling.active or column < 0 or column >= strip.width:
        return -1, 0
    plane, position = gpu.divide32(column, tiling.inner)
    folded, channel = gpu.divide32(plane, strip.channels)
    return channel, (row * tiling.fold + folded) * tiling.inner + position


@gpu.function
def fetch(variant: Variant, tensor: int, cursor: Cursor, policy: int) -> Any:
    if not cursor.live:
        return gpu.BLANK
    size = variant.lanes * variant.itemsize
    return gpu.load_vector(tensor + cursor.element * variant.itemsize, size, policy)


@gpu.function
def counted(variant: Variant, tensors: Tensors, cursor: Cursor) -> int:
    """The live lanes that the mask lets through."""
    if not (variant.ragged and tensors.mask and cursor.live):
        return cursor.live
    flags, lanes = gpu.load_bits(tensors.mask + cursor.element, variant.lanes), 0
    for lane in range(variant.lanes):
        lanes |= ((flags >> 8 * lane & 0xFF) != 0) << lane
    return gpu.int32(lanes & cursor.live)
