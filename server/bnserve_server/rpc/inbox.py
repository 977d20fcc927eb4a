"""A stream's incoming frames, as calls and then their chunks."""

from collections.abc import Awaitable, Callable

from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb
from bnserve_server.rpc.watchdog import Watchdog

Frame = tuple[pb.StreamRequest, memoryview]

_NO_CHUNK = memoryview(b"")


class Inbox:
    def __init__(self, read: Callable[[], Awaitable[Frame | None]], watchdog: Watchdog) -> None:
        self._read_frame = read
        self._watchdog = watchdog
        self._chunk = _NO_CHUNK
        self._early: pb.StreamRequest | None = None
        self._finished = False

    async def frame(self) -> pb.StreamRequest | None:
        """The next frame, or None after the last. The chunks of a failed call are passed over."""
        frame, self._early = self._early, None
        if frame is None and not self._finished:
            self._chunk = _NO_CHUNK
            frame, self._chunk = await self._read_frame() or (None, _NO_CHUNK)
            self._finished = frame is None
        return frame

    async def chunk(self) -> memoryview:
        """The next bytes of the latest call's attachments."""
        with self._watchdog:
            while not self._chunk:
                frame = await self.frame()
                if frame is None or frame.calls:
                    self._early = frame
                    got = "a new call" if frame else "the end of the stream"
                    raise invalid("chunk", "the rest of the call's attachments", got)
        chunk, self._chunk = self._chunk, _NO_CHUNK
        return chunk
