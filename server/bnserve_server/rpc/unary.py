"""Unary calls, with their tensors inline."""

import asyncio
import contextlib
from typing import Any

from bnserve_kernels.errors import invalid
from bnserve_protos.wire import frames
from bnserve_protos.wire.tensors import Spec
from bnserve_server.callers import Caller
from bnserve_server.context import CallContext
from bnserve_server.observability import records
from bnserve_server.observability.series import Labels
from bnserve_server.rpc.admission import Admission, Context, send_headers
from bnserve_server.rpc.methods import Method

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

    async def serve(self, method: Method, context: Context) -> None:
        """Read the request, run its handler and send the response."""
        labels, tokens = ("unary", method.service, method.name), self._admission.tokens
        call = UnaryCall(self._admission, tokens.check(tokens.presented(context)))
        try:
            request = await self._read(context, labels, call, method)
            response = method.response()
            if later := await method.start(self._services, call, request, response):
                await later()
            await self._write(context, labels, response.SerializeToString())
        finally:
            call.release()

    async def _read(
        self, context: Context, labels: Labels, call: CallContext, method: Method
    ) -> Any:
        metrics = self._services.metrics
        with records.phase(records.RECEIVE):
            data = await self._read_request(context)
        if not isinstance(data, bytes):
            raise invalid("message", f"one {method.request.__name__}", "none")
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
            return await self._admission.with_timeout(context.read(), "send its request")

    async def _write(self, context: Context, labels: Labels, data: bytes) -> None:
        metrics = self._services.metrics
        records.phase(records.SEND)
        if len(data) > _SURELY_SENT_BYTES:
            await send_headers(context)
        await self._admission.with_timeout(context.write(data), "read its response")
        metrics.sent[labels] += 1
        metrics.bytes["unary", "sent"] += len(data)


class UnaryCall(CallContext):
    """A unary call's context. It holds its input already, so it never waits for memory."""

    __slots__ = ("_admission",)

    def __init__(self, admission: Admission, caller: Caller) -> None:
        super().__init__(admission.services.budget, admission.services.metrics, caller, timeout=0)
        self._admission = admission
        records.current().set_caller(caller.name)

    async def admit(
        self, scratch: int = 0, output: Spec | None = None, overwritable: Any = None
    ) -> None:
        self._admission.check_size(output.nbytes if output else 0)
        await super().admit(scratch, output, overwritable)
