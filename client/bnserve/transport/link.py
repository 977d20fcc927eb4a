"""A link: one Stream RPC, which sends calls as frames and matches replies to them."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from bnserve.transport.arena import Arena
from bnserve.transport.call import Answer, Call
from bnserve.transport.channels import Channel, DirectChannel, GrpcChannel
from bnserve.transport.dialer import Dialer
from bnserve.transport.placement import Placement
from bnserve.transport.retry import SILENT
from bnserve_kernels.errors import Error, Unavailable
from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames
from bnserve_protos.wire.buffers import BufferPool

OPENING = 0
"""The id of the call that opens a link."""

_MAX_RELEASES = 2000
_LONGEST_WAIT = 1.0
_USE_DIRECT = pb.StreamRequest(use_direct=True).SerializeToString()

_direct_links: set["Link"] = set()


class Calls(NamedTuple):
    """The part of a connection that its links work on."""

    awaited: Mapping[int, Call]
    """A call that has left this is not sent further."""
    released: deque[bytes]
    """The handles of kept inputs that the server has yet to be told to drop."""
    complete: Callable[[int, Answer | Error], None]
    pool: BufferPool


class Link:
    """One stream to the server. It has no thread: one caller at a time runs `pump`."""

    def __init__(
        self, stream: GrpcChannel, dialer: Dialer, calls: Calls, shared: bool, beats: int
    ) -> None:
        """Start to open the link. It ends if the server misses `beats` heartbeats."""
        self.channel: Channel = stream
        self.outbox: deque[int] = deque()
        self.arena: Arena | None = None
        self.created_at = time.monotonic()
        self.open_reply: pb.OpenResponse | None = None
        """The server's answer to the opening call."""
        self.has_answered = self.is_refused = False
        self.io_thread: int | None = None
        """The thread that is running `pump`. The connection sets it, under its lock."""
        self.sending: Call | None = None
        """The call whose arrays are being read."""
        self._stream, self._dialer, self._heartbeats = stream, dialer, beats
        self._awaited, self._released, self._complete, self._pool = calls
        self._placements: dict[int, Placement] = {}
        self._chunks: deque[memoryview] = deque()
        self._arriving: tuple[pb.StreamResponse, int] | None = None
        """The frame whose chunk has been read only in part, and the size of that."""
        self._kept: set[bytes] = set()
        self._silence = 0.0
        request = pb.OpenRequest(shared_memory=shared, heartbeat=True, direct=dialer.request())
        stream.write(frames.item(pb.Call(id=OPENING, open=request).SerializeToString()))

    @property
    def has_releases(self) -> bool:
        return bool(self._released or self._stream.ending or self._is_due_a_trim())

    @property
    def keeps_inputs(self) -> bool:
        return bool(self._kept.difference(self._released.copy()))

    def pump(self, busy: Callable[[], object], deadline: float) -> None:
        """Move frames while `busy`, waiting for them until `deadline`. Raises at the link's end."""
        has_waited = False
        while True:
            has_more = self._write_frame()
            while self._read_frame():
                self._silence, has_more = 0.0, True
                if not busy():
                    return
                if self.outbox or self._chunks:
                    break
            now = time.monotonic()
            if not busy() or (has_waited and now >= deadline):
                if self._stream.ending and not self._awaited:
                    raise self._stream.ending
                return
            if self._silence > _LONGEST_WAIT / 2:
                self._probe()
            self.channel.wait(0 if has_more else max(min(deadline - now, _LONGEST_WAIT), 0))
            self._silence += time.monotonic() - now
            has_waited = True

    def cancel(self) -> None:
        self.channel.cancel()
        if arena := self.arena:
            arena.close()

    def close(self) -> None:
        _direct_links.discard(self)
        self.channel.close()
        self._placements.clear()
        self._chunks.clear()
        self.arena = self.sending = None

    def _probe(self) -> None:
        """End a link whose heartbeat has stopped. Until then, write, so that a proxy notices."""
        if not (self.open_reply and self.open_reply.heartbeat_seconds):
            return
        if self._silence > self._heartbeats * self.open_reply.heartbeat_seconds:
            raise Unavailable(f"the server has been silent for {self._silence:.0f} s", SILENT)
        if self.channel.can_write():
            self.channel.write(b"")

    def _write_frame(self) -> bool:
        """Write a frame if there is one and room for it. Returns whether another could follow."""
        channel, chunks = self.channel, self._chunks
        if self.sending and not channel.is_writing:
            if self.sending.id not in self._awaited:
                chunks.clear()
            if not chunks:
                self.sending = None
        if not (chunks or self.outbox or self._released or self._is_due_a_trim()):
            return False
        if not channel.can_write():
            return False
        if chunks:
            channel.write(b"", chunks.popleft())
        elif message := self._next_calls() + self._releases():
            channel.write(message, chunks.popleft() if chunks else None)
        if channel.is_writing:
            return False
        if not chunks:
            self.sending = None
        return bool(chunks or self.outbox)

    def _next_calls(self) -> bytes:
        """Serialize every call that is ready, up to and including one with large tensors."""
        outbox, parts, nbytes = self.outbox, [], 0
        while outbox and nbytes < frames.BATCH_BYTES:
            if (call := self._awaited.get(outbox.popleft())) is None:
                continue
            if call.inputs or call.output:
                parts.append(self._place(call))
                break
            parts.append(frames.item(call.body))
            nbytes += len(call.body)
        return b"".join(parts)

    def _place(self, call: Call) -> bytes:
        self.sending = call
        placement = Placement(call, self._pool, self.arena)
        places, chunked = placement.place_inputs()
        if call.id not in self._awaited:
            placement.free()
            return b""  # Its caller has given up, and may have changed its arrays.
        self._placements[call.id] = placement
        for raw in chunked:
            self._chunks += frames.chunks(raw, self.channel.chunk_bytes)
        return frames.item(call.body + places.SerializeToString())

    def _is_due_a_trim(self) -> bool:
        return self.arena is not None and self.arena.is_due_a_trim

    def _releases(self) -> bytes:
        if not (self._released or self._is_due_a_trim()):
            return b""
        handles = []
        with contextlib.suppress(IndexError):  # A link that is ending may take some too.
            for _ in range(min(len(self._released), _MAX_RELEASES)):
                handles.append(self._released.popleft())
        self._kept.difference_update(handles)
        top = self.arena.trim() if self.arena else None
        return pb.StreamRequest(release=handles, shared_bytes=top).SerializeToString()

    def _read_frame(self) -> bool:
        """Read and act on the next frame, and return whether it had arrived in full."""
        channel = self.channel
        if self._arriving:
            frame, size = self._arriving
        elif (arrived := channel.read()) is None:
            return False
        else:
            frame, size = arrived, channel.chunk_left
        if size:
            left = channel.chunk_left
            is_whole = channel.read_chunk(self._destination(frame, size))
            self._arriving = None if is_whole else (frame, size)
            if not is_whole:
                self._silence *= channel.chunk_left == left
                return False
        for reply in frame.replies[:]:
            self._on_reply(reply)
        if frame.HasField("ending"):
            raise errors.from_failure(frame.ending)
        return True

    def _destination(self, frame: pb.StreamResponse, size: int) -> memoryview:
        """Return where a frame's chunk goes, which is never the `out` of a caller who has left."""
        id = frame.chunk_id
        if (call := self._awaited.get(id)) is None:
            return self._pool.take(size).data
        if id not in self._placements:
            self._placements[id] = Placement(call, self._pool, self.arena)
        if self._arriving is None:
            self._placements[id].expect_chunk(frame.attachment_size, size)
        return self._placements[id].chunk

    def _on_reply(self, reply: pb.Reply) -> None:
        id = reply.id
        if id == OPENING:
            self._open(reply)
            return
        self.has_answered = True
        placement = self._placements.pop(id, None)
        if kept := reply.forward.kept:
            self._kept.add(kept)
        if reply.HasField("failure"):
            self._complete(id, errors.from_failure(reply.failure))
        elif id in self._awaited:
            self._complete(id, Answer(reply, placement.outputs() if placement else ()))
        elif kept:
            self._released.append(kept)
        if placement:
            placement.free()

    def _open(self, reply: pb.Reply) -> None:
        if reply.HasField("failure"):
            self.is_refused = True
            raise errors.from_failure(reply.failure)
        if dialled := self._dialer.dial(reply.open.direct):
            sock, memory = dialled
            self.channel = DirectChannel(sock, self._stream)
            self.arena = Arena(memory) if memory else None
            _direct_links.add(self)
            self._stream.write(_USE_DIRECT)
        self.open_reply = reply.open


def _cancel_links_before_fork() -> None:
    """End the direct links, so that no array in their shared memory is shared with the child."""
    for link in _direct_links.copy():
        _direct_links.discard(link)
        link.cancel()


os.register_at_fork(before=_cancel_links_before_fork)
