"""Records of four float64: in a block's own tables, and as partial sums passed between blocks.

A block that needs another's record polls the record itself. Each value travels in one 16-byte
word with its launch's id, so there is no flag to order it with, and nothing to reset.
"""

from typing import Any

from bnserve_kernels.cuda.arguments import CHANNELS_TABLE, SLOT_BYTES, Tiling, Variant
from bnserve_kernels.cuda.kernels import walk
from bnserve_kernels.cuda.kernels.walk import Strip
from bnserve_kernels.cuda.target import gpu

Record = tuple[float, float, float, float]
NOTHING = 0.0, 0.0, 0.0, 0.0


@gpu.function
def _halves(table: int, index: int) -> tuple[int, int]:
    """Find a record's two addresses. Shuffling each 128 bytes spreads any stride over all banks."""
    offset = gpu.int32(32 * index)
    offset = gpu.int32(offset ^ (offset >> 3 ^ offset >> 6) & 0x70)
    first = gpu.shared_memory() + table
    return first + offset, first + (offset ^ 16)


@gpu.function
def load(table: int, index: int) -> Record:
    """Load a record from the table that lies `table` bytes into shared memory."""
    first, second = _halves(table, index)
    return gpu.load_pair(first) + gpu.load_pair(second)


@gpu.function
def store(table: int, index: int, record: Record) -> None:
    first, second = _halves(table, index)
    gpu.store_pair(first, record[0], record[1])
    gpu.store_pair(second, record[2], record[3])


@gpu.function
def spread(variant: Variant, tiling: Tiling, strip: Strip, slots: Any) -> None:
    """Give each of this thread's slots its channel's record from the channels table."""
    place, inside = walk.places(variant, tiling, strip)
    for slot in range(variant.slots):
        slots[slot] = load(CHANNELS_TABLE, place.channel)
        if inside >> slot & 1 or not variant.ragged:
            place = walk.next_place(tiling, strip, place)


@gpu.function
def send(partials: int, index: int, launch_id: int, record: Record) -> None:
    """Store a record in a slot of `partials`, for another block to receive."""
    for field in range(4):
        gpu.atomic_store(partials + index * SLOT_BYTES + 16 * field, record[field], launch_id)


@gpu.function
def receive(partials: int, index: int, launch_id: int) -> Record:
    """Wait until this launch has filled a slot of `partials`, and return its record."""
    slot = partials + index * SLOT_BYTES
    while True:
        a, b = gpu.atomic_load(slot), gpu.atomic_load(slot + 16)
        c, d = gpu.atomic_load(slot + 32), gpu.atomic_load(slot + 48)
        if (a[1] == launch_id) & (b[1] == launch_id) & (c[1] == launch_id) & (d[1] == launch_id):
            return a[0], b[0], c[0], d[0]
        gpu.pause()
