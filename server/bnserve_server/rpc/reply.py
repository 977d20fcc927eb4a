"""A streamed call from its start until its reply has left, with its metrics."""

from time import perf_counter

import grpc
from google.protobuf.message import Message

from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames
from bnserve_server.metrics import SEND
from bnserve_server.rpc.methods import Method, reported
from bnserve_server.rpc.stream_call import StreamCall, StreamState

_OK, _CANCELLED = grpc.StatusCode.OK, grpc.StatusCode.CANCELLED


class Reply:
    __slots__ = ("_began", "_code", "_method", "_ready", "_stream", "call", "message")

    def __init__(
        self, stream: StreamState, call: StreamCall, method: Method | None, id: int
    ) -> None:
        self.call, self.message = call, pb.Reply(id=id)
        self._stream, self._method = stream, method
        self._code = _OK
        self._began = self._ready = perf_counter()
        stream.unanswered.add(self)
        if method:
            stream.core.metrics.started["bidi_stream", method.service, method.name] += 1

    def send(self, flush: bool = False) -> None:
        self._ready = perf_counter()
        part = frames.item(self.message.SerializeToString())
        self._stream.outbox.add(part, None, self.gone, flush)

    def fail(self, cause: Exception, request: Message | None) -> None:
        error = reported(cause, self._method.name if self._method else "Stream", request)
        self._code = errors.code_of(error)
        self.message.failure.CopyFrom(errors.to_failure(error))
        self.send()

    def gone(self, sent: bool) -> None:
        """Free the call's memory and count it, as its reply has been sent or dropped."""
        self._stream.unanswered.discard(self)
        self.call.release()
        metrics, now = self._stream.core.metrics, perf_counter()
        if method := self._method:
            labels = "bidi_stream", method.service, method.name
            metrics.finish(labels, self._code if sent else _CANCELLED, now - self._began)
        if sent:
            metrics.phases.observe(SEND, now - self._ready)
