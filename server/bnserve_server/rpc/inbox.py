"""A stream's incoming frames, as calls and then their chunks."""

import asyncio
from collections.abc import Callable

from bnserve_kernels.errors import DeadlineExceeded, Error, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import frames
from bnserve_server.rpc.door import Context, Door
from bnserve_server.series import Labels

_NO_CHUNK = memoryview(b"")


class Inbox:
    """A failure to read ends the whole stream, through `end`."""

    def __init__(
        self,
        door: Door,
        context: Context,
        labels: Labels,
        on_frame: Callable[[pb.StreamRequest], None],
        end: Callable[[Error], None],
    ) -> None:
        self._door = door
        self._context = context
        self._labels = labels
        self._on_frame = on_frame
        self._end = end
        self._chunk = _NO_CHUNK
        self._early: pb.StreamRequest | None = None
        self._finished = False

    async def frame(self) -> pb.StreamRequest | None:
        """The next frame, or None after the last. The chunks of a failed call are passed over."""
        frame, self._early = self._early, None
        return frame or await self._read()

    async def chunk(self) -> memoryview:
        """The next bytes of the latest call's attachments."""
        if not self._chunk:
            patience = self._door.core.config.stall_seconds
            try:
                async with asyncio.timeout(patience):
                    await self._await_chunk()
            except TimeoutError:
                message = f"the client sent nothing for {patience:g} s in the middle of a tensor"
                raise self._broken(DeadlineExceeded(message, "STALLED")) from None
        chunk, self._chunk = self._chunk, _NO_CHUNK
        return chunk

    async def _await_chunk(self) -> None:
        while not self._chunk:
            frame = await self._read()
            if frame is None or frame.calls:
                self._early = frame
                got = "a new call" if frame else "the end of the stream"
                raise invalid("chunk", "the rest of the call's attachments", got)

    async def _read(self) -> pb.StreamRequest | None:
        self._chunk = _NO_CHUNK
        if self._finished or not isinstance(data := await self._context.read(), bytes):
            self._finished = True
            return None
        metrics = self._door.core.metrics
        metrics.received[self._labels] += 1
        metrics.bytes["stream", "received"] += len(data)
        try:
            self._door.check_size(len(data))
            frame, self._chunk = frames.unpack(pb.StreamRequest, data)
            self._on_frame(frame)
        except Error as error:
            raise self._broken(error) from None
        return frame

    def _broken(self, error: Error) -> Error:
        self._finished = True
        self._end(error)
        return error
