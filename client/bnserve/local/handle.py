"""The base of both `Local` classes, and their plans that carry no tensor."""

import copy
import functools
import math
import weakref
from collections.abc import Callable
from typing import Concatenate

from bnserve import results
from bnserve.calls import sessions
from bnserve.handles import SessionHandle
from bnserve.local.replica import Replica, View
from bnserve.transport.call import P, Plan, T
from bnserve_kernels import checks
from bnserve_kernels.arrays import Shape
from bnserve_kernels.conventions import Settings
from bnserve_kernels.errors import Error, FailedPrecondition, NotFound
from bnserve_kernels.running import State

_CLOSED = FailedPrecondition("this local() has been closed", "LOCAL_CLOSED")


class LocalHandle:
    def __init__(self, session: SessionHandle, flush_every: float, pinned: bool) -> None:
        self.session, self.connection = session, session.connection
        self.model, self.layer, self.pinned = session.model, session.layer, bool(pinned)
        never = flush_every == math.inf
        self.flush_every = flush_every if never else checks.number("flush_every", flush_every, 1e6)
        self.buffers = self.flush_every > 0 and not self.pinned
        """Whether batches may wait here, if the session pools them."""
        self.sample: tuple[Settings, Shape, tuple[int, ...]] | None = None
        """The settings, shape and kept axes of the last x that was a single sample."""
        self._queue = session.client.queue
        self._replica: Replica | None = None

    def __repr__(self) -> str:
        return f"<bnserve local copy of {self.model!r}/{self.layer!r}>"

    @property
    def settings(self) -> Settings:
        return self._replica.view.record.settings if self._replica else self.session.settings

    @property
    def replica(self) -> Replica:
        if self._replica is None:
            message = "open local() in a with block, which flushes at its end"
            raise FailedPrecondition(message, "NOT_OPEN")
        return self._replica

    def opening(self) -> Plan[None]:
        if self._replica:
            raise FailedPrecondition("each with block needs a local() of its own", "NOT_OPEN")
        yield from self._queue.flush_nets(self.model)
        written = self.session.client.written
        # Batches would be discarded if they began in an epoch that is already over.
        ref = written.ref(self.session, fresh=not self.pinned)
        record = yield from self._queue.run(self.model, sessions.fetch(ref))
        self._replica = Replica(record, written, math.inf if self.pinned else self.flush_every)
        self._queue.attach(self._replica)
        weakref.finalize(self, self._queue.release, self._replica, _CLOSED).atexit = False

    def closing(self) -> Plan[None]:
        failure = self.replica.view.refusal
        self.replica.stop(_CLOSED)
        yield from self.delivering()
        if failure and failure.reason not in ("DELETED", "CLIENT_CLOSED", _CLOSED.reason):
            raise failure.copy()

    def current(self) -> Plan[tuple[View, State]]:
        """Return the replica's view and state, after any replacement that this client has made."""
        view, state = self.replica.current()
        if self.replica.is_behind(view) and not self.pinned:
            yield from self.refreshing()
            return self.replica.current()
        return view, state

    def delivering(self) -> Plan[None]:
        """Flush any unsent batches, and wait until they are stored."""
        if self.replica.unsent:
            yield from self.refreshing()
        self.replica.raise_failure()

    def refreshing(self) -> Plan[None]:
        """Flush any unsent batches, and fetch other clients' updates."""
        if not self.pinned:
            try:
                yield from self._queue.flush_nets(self.model)
                yield from self._queue.run(self.model, self.replica.flushing(fresh=True))
            except Error:
                self.replica.raise_failure()
                raise
            self.replica.raise_failure()


def flush(self: LocalHandle) -> Plan[int]:
    """Send the buffered batches and fetch every other client's. Returns the session's version.

    If it fails for want of a server, the batches stay, and count once when it is back. It is safe
    in a signal handler.
    """
    _require_open(self, ignored=_CLOSED)
    yield from self.refreshing()
    _require_open(self, ignored=_CLOSED)
    return self.replica.view.record.state.version


def state(self: LocalHandle) -> Plan[results.State]:
    """Return the copy's state: the session's at `version`, and this process's batches since."""
    view, current = yield from self.current()
    return results.public_state(copy.deepcopy(current), view.record.settings)


def flushed(
    write: Callable[Concatenate[SessionHandle, P], Plan[T]],
) -> Callable[Concatenate[LocalHandle, P], Plan[T]]:
    """Wrap a session's write so that it follows a flush, and the copy sees it at once."""

    @functools.wraps(write)
    def plan(self: LocalHandle, /, *args: P.args, **kwargs: P.kwargs) -> Plan[T]:
        yield from _before_write(self)
        result = yield from write(self.session, *args, **kwargs)
        yield from self.refreshing()
        return result

    return plan


def delete(self: LocalHandle, *, request_id: str | None = None) -> Plan[None]:
    """Delete the session, and with it this copy."""
    yield from _before_write(self)
    yield from sessions.delete(self.session, request_id=request_id)
    deleted = NotFound(f"the session {self.model!r}/{self.layer!r} was deleted", "DELETED")
    self.replica.stop(deleted)


def _require_open(local: LocalHandle, ignored: object = None) -> None:
    if (refusal := local.replica.view.refusal) and refusal is not ignored:
        raise refusal.copy()


def _before_write(local: LocalHandle) -> Plan[None]:
    _require_open(local)
    if local.pinned:
        raise FailedPrecondition("a pinned copy is read-only: write to its session", "PINNED")
    return local.delivering()
