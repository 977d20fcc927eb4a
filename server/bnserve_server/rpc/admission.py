"""What every RPC passes through on its way in and out."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc

from bnserve_kernels.errors import Error, ResourceExhausted, Unavailable
from bnserve_protos.wire import errors
from bnserve_server import limits
from bnserve_server.observability.series import Labels
from bnserve_server.rpc.auth import Tokens
from bnserve_server.services import Services

Context = grpc.aio.ServicerContext[bytes, bytes]
Serve = Callable[[Context], Awaitable[Error | None]]


class Admission:
    """Holds RPCs until the server is warm, limits their number, and records their status."""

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
        config, metrics = self.services.config, self.services.metrics
        metrics.started[labels] += 0

        async def handle(_: object, context: Context) -> None:
            began, code = perf_counter(), grpc.StatusCode.CANCELLED
            metrics.started[labels] += 1
            metrics.streams[()] += 1
            try:
                if metrics.streams[()] > config.max_streams:
                    error: Error | None = limits.exceeded(config, "max_streams", "one more stream")
                elif self._closed:
                    error = shutting_down()
                else:
                    await self.warm.wait()
                    if labels[0] == "bidi_stream":
                        await send_headers(context)
                    # A stream that began after `close` would never be told to drain.
                    error = shutting_down() if self._closed else await serve(context)
                code = errors.code_of(error) if error else grpc.StatusCode.OK
            finally:
                metrics.streams[()] -= 1
                metrics.finish(labels, code, perf_counter() - began)
            if error:
                _set_status(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def close(self) -> None:
        self._closed = True
        for drain in list(self.closing):
            drain()

    def check_size(self, nbytes: int) -> None:
        if nbytes > (config := self.services.config).max_message_bytes:
            error = limits.exceeded(config, "max_message_bytes", f"a message of {nbytes} bytes")
            message = f"{error}: send large tensors in chunks, on Stream"
            raise ResourceExhausted(message, error.reason)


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
