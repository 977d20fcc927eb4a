"""gRPC's health and reflection services. Their streams end at the drain, and so never delay it."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

_Response = health_pb2.HealthCheckResponse


class Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    """Reports `services` as serving from when `opened` is done until `closed` is."""

    def __init__(self, services: Collection[str]) -> None:
        self._services = services
        loop = asyncio.get_running_loop()
        self.opened: asyncio.Future[None] = loop.create_future()
        self.closed: asyncio.Future[None] = loop.create_future()

    @property
    def is_serving(self) -> bool:
        return self.opened.done() and not self.closed.done()

    def status(self, service: str = "") -> Any:
        if service not in self._services:
            return _Response(status=_Response.SERVICE_UNKNOWN)
        return _Response(status=_Response.SERVING if self.is_serving else _Response.NOT_SERVING)

    async def Check(self, request: Any, context: Any) -> Any:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return self.status(request.service)

    async def Watch(self, request: Any, context: Any) -> AsyncIterator[Any]:
        sent = None
        while True:
            if (status := self.status(request.service)) != sent:
                yield (sent := status)
            elif self.closed.done():
                return
            else:
                changes = [change for change in (self.opened, self.closed) if not change.done()]
                await asyncio.wait(changes, return_when=asyncio.FIRST_COMPLETED)


class Reflection(reflection.aio.ReflectionServicer):  # type: ignore[misc]
    """Describes `services`, and stops waiting for questions once `closed` is done."""

    def __init__(self, services: Collection[str], closed: asyncio.Future[None]) -> None:
        super().__init__(services)
        self._closed = closed

    async def ServerReflectionInfo(self, _: object, context: Any) -> AsyncIterator[Any]:
        async for answer in super().ServerReflectionInfo(self._questions(context), context):
            yield answer

    async def _questions(self, context: Any) -> AsyncIterator[Any]:
        while True:
            read = asyncio.ensure_future(context.read())
            try:
                await asyncio.wait((read, self._closed), return_when=asyncio.FIRST_COMPLETED)
                if not read.done() or read.result() is grpc.aio.EOF:
                    return
            finally:
                read.cancel()
            yield read.result()
