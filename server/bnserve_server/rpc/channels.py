"""The two channels that can move a stream's frames: gRPC, and a direct socket."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from bnserve_kernels.errors import DeadlineExceeded, Error, InvalidArgument
from bnserve_protos import v1 as pb
from bnserve_protos.wire import frames
from bnserve_protos.wire.sockets import DIRECT_CHUNK_BYTES, FrameSocket
from bnserve_server.observability.metrics import Metrics
from bnserve_server.rpc.admission import Context

DISCONNECTED = (grpc.aio.BaseError, OSError, EOFError)
"""What a channel raises when the client is no longer there."""

_NO_CHUNK = memoryview(b"")


class Channel(Protocol):
    """Moves one stream's frames. One task may read while another writes."""

    chunk_bytes: int
    """How much of a tensor to send in one frame."""

    @property
    def chunk_left(self) -> int:
        """The size of the latest frame's chunk, or 0 once that has been read."""

    async def read(self) -> pb.StreamRequest | None:
        """Return the next frame, or None after the last. An unread chunk is passed over."""

    async def read_chunk(self, into: memoryview) -> None:
        """Read the latest frame's chunk into a place of its size."""

    def write(self, message: bytes, chunk: memoryview | None) -> bool:
        """Start to send a frame, and return whether it has all gone. If not, await `drain`."""

    async def drain(self) -> None:
        """Send the rest of the frame."""


class Watchdog:
    """Ends a stream whose client keeps one `with` block waiting for too long.

    One timer serves many blocks, since setting one for each frame would slow small calls. Of
    nested blocks, the outermost counts.
    """

    def __init__(self, seconds: float, problem: str, end: Callable[[Error], None]) -> None:
        self._seconds, self._problem, self._end = seconds, problem, end
        self._depth, self._since = 0, 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._since = time.monotonic()
            if self._timer is None:
                self._check()

    def __exit__(self, *_: object) -> None:
        self._depth -= 1

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer = None
        if not self._depth:
            return
        if (left := self._since + self._seconds - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check)
        else:
            message = f"the client {self._problem} for {self._seconds:g} s"
            self._end(DeadlineExceeded(message, "STALLED"))


class GrpcChannel:
    """Moves frames as the messages of the gRPC call itself."""

    chunk_bytes = frames.CHUNK_BYTES

    def __init__(
        self, context: Context, check_size: Callable[[int], None], metrics: Metrics
    ) -> None:
        self._context, self._check_size, self._bytes = context, check_size, metrics.bytes
        self._chunk, self._unsent = _NO_CHUNK, b""

    @property
    def chunk_left(self) -> int:
        return len(self._chunk)

    async def read(self) -> pb.StreamRequest | None:
        self._chunk = _NO_CHUNK
        if not isinstance(data := await self._context.read(), bytes):
            return None
        self._bytes["stream", "received"] += len(data)
        self._check_size(len(data))
        frame, self._chunk = frames.unpack(pb.StreamRequest, data)
        return frame

    async def read_chunk(self, into: memoryview) -> None:
        into[:], self._chunk = self._chunk, _NO_CHUNK

    def write(self, message: bytes, chunk: memoryview | None) -> bool:
        self._unsent = frames.pack(message, chunk)
        return False

    async def drain(self) -> None:
        data, self._unsent = self._unsent, b""
        await self._context.write(data)
        self._bytes["stream", "sent"] += len(data)


class DirectChannel:
    """Moves frames on a socket, reading and writing chunks in the tensors' own memory."""

    chunk_bytes = DIRECT_CHUNK_BYTES

    def __init__(self, socket: FrameSocket, watchdog: Watchdog, metrics: Metrics) -> None:
        self._socket, self._watchdog, self._bytes = socket, watchdog, metrics.bytes
        self._loop, self._fd = asyncio.get_running_loop(), socket.fileno()
        self._waiter: tuple[asyncio.Future[Any], Callable[[], object]] | None = None
        self._is_watched = False

    @property
    def chunk_left(self) -> int:
        return self._socket.chunk_left

    async def read(self) -> pb.StreamRequest | None:
        socket = self._socket
        message = socket.read_message()
        if message is None and not socket.is_mid_frame:
            try:
                await self._when_readable(self._fill)
            except EOFError:
                return None
            message = socket.read_message()
        if message is None:
            with self._watchdog:
                while message is None and socket.is_mid_frame:
                    await self._when_readable(self._fill)
                    message = socket.read_message()
            if message is None:
                return await self.read()
        self._bytes["direct", "received"] += len(message) + socket.chunk_left
        frame = frames.parse(pb.StreamRequest, message)
        if frame.HasField("chunk"):
            raise InvalidArgument("chunk: on a direct channel, send it after the message")
        return frame

    async def read_chunk(self, into: memoryview) -> None:
        if not self._socket.read_chunk(into):
            await self._when_readable(lambda: self._socket.read_chunk(into))

    def write(self, message: bytes, chunk: memoryview | None) -> bool:
        self._bytes["direct", "sent"] += len(message) + (len(chunk) if chunk else 0)
        try:
            return self._socket.write(message, chunk)
        except OSError:
            return False  # `drain` meets the error again, in the task that can end the stream.

    async def drain(self) -> None:
        while not self._socket.flush():
            await ready(self._fd, writing=True)

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        self._socket.shut_down()
        # A cancelled `drain` has yet to unregister the descriptor, which must not be reused first.
        self._loop.call_soon(self._socket.close)

    def _fill(self) -> bool:
        self._socket.fill()
        return True

    def _when_readable(self, step: Callable[[], object]) -> asyncio.Future[Any]:
        """Run `step` whenever the socket is readable, until it returns true."""
        # The socket stays registered between frames, as registering costs a tenth of a small call.
        if not self._is_watched:
            self._is_watched = True
            self._loop.add_reader(self._fd, self._on_readable)
        self._waiter = self._loop.create_future(), step
        return self._waiter[0]

    def _on_readable(self) -> None:
        if self._waiter is None or self._waiter[0].done():
            self._is_watched = False
            self._loop.remove_reader(self._fd)
            return
        future, step = self._waiter
        try:
            if step():
                self._waiter = None
                future.set_result(None)
        except Exception as error:
            self._waiter = None
            future.set_exception(error)


async def ready(fd: int, writing: bool = False) -> None:
    """Wait until a socket can be read, or written."""
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if writing else loop.add_reader)(fd, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if writing else loop.remove_reader)(fd)
