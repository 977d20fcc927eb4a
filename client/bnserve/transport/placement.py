"""Where one call's large tensors are while it is on one link."""

import numpy as np

from bnserve.transport.arena import Arena
from bnserve.transport.call import Call
from bnserve_kernels import layout
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import Error
from bnserve_protos import v1 as pb
from bnserve_protos.wire.buffers import BufferPool
from bnserve_protos.wire.tensors import INLINE_BYTES, Spec


class Placement:
    """Holds the call's places in shared memory until the reply, even if nobody waits for it."""

    chunk: memoryview

    def __init__(self, call: Call, pool: BufferPool) -> None:
        self.call = call
        self._pool = pool
        self._copies: dict[int, Array] = {}
        self._shared_output: Array | None = None
        self._arrived: list[Array] = []
        self._filled = 0

    def place_inputs(self, arena: Arena | None) -> tuple[pb.Call, list[Array]]:
        """Return what to merge into the call's message, and the bytes that follow it in chunks."""
        places, chunked = pb.Call(), []
        for index, (array, spec) in enumerate(self.call.inputs):
            place = places.attachments.add(size=spec.nbytes)
            is_large = spec.nbytes > INLINE_BYTES
            if (
                arena
                and is_large
                and (offset := self._share(arena, index, array, spec)) is not None
            ):
                place.shared_offset = offset
            else:
                chunked.append(spec.raw(array))
        if (
            arena
            and self.call.output
            and (offset := self._share_output(arena, self.call.output)) is not None
        ):
            places.output.size, places.output.shared_offset = self.call.output.nbytes, offset
        return places, chunked

    def expect_chunk(self, attachment_size: int, size: int) -> None:
        """Make `chunk` the place of the reply's next `size` bytes."""
        if attachment_size:
            self._arrived.append(
                self._buffer(attachment_size, self._shared_output is None and not self._arrived)
            )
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
        output = self._buffer(len(shared), is_output=True)
        if output is not shared:
            np.copyto(output, shared)
        return [output, *self._arrived]

    def _buffer(self, nbytes: int, is_output: bool) -> Array:
        landing = self.call.landing
        return (
            landing
            if is_output and landing is not None and len(landing) == nbytes
            else self._pool.take(nbytes)
        )

    def _share(self, arena: Arena, index: int, array: Array, spec: Spec) -> int | None:
        if (
            layout.fits(array, spec.dtype, spec.order)
            and (offset := arena.offset_of(array)) is not None
        ):
            return offset
        if (copy := arena.allocate(spec.nbytes)) is None:
            return None
        np.copyto(spec.view(copy), array)
        self._copies[index] = copy
        return arena.offset_of(copy)

    def _share_output(self, arena: Arena, spec: Spec) -> int | None:
        call = self.call
        if call.landing is not None and arena.offset_of(call.landing) is not None:
            self._shared_output = call.landing
        elif call.spare in self._copies:
            self._shared_output = self._copies[call.spare]
        else:
            self._shared_output = arena.allocate(spec.nbytes)
        return None if self._shared_output is None else arena.offset_of(self._shared_output)
