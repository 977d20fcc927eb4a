"""A copy of one session in this process, and the batches that the server has yet to hear of."""

import logging
import math
import os
import threading
import weakref

from bnserve.calls import sessions
from bnserve.drivers import threads
from bnserve.handles import SessionHandle
from bnserve.local.parcel import Parcel, may_pass
from bnserve.local.ticker import tick
from bnserve.transport.call import Plan
from bnserve_kernels import checks
from bnserve_kernels.conventions import Settings
from bnserve_kernels.errors import Error, FailedPrecondition
from bnserve_kernels.pooling import Pool
from bnserve_kernels.results import Moments
from bnserve_kernels.running import Skip, State
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record

_logger = logging.getLogger("bnserve")

_SHORTEST_TICK = 0.01


class LocalHandle:
    """`pool.state` is `record`, then the parcel under way, then the buffer in `pool.added`."""

    record: Record
    """The newest that the server has told of."""
    pool: Pool
    buffers: bool = False
    """Whether the session takes batches, and they may wait in the pool."""

    def __init__(self, session: SessionHandle, flush_every: float, pinned: bool) -> None:
        self.session, self.connection = session, session.connection
        self.model, self.layer, self.pinned = session.model, session.layer, bool(pinned)
        never = flush_every == math.inf
        self.flush_every = flush_every if never else checks.number("flush_every", flush_every, 1e6)
        self.lock = threading.Lock()
        """Held while the pool or the parcel changes, and never across I/O."""
        self.refusal: Error | None = FailedPrecondition(
            "local() is used in a with block, which flushes at its end", "NOT_OPEN"
        )
        """What every call raises, if it is not None."""
        self._parcel: Parcel | None = None

    def __repr__(self) -> str:
        return f"<bnserve local copy of {self.model!r}/{self.layer!r}>"

    @property
    def settings(self) -> Settings:
        return self.session.settings

    def require_open(self) -> None:
        if error := self.refusal:
            raise error.copy()

    def accept(self, record: Record) -> None:
        """Follow the server to `record`, unless the copy is past it already."""
        with self.lock:
            self._accept(record)

    def hold(self, batch: Moments) -> tuple[State, Skip | None] | None:
        """Buffer `batch`: (the state then, why it was left out). None if it must be sent."""
        with self.lock:
            self.require_open()
            if not self._pools:
                return None
            skip = self.pool.add(batch) if self.buffers else "frozen"
            return self.pool.state, skip

    def opening(self) -> Plan[None]:
        if not self.refusal or self.refusal.reason != "NOT_OPEN":
            raise FailedPrecondition("each with block needs a local() of its own", "NOT_OPEN")
        self.record = record = yield from sessions.record(self.session)
        self.pool = Pool(record.state, record.settings)
        self.accept(record)
        self.refusal = None
        _OPEN.add(self)
        if not self.pinned and self.flush_every < math.inf:
            tick(max(self.flush_every, _SHORTEST_TICK), self._tick)

    def closing(self) -> Plan[None]:
        with self.lock:
            failure = self.refusal
            self.refusal = FailedPrecondition("this local() has been closed", "LOCAL_CLOSED")
        yield from self.delivering()
        if failure and failure.reason != "DELETED":
            raise failure

    def delivering(self) -> Plan[bool]:
        """Have every batch so far acknowledged. Says whether there were any."""
        if earlier := self._parcel:
            yield from self._deliver(earlier)
        with self.lock:
            # One parcel at a time, so that it is known which of them a record includes.
            if self._parcel is None and self.pool.batches:
                moments, batches = self.pool.take()
                self._parcel = Parcel(self.session, moments, batches=batches)
            parcel = self._parcel
        if parcel:
            yield from self._deliver(parcel)
        return bool(earlier or parcel)

    def refreshing(self) -> Plan[None]:
        """Deliver, and catch up with every other client."""
        if not self.pinned and not (yield from self.delivering()):
            self.accept((yield from sessions.record(self.session)))

    def _deliver(self, parcel: Parcel) -> Plan[None]:
        try:
            answer = yield from parcel.deliver(return_session=True)
        except Exception as error:
            if not may_pass(error):
                self._settle(parcel, self.record)
            if not (isinstance(error, Error) and error.reason == "RETRY_EXPIRED"):
                raise
            # Sent again, it might count twice. The batches buffered since then are still good.
            _logger.warning("%r gave up a flush of %d batches: %s", self, parcel.batches, error)
            return
        self._settle(parcel, values.take_record(answer, answer.reply.observe.session))

    def _settle(self, parcel: Parcel, record: Record) -> None:
        with self.lock:
            if self._parcel is parcel:
                self._parcel = None
            self._accept(record)

    def _accept(self, record: Record) -> None:
        if record.state.version >= self.record.state.version:
            self.record, self.session.settings = record, record.settings
        record = self.record
        self._pools = record.settings.averaging == "pooled" and self.flush_every > 0
        self.buffers = self._pools and not (record.frozen or self.pinned)
        if self._parcel is None:
            self.pool.rebase(record.state, record.settings)

    def _tick(self) -> bool:
        if self.refusal:
            return False
        try:
            threads.run(self.connection, self.refreshing())
        except Error as error:
            if may_pass(error):
                _logger.warning("%r could not flush, and will try again: %s", self, error)
            else:
                self.refusal = self.refusal or error
        return True


_OPEN = weakref.WeakSet[LocalHandle]()


def _refuse_in_child() -> None:
    """A forked child has no ticker and no connection, so whatever it buffered would be lost."""
    for handle in _OPEN:
        handle.lock = threading.Lock()
        handle.refusal = FailedPrecondition(
            "this local() was inherited through fork: connect and open one in each process",
            "FORKED",
        )


os.register_at_fork(after_in_child=_refuse_in_child)
