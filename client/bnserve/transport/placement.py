"""Placing a call's large tensors in shared memory or in chunks, and copying them."""

import contextlib
import functools
import threading
from collections import deque

import numpy as np

from bnserve.transport.arena import Arena, Block
from bnserve.transport.call import Call
from bnserve_kernels import layout, machine
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import Error
from bnserve_protos import v1 as pb
from bnserve_protos.wire.buffers import BufferPool
from bnserve_protos.wire.tensors import INLINE_BYTES, Spec

_SHARE_BYTES = 4 << 20
"""How much of a copy repays starting a thread."""
_MAX_THREADS = 4

_cpu_count = functools.cache(machine.cpu_count)
_copiers: set[int] = set()
"""The threads that are in a large copy. Where there are several, the cores are busy as it is."""


class Placement:
    """One call's buffers on one link, held until the reply even if the call is abandoned."""

    chunk: memoryview

    def __init__(self, call: Call, pool: BufferPool, arena: Arena | None) -> None:
        self._call, self._pool, self._arena = call, pool, arena
        self._blocks: dict[int | None, Block] = {}
        """The copies of inputs by their index, and under None the output's own place."""
        self._shared_output: Array | None = None
        self._arrived: list[Array] = []
        self._filled = 0

    def place_inputs(self) -> tuple[pb.Call, list[Array]]:
        """Return what to merge into the call's message, and the bytes that follow it in chunks."""
        places, chunked, arena, output = pb.Call(), [], self._arena, self._call.output
        for index, (array, spec) in enumerate(self._call.inputs):
            is_large = spec.nbytes > INLINE_BYTES
            offset = self._share(arena, index, array, spec) if arena and is_large else None
            places.attachments.add(size=spec.nbytes, shared_offset=offset)
            if offset is None:
                chunked.append(spec.raw(array))
        if arena and output and (offset := self._share_output(arena, output.nbytes)) is not None:
            places.output.size, places.output.shared_offset = output.nbytes, offset
        return places, chunked

    def expect_chunk(self, attachment_size: int, size: int) -> None:
        """Make `chunk` the place of the reply's next `size` bytes."""
        if attachment_size:
            is_output = self._shared_output is None and not self._arrived
            self._arrived.append(self._buffer(attachment_size, is_output))
            self._filled = 0
        self.chunk = self._arrived[-1].data[self._filled : self._filled + size]
        self._filled += size
        if len(self.chunk) != size:
            raise Error("the server sent more of a tensor than it had announced")

    def outputs(self) -> list[Array]:
        """Return the reply's attachments, in memory that is the caller's to keep."""
        shared = self._shared_output
        if shared is None:
            return self._arrived
        if self._arena and self._call.out_bytes is None:
            output = self._arena.hand_over(self._blocks[None], len(shared))
            if output is not None:
                del self._blocks[None]
                return [output, *self._arrived]
        output = self._buffer(len(shared), is_output=True)
        if output is not shared:
            copy(output, shared)
        return [output, *self._arrived]

    def free(self) -> None:
        while self._arena and self._blocks:
            self._arena.free(self._blocks.popitem()[1])

    def _buffer(self, nbytes: int, is_output: bool) -> Array:
        out_bytes = self._call.out_bytes
        if is_output and out_bytes is not None and len(out_bytes) == nbytes:
            return out_bytes
        return self._pool.take(nbytes)

    def _share(self, arena: Arena, index: int, array: Array, spec: Spec) -> int | None:
        offset = arena.offset_of(array)
        if offset is not None and layout.fits(array, spec.dtype, spec.order):
            return offset
        if (block := arena.reserve(spec.nbytes)) is None:
            return None
        self._blocks[index] = block
        copy(spec.view(arena.bytes[block[0] :]), array)
        return block[0]

    def _share_output(self, arena: Arena, nbytes: int) -> int | None:
        out_bytes, reusable = self._call.out_bytes, self._call.reusable_input
        if out_bytes is not None and (offset := arena.offset_of(out_bytes)) is not None:
            self._shared_output = out_bytes
            return offset
        if (block := self._blocks.pop(reusable, None) or arena.reserve(nbytes)) is None:
            return None
        self._blocks[None] = block
        self._shared_output = arena.bytes[block[0] : block[0] + nbytes]
        return block[0]


def copy(target: Array, source: Array) -> None:
    """Copy `source` into a dense `target`, on several threads if it is large."""
    shares = source.nbytes // _SHARE_BYTES
    if shares < 2 or source.strides != target.strides:
        target[...] = source
        return
    pieces = (np.array_split(array.ravel("K"), shares) for array in (target, source))
    pairs, helpers = deque(zip(*pieces, strict=True)), []
    try:
        _copiers.add(threading.get_ident())
        with contextlib.suppress(RuntimeError):  # No thread can be had.
            for _ in range(min(shares, _cpu_count(), _MAX_THREADS) - len(_copiers)):
                helper = threading.Thread(target=_copy_all, args=(pairs,), name="bnserve-copy")
                helper.start()
                helpers.append(helper)
        _copy_all(pairs)
    finally:
        _copiers.discard(threading.get_ident())
        pairs.clear()
        for helper in helpers:
            helper.join()


def _copy_all(pairs: deque[tuple[Array, Array]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            np.copyto(*pairs.popleft())
