"""The bidirectional Stream: one task reads and starts calls in order, and another writes."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from time import perf_counter
from typing import Any

import grpc

from bnserve_kernels.errors import Error, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames
from bnserve_protos.wire.channel import is_local
from bnserve_server.metrics import SEND
from bnserve_server.rpc.door import Context, Door, shutting_down
from bnserve_server.rpc.inbox import Inbox
from bnserve_server.rpc.outbox import Outbox, Piece
from bnserve_server.rpc.shared import Shared
from bnserve_server.rpc.stream_call import Channels, StreamCall
from bnserve_server.rpc.table import BATCH_NORM, METHODS, reported
from bnserve_server.series import Labels

# A client that does not read gets no further than these, and so holds little of the budget.
_MOST_UNSENT_BYTES = 8 << 20
_MOST_CALLS = 4096
_TURN_SECONDS = 0.002
"""How long one frame's calls may keep the event loop from other streams."""
_DRAIN_POLL_SECONDS = 0.05

_LABELS = {field: ("bidi_stream", method.service, method.name) for field, method in METHODS.items()}


def handler(door: Door) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def serve(context: Context, labels: Labels) -> Error | None:
        return await _Stream(door, context, labels).serve()

    return door.handler(("bidi_stream", BATCH_NORM, "Stream"), serve)


class _Stream:
    def __init__(self, door: Door, context: Context, labels: Labels) -> None:
        self._door, self._core, self._context = door, door.core, context
        self._ended: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        self._channels = Channels(
            door.core,
            Inbox(door, context, labels, self._on_frame, self._end),
            Outbox(door.core, context, labels, self._on_sent),
            Shared(door.core, self._end),
            set(),
        )
        self._token = door.tokens.presented(context)
        self._writable = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._calls: set[_Progress] = set()
        self._room = asyncio.Event()
        self._draining = False

    async def serve(self) -> Error | None:
        self._door.closing.add(self._drain)
        self._spawn(self._read())
        self._spawn(self._channels.outbox.write())
        try:
            error = await self._ended
        finally:
            self._door.closing.discard(self._drain)
            self._close()
        return reported(error, "Stream") if error and not self._draining else error

    def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._channels.outbox.drop()
        for call in list(self._calls):
            call.gone(sent=False)
        self._channels.shared.close()
        for handle in list(self._channels.kept):
            self._core.kept.release(handle)

    def _end(self, error: Error | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (cause := task.exception()):
            if isinstance(cause, grpc.aio.BaseError):
                self._ended.cancel()  # The client has gone.
            else:
                self._end(cause if isinstance(cause, Error) else reported(cause, "Stream"))  # type: ignore[arg-type]

    def _on_frame(self, frame: pb.StreamRequest) -> None:
        self._writable = self._door.tokens.check(self._token)
        for handle in frame.release:
            self._core.kept.release(handle)
        if frame.HasField("shared_bytes"):
            self._channels.shared.shrink(frame.shared_bytes)

    def _on_sent(self) -> None:
        self._room.set()

    async def _read(self) -> None:
        inbox, outbox = self._channels.inbox, self._channels.outbox
        while (frame := await inbox.frame()) is not None:
            turn_ends, last = perf_counter() + _TURN_SECONDS, len(frame.calls) - 1
            for index, message in enumerate(frame.calls):
                while outbox.unsent_bytes > _MOST_UNSENT_BYTES or len(self._calls) >= _MOST_CALLS:
                    await self._next_sent()
                if self._draining or self._ended.done():
                    return
                await self._start(message, index == last)
                if index < last and perf_counter() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = perf_counter() + _TURN_SECONDS
        while self._calls:
            await self._next_sent()
        self._end(None)

    async def _next_sent(self) -> None:
        self._room.clear()
        await self._room.wait()

    async def _start(self, message: pb.Call, is_last: bool) -> None:
        field = message.WhichOneof("request") or ""
        call = StreamCall(self._channels, message, is_last, self._writable)
        progress = _Progress(self._calls, self._channels, call, field, message)
        try:
            if method := METHODS.get(field):
                response = getattr(progress.reply, field)
                response.SetInParent()
                later = await method.start(self._core, call, getattr(message, field), response)
            else:
                later = None
                self._open(message, progress.reply.open)
        except Exception as cause:
            self._fail(progress, cause)
        else:
            if later:
                self._spawn(self._finish(progress, later))
            else:
                progress.answer()

    async def _finish(self, progress: "_Progress", later: Callable[[], Awaitable[None]]) -> None:
        try:
            await later()
        except Exception as cause:
            self._fail(progress, cause)
        else:
            progress.answer()

    def _fail(self, progress: "_Progress", cause: Exception) -> None:
        # What has ended the stream is not this call's failure: the client will send it again.
        if not self._ended.done():
            progress.fail(cause)

    def _open(self, message: pb.Call, response: pb.OpenResponse) -> None:
        if not message.HasField("open"):
            raise invalid("request", "one that this server knows", None)
        response.retention = self._core.config.retention_seconds
        if message.open.shared_memory and is_local(self._context.peer()):
            self._channels.shared.open(response)

    def _drain(self) -> None:
        self._draining = True
        self._spawn(self._end_when_quiet())

    async def _end_when_quiet(self) -> None:
        """Ranks that wait for others do not hold up the end: their shards are in the store."""
        while any(not progress.call.is_parked for progress in self._calls):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._next_sent(), _DRAIN_POLL_SECONDS)
        self._end(shutting_down())


class _Progress:
    """A call from its start until its reply has left, with its metrics."""

    __slots__ = (
        "_answered",
        "_began",
        "_code",
        "_field",
        "_message",
        "_open",
        "_stream",
        "call",
        "reply",
    )

    def __init__(
        self,
        open_calls: set["_Progress"],
        stream: Channels,
        call: StreamCall,
        field: str,
        message: pb.Call,
    ) -> None:
        self.call, self.reply = call, pb.Reply(id=message.id)
        self._open, self._stream, self._field, self._message = open_calls, stream, field, message
        self._code = grpc.StatusCode.OK
        self._began = self._answered = perf_counter()
        open_calls.add(self)
        if labels := _LABELS.get(field):
            stream.core.metrics.started[labels] += 1

    def fail(self, cause: Exception) -> None:
        method = METHODS.get(self._field)
        error = reported(
            cause, method.name if method else "Stream", getattr(self._message, self._field, None)
        )
        self._code = errors.code_of(error)
        self.reply.failure.CopyFrom(errors.to_failure(error))
        self.answer()

    def answer(self) -> None:
        self._answered = perf_counter()
        self._stream.outbox.add(Piece(frames.item(self.reply.SerializeToString()), None, self.gone))

    def gone(self, sent: bool) -> None:
        self._open.discard(self)
        self.call.release()
        if labels := _LABELS.get(self._field):
            metrics, now = self._stream.core.metrics, perf_counter()
            metrics.finish(
                labels, self._code if sent else grpc.StatusCode.CANCELLED, now - self._began
            )
            if sent:
                metrics.phases.observe(SEND, now - self._answered)
