"""What every RPC passes on its way in and out: a token, a place, the metrics and a status."""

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
Serve = Callable[[Context, Labels], Awaitable[Error | None]]


class Admission:
    def __init__(self, services: Services, tokens: Tokens) -> None:
        self.services = services
        self.tokens = tokens
        self.warm = asyncio.Event()
        self.closing: set[Callable[[], None]] = set()
        """Called when the server starts to drain."""
        self._open = 0
        self._closed = False
        services.metrics.streams.sources[()] = lambda: self._open

    def handler(self, labels: Labels, serve: Serve) -> "grpc.RpcMethodHandler[bytes, bytes]":
        """`serve` as a handler of raw bytes.

        Unary methods are bidirectional streams on the wire too, and registering them so leaves it
        to `serve` when to read, and how long to wait for a client that does not.
        """
        metrics = self.services.metrics
        metrics.started[labels] += 0

        async def handle(_: object, context: Context) -> None:
            began, code = perf_counter(), grpc.StatusCode.CANCELLED
            metrics.started[labels] += 1
            self._open += 1
            try:
                if self._open > self.services.config.max_streams:
                    error: Error | None = limits.exceeded(
                        self.services.config, "max_streams", "one more stream"
                    )
                elif self._closed:
                    error = shutting_down()
                else:
                    await self.warm.wait()
                    if labels[0] == "bidi_stream":
                        await send_headers(context)
                    error = await serve(context, labels)
                code = errors.code_of(error) if error else grpc.StatusCode.OK
            finally:
                self._open -= 1
                metrics.finish(labels, code, perf_counter() - began)
            if error:
                _set_status(context, error)

        return grpc.stream_stream_rpc_method_handler(handle)

    def close(self) -> None:
        self._closed = True
        for drain in list(self.closing):
            drain()

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.services.config.max_message_bytes:
            error = limits.exceeded(
                self.services.config, "max_message_bytes", f"a message of {nbytes} bytes"
            )
            raise ResourceExhausted(
                f"{error}: send large tensors in chunks, on Stream", error.reason
            )


async def send_headers(context: Context) -> None:
    """gRPC cannot end a call whose first write was cut short, if that carried the headers."""
    with contextlib.suppress(grpc.aio.BaseError):  # The client has gone, as the next step finds.
        await context.send_initial_metadata(())


def shutting_down() -> Unavailable:
    return Unavailable("the server is shutting down", "SHUTTING_DOWN")


def _set_status(context: Any, error: Error) -> None:
    status = errors.to_status(error)
    context.set_code(status.code)
    context.set_details(status.details)
    context.set_trailing_metadata(status.trailing_metadata)
