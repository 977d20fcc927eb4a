"""Writing an output too large for the cache, without loading each of its lines first.

Such stores must be whole, aligned lines, whatever the runs are. So the loops write a little at a
time into a buffer that stays in the L1 cache, and whole lines go on from there.
"""

import numpy as np
from numba import types

from bnserve_kernels.cpu.affine import write_block
from bnserve_kernels.cpu.compile import inline, native
from bnserve_kernels.cpu.elements import itemsize
from bnserve_kernels.cpu.job import Job
from bnserve_kernels.cpu.memory import (
    LINE,
    Bytes,
    Doubles,
    Pointer,
    address,
    copy_bytes,
    fence,
    pointer_to,
    stack,
)
from bnserve_kernels.cpu.plan import PLANAR, Block
from bnserve_kernels.cpu.simd import LANES, read, write, write_past_cache

_CHUNK = 1536
"""Bytes written at a time: few enough that the loads of the next chunk overlap these stores."""
_buffer = stack(types.uint8, 2 * _CHUNK)


@inline
def _line(source: Bytes) -> Pointer:
    """As 16 lanes, which are one cache line."""
    return pointer_to(np.uint32, source)


@inline
def _send(out: Bytes, buffer: Bytes, begin: int, end: int) -> int:
    """Send on the bytes of out from `begin` to its last line break before `end`, and return that.

    The buffer starts at the line that holds `begin`, before and after.
    """
    origin = begin - address(out + begin) % LINE
    stop: int = end - address(out + end) % LINE
    if stop <= begin:
        return begin
    if origin < begin:
        copy_bytes(out + begin, buffer + (begin - origin), origin + LINE - begin)
    for at in range(origin + LINE if origin < begin else origin, stop, LINE):
        write_past_cache(_line(out + at), read(_line(buffer + (at - origin)), LANES))
    write(_line(buffer), read(_line(buffer + (stop - origin)), LANES), LANES)
    return stop


@native
def stream_block(variant: int, job: Job, block: Block, table: Doubles) -> None:
    buffer, out, size = _buffer(), job.out, itemsize(variant)
    most = _CHUNK // size
    runs = max(1, most // block.length) if block.length == block.run_stride else 1
    begin = end = 0  # The bytes of out that wait in the buffer.
    for row in range(block.rows):
        for run in range(0, block.runs, runs):
            for left in range(0, max(1, block.length - LANES + 1), most):
                length = block.length - left if block.length - left < most + LANES else most
                start = block.start + row * block.stride + run * block.run_stride + left
                chunk = Block(
                    start, 1, 0, min(runs, block.runs - run), length, length, 0, block.ahead
                )
                if start * size != end:
                    copy_bytes(out + begin, buffer + address(out + begin) % LINE, end - begin)
                    begin = start * size
                end = (start + chunk.runs * length) * size
                target = buffer + (address(out + begin) % LINE - begin)
                write_block(variant, job, chunk, table, run if variant & PLANAR else left, target)
                begin = _send(out, buffer, begin, end)
    copy_bytes(out + begin, buffer + address(out + begin) % LINE, end - begin)
    fence()
