"""A streamed call from its start until its reply has left, with its metrics."""

from time import perf_counter

import grpc

from bnserve_protos import v1 as pb
from bnserve_protos.wire import errors, frames
from bnserve_server.metrics import SEND
from bnserve_server.rpc.stream_call import StreamCall, StreamState
from bnserve_server.rpc.table import METHODS, reported
from bnserve_server.series import Labels

_LABELS = {field: ("bidi_stream", method.service, method.name) for field, method in METHODS.items()}
_OK, _CANCELLED = grpc.StatusCode.OK, grpc.StatusCode.CANCELLED


class Reply:
    __slots__ = (
        "_began",
        "_code",
        "_field",
        "_labels",
        "_ready",
        "_stream",
        "call",
        "message",
        "request",
    )

    def __init__(
        self,
        stream: StreamState,
        call: StreamCall,
        field: str,
        request: pb.Call,
        stands_for: int = 1,
    ) -> None:
        self.call, self.request, self.message = call, request, pb.Reply(id=request.id)
        self._stream, self._field = stream, field
        self._code = _OK
        self._began = self._ready = perf_counter()
        stream.unanswered.add(self)
        self._count(stands_for)

    def send(self, flush: bool = False) -> None:
        self._ready = perf_counter()
        part = frames.item(self.message.SerializeToString())
        self._stream.outbox.add(part, None, self.gone, flush)

    def send_many(self, replies: list[bytes]) -> None:
        """Serialized replies to a run of calls, for all of which this one now stands."""
        self._count(len(replies))
        self._ready = perf_counter()
        self._stream.outbox.add(b"".join(map(frames.item, replies)), None, self.gone)

    def fail(self, cause: Exception) -> None:
        name = METHODS[self._field].name if self._field in METHODS else "Stream"
        error = reported(cause, name, getattr(self.request, self._field, None))
        self._code = errors.code_of(error)
        self.message.failure.CopyFrom(errors.to_failure(error))
        self.send()

    def gone(self, sent: bool) -> None:
        self._stream.unanswered.discard(self)
        self.call.release()
        metrics, now = self._stream.core.metrics, perf_counter()
        for labels in self._labels:
            metrics.finish(labels, self._code if sent else _CANCELLED, now - self._began)
        if sent:
            metrics.phases.observe(SEND, now - self._ready)

    def _count(self, calls: int) -> None:
        self._labels: list[Labels] = []
        if labels := _LABELS.get(self._field):
            self._labels = [labels] * calls
            self._stream.core.metrics.started[labels] += calls
