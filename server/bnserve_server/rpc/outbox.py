"""A stream's outgoing frames."""

import asyncio
from collections import deque
from collections.abc import Callable

from bnserve_protos.wire import frames
from bnserve_server.rpc.channels import Channel, Watchdog

OnDone = Callable[[bool], None]
"""Called with True once a part of a frame is sent, or False if the stream drops it."""


class Outbox:
    """Packs chunks and replies into as few frames as it can, and calls `on_frame` for each."""

    def __init__(self, channel: Channel, watchdog: Watchdog, on_frame: Callable[[], None]) -> None:
        self.unsent_bytes = 0
        self._channel, self._watchdog, self._on_frame = channel, watchdog, on_frame
        self._parts: deque[tuple[bytes, memoryview | None, OnDone | None]] = deque()
        self._unfinished: tuple[Channel, int] | None = None
        """The channel that has yet to finish a frame, and how many parts that holds."""
        self._is_flush_due = False
        self._blocked, self._sent = asyncio.Event(), asyncio.Event()

    @property
    def channel(self) -> Channel | None:
        """The channel, unless it is in the middle of a frame."""
        return None if self._unfinished else self._channel

    @property
    def chunk_bytes(self) -> int:
        return self._channel.chunk_bytes

    def move_to(self, channel: Channel) -> None:
        self._channel = channel

    def add(
        self,
        part: bytes,
        chunk: memoryview | None = None,
        on_done: OnDone | None = None,
        flush: bool = False,
    ) -> None:
        """Queue a serialized part of a frame. Without `flush` it waits a turn for others."""
        self._parts.append((part, chunk, on_done))
        self.unsent_bytes += len(part) + (len(chunk) if chunk else 0)
        if flush:
            self.flush()
        elif not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        """Write as many frames as the channel takes at once, and leave the rest to `write`."""
        self._is_flush_due = False
        while self._parts and not self._unfinished:
            parts: list[bytes] = []
            nbytes = 0
            for part, chunk, _ in self._parts:
                if parts and (chunk is not None or nbytes > frames.BATCH_BYTES):
                    break
                parts.append(part)
                nbytes += len(part)
            if self._channel.write(b"".join(parts), self._parts[0][1]):
                self._complete(len(parts), sent=True)
            else:
                self._unfinished = self._channel, len(parts)
                self._blocked.set()

    async def write(self) -> None:
        """Finish the frames that could not be written at once, until cancelled."""
        while True:
            await self._blocked.wait()
            while self._unfinished:
                channel, count = self._unfinished
                with self._watchdog:
                    await channel.drain()
                self._unfinished = None
                self._complete(count, sent=True)
                self.flush()
            self._blocked.clear()

    async def next_frame_sent(self) -> None:
        self._sent.clear()
        await self._sent.wait()

    def drop(self) -> None:
        self._complete(len(self._parts), sent=False)

    def _complete(self, count: int, sent: bool) -> None:
        for _ in range(count):
            part, chunk, on_done = self._parts.popleft()
            self.unsent_bytes -= len(part) + (len(chunk) if chunk else 0)
            if on_done:
                on_done(sent)
        if sent:
            self._on_frame()
            self._sent.set()
