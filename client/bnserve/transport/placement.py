"""Where one call's large tensors are while it is on one link."""

from bnserve.transport.arena import Arena, Block
from bnserve.transport.call import Call
from bnserve.transport.copying import copy
from bnserve_kernels import layout
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import Error
from bnserve_protos import v1 as pb
from bnserve_protos.wire.buffers import BufferPool
from bnserve_protos.wire.tensors import INLINE_BYTES, Spec


class Placement:
    """Holds the call's places in shared memory until the reply, even if nobody waits for it."""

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
        output = self._buffer(len(shared), is_output=True)
        if output is not shared:
            copy(output, shared)
        return [output, *self._arrived]

    def free(self) -> None:
        while self._arena and self._blocks:
            self._arena.free(self._blocks.popitem()[1])

    def _buffer(self, nbytes: int, is_output: bool) -> Array:
        landing = self._call.landing
        if is_output and landing is not None and len(landing) == nbytes:
            return landing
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
        landing, spare = self._call.landing, self._call.spare
        if landing is not None and (offset := arena.offset_of(landing)) is not None:
            self._shared_output = landing
            return offset
        if (block := self._blocks.get(spare)) is None:
            if (block := arena.reserve(nbytes)) is None:
                return None
            self._blocks[None] = block
        self._shared_output = arena.bytes[block[0] : block[0] + nbytes]
        return block[0]
