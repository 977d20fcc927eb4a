"""A streamed call from its start until its reply has left, with its metrics."""

from time import perf_counter

import grpc

from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors
from bnserve_server.metrics import SEND
from bnserve_server.rpc.stream_call import Lent, StreamCall
from bnserve_server.rpc.table import METHODS, reported

_LABELS = {field: ("bidi_stream", method.service, method.name) for field, method in METHODS.items()}
_OK, _CANCELLED = grpc.StatusCode.OK, grpc.StatusCode.CANCELLED


class Reply:
    __slots__ = ("_began", "_code", "_field", "_ready", "_request", "_stream", "call", "message")

    def __init__(self, stream: Lent, call: StreamCall, field: str, request: pb.Call) -> None:
        self.call, self.message = call, pb.Reply(id=request.id)
        self._stream, self._field, self._request = stream, field, request
        self._code = _OK
        self._began = self._ready = perf_counter()
        stream.owed.add(self)
        if labels := _LABELS.get(field):
            stream.core.metrics.started[labels] += 1

    def send(self) -> None:
        self._ready = perf_counter()
        self._stream.outbox.add_reply(self.message.SerializeToString(), self.gone)

    def fail(self, cause: Exception) -> None:
        name = METHODS[self._field].name if self._field in METHODS else "Stream"
        error = reported(cause, name, getattr(self._request, self._field, None))
        self._code = errors.code_of(error)
        self.message.failure.CopyFrom(errors.to_failure(error))
        self.send()

    def gone(self, sent: bool) -> None:
        self._stream.owed.discard(self)
        self.call.release()
        if labels := _LABELS.get(self._field):
            metrics, now = self._stream.core.metrics, perf_counter()
            metrics.finish(labels, self._code if sent else _CANCELLED, now - self._began)
            if sent:
                metrics.phases.observe(SEND, now - self._ready)
