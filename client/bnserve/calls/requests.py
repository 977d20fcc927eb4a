"""The steps that plans share: filling in requests, resending them, and ordering them."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, Self, TypeVar

from bnserve.handles import ClientHandle, ModelHandle, SessionHandle, text
from bnserve.queue import NETS
from bnserve.results import Sync
from bnserve.transport.call import Answer, Call, P, Plan, T
from bnserve.transport.connection import Connection
from bnserve_kernels import checks
from bnserve_kernels.arrays import TensorLike, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.conventions import possible_axes
from bnserve_kernels.errors import FailedPrecondition, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.errors import INPUT_GONE

Handle = TypeVar("Handle", bound=ClientHandle | ModelHandle | SessionHandle)


class BatchId(str):
    """The request id of a stream, as it applies to its batch number `sequence`."""

    sequence: int

    def __new__(cls, request_id: str, sequence: int) -> Self:
        self = super().__new__(cls, request_id)
        self.sequence = sequence
        return self


def mark_write(call: Call, request: Any, request_id: str | None) -> None:
    """Mark `call` as a write, which the connection numbers, and put the caller's own id on it."""
    call.is_write = True
    if request_id is not None:
        request.request_id = str(text("request_id", request_id))
        if isinstance(request_id, BatchId):
            request.sequence = request_id.sequence


def put_tensors(call: Call, request: object, **fields: TensorLike | None) -> None:
    """Put those of `fields` that are not None, in order."""
    for name, value in fields.items():
        if value is not None:
            call.put(getattr(request, name), as_array(name, value))


def put_axes(message: pb.Axes, axes: Axes) -> None:
    values.put_axes(message, possible_axes(axes))


def put_sync(call: Call, message: pb.Sync, sync: Sync, connection: Connection) -> None:
    if not isinstance(sync, Sync):
        raise invalid("sync", "a bnserve.Sync", type(sync).__name__)
    message.group = text("sync.group", sync.group)
    for name in ("round", "rank", "size"):
        setattr(message, name, checks.count(f"sync.{name}", getattr(sync, name), ()))
    timeout = connection.timeout if sync.timeout is None else sync.timeout
    # On the wire 0 means the server's default.
    call.extra_seconds = message.timeout = max(checks.number("sync.timeout", timeout), 1e-3)
    call.is_write = True


def resend_if_evicted(call: Call) -> Plan[Answer]:
    """Send `call`, and again if the server evicted its x while it waited for other ranks."""
    while True:
        try:
            return (yield call)
        except FailedPrecondition as error:
            if error.reason != INPUT_GONE:
                raise


def after_nets(
    plan: Callable[Concatenate[Handle, P], Plan[T]],
) -> Callable[Concatenate[Handle, P], Plan[T]]:
    """Make a plan see the last step of this process's converted nets, and them see its writes."""

    def after_flush(self: Handle, started: Plan[T]) -> Plan[T]:
        client = self if isinstance(self, ClientHandle) else self.client
        model = self.model if isinstance(self, SessionHandle) else None
        yield from client.queue.flush_nets(model)
        result = yield from started
        for net in client.queue.nets(model):
            net.note_versions(client.written)
        return result

    @functools.wraps(plan)
    def ordered(self: Handle, /, *args: P.args, **kwargs: P.kwargs) -> Plan[T]:
        started = plan(self, *args, **kwargs)
        return after_flush(self, started) if NETS else started

    return ordered
