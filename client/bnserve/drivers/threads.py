"""Running plans on the caller's thread."""

import contextlib
import functools
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from bnserve.drivers import WINDOW, Handle, places, resume
from bnserve.transport.call import Call, Plan
from bnserve.transport.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")


def blocking(
    plan: Callable[Concatenate[Handle, P], Plan[T]],
) -> Callable[Concatenate[Handle, P], T]:
    """A plan as a method that waits for its result."""

    @functools.wraps(plan)
    def method(self: Handle, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(self.connection, plan(self, *args, **kwargs))

    return method


def run(connection: Connection, plan: Plan[T], sent: "_Sent | None" = None) -> T:
    """Run `plan` to its end, from its start or from the call that is already `sent`."""
    try:
        sent = sent or _Sent(connection, next(plan))
        while True:
            sent.wait()
            sent = _Sent(connection, resume(plan, sent.call))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException:
        if sent:
            connection.abandon(sent.call)
        plan.close()
        raise


def together(connection: Connection, plans: list[Plan[T]]) -> Iterator[T]:
    """Results in order, of plans that all start at once."""
    started = [_Sent(connection, next(plan), waiting=len(plans) == 1) for plan in plans]
    try:
        yield from map(functools.partial(run, connection), plans, started)
    finally:
        for sent in started:
            connection.abandon(sent.call)


def pipeline(connection: Connection, plans: Iterator[Plan[T]]) -> Iterator[T]:
    """Results in order. Another thread reads `plans`, so a slow source holds back no result."""
    started = queue.SimpleQueue[tuple[Plan[T], _Sent] | BaseException | None]()
    freed, stop, is_stopped = queue.SimpleQueue[int](), threading.Lock(), False

    def feed() -> None:
        ahead = 0
        try:
            for plan in plans:
                with stop:
                    if is_stopped:
                        return
                    started.put((plan, _Sent(connection, call := next(plan), waiting=False)))
                ahead += places(call)
                while ahead >= WINDOW:
                    ahead -= freed.get()
                if is_stopped:
                    return
        except BaseException as error:
            started.put(error)
        else:
            started.put(None)

    threading.Thread(target=feed, name="bnserve-stream", daemon=True).start()
    left_early = False
    try:
        while (entry := started.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            result = run(connection, *entry)
            freed.put(places(entry[1].call))
            yield result
    except GeneratorExit:
        left_early = True
        raise
    finally:
        # At exit the client is closed, and the feeder may be frozen with the lock in its hand.
        if not sys.is_finalizing():
            with stop:
                is_stopped = True
            freed.put(2 * WINDOW)
            with contextlib.suppress(queue.Empty):
                while isinstance(entry := started.get_nowait(), tuple):
                    # After a `break`, let what is under way land, so that the state holds still.
                    left_early = left_early and entry[1].wait()
                    connection.abandon(entry[1].call)


class _Sent:
    __slots__ = ("_connection", "_deadline", "_done", "call")

    def __init__(self, connection: Connection, call: Call, waiting: bool = True) -> None:
        """A caller that is not `waiting` goes on at once, and its time counts from `wait`."""
        self._connection, self.call, self._done = connection, call, threading.Lock()
        self._deadline = time.monotonic() + connection.timeout + call.patience if waiting else 0.0
        self._done.acquire()
        call.notify = self._done.release
        try:
            connection.submit(call, self._deadline)
        except BaseException:
            connection.abandon(call)
            raise

    def wait(self) -> bool:
        """Give the call its outcome, and say whether that came in time."""
        if self._done.acquire(False):
            return True
        patience = self._connection.timeout + self.call.patience
        if self._done.acquire(
            True, max(self._deadline - time.monotonic(), 0) if self._deadline else patience
        ):
            return True
        self.call.outcome = self._connection.time_out(self.call)
        return False
