"""One open Stream: calls out as frames, and frames in as answers."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping

from bnserve.transport.arena import Arena
from bnserve.transport.call import Answer, Call
from bnserve.transport.flight import Flight
from bnserve.transport.grpc_stream import GrpcStream
from bnserve.transport.pipes import Pipes
from bnserve_kernels.errors import Error
from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames, shared_memory
from bnserve_protos.wire.buffers import BufferPool

OPENING = 0
"""The id of the call that opens a link."""

_MOST_RELEASES = 2000


class Link:
    """It has no thread of its own. One thread at a time runs `pump`."""

    def __init__(
        self,
        stream: GrpcStream,
        shared: bool,
        awaited: Mapping[int, Call],
        released: deque[bytes],
        pool: BufferPool,
    ) -> None:
        """Calls that have left `awaited` are not sent further. `released` lists kept inputs."""
        self.carrier: GrpcStream | Pipes = stream
        self.outbox: deque[int] = deque()
        self.arena: Arena | None = None
        self.created_at = time.monotonic()
        self.retention: float | None = None
        """Known once the server has answered the opening call."""
        self.has_answered = self.numbers_writes = False
        self.pumper: int | None = None
        self._stream, self._awaited, self._released, self._pool = stream, awaited, released, pool
        self._flights: dict[int, Flight] = {}
        self._frames = self._make_frames()
        opening = pb.Call(id=OPENING, open=pb.OpenRequest(shared_memory=shared))
        stream.post(frames.item(opening.SerializeToString()))

    @property
    def has_chores(self) -> bool:
        return bool(self._released) or bool(self.arena and self.arena.is_due_a_trim)

    def pump(
        self, busy: Callable[[], object], settle: Callable[[int, Answer | Error], None]
    ) -> None:
        """Move frames while `busy`. Raises why the stream has ended, if it has."""
        while True:
            carrier = self.carrier
            while carrier.can_post and (frame := next(self._frames)):
                carrier.post(frame)
                del frame
            if not busy():
                return
            if (data := carrier.wait()) is not None:
                self._on_frame(data, settle)
                del data
                if not busy():
                    return

    def cancel(self) -> None:
        if self.arena:
            self.arena.close()
        self.carrier.cancel()

    def dispose(self) -> None:
        self.carrier.dispose()
        self._frames.close()
        self._flights.clear()
        self.arena = None

    def _on_frame(self, data: bytes, settle: Callable[[int, Answer | Error], None]) -> None:
        frame, chunk = frames.unpack(pb.StreamResponse, data)
        if chunk and (call := self._awaited.get(frame.chunk_id)):
            if frame.chunk_id not in self._flights:
                self._flights[frame.chunk_id] = Flight(call, self._pool)
            self._flights[frame.chunk_id].land(frame.attachment_size, chunk)
        for reply in frame.replies:
            id = reply.id
            self.has_answered |= id != OPENING
            flight = self._flights.pop(id, None)
            if reply.HasField("failure"):
                settle(id, errors.from_failure(reply.failure))
            elif id in self._awaited:
                settle(id, Answer(reply, flight.attachments() if flight else ()))
            elif id == OPENING:
                self._open(reply.open)
            elif kept := reply.forward.kept:
                self._released.append(kept)

    def _open(self, offer: pb.OpenResponse) -> None:
        while not self._stream.can_post:
            self._stream.wait()
        if offer.HasField("shared_memory"):
            # Another user, container or host: the socket will do.
            with contextlib.suppress(OSError):
                memory, incoming, outgoing = shared_memory.attach(offer.shared_memory)
                self.carrier = Pipes(self._stream, incoming, outgoing)
                self.arena = Arena(memory)
                self._stream.post(pb.StreamRequest(use_pipes=True).SerializeToString())
        self.retention, self.numbers_writes = offer.retention, offer.numbers_writes

    def _make_frames(self) -> Generator[bytes, None, None]:
        """A frame takes every call that is ready, and waits for none. Empty if there is nothing."""
        outbox = self.outbox
        while True:
            parts: list[bytes] = []
            nbytes = 0
            while outbox and nbytes < frames.BATCH_BYTES:
                call = self._awaited.get(outbox.popleft())
                if call and (call.inputs or call.output):
                    yield from self._large(call, parts)
                    parts, nbytes = [], 0
                elif call:
                    parts.append(frames.item(call.body))
                    nbytes += len(call.body)
                del call
            yield frames.pack(parts + self._chores() if self.has_chores else parts)

    def _large(self, call: Call, earlier: list[bytes]) -> Iterator[bytes]:
        """Once the caller has given up, its arrays may change, and no more of them is sent."""
        id = call.id
        if earlier:
            yield frames.pack(earlier)
        self._flights[id] = flight = Flight(call, self._pool)
        places, chunked = flight.depart(self.arena)
        if id not in self._awaited:
            del self._flights[id]
            return
        parts = [frames.item(call.body + places.SerializeToString()), *self._chores()]
        for raw in chunked:
            for chunk in frames.chunks(raw):
                data = frames.pack(parts, chunk)
                if id not in self._awaited:
                    return
                yield data
                parts = []
        if parts:
            yield frames.pack(parts)

    def _chores(self) -> list[bytes]:
        if not self.has_chores:
            return []
        frame = pb.StreamRequest(shared_bytes=self.arena.trim() if self.arena else None)
        with contextlib.suppress(IndexError):
            for _ in range(min(len(self._released), _MOST_RELEASES)):
                frame.release.append(self._released.popleft())
        return [frame.SerializeToString()]
