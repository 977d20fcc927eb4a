"""A stream's outgoing chunks and replies, packed into as few frames as are ready."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from bnserve_kernels.errors import DeadlineExceeded
from bnserve_protos.wire import frames
from bnserve_server.core import Core
from bnserve_server.rpc.door import Context
from bnserve_server.series import Labels


class Piece(NamedTuple):
    part: bytes
    """A serialized part of a StreamResponse."""
    chunk: memoryview | None
    on_gone: Callable[[bool], None] | None
    """Told whether the piece was sent, or dropped with the stream."""


class Outbox:
    def __init__(
        self, core: Core, context: Context, labels: Labels, on_sent: Callable[[], None]
    ) -> None:
        self.unsent_bytes = 0
        self._core = core
        self._context = context
        self._labels = labels
        self._on_sent = on_sent
        self._pieces: deque[Piece] = deque()
        self._filled = asyncio.Event()

    def add(self, piece: Piece) -> None:
        self._pieces.append(piece)
        self.unsent_bytes += _size(piece)
        self._filled.set()

    async def write(self) -> None:
        """Write until cancelled, or until the client stops reading."""
        while True:
            await self._filled.wait()
            self._filled.clear()
            while self._pieces:
                await self._write_frame()
                self._on_sent()

    def drop(self) -> None:
        self._settle(len(self._pieces), sent=False)

    async def _write_frame(self) -> None:
        parts: list[bytes] = []
        nbytes = 0
        for piece in self._pieces:
            if parts and (piece.chunk is not None or nbytes > frames.CHUNK_BYTES):
                break
            parts.append(piece.part)
            nbytes += len(piece.part)
        data = frames.pack(parts, self._pieces[0].chunk)
        patience, metrics = self._core.config.stall_seconds, self._core.metrics
        try:
            async with asyncio.timeout(patience):
                await self._context.write(data)
        except TimeoutError:
            raise DeadlineExceeded(
                f"the client read nothing for {patience:g} s", "STALLED"
            ) from None
        metrics.sent[self._labels] += 1
        metrics.bytes["stream", "sent"] += len(data)
        self._settle(len(parts), sent=True)

    def _settle(self, count: int, sent: bool) -> None:
        for _ in range(count):
            piece = self._pieces.popleft()
            self.unsent_bytes -= _size(piece)
            if piece.on_gone:
                piece.on_gone(sent)


def _size(piece: Piece) -> int:
    return len(piece.part) + (0 if piece.chunk is None else len(piece.chunk))
