"""A stream's outgoing chunks and replies, packed into as few frames as are ready."""

import asyncio
from collections import deque
from collections.abc import Callable

from bnserve_protos.wire import frames
from bnserve_server.rpc.carrier import Carrier
from bnserve_server.rpc.watchdog import Watchdog

Gone = Callable[[bool], None]
"""Told whether a reply was sent, or dropped with the stream."""


class Outbox:
    def __init__(self, carrier: Carrier, watchdog: Watchdog) -> None:
        self.unsent_bytes = 0
        self._carrier = carrier
        self._watchdog = watchdog
        self._pieces: deque[tuple[bytes, memoryview | None, Gone | None]] = deque()
        self._filled, self._sent = asyncio.Event(), asyncio.Event()

    def add_chunk(self, head: bytes, chunk: memoryview) -> None:
        self._pieces.append((head, chunk, None))
        self.unsent_bytes += len(head) + len(chunk)
        self._filled.set()

    def add_replies(self, replies: list[bytes], gone: Gone) -> None:
        self._pieces.append((part := b"".join(map(frames.item, replies)), None, gone))
        self.unsent_bytes += len(part)
        self._filled.set()

    async def next_frame_sent(self) -> None:
        self._sent.clear()
        await self._sent.wait()

    async def write(self) -> None:
        """Write until cancelled."""
        while True:
            await self._filled.wait()
            self._filled.clear()
            while self._pieces:
                await self._write_frame()
                self._sent.set()

    def drop(self) -> None:
        self._settle(len(self._pieces), sent=False)

    async def _write_frame(self) -> None:
        parts: list[bytes] = []
        nbytes = 0
        for part, chunk, _ in self._pieces:
            if parts and (chunk is not None or nbytes > frames.BATCH_BYTES):
                break
            parts.append(part)
            nbytes += len(part)
        with self._watchdog:
            await self._carrier.write(frames.pack(parts, self._pieces[0][1]))
        self._settle(len(parts), sent=True)

    def _settle(self, count: int, sent: bool) -> None:
        for _ in range(count):
            part, chunk, gone = self._pieces.popleft()
            self.unsent_bytes -= len(part) + (len(chunk) if chunk else 0)
            if gone:
                gone(sent)
