"""What the calls that carry tensors share."""

from typing import Any, Self

from bnserve.handles import text
from bnserve.sync import Sync
from bnserve.transport.call import Answer, Call, Plan
from bnserve.transport.connection import Connection
from bnserve_kernels import checks
from bnserve_kernels.arrays import TensorLike, as_array
from bnserve_kernels.checks import Axes
from bnserve_kernels.conventions import possible_axes
from bnserve_kernels.errors import FailedPrecondition, invalid
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.errors import INPUT_GONE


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
    call.patience = message.timeout = max(checks.number("sync.timeout", timeout), 1e-3)
    call.is_write = True


def resending(call: Call) -> Plan[Answer]:
    """A rank whose input was dropped while it waited sends it again, and finds its round done."""
    while True:
        try:
            return (yield call)
        except FailedPrecondition as error:
            if error.reason != INPUT_GONE:
                raise
