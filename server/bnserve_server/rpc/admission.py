"""What every RPC passes through on its way in and out."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from bnserve_kernels.errors import DeadlineExceeded, Error, ResourceExhausted, Unavailable
from bnserve_protos.wire import errors
from bnserve_server import limits
from bnserve_server.observability.records import QUEUE, CallRecord, Headers
from bnserve_server.observability.series import Labels
from bnserve_server.rpc.auth import Tokens
from bnserve_server.services import Services

T = TypeVar("T")
Context = grpc.aio.ServicerContext[bytes, bytes]
Serve = Callable[[Context], Awaitable[None]]


class Admission:
    """Holds RPCs until the server is warm, limits their number, and reports how each went."""

    def __init__(self, services: Services, tokens: Tokens) -> None:
        self.services, self.tokens = services, tokens
        self.warm = asyncio.Event()
        self.closing: set[Callable[[], None]] = set()
        """Called when the server starts to drain."""
        self._closed = False

    def handler(self, labels: Labels, serve: Serve) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """Wrap `serve` as a gRPC handler of raw bytes.

        Unary methods are bidirectional streams on the wire too, and registering them so leaves it
        to `serve` when to read, and how long to wait for a client that does not.
        """
        self.services.metrics.started[labels] += 0

        async def work(context: Context) -> None:
            if labels[0] == "bidi_stream":
                await send_headers(context)
            if self._closed:  # A stream that began after `close` would never be told to drain.
                raise shutting_down()
            await serve(context)

        async def handle(_: object, context: Context) -> None:
            headers, run = functools.partial(_headers_of, context), functools.partial(work, context)
            if error := await self.run(labels, context.peer(), headers, run):
                _set_status(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    async def run(
        self,
        labels: Labels,
        peer: str,
        headers: Callable[[], Headers],
        work: Callable[[], Awaitable[object]],
    ) -> Error | None:
        """Admit and report a request of any transport. Return its client's error, if any."""
        config, metrics, calls = self.services.config, self.services.metrics, self.services.calls
        record, is_answered = CallRecord(metrics.phases, labels, peer), False
        record.make_current()
        if calls.tracer:
            record.set_traces([headers()])
        metrics.started[labels] += 1
        metrics.streams[()] += 1
        try:
            if metrics.streams[()] > config.max_streams:
                raise limits.exceeded(config, "max_streams", "one more stream")
            if self._closed:
                raise shutting_down()
            if not self.warm.is_set():
                with record.begin(QUEUE):
                    await self.warm.wait()
            await work()
            is_answered = True
        except Exception as cause:
            is_answered = True
            return calls.fail(record, cause)
        finally:
            metrics.streams[()] -= 1
            calls.finish(record, is_answered)
        return None

    def close(self) -> None:
        self._closed = True
        for drain in list(self.closing):
            drain()

    async def with_timeout(self, step: Awaitable[T], action: str) -> T:
        """Wait for a `step` in which the client must do `action`, for at most `stall_seconds`."""
        seconds = self.services.config.stall_seconds
        try:
            async with asyncio.timeout(seconds):
                return await step
        except TimeoutError:
            message = f"the client took over {seconds:g} s to {action}"
            raise DeadlineExceeded(message, "STALLED") from None
        except grpc.aio.BaseError:
            raise asyncio.CancelledError from None

    def check_size(self, nbytes: int) -> None:
        if nbytes > (config := self.services.config).max_message_bytes:
            error = limits.exceeded(config, "max_message_bytes", f"a message of {nbytes} bytes")
            message = f"{error}: send large tensors in chunks, on Stream"
            raise ResourceExhausted(message, error.reason)


def _headers_of(context: Any) -> Headers:
    return dict(context.invocation_metadata() or ())


async def send_headers(context: Context) -> None:
    """Send the headers alone. gRPC cannot end a call if the write that has them is cut short."""
    with contextlib.suppress(grpc.aio.BaseError):  # The client has gone, as the next step finds.
        await context.send_initial_metadata(())


def shutting_down() -> Unavailable:
    return Unavailable("the server is shutting down", "SHUTTING_DOWN")


def _set_status(context: Any, error: Error) -> None:
    status = errors.to_status(error)
    context.set_code(status.code)
    context.set_details(status.details)
    context.set_trailing_metadata(status.trailing_metadata)
