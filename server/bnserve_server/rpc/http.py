"""The --http port, which serves the Open Inference Protocol from the method table."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Sequence
from http import HTTPStatus

import numpy as np
from aiohttp import HttpVersion11, web
from pydantic_core import to_json

from bnserve_kernels import errors
from bnserve_kernels.arrays import Array
from bnserve_kernels.errors import Error, invalid
from bnserve_protos.inference import open_inference_pb2 as oip
from bnserve_protos.wire.tensors import Spec, Writer
from bnserve_server import ports
from bnserve_server.observability import records
from bnserve_server.rpc import rest
from bnserve_server.rpc.admission import Admission
from bnserve_server.rpc.auth import Certificates, Credentials, subject_of
from bnserve_server.rpc.unary import UnaryCall

_STATUSES = {
    errors.InvalidArgument: HTTPStatus.BAD_REQUEST,
    errors.FailedPrecondition: HTTPStatus.BAD_REQUEST,
    errors.Unauthenticated: HTTPStatus.UNAUTHORIZED,
    errors.PermissionDenied: HTTPStatus.FORBIDDEN,
    errors.NotFound: HTTPStatus.NOT_FOUND,
    errors.DeadlineExceeded: HTTPStatus.REQUEST_TIMEOUT,
    errors.ResourceExhausted: HTTPStatus.TOO_MANY_REQUESTS,
    errors.Unavailable: HTTPStatus.SERVICE_UNAVAILABLE,
}
_TOO_LARGE = ("MAX_MESSAGE_BYTES", "MAX_TENSOR_BYTES")
_PARSED_BYTES = 64
"""The most memory that a byte of JSON takes once parsed, which deeply nested arrays approach."""
_FORMATTED_BYTES = 96
"""The memory for one element of y in JSON: a Python float, its text, and the copies of that."""
_WRITE_BYTES = 256 << 10
"""The most that is written at once, since asyncio copies what the socket does not take."""
_PAUSE_SECONDS = 0.1


class HttpListener:
    """The HTTP server. It binds at once, and accepts connections from `start`."""

    def __init__(
        self, address: str, admission: Admission, certificates: Certificates | None
    ) -> None:
        self._admission, self._certificates = admission, certificates
        self._stall_seconds = admission.services.config.stall_seconds
        self._socket = ports.bind(address, "--http")
        self.address = ports.address_of(self._socket.getsockname())
        self._connecting: set[asyncio.Task[None]] = set()
        self._answering: set[asyncio.Task[object]] = set()
        self._server = web.Server(
            self._answer,
            handler_cancellation=True,
            keepalive_timeout=self._stall_seconds,
            auto_decompress=False,  # It would let a small request take a large one's memory.
            access_log=None,
            # aiohttp logs a malformed request with its text, which may hold a token.
            logger=logging.Logger("aiohttp", logging.CRITICAL),
        )

    def start(self) -> None:
        self._connecting.add(asyncio.create_task(self._accept()))

    async def drain(self, grace: float) -> None:
        """Take no more connections, give open requests `grace` seconds, and close the rest."""
        for task in self._connecting:
            task.cancel()
        await asyncio.gather(*self._connecting, return_exceptions=True)
        self._socket.close()
        if self._answering:
            await asyncio.wait(self._answering, timeout=grace)
        self._server.pre_shutdown()  # No sooner, as it stops reading the requests' bodies.
        await self._server.shutdown(_PAUSE_SECONDS)

    async def _accept(self) -> None:
        """Accept connections. asyncio's own server would keep its first certificates for good."""
        while True:
            try:
                sock, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # No descriptor is free.
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            self._connecting.add(task := asyncio.create_task(self._connect(sock)))
            task.add_done_callback(self._connecting.discard)
            await asyncio.sleep(0)

    async def _connect(self, sock: socket.socket) -> None:
        context = self._certificates.ssl_context() if self._certificates else None
        seconds = self._stall_seconds if context else None
        with contextlib.suppress(OSError):
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                self._server, sock, ssl=context, ssl_handshake_timeout=seconds
            )
            # A response then counts as written only once none of it is left in this process.
            transport.set_write_buffer_limits(high=1, low=0)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            route = rest.Route.of(request.rel_url.raw_path)
        except Error as unknown:
            return _refusal(unknown)
        if request.method not in (verbs := ("POST",) if route.is_inference else ("GET", "HEAD")):
            refusal = _refusal(invalid("the HTTP method", verbs[0], request.method))
            refusal.set_status(HTTPStatus.METHOD_NOT_ALLOWED)
            refusal.headers["Allow"] = ", ".join(verbs)
            return refusal

        if task := asyncio.current_task():
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        served = _Request(self._admission, request, route)
        peer = ports.address_of(request.get_extra_info("peername") or ("", 0))
        error = await self._admission.run(
            served.labels, peer, lambda: request.headers, served.serve
        )
        if error is None:
            return served.response
        if served.response.prepared and request.transport:
            request.transport.abort()  # Half of the response has gone, so no other can follow.
            return served.response
        refusal = _refusal(error)
        if not request.content.is_eof() or isinstance(error, errors.Unavailable):
            refusal.force_close()
        return refusal


class _Request:
    """One HTTP request, from its token to the last byte of its response."""

    def __init__(self, admission: Admission, request: web.BaseRequest, route: rest.Route) -> None:
        self.labels = "http", route.method.service, route.method.name
        self.response = web.Response(content_type="application/json")
        self._admission, self._request, self._route = admission, request, route
        self._services = admission.services

    async def serve(self) -> None:
        request, admission, metrics = self._request, self._admission, self._services.metrics
        subject = subject_of(request.get_extra_info("peercert"))
        credentials = Credentials.of(request.headers.get("Authorization", ""), subject)
        call = UnaryCall(admission, admission.tokens.check(credentials))
        try:
            parts = await (self._infer(call) if self._route.is_inference else self._describe(call))
            records.phase(records.SEND)
            await admission.with_timeout(self._write(parts), "read its response")
            metrics.sent[self.labels] += 1
            metrics.bytes["http", "sent"] += sum(map(len, parts))
        except ConnectionError:
            raise asyncio.CancelledError from None
        finally:
            call.release()

    async def _describe(self, call: UnaryCall) -> list[bytes | memoryview]:
        """Run a method that has no tensors, and return its response's body."""
        route, answer = self._route, self._route.method.response()
        self._services.metrics.received[self.labels] += 1
        await route.method.start(self._services, call, route.request(), answer)
        body = rest.plain(answer.config if isinstance(answer, oip.ModelConfigResponse) else answer)
        if isinstance(answer, oip.ModelReadyResponse):
            body = {"name": route.name, "ready": answer.ready}
            self.response.set_status(HTTPStatus.OK if answer.ready else HTTPStatus.BAD_REQUEST)
        return [to_json(body)]

    async def _infer(self, call: UnaryCall) -> list[bytes | memoryview]:
        """Run an inference, and return the parts of its response's body."""
        with records.phase(records.RECEIVE):
            text, raw = await self._admission.with_timeout(self._read(call), "send its request")
        await call.reserve(_PARSED_BYTES * len(text))
        asked, is_binary = rest.parse_inference(self._route, text, len(raw))
        if len(raw):
            call.attach(raw)
        call.writer = attachments = _Attachments()
        answer = oip.ModelInferResponse()
        await self._route.method.start(self._services, call, asked, answer)
        y = attachments.arrays[0]
        if not is_binary:
            await call.reserve(_FORMATTED_BYTES * y.size)
            return [rest.format_inference(answer, y, is_binary)]
        text = rest.format_inference(answer, y, is_binary)
        self.response.headers[rest.JSON_LENGTH] = str(len(text))
        self.response.content_type = "application/octet-stream"
        return [text, y.ravel().view(np.uint8).data]

    async def _read(self, call: UnaryCall) -> tuple[bytes, Array]:
        """Read the body, and return its JSON and the bytes that follow that."""
        request, metrics = self._request, self._services.metrics
        if (encoding := request.headers.get("Content-Encoding", "identity")).lower() != "identity":
            raise invalid(
                "Content-Encoding", "none, as the server does not decompress", ascii(encoding)
            )
        self._admission.check_size(request.content_length or 0)
        if (
            request.headers.get("Expect", "").lower() == "100-continue"
            and request.version == HttpVersion11
            and request.transport
        ):
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        chunks, nbytes = [], 0
        try:
            async for chunk in request.content.iter_any():
                self._admission.check_size(nbytes := nbytes + len(chunk))
                # The chunk, its place in the whole, and the objects that hold it.
                await call.reserve(2 * len(chunk) + 256)
                chunks.append(np.frombuffer(chunk, np.uint8))
        except web.RequestPayloadError:
            raise invalid("the body", "valid HTTP", "broken chunks") from None
        metrics.received[self.labels] += 1
        metrics.bytes["http", "received"] += nbytes

        length = request.headers.get(rest.JSON_LENGTH, str(nbytes))
        if not (length.isdecimal() and len(length) < 20 and (cut := int(length)) <= nbytes):
            raise invalid(rest.JSON_LENGTH, f"at most the body's {nbytes} bytes", ascii(length))
        padding = -cut % 64  # Aligns the tensor.
        body = self._services.budget.buffers.take(padding + nbytes)[padding:]
        if chunks:
            np.concatenate(chunks, out=body)
        return body[:cut].tobytes(), body[cut:]

    async def _write(self, parts: Sequence[bytes | memoryview]) -> None:
        response, nbytes = self.response, sum(map(len, parts))
        response.headers["Content-Length"] = str(nbytes)
        if nbytes < _WRITE_BYTES:  # It then shares one system call with the headers.
            response.body, parts = b"".join(parts), ()
        await response.prepare(self._request)
        for part in parts:
            for start in range(0, len(part), _WRITE_BYTES):
                await response.write(part[start : start + _WRITE_BYTES])
        await response.write_eof()


class _Attachments(Writer):
    """Keeps a handler's tensors out of its messages, which would copy each three times."""

    __slots__ = ("arrays",)

    def __init__(self) -> None:
        self.arrays: list[Array] = []

    def inlines(self, nbytes: int) -> bool:
        return False

    def attach(self, array: Array, spec: Spec) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1


def _refusal(error: Error) -> web.Response:
    """Return the response for an error, with the protocol's `error` member and our reason."""
    status = _STATUSES.get(type(error), HTTPStatus.INTERNAL_SERVER_ERROR)
    if error.reason in _TOO_LARGE:
        status = HTTPStatus.REQUEST_ENTITY_TOO_LARGE
    headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
    body = {"error": str(error), "reason": error.reason}
    return web.json_response(body, status=status, headers=headers)
