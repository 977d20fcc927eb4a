"""Running plans on the caller's thread."""

import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Concatenate

from bnserve.drivers import Handle, resume
from bnserve.transport.call import Call, P, Plan, T
from bnserve.transport.connection import Connection


def blocking(
    plan: Callable[Concatenate[Handle, P], Plan[T]],
) -> Callable[Concatenate[Handle, P], T]:
    """Turn a plan into a method that waits for its result."""

    @functools.wraps(plan)
    def method(self: Handle, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(self.connection, plan(self, *args, **kwargs))

    return method


def run(connection: Connection, plan: Plan[T], sent: "Sent | None" = None) -> T:
    """Run `plan` to its end, from its start or from the call that is already `sent`."""
    try:
        sent = sent or Sent(connection, next(plan))
        while True:
            sent.wait()
            sent = Sent(connection, resume(plan, sent.call))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException:
        if sent:
            sent.abandon()
        plan.close()
        raise


def together(connection: Connection, plans: list[Plan[T]]) -> Iterator[T]:
    """Start all the plans at once, and yield their results in order."""
    started = [Sent(connection, next(plan), waiting=len(plans) == 1) for plan in plans]
    try:
        yield from map(functools.partial(run, connection), plans, started)
    finally:
        for sent in started:
            sent.abandon()


class Sent:
    """A call that is under way."""

    __slots__ = ("_deadline", "_done", "_seconds", "_target", "call")

    def __init__(self, connection: Connection, call: Call, waiting: bool = True) -> None:
        """Submit `call`. Unless the caller is `waiting`, its timeout counts from `wait`."""
        self._target, self.call, self._done = call.target or connection, call, threading.Lock()
        self._seconds = connection.timeout + call.extra_seconds
        self._deadline = time.monotonic() + self._seconds if waiting else 0.0
        self._done.acquire()
        call.notify = self._done.release
        try:
            self._target.submit(call, self._deadline)
        except BaseException:
            self.abandon()
            raise

    def wait(self) -> bool:
        """Wait for the call's outcome, and say whether it came in time."""
        if self._done.acquire(False):
            return True
        seconds = max(self._deadline - time.monotonic(), 0) if self._deadline else self._seconds
        if self._done.acquire(True, seconds):
            return True
        self.call.outcome = self._target.time_out(self.call)
        return False

    def abandon(self) -> None:
        self._target.abandon(self.call)
