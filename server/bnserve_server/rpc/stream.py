"""The bidirectional Stream RPC, which carries every call of the Python client."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Coroutine
from time import perf_counter
from typing import Any

from bnserve_kernels.errors import Error, InvalidArgument
from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors
from bnserve_protos.wire.sockets import FrameSocket
from bnserve_server.callers import Caller
from bnserve_server.handlers.writing import BYTES_A_CHANNEL
from bnserve_server.observability import records
from bnserve_server.observability.calls import as_error
from bnserve_server.rpc.admission import Admission, Context, shutting_down
from bnserve_server.rpc.channels import DISCONNECTED, DirectChannel, GrpcChannel, Watchdog
from bnserve_server.rpc.direct import DirectListener
from bnserve_server.rpc.fast_inference import FastInference
from bnserve_server.rpc.inbox import Inbox
from bnserve_server.rpc.methods import BATCH_NORM
from bnserve_server.rpc.outbox import Outbox
from bnserve_server.rpc.row_inference import STREAM_METHODS
from bnserve_server.rpc.shared_memory import SharedMemory
from bnserve_server.rpc.stream_call import Reply, StreamCall, StreamState

LABELS = "bidi_stream", BATCH_NORM, "Stream"
_CALL_LABELS = {
    field: ("bidi_stream", method.service, method.name) for field, method in STREAM_METHODS.items()
}

# A client that does not read gets no further than these, and so holds little of the budget.
_MOST_UNSENT_BYTES = 8 << 20
_MOST_CALLS = 4096
_TURN_SECONDS = 0.002
"""How long one stream's calls may keep the event loop from the others."""
_DRAIN_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.0
_HEARTBEAT = pb.StreamResponse(heartbeat=True).SerializeToString()


class Stream:
    """Serves one stream. One task reads frames and starts calls in order, and another writes."""

    def __init__(
        self, admission: Admission, listener: DirectListener, fast: FastInference, context: Context
    ) -> None:
        self._admission, self._listener = admission, listener
        self._fast, self._context = fast, context
        self._services = services = admission.services
        self._loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Error | None] = self._loop.create_future()
        self._watchdogs = reading, writing = [
            Watchdog(services.config.stall_seconds, problem, self._end)
            for problem in ("stopped in the middle of a tensor", "read nothing")
        ]
        channel = GrpcChannel(context, admission.check_size, services.metrics)
        self._state = StreamState(
            services,
            Inbox(channel, reading, self._inspect, self._end_with),
            Outbox(channel, writing, self._count_sent),
            SharedMemory(services, self._end),
            kept=set(),
            unanswered=set(),
            record=records.current(),
        )
        self._credentials = admission.tokens.presented(context)
        self._caller: Caller
        """Who sent the latest frame, by the token file as it then was."""
        self._opening: pb.OpenRequest | None = None
        self._offers: list[pb.DirectOffer] = []
        self._direct: DirectChannel | None = None
        self._heartbeat: asyncio.TimerHandle | None = None
        self._draining = self._wants_heartbeat = False
        self._is_starting = False
        """Whether a call is being started. One on the fast path is never among `unanswered`."""
        self._turn_ends = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Serve calls until the stream ends, and raise the error that it ends with, if any."""
        self._admission.closing.add(self._drain)
        self._spawn(self._read())
        self._spawn(self._state.outbox.write())
        try:
            try:
                error = await self._ended
            finally:
                self._stop()
            if error and self._wants_heartbeat:
                await self._send_status(error)
        finally:
            if self._direct:
                self._direct.close()
        if error:
            raise error

    async def _read(self) -> None:
        state = self._state
        inbox, outbox, unanswered = state.inbox, state.outbox, state.unanswered
        while (frame := await inbox.frame()) is not None:
            calls, started = frame.calls[:], 0
            while started < len(calls):
                while outbox.unsent_bytes > _MOST_UNSENT_BYTES or len(unanswered) >= _MOST_CALLS:
                    await outbox.next_frame_sent()
                if self._draining or self._ended.done():
                    return
                call, field = calls[started], calls[started].WhichOneof("request") or ""
                self._is_starting = True
                if self._wants_heartbeat and self._heartbeat is None:
                    self._heartbeat = self._loop.call_later(_HEARTBEAT_SECONDS, self._send_beat)
                is_repeat = field == "forward" and call.forward.HasField("known_version")
                if is_repeat and (
                    count := await self._fast.answer(state, self._caller, calls, started)
                ):
                    started += count
                else:
                    started += 1
                    reply = await self._start(call, field, is_last=started == len(calls))
                    if is_repeat and reply.message.HasField("forward"):
                        self._fast.learn(reply.call, call.forward, reply.message.forward)
                self._is_starting = False
                if started < len(calls):
                    await self._yield_to_others()
            # A direct channel waits for the event loop whenever its buffer is empty.
            if len(calls) > 1 or not inbox.is_direct:
                await self._yield_to_others(is_due=len(calls) > 1)
        while unanswered or outbox.unsent_bytes:
            await outbox.next_frame_sent()
        self._end(None)

    async def _yield_to_others(self, is_due: bool = False) -> None:
        """Let other tasks run now and then, since buffered frames never make the reader wait."""
        if is_due or perf_counter() > self._turn_ends:
            await asyncio.sleep(0)
            self._turn_ends = perf_counter() + _TURN_SECONDS

    def _inspect(self, frame: pb.StreamRequest) -> None:
        """Check the token again, and act on all of a frame but its calls and its chunk."""
        self._services.metrics.received[LABELS] += 1
        self._caller = self._admission.tokens.check(self._credentials)
        self._state.record.set_caller(self._caller.name)
        for handle in frame.release[:]:
            self._services.kept.release(handle, self._caller.scope)
        if frame.HasField("shared_bytes"):
            self._state.shared.shrink(frame.shared_bytes)
        if frame.use_direct:
            if self._direct is None:
                raise InvalidArgument("use_direct: first present a ticket on the direct socket")
            self._withdraw_offers()
            self._state.inbox.move_to(self._direct)
            self._state.outbox.move_to(self._direct)

    def _count_sent(self) -> None:
        self._services.metrics.sent[LABELS] += 1

    async def _start(self, message: pb.Call, field: str, is_last: bool) -> Reply:
        """Run a call's handler, and send its reply now or from a task that awaits the commit."""
        method, request = STREAM_METHODS.get(field), getattr(message, field, None)
        record = self._state.new_record(_CALL_LABELS.get(field, LABELS), self._caller, [message])
        record.make_current()
        call = StreamCall(self._state, message, is_last, self._caller)
        reply = Reply(self._state, call, record, message.id, is_counted=bool(method))
        try:
            if method:
                response = getattr(reply.message, field)
                response.SetInParent()
                if later := await method.start(self._services, call, request, response):
                    self._spawn(self._finish(reply, later))
                    return reply
            else:
                self._open(message, reply.message.open)
        except Exception as cause:
            self._fail(reply, cause)
        else:
            reply.send(flush=is_last)
        return reply

    async def _finish(self, reply: Reply, later: Callable[[], Awaitable[None]]) -> None:
        try:
            await later()
        except Exception as cause:
            self._fail(reply, cause)
        else:
            reply.send(flush=len(self._state.unanswered) == 1)

    def _fail(self, reply: Reply, cause: Exception) -> None:
        # What has ended the stream is not this call's failure: the client will send it again.
        if not self._ended.done():
            reply.fail(cause)

    def _open(self, request: pb.Call, response: pb.OpenResponse) -> None:
        if not request.HasField("open"):
            raise InvalidArgument("request: it is missing, or newer than this server")
        response.retention = self._services.config.retention_seconds
        response.max_channels = self._services.config.max_channels
        response.max_model_channels = self._services.budget.total // BYTES_A_CHANNEL
        response.max_tensor_bytes = self._services.config.max_tensor_bytes
        response.numbers_writes = True
        response.replicated = self._services.store.database.shared
        self._wants_heartbeat |= request.open.heartbeat
        response.heartbeat_seconds = _HEARTBEAT_SECONDS if self._wants_heartbeat else 0
        if request.open.HasField("direct") and self._opening is None:
            self._opening = request.open
            self._offers = self._listener.offers(request.open, self._context.peer(), self._attach)
            response.direct.extend(self._offers)

    def _attach(self, sock: socket.socket) -> list[int]:
        """Take the socket that has presented a ticket, and return the descriptors to pass on it."""
        if self._direct:
            self._direct.close()  # The client gave up on that one, and tried the next offer.
        framed = FrameSocket(sock, self._admission.check_size)
        self._direct = DirectChannel(framed, self._watchdogs[0], self._services.metrics)
        shares = sock.family == socket.AF_UNIX and self._opening and self._opening.shared_memory
        return self._state.shared.open() if shares else []

    def _withdraw_offers(self) -> None:
        while self._offers:
            self._listener.withdraw(self._offers.pop().ticket)

    def _send_beat(self) -> None:
        """Show a waiting client that the server is there, as gRPC's pings stop at a proxy."""
        self._heartbeat = None
        if self._is_starting or self._state.unanswered:
            if not self._state.outbox.unsent_bytes:
                self._state.outbox.add(_HEARTBEAT, flush=True)
            self._heartbeat = self._loop.call_later(_HEARTBEAT_SECONDS, self._send_beat)

    async def _send_status(self, error: Error) -> None:
        """Send the status in a last frame too, as a proxy may hold back the trailers."""
        message = pb.StreamResponse(ending=errors.to_failure(error)).SerializeToString()
        with contextlib.suppress(*DISCONNECTED):
            if (channel := self._state.outbox.channel) and not channel.write(message, None):
                await asyncio.wait_for(channel.drain(), _HEARTBEAT_SECONDS)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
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
        """End the stream once its calls are answered, but for ranks, whose shards are stored."""
        outbox, unanswered = self._state.outbox, self._state.unanswered
        while outbox.unsent_bytes or any(
            not reply.call.is_waiting_for_ranks for reply in unanswered
        ):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(outbox.next_frame_sent(), _DRAIN_POLL_SECONDS)
        self._end(shutting_down())

    def _end_with(self, cause: Exception) -> None:
        if isinstance(cause, DISCONNECTED):
            self._end(None)
        else:
            self._end(as_error(cause))

    def _end(self, error: Error | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error and error.with_traceback(None))

    def _stop(self) -> None:
        """Cancel the stream's work, and give back all that it holds."""
        state = self._state
        self._admission.closing.discard(self._drain)
        self._withdraw_offers()
        for task in self._tasks:
            task.cancel()
        state.outbox.drop()
        for reply in list(state.unanswered):
            reply.finish(sent=False)
        for handle in list(state.kept):
            self._services.kept.release(handle)
        for watchdog in self._watchdogs:
            watchdog.close()
        if self._heartbeat:
            self._heartbeat.cancel()
        state.shared.close()
