"""Frames over gRPC, moved by whichever thread is waiting for them.

grpcio's public streaming call hands every message through two threads of its own, which costs four
times the CPU of the completion queue underneath. So this module, and no other, drives that queue
itself, as grpcio's blocking unary calls do.
"""

import gc
import operator
import threading
from typing import Any, cast

import grpc
from grpc._cython import cygrpc

from bnserve.transport.endpoint import Endpoint
from bnserve_kernels.errors import Error, FailedPrecondition, Unavailable
from bnserve_protos.wire import errors
from bnserve_protos.wire.channel import STREAM_METHOD

_OPENED, _ENDED, _SENT, _RECEIVED, _WOKEN = range(5)
_CANCELLED, _OK = grpc.StatusCode.CANCELLED.value[0], grpc.StatusCode.OK.value[0]


class _Unbroken(threading.Condition):
    """Entered and left with no Python frame, in which a signal's handler could raise.

    With the usual kind, Ctrl-C can make grpcio lose an event or keep its channel's lock for ever.
    """

    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class GrpcStream:
    """One thread at a time may `post`, `wait` and `dispose`. Any may `wake` and `cancel`."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.can_post = True
        self._is_receiving = self._is_woken = False
        opening = (
            cygrpc.SendInitialMetadataOperation(endpoint.metadata(), 0),
            cygrpc.ReceiveInitialMetadataOperation(0),
        )
        batches = [(opening, _OPENED), ((cygrpc.ReceiveStatusOnClientOperation(0),), _ENDED)]
        self._channel = endpoint.channel()
        core = cast(Any, self._channel)._channel
        # Cython hides the channel's fields from all but the garbage collector.
        for field in gc.get_referents(*gc.get_referents(core)):
            if type(field) is threading.Condition:
                field.__class__ = _Unbroken
        method = STREAM_METHOD.encode()
        self._call = core.segregated_call(0, method, None, None, None, None, batches)

    def post(self, frame: bytes) -> None:
        self.can_post = False
        self._call.operate((cygrpc.SendMessageOperation(frame, 0),), _SENT)

    def wait(self) -> bytes | None:
        """Wait for something to happen, and return the frame if one came. Raises at the end."""
        if not self._is_receiving:
            self._is_receiving = True
            self._call.operate((cygrpc.ReceiveMessageOperation(0),), _RECEIVED)
        event = self._call.next_event()
        if event.tag == _RECEIVED:
            frame: bytes | None = event.batch_operations[0].message()
            self._is_receiving = frame is None  # After the last frame, only the status is to come.
            return frame
        if event.tag == _SENT:
            self.can_post = bool(event.success)
        elif event.tag == _WOKEN:
            self._is_woken = False
        elif event.tag == _ENDED:
            raise _error(event.batch_operations[0])
        return None

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._call.operate((), _WOKEN)

    def cancel(self) -> None:
        self._call.cancel(_CANCELLED, "the client closed the stream")

    def dispose(self) -> None:
        self.cancel()
        # The queue must be emptied but never read once empty. An empty batch is taken only while
        # some event is due, so each turn adds one event and takes two.
        while self._call.operate((), _WOKEN):
            self._call.next_event()
            self._call.next_event()
        self._channel.close()


def _error(status: Any) -> Error:
    if status.code() == _OK:
        return Unavailable("the server ended the stream")
    if status.code() == grpc.StatusCode.UNIMPLEMENTED.value[0]:
        return FailedPrecondition("what answers at this address is not a bnserve server")
    return errors.from_status(status.code(), status.details(), status.trailing_metadata())
