"""Records of four float64: in a block's own tables, and in the mail between blocks.

A block that needs another's record polls the record itself. Each value travels in one 16-byte
word with its launch's stamp, so there is no flag to order it with, and nothing to reset.
"""

from typing import Any

from bnserve_kernels.cuda.arguments import CHANNELS_TABLE, LETTER_BYTES, Tiling, Variant
from bnserve_kernels.cuda.kernels import walk
from bnserve_kernels.cuda.kernels.walk import Strip
from bnserve_kernels.cuda.target import gpu

Record = tuple[float, float, float, float]
NOTHING = 0.0, 0.0, 0.0, 0.0


@gpu.function
def _halves(table: int, index: int) -> tuple[int, int]:
    """Where a record lies. Shuffling each 128 bytes spreads any stride over all memory banks."""
    offset = gpu.int32(32 * index)
    offset = gpu.int32(offset ^ (offset >> 3 ^ offset >> 6) & 0x70)
    first = gpu.shared_memory() + table
    return first + offset, first + (offset ^ 16)


@gpu.function
def load(table: int, index: int) -> Record:
    """`table` is an offset into shared memory."""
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
def send(mail: int, index: int, stamp: int, record: Record) -> None:
    for field in range(4):
        gpu.post(mail + index * LETTER_BYTES + 16 * field, record[field], stamp)


@gpu.function
def receive(mail: int, index: int, stamp: int) -> Record:
    letter = mail + index * LETTER_BYTES
    while True:
        a, b = gpu.peek(letter), gpu.peek(letter + 16)
        c, d = gpu.peek(letter + 32), gpu.peek(letter + 48)
        if (a[1] == stamp) & (b[1] == stamp) & (c[1] == stamp) & (d[1] == stamp):
            return a[0], b[0], c[0], d[0]
        gpu.pause()
