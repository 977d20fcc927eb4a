"""Unary calls, with their tensors inline."""

import asyncio
import contextlib
from time import perf_counter
from typing import Any

import grpc

from bnserve_kernels.errors import DeadlineExceeded, Error, invalid
from bnserve_protos.wire import frames
from bnserve_protos.wire.tensors import Spec
from bnserve_server.callers import Caller
from bnserve_server.context import CallContext
from bnserve_server.observability.metrics import RECEIVE, SEND
from bnserve_server.observability.series import Labels
from bnserve_server.rpc.admission import Admission, Context, send_headers
from bnserve_server.rpc.methods import Method, report_failure

_COPIES = 4
"""How many copies of a request are in memory: gRPC's, the bytes, the message and its arrays."""
_SLOT_SECONDS = 0.25
_SURELY_SENT_BYTES = 60 << 10
"""A response this small fits HTTP/2's first window, and leaves whether the client reads or not."""


class Unary:
    """Serves unary calls from the method table."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._services = services = admission.services
        # A message's size is known only once it has been read, so only so many are read at once.
        readers = services.budget.total // (2 * _COPIES * services.config.max_message_bytes)
        self._readers = asyncio.Semaphore(max(readers, 1))

    async def serve(self, method: Method, context: Context) -> Error | None:
        """Read the request, run its handler and send the response. Return the error, if any."""
        labels, tokens = ("unary", method.service, method.name), self._admission.tokens
        call = request = None
        try:
            call = _UnaryCall(self._admission, tokens.check(tokens.presented(context)))
            request = await self._read(context, labels, call, method)
            response = method.response()
            if later := await method.start(self._services, call, request, response):
                await later()
            await self._write(context, labels, response.SerializeToString())
        except Exception as cause:
            return report_failure(cause, method.name, request).with_traceback(None)
        finally:
            if call:
                call.release()
        return None

    async def _read(
        self, context: Context, labels: Labels, call: CallContext, method: Method
    ) -> Any:
        began, metrics = perf_counter(), self._services.metrics
        data = await self._read_request(context)
        if not isinstance(data, bytes):
            raise invalid("message", f"one {method.request.__name__}", "none")
        metrics.phases.observe(RECEIVE, perf_counter() - began)
        metrics.received[labels] += 1
        metrics.bytes["unary", "received"] += len(data)
        self._admission.check_size(len(data))
        await call.reserve(_COPIES * len(data))
        return frames.parse(method.request, data)

    async def _read_request(self, context: Context) -> object:
        """Read the request in one of a few slots. A slow client loses its slot, and is read on."""
        await self._readers.acquire()
        with contextlib.ExitStack() as slot:
            slot.callback(self._readers.release)
            slot.callback(asyncio.get_running_loop().call_later(_SLOT_SECONDS, slot.close).cancel)
            return await self._with_timeout(context.read(), "send its request")

    async def _write(self, context: Context, labels: Labels, data: bytes) -> None:
        began, metrics = perf_counter(), self._services.metrics
        if len(data) > _SURELY_SENT_BYTES:
            await send_headers(context)
        await self._with_timeout(context.write(data), "read its response")
        metrics.phases.observe(SEND, perf_counter() - began)
        metrics.sent[labels] += 1
        metrics.bytes["unary", "sent"] += len(data)

    async def _with_timeout(self, step: Any, action: str) -> Any:
        seconds = self._services.config.stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await step
        except TimeoutError:
            message = f"the client took over {seconds:g} s to {action}"
            raise DeadlineExceeded(message, "STALLED") from None
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None


class _UnaryCall(CallContext):
    """A unary call's context. It holds its input already, so it never waits for memory."""

    __slots__ = ("_admission",)

    def __init__(self, admission: Admission, caller: Caller) -> None:
        super().__init__(admission.services.budget, admission.services.metrics, caller, timeout=0)
        self._admission = admission

    async def admit(
        self, scratch: int = 0, output: Spec | None = None, overwritable: Any = None
    ) -> None:
        self._admission.check_size(output.nbytes if output else 0)
        await super().admit(scratch, output, overwritable)
