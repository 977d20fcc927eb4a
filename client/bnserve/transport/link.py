"""One open Stream: gRPC's thread writes the calls, and the connection's reads the replies."""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import grpc

from bnserve.transport.arena import Arena
from bnserve.transport.call import Answer, Call
from bnserve.transport.endpoint import Endpoint
from bnserve.transport.flight import Flight
from bnserve_kernels.errors import Error, FailedPrecondition, Unavailable
from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames, shared_memory
from bnserve_protos.wire.buffers import BufferPool
from bnserve_protos.wire.channel import STREAM_METHOD

_TIDY_SECONDS = 0.5
_MOST_RELEASES = 10_000


class Link:
    def __init__(
        self,
        endpoint: Endpoint,
        shared: bool,
        awaited: Mapping[int, Call],
        released: deque[bytes],
        pool: BufferPool,
    ) -> None:
        """Calls that have left `awaited` are not sent further. `released` lists kept inputs."""
        self.arena: Arena | None = None
        self.opened_at = time.monotonic()
        self._awaited, self._released, self._pool = awaited, released, pool
        self._outbox = queue.SimpleQueue[int | None]()
        self._flights: dict[int, Flight] = {}
        metadata = endpoint.metadata()
        self._channel = endpoint.channel()
        stream: Any = self._channel.stream_stream(STREAM_METHOD, None, None)
        self._responses = stream(self._frames(shared), metadata=metadata)

    def send(self, id: int) -> None:
        self._outbox.put(id)

    def close(self) -> None:
        if self.arena:
            self.arena.close()
        self._responses.cancel()

    def read(
        self, on_open: Callable[[float], None], on_reply: Callable[[int, Answer | Error], None]
    ) -> Error:
        """Read until the stream ends, and return why it did."""
        try:
            for data in self._responses:
                self._on_frame(data, on_open, on_reply)
                del data
            return Unavailable("the server ended the stream")
        except grpc.RpcError as failure:
            if failure.code() == grpc.StatusCode.UNIMPLEMENTED:
                return FailedPrecondition("what answers at this address is not a bnserve server")
            return errors.from_rpc(failure)
        finally:
            self.close()
            self._outbox.put(None)
            self._channel.close()
            self._flights.clear()
            self.arena = None

    def _on_frame(
        self,
        data: bytes,
        on_open: Callable[[float], None],
        on_reply: Callable[[int, Answer | Error], None],
    ) -> None:
        frame, chunk = frames.unpack(pb.StreamResponse, data)
        if chunk and (call := self._awaited.get(frame.chunk_id)):
            if frame.chunk_id not in self._flights:
                self._flights[frame.chunk_id] = Flight(call, self._pool)
            self._flights[frame.chunk_id].land(frame.attachment_size, chunk)
        for reply in frame.replies:
            id = reply.id
            flight = self._flights.pop(id, None)
            if reply.HasField("failure"):
                on_reply(id, errors.from_failure(reply.failure))
            elif id in self._awaited:
                on_reply(id, Answer(reply, flight.attachments() if flight else ()))
            elif id == 0:
                self._attach(reply.open)
                on_open(reply.open.retention)

    def _attach(self, offer: pb.OpenResponse) -> None:
        if offer.HasField("shared_memory"):
            # Another user, container or host: the socket will do.
            with contextlib.suppress(OSError):
                self.arena = Arena(shared_memory.attach(offer.shared_memory))

    def _frames(self, shared: bool) -> Iterator[bytes]:
        opening = pb.Call(open=pb.OpenRequest(shared_memory=shared))
        yield frames.item(opening.SerializeToString())
        parts: list[bytes] = []
        nbytes = 0
        while True:
            # A frame takes every call that is ready, and waits for none.
            if parts and (self._outbox.empty() or nbytes > frames.CHUNK_BYTES):
                yield frames.pack(parts + self._housekeeping())
                parts, nbytes = [], 0
            try:
                id = self._outbox.get(timeout=_TIDY_SECONDS)
            except queue.Empty:
                self._pool.trim()
                parts = self._housekeeping()
                continue
            if id is None:
                return
            if (call := self._awaited.get(id)) is None:
                continue
            if call.inputs or call.output:
                yield from self._large(id, call, parts)
                parts, nbytes = [], 0
            else:
                parts.append(frames.item(call.body))
                nbytes += len(call.body)
            del call

    def _large(self, id: int, call: Call, earlier: list[bytes]) -> Iterator[bytes]:
        """Once the caller has given up, its arrays may change, and no more of them is sent."""
        if earlier:
            yield frames.pack(earlier)
        self._flights[id] = flight = Flight(call, self._pool)
        places, chunked = flight.depart(self.arena)
        if id not in self._awaited:
            self._flights.pop(id, None)
            return
        parts = [frames.item(call.body + places.SerializeToString()), *self._housekeeping()]
        for raw in chunked:
            for chunk in frames.chunks(raw):
                data = frames.pack(parts, chunk)
                if id not in self._awaited:
                    return
                yield data
                parts = []
        if parts:
            yield frames.pack(parts)

    def _housekeeping(self) -> list[bytes]:
        arena, released = self.arena, self._released
        top = arena.trim() if arena else None
        if top is None and not released:
            return []
        frame = pb.StreamRequest(shared_bytes=top)
        with contextlib.suppress(IndexError):
            for _ in range(_MOST_RELEASES):
                frame.release.append(released.popleft())
        return [frame.SerializeToString()]
