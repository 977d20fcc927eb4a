"""The two channels that can move a stream's frames: gRPC, and a direct socket."""

import contextlib
import functools
import os
import queue
import select
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import grpc

from bnserve.transport.endpoint import Endpoint
from bnserve_kernels.errors import Error, FailedPrecondition, Unavailable
from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames
from bnserve_protos.wire.channel import STREAM_METHOD
from bnserve_protos.wire.sockets import DIRECT_CHUNK_BYTES, FrameSocket

_NO_CHUNK = memoryview(b"")
_STATUS_SECONDS = 0.5
"""How long a direct channel and its gRPC stream may outlast each other."""

_open_streams: set["GrpcChannel"] = set()
_fork_lock = threading.RLock()


class Channel(Protocol):
    """Moves one stream's frames. Only `wait` blocks, and all raise why the stream has ended.

    One thread at a time may use it, but any may `wake` or `cancel` it.
    """

    chunk_bytes: int
    """How much of a tensor to send in one frame."""

    @property
    def chunk_left(self) -> int:
        """The bytes of the latest frame's chunk that have not been read."""

    @property
    def is_writing(self) -> bool:
        """Whether the last frame has gone only in part, so that its chunk is still needed."""

    def can_write(self) -> bool:
        """Whether `write` may be called. If not, `wait` returns once it may."""

    def write(self, message: bytes, chunk: memoryview | None = None) -> None:
        """Send a serialized frame and its chunk."""

    def read(self) -> pb.StreamResponse | None:
        """Return the next frame if it has arrived."""

    def read_chunk(self, into: memoryview) -> bool:
        """Read more of the chunk `into` its buffer, and return whether it is complete."""

    def wait(self, seconds: float) -> None:
        """Wait until there may be something to read or room to write, or until woken."""

    def wake(self) -> None:
        """End the present or the next `wait`."""

    def cancel(self) -> None:
        """Send nothing more, and make the channel's user meet an error."""

    def close(self) -> None:
        """End the stream, and free its resources."""


class GrpcChannel:
    """Sends frames as the messages of a gRPC call.

    Callers reach grpcio only through two queues, since a KeyboardInterrupt inside it can leave one
    of its locks held for ever.
    """

    chunk_bytes = frames.CHUNK_BYTES
    is_writing = False

    def __init__(self, endpoint: Endpoint) -> None:
        _cooperate_with_gevent()
        self.ending: Error | None = None
        """Why the stream has ended, once it has."""
        self._requests = queue.SimpleQueue[bytes | None]()
        self._events = queue.SimpleQueue[bytes | Error | None]()
        self._event: bytes | Error | None = None
        self._chunk = _NO_CHUNK
        self._wants_room = False
        metadata = endpoint.metadata()
        with _fork_lock:
            _keep_grpc_initialized()
            self._channel = endpoint.channel()
            _open_streams.add(self)
            # grpcio's own thread deserializes, so a frame that is queued there skips `_listen`.
            method: Any = self._channel.stream_stream(STREAM_METHOD, None, self._deliver)
            responses = method(self._outgoing(), metadata=metadata)
            threading.Thread(
                target=self._listen, args=(responses,), name="bnserve-grpc", daemon=True
            ).start()

    @property
    def chunk_left(self) -> int:
        return len(self._chunk)

    def can_write(self) -> bool:
        self._wants_room = True
        if self._requests.empty():
            self._wants_room = False
            return True
        return False

    def write(self, message: bytes, chunk: memoryview | None = None) -> None:
        data = frames.pack(message, chunk)
        if not self.ending:  # After a cancel, the chunk may have changed while it was copied.
            self._requests.put(data)

    def read(self) -> pb.StreamResponse | None:
        event, self._event = self._event, None
        while event is None and not self._events.empty():
            event = self._events.get()
        if event is None:
            return None
        if isinstance(event, Error):
            raise event
        frame, self._chunk = frames.unpack(pb.StreamResponse, event)
        return frame

    def read_chunk(self, into: memoryview) -> bool:
        into[:], self._chunk = self._chunk, _NO_CHUNK
        return True

    def wait(self, seconds: float) -> None:
        if self._event is None:
            with contextlib.suppress(queue.Empty):
                self._event = self._events.get(timeout=seconds)

    def wake(self) -> None:
        self._events.put(None)

    def cancel(self) -> None:
        self._end(Unavailable("the client closed the stream"))

    def close(self) -> None:
        with _fork_lock:
            self._channel.close()
            _open_streams.discard(self)
        self._requests.put(None)

    def _outgoing(self) -> Iterator[bytes]:
        while (data := self._requests.get()) is not None:
            if self._wants_room:
                self.wake()
            yield data
            del data

    def _deliver(self, data: bytes) -> bool:
        self._events.put(data)
        return True

    def _listen(self, responses: Any) -> None:
        """Keep a read outstanding until the stream ends."""
        with contextlib.suppress(grpc.RpcError, ValueError):  # The latter if it has been closed.
            for _ in responses:
                pass
        self._end(_error_of(responses))

    def _end(self, error: Error) -> None:
        self.ending = self.ending or error
        self._events.put(error.copy())


class DirectChannel:
    """Sends frames on a socket, with chunks read into and written from tensors' own memory."""

    chunk_bytes = DIRECT_CHUNK_BYTES

    def __init__(self, sock: socket.socket, stream: GrpcChannel) -> None:
        """Wrap `sock`. The `stream` that offered it stays open, to say why it closes."""
        self._socket, self._stream, self._fd = FrameSocket(sock), stream, sock.fileno()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._is_woken = False
        self._poll = select.poll()
        self._poll.register(self._fd, select.POLLIN)
        self._poll.register(self._wake_reader, select.POLLIN)

    @property
    def chunk_left(self) -> int:
        return self._socket.chunk_left

    @property
    def is_writing(self) -> bool:
        return bool(self._socket.unsent)

    def fileno(self) -> int:
        return self._socket.fileno()

    def can_write(self) -> bool:
        return not self._socket.unsent

    def write(self, message: bytes, chunk: memoryview | None = None) -> None:
        try:
            self._socket.write(message, chunk)
        except OSError:
            return  # Reading meets the error too, but only after the last replies.

    def read(self) -> pb.StreamResponse | None:
        message = self._socket.read_message()
        return None if message is None else frames.parse(pb.StreamResponse, message)

    def read_chunk(self, into: memoryview) -> bool:
        try:
            return self._socket.read_chunk(into)
        except (OSError, EOFError):
            raise self._why_closed() from None

    def wait(self, seconds: float) -> None:
        framed, poll = self._socket, self._poll
        if (ending := self._stream.ending) and seconds:
            seconds = _STATUS_SECONDS
        if framed.unsent:
            poll.modify(self._fd, select.POLLIN | select.POLLOUT)
            events = poll.poll(1000 * seconds)
            poll.modify(self._fd, select.POLLIN)
            with contextlib.suppress(OSError):
                framed.flush()
        else:
            events = poll.poll(1000 * seconds)
        if ending and seconds and not events:
            raise ending
        for fd, event in events:
            if fd != self._fd:
                self._wake_reader.recv(64)
                self._is_woken = False
            elif event != select.POLLOUT and not framed.chunk_left:
                try:
                    framed.fill()
                except (OSError, EOFError):
                    raise self._why_closed() from None

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._wake_writer.send(b"\0")

    def cancel(self) -> None:
        self._stream.cancel()
        self._socket.shut_down()

    def close(self) -> None:
        self._socket.shut_down()  # A forked child may have the descriptor too.
        for closable in (self._socket, self._wake_reader, self._wake_writer, self._stream):
            closable.close()

    def _why_closed(self) -> Error:
        while not self._stream.ending and self._stream.read() is not None:
            pass
        if not self._stream.ending:
            self._stream.wait(_STATUS_SECONDS)
        return self._stream.ending or Unavailable("the direct channel was closed")


def _error_of(call: grpc.Call) -> Error:
    if call.code() == grpc.StatusCode.OK:
        return Unavailable("the server ended the stream")
    if call.code() == grpc.StatusCode.UNIMPLEMENTED:
        return FailedPrecondition("what answers at this address is not a bnserve server")
    return errors.from_status(call.code().value[0], call.details(), call.trailing_metadata())


def _cooperate_with_gevent() -> None:
    """Where gevent has made greenlets of threads, grpcio's waits would otherwise stop them all."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        _init_gevent()


@functools.cache
def _init_gevent() -> None:
    from grpc.experimental import gevent

    gevent.init_gevent()


@functools.cache
def _keep_grpc_initialized() -> grpc.Channel:
    """Hold a channel that is never used, so that closing the last stream does not shut gRPC down.

    It would do that in the background, and a child that is forked meanwhile hangs in gRPC.
    """
    return grpc.insecure_channel(f"unix:{os.devnull}")


def _close_streams_before_fork() -> None:
    """End every stream, since a child crashes if a thread was inside gRPC when it was forked.

    Each open stream has such a thread. Its connection sends the unanswered calls on a new one.
    """
    _fork_lock.acquire()
    for stream in list(_open_streams):
        stream.cancel()
        stream.close()


os.register_at_fork(
    before=_close_streams_before_fork,
    after_in_parent=_fork_lock.release,
    after_in_child=_fork_lock.release,
)
