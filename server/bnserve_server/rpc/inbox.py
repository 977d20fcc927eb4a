"""A stream's incoming frames."""

from collections.abc import Callable

from bnserve_kernels.errors import invalid
from bnserve_protos import v1 as pb
from bnserve_server.rpc.channels import DISCONNECTED, Channel, DirectChannel, Watchdog


class Inbox:
    """Reads frames of calls, and the chunks that follow them.

    `inspect` sees each frame first. A bad frame goes to `end`, even if a call awaits it.
    """

    def __init__(
        self,
        channel: Channel,
        watchdog: Watchdog,
        inspect: Callable[[pb.StreamRequest], None],
        end: Callable[[Exception], None],
    ) -> None:
        self._channel, self._watchdog, self._inspect, self._end = channel, watchdog, inspect, end
        self._pushed_back: pb.StreamRequest | None = None
        self._finished = False

    @property
    def chunk_left(self) -> int:
        return self._channel.chunk_left

    @property
    def is_direct(self) -> bool:
        return isinstance(self._channel, DirectChannel)

    def move_to(self, channel: Channel) -> None:
        self._channel = channel

    async def frame(self) -> pb.StreamRequest | None:
        """Return the next frame, or None after the last. A failed call's chunks are passed over."""
        frame, self._pushed_back = self._pushed_back, None
        if frame is None and not self._finished:
            try:
                if (frame := await self._channel.read()) is not None:
                    self._inspect(frame)
            except Exception as cause:
                self._end(cause)
                frame = None
            self._finished = frame is None
        return frame

    async def read_chunk(self, into: memoryview) -> int:
        """Read the latest call's next chunk into the start of `into`, and return its size."""
        with self._watchdog:
            while not (size := self._channel.chunk_left):
                frame = await self.frame()
                if frame is None or frame.calls:
                    self._pushed_back = frame
                    got = "a new call" if frame else "the end of the stream"
                    raise invalid("chunk", "the rest of the call's attachments", got)
            if size > len(into):
                raise invalid("chunk", f"at most the attachment's last {len(into)} bytes", size)
            try:
                await self._channel.read_chunk(into[:size])
            except DISCONNECTED as cause:
                self._end(cause)
                raise
        return size
