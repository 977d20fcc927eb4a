"""What moves a stream's frames: gRPC, or a pair of pipes once a client on this host asks."""

import asyncio
import io
import os
from collections.abc import Awaitable, Callable

import grpc

from bnserve_protos.wire.shared_memory import FRAME_LENGTH, Ends
from bnserve_server.rpc.door import Context, Door
from bnserve_server.series import Labels

GONE = (grpc.aio.BaseError, ConnectionError, asyncio.IncompleteReadError)
"""What a carrier raises when the client is no longer there."""

_PIPE_BUFFER_BYTES = 256 << 10


class Carrier:
    def __init__(self, door: Door, context: Context, labels: Labels) -> None:
        self._door, self._metrics, self._labels = door, door.core.metrics, labels
        self._context = context
        self._read: Callable[[], Awaitable[object]] = self._read_grpc
        self._write: Callable[[bytes], Awaitable[None]] = context.write
        self._closers: list[Callable[[], None]] = []

    async def read(self) -> bytes | None:
        """The next frame, or None after the last."""
        data = await self._read()
        if not isinstance(data, bytes):
            return None
        self._metrics.received[self._labels] += 1
        self._metrics.bytes["stream", "received"] += len(data)
        return data

    async def write(self, data: bytes) -> None:
        await self._write(data)
        self._metrics.sent[self._labels] += 1
        self._metrics.bytes["stream", "sent"] += len(data)

    async def use_pipes(self, ends: Ends) -> None:
        if self._closers:
            return
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(_PIPE_BUFFER_BYTES)
        source, sink = _taken(ends.incoming), _taken(ends.outgoing)
        incoming, _ = await loop.connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), source
        )
        self._closers.append(incoming.close)
        outgoing, protocol = await loop.connect_write_pipe(asyncio.streams.FlowControlMixin, sink)
        self._closers.append(lambda: None if outgoing.is_closing() else outgoing.abort())
        outgoing.set_write_buffer_limits(0)
        writer = asyncio.StreamWriter(outgoing, protocol, None, loop)

        async def read() -> bytes:
            (length,) = FRAME_LENGTH.unpack(await reader.readexactly(FRAME_LENGTH.size))
            self._door.check_size(length)
            return await reader.readexactly(length)

        async def write(data: bytes) -> None:
            writer.write(FRAME_LENGTH.pack(len(data)) + data)
            await writer.drain()

        self._read, self._write = read, write

    def close(self) -> None:
        for close in self._closers:
            close()

    async def _read_grpc(self) -> object:
        if isinstance(data := await self._context.read(), bytes):
            self._door.check_size(len(data))
        return data


def _taken(file: io.FileIO) -> io.FileIO:
    """A descriptor that only its transport will close, as that does so in its own time."""
    with file:
        return io.FileIO(os.dup(file.fileno()), file.mode)
