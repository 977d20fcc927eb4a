"""Moments on their way to the server."""

from dataclasses import dataclass

from bnserve.calls.requests import insisting
from bnserve.calls.sessions import observation
from bnserve.handles import SessionHandle
from bnserve.results import warn_of
from bnserve.sync import Sync
from bnserve.transport.call import Answer, Call, Plan
from bnserve_kernels.errors import DeadlineExceeded, ResourceExhausted, Unavailable
from bnserve_kernels.results import Moments


@dataclass(slots=True, eq=False)
class Parcel:
    """Counts once however often it is delivered, and by however many threads."""

    session: SessionHandle
    moments: Moments
    request_id: str | None = None
    batches: int = 1
    sync: Sync | None = None
    first_sent: float = 0.0

    def __post_init__(self) -> None:
        if self.request_id is None:
            self.request_id = self.session.client.identify(Call(), None)

    def deliver(self, *, return_session: bool) -> Plan[Answer]:
        session = self.session
        call = observation(session, self.moments, self.sync, self.request_id)
        request = call.message.observe
        request.batches, request.return_session = self.batches, return_session
        call.first_sent = self.first_sent
        try:
            answer = yield from insisting(call)
        finally:
            self.first_sent = call.first_sent
        update = answer.reply.observe.update
        session.client.wrote(session.id, update.version)
        warn_of(update, session.model, session.layer)
        return answer


def may_pass(error: Exception) -> bool:
    """Whether the parcel that met `error` should be delivered again."""
    passing = Unavailable, DeadlineExceeded, ResourceExhausted
    return isinstance(error, passing) and error.reason != "RETRY_EXPIRED"
