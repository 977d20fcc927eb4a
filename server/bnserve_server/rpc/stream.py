"""The bidirectional Stream: one task reads and starts calls in order, and another writes."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from time import perf_counter
from typing import Any

import grpc

from bnserve_kernels.errors import Error, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import frames
from bnserve_protos.wire.channel import is_local
from bnserve_server.rpc import batching
from bnserve_server.rpc.carrier import GONE, Carrier
from bnserve_server.rpc.door import Context, Door, shutting_down
from bnserve_server.rpc.inbox import Frame, Inbox
from bnserve_server.rpc.outbox import Outbox
from bnserve_server.rpc.reply import Reply
from bnserve_server.rpc.shared import Shared
from bnserve_server.rpc.stream_call import Lent, StreamCall
from bnserve_server.rpc.table import BATCH_NORM, METHODS, reported
from bnserve_server.rpc.watchdog import Watchdog
from bnserve_server.series import Labels

# A client that does not read gets no further than these, and so holds little of the budget.
_MOST_UNSENT_BYTES = 8 << 20
_MOST_CALLS = 4096
_TURN_SECONDS = 0.002
"""How long one stream's calls may keep the event loop from the others."""
_DRAIN_POLL_SECONDS = 0.05


def handler(door: Door) -> "grpc.RpcMethodHandler[bytes, bytes]":
    async def serve(context: Context, labels: Labels) -> Error | None:
        return await _Stream(door, context, labels).serve()

    return door.handler(("bidi_stream", BATCH_NORM, "Stream"), serve)


class _Stream:
    def __init__(self, door: Door, context: Context, labels: Labels) -> None:
        self._door, self._core, self._context = door, door.core, context
        self._ended: asyncio.Future[Error | None] = asyncio.get_running_loop().create_future()
        self._carrier = Carrier(door, context, labels)
        self._watchdogs = reading, writing = [
            Watchdog(door.core.config.stall_seconds, complaint, self._end)
            for complaint in ("stopped in the middle of a tensor", "read nothing")
        ]
        self._lent = Lent(
            door.core,
            Inbox(self._read_frame, reading),
            Outbox(self._carrier, writing),
            Shared(door.core, self._end),
            kept=set(),
            owed=set(),
        )
        self._token = door.tokens.presented(context)
        self._writable = self._draining = False
        self._turn_ends = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> Error | None:
        self._door.closing.add(self._drain)
        self._spawn(self._read())
        self._spawn(self._lent.outbox.write())
        try:
            error = await self._ended
        finally:
            self._door.closing.discard(self._drain)
            self._close()
        return reported(error, "Stream") if error and not self._draining else error

    async def _read(self) -> None:
        inbox, outbox, owed = self._lent.inbox, self._lent.outbox, self._lent.owed
        while (frame := await inbox.frame()) is not None:
            calls, started = frame.calls[:], 0
            while started < len(calls):
                while outbox.unsent_bytes > _MOST_UNSENT_BYTES or len(owed) >= _MOST_CALLS:
                    await outbox.next_frame_sent()
                if self._draining or self._ended.done():
                    return
                started += 1
                reply = await self._start(calls[started - 1], is_last=started == len(calls))
                if started < len(calls):
                    started += await batching.answer_alike(self._lent, reply, calls, started)
                    await self._take_turns()
            await self._take_turns(is_due=len(calls) > 1)
        while owed:
            await outbox.next_frame_sent()
        self._end(None)

    async def _take_turns(self, is_due: bool = False) -> None:
        """Frames that are already here never make the reader wait, so it must give way itself."""
        if is_due or perf_counter() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = perf_counter() + _TURN_SECONDS

    async def _read_frame(self) -> Frame | None:
        """A bad frame ends the stream, even if a call was waiting for it."""
        try:
            if (data := await self._carrier.read()) is None:
                return None
            frame, chunk = frames.unpack(pb.StreamRequest, data)
            self._writable = self._door.tokens.check(self._token)
            for handle in frame.release:
                self._core.kept.release(handle)
            if frame.HasField("shared_bytes"):
                self._lent.shared.shrink(frame.shared_bytes)
            if frame.use_pipes:
                await self._carrier.use_pipes(self._lent.shared.ends())
        except Exception as cause:
            self._end_with(cause)
            return None
        return frame, chunk

    async def _start(self, request: pb.Call, is_last: bool) -> Reply:
        field = request.WhichOneof("request") or ""
        call = StreamCall(self._lent, request, is_last, self._writable)
        reply = Reply(self._lent, call, field, request)
        try:
            if method := METHODS.get(field):
                response = getattr(reply.message, field)
                response.SetInParent()
                if later := await method.start(self._core, call, getattr(request, field), response):
                    self._spawn(self._finish(reply, later))
                    return reply
            else:
                self._open(request, reply.message.open)
        except Exception as cause:
            self._fail(reply, cause)
        else:
            reply.send()
        return reply

    async def _finish(self, reply: Reply, later: Callable[[], Awaitable[None]]) -> None:
        try:
            await later()
        except Exception as cause:
            self._fail(reply, cause)
        else:
            reply.send()

    def _fail(self, reply: Reply, cause: Exception) -> None:
        # What has ended the stream is not this call's failure: the client will send it again.
        if not self._ended.done():
            reply.fail(cause)

    def _open(self, request: pb.Call, response: pb.OpenResponse) -> None:
        if not request.HasField("open"):
            raise invalid("request", "one that this server knows", None)
        response.retention = self._core.config.retention_seconds
        response.numbers_writes = True
        if request.open.shared_memory and is_local(self._context.peer()):
            self._lent.shared.open(response)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and isinstance(cause := task.exception(), Exception):
            self._end_with(cause)

    def _drain(self) -> None:
        self._draining = True
        self._spawn(self._end_when_quiet())

    async def _end_when_quiet(self) -> None:
        """Ranks that wait for others do not hold up the end: their shards are in the store."""
        while any(not reply.call.is_parked for reply in self._lent.owed):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._lent.outbox.next_frame_sent(), _DRAIN_POLL_SECONDS)
        self._end(shutting_down())

    def _end_with(self, cause: Exception) -> None:
        if isinstance(cause, GONE):
            self._end(None)
        else:
            self._end(cause if isinstance(cause, Error) else reported(cause, "Stream"))

    def _end(self, error: Error | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error and error.with_traceback(None))

    def _close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._lent.outbox.drop()
        for reply in list(self._lent.owed):
            reply.gone(sent=False)
        for handle in list(self._lent.kept):
            self._core.kept.release(handle)
        for watchdog in self._watchdogs:
            watchdog.close()
        self._carrier.close()
        self._lent.shared.close()
