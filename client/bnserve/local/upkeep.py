"""The calls on a local copy that carry no tensor."""

import copy
import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from bnserve.calls import sessions
from bnserve.handles import SessionHandle
from bnserve.local.handle import LocalHandle
from bnserve.transport.call import Plan
from bnserve_kernels.errors import FailedPrecondition, NotFound
from bnserve_kernels.running import State

P = ParamSpec("P")
T = TypeVar("T")


def flush(self: LocalHandle) -> Plan[int]:
    """Send the buffered batches and fetch every other client's. Returns the session's version.

    If it fails for want of a server, the batches stay, and the next flush counts them once.
    """
    if not self.refusal or self.refusal.reason != "LOCAL_CLOSED":
        self.require_open()
    yield from self.refreshing()
    return self.record.state.version


def state(self: LocalHandle) -> Plan[State]:
    """The copy's state: the session's at `version`, and this process's batches since then."""
    self.require_open()
    yield from ()
    return copy.deepcopy(self.pool.state)


def flushed(
    write: Callable[Concatenate[SessionHandle, P], Plan[T]],
) -> Callable[Concatenate[LocalHandle, P], Plan[T]]:
    """A session's write, which comes after the buffered batches and shows in the copy at once."""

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
    self.refusal = NotFound(f"the session {self.model!r}/{self.layer!r} was deleted", "DELETED")


def _before_write(near: LocalHandle) -> Plan[bool]:
    near.require_open()
    if near.pinned:
        raise FailedPrecondition("a pinned copy is read-only: write to its session", "PINNED")
    return near.delivering()
