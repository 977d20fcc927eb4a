"""Unary calls, with their tensors inline."""

import asyncio
import contextlib
from time import perf_counter
from typing import Any

import grpc

from bnserve_kernels.errors import DeadlineExceeded, Error, invalid
from bnserve_protos.wire import frames
from bnserve_protos.wire.tensors import Spec
from bnserve_server.context import CallContext
from bnserve_server.observability.metrics import RECEIVE, SEND
from bnserve_server.observability.series import Labels
from bnserve_server.rpc.admission import Admission, Context, send_headers
from bnserve_server.rpc.methods import Method, reported

_COPIES = 4
"""Of a request: gRPC's, the bytes, the message and its arrays."""
_TURN_SECONDS = 0.25
_SURELY_SENT_BYTES = 60 << 10
"""Within HTTP/2's first window, so that it leaves whether the client reads or not."""


class Unary:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._services = services = admission.services
        # A message's size is known only once it has been read, so only so many are read at once.
        room = services.budget.total // (2 * _COPIES * services.config.max_message_bytes)
        self._turns = asyncio.Semaphore(max(room, 1))

    def handler(self, method: Method) -> "grpc.RpcMethodHandler[bytes, bytes]":
        async def serve(context: Context, labels: Labels) -> Error | None:
            call, request = _UnaryCall(self._admission), None
            try:
                call.writable = self._admission.tokens.may_write(context)
                request = await self._read(context, labels, call, method)
                response = method.response()
                if later := await method.start(self._services, call, request, response):
                    await later()
                await self._write(context, labels, response.SerializeToString())
            except Exception as cause:
                return reported(cause, method.name, request).with_traceback(None)
            finally:
                call.release()
            return None

        return self._admission.handler(("unary", method.service, method.name), serve)

    async def _read(
        self, context: Context, labels: Labels, call: CallContext, method: Method
    ) -> Any:
        began, metrics = perf_counter(), self._services.metrics
        data = await self._in_turn(context)
        if not isinstance(data, bytes):
            raise invalid("message", f"one {method.request.__name__}", "none")
        metrics.phases.observe(RECEIVE, perf_counter() - began)
        metrics.received[labels] += 1
        metrics.bytes["unary", "received"] += len(data)
        self._admission.check_size(len(data))
        await call.reserve(_COPIES * len(data))
        return frames.parse(method.request, data)

    async def _in_turn(self, context: Context) -> object:
        """A slow client gives up its turn, and is read on without one."""
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            turn.callback(asyncio.get_running_loop().call_later(_TURN_SECONDS, turn.close).cancel)
            return await self._in_time(context.read(), "send its request")

    async def _write(self, context: Context, labels: Labels, data: bytes) -> None:
        began, metrics = perf_counter(), self._services.metrics
        if len(data) > _SURELY_SENT_BYTES:
            await send_headers(context)
        await self._in_time(context.write(data), "read its response")
        metrics.phases.observe(SEND, perf_counter() - began)
        metrics.sent[labels] += 1
        metrics.bytes["unary", "sent"] += len(data)

    async def _in_time(self, step: Any, action: str) -> Any:
        seconds = self._services.config.stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await step
        except TimeoutError:
            raise DeadlineExceeded(
                f"the client took over {seconds:g} s to {action}", "STALLED"
            ) from None
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None


class _UnaryCall(CallContext):
    """It already holds its input, so it is refused memory at once where a stream's call waits."""

    __slots__ = ("_admission",)

    def __init__(self, admission: Admission) -> None:
        super().__init__(
            admission.services.budget, admission.services.metrics, writable=False, patience=0
        )
        self._admission = admission

    async def admit(self, working: int = 0, output: Spec | None = None, spare: Any = None) -> None:
        self._admission.check_size(output.nbytes if output else 0)
        await super().admit(working, output, spare)
