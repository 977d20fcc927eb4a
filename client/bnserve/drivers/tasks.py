"""Running plans on an asyncio event loop."""

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from bnserve.drivers import Handle, resume
from bnserve.transport.call import Call, Plan
from bnserve.transport.connection import Connection

P = ParamSpec("P")
T = TypeVar("T")


def awaitable(
    plan: Callable[Concatenate[Handle, P], Plan[T]],
) -> Callable[Concatenate[Handle, P], Coroutine[Any, Any, T]]:
    """A plan as an async method."""

    @functools.wraps(plan)
    async def method(self: Handle, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await run(self.connection, plan(self, *args, **kwargs))

    return method


async def run(connection: Connection, plan: Plan[T], sent: "Sent | None" = None) -> T:
    """Run `plan` to its end, from its start or from the call that is already `sent`."""
    try:
        sent = sent or Sent(connection, next(plan), waiting=True)
        while True:
            await sent.wait()
            sent = Sent(connection, resume(plan, sent.call), waiting=True)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException:
        if sent:
            sent.abandon()
        plan.close()
        raise


class Sent:
    """A call that is under way."""

    __slots__ = ("_done", "_fd", "_seconds", "_target", "call")

    def __init__(self, connection: Connection, call: Call, waiting: bool = False) -> None:
        """The event loop itself reads the reply for a caller that is `waiting`, where it can."""
        self._target, self.call = call.target or connection, call
        self._seconds = connection.timeout + call.patience
        self._done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._fd: int | None = None
        call.notify = functools.partial(_wake, self._done, threading.get_ident())
        if waiting and call.target is None:
            self._fd = connection.submit_polled(call)
            if self._fd is not None:
                self._done.get_loop().add_reader(self._fd, self._poll, connection)
        else:
            self._target.submit(call)

    async def wait(self) -> bool:
        """Give the call its outcome, and say whether that came in time."""
        done = self._done
        if not done.done():
            timer = done.get_loop().call_later(self._seconds, _resolve, done, False)
            try:
                await done
            finally:
                timer.cancel()
        self._stop_polling()
        if not done.result():
            self.call.outcome = self._target.time_out(self.call)
        return done.result()

    def abandon(self) -> None:
        self._stop_polling()
        self._target.abandon(self.call)

    def _poll(self, connection: Connection) -> None:
        if not connection.poll(self.call):
            self._stop_polling()

    def _stop_polling(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            self._done.get_loop().remove_reader(fd)
            os.close(fd)


def _wake(done: asyncio.Future[bool], loop_thread: int) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        if threading.get_ident() == loop_thread:
            _resolve(done, True)
        else:
            done.get_loop().call_soon_threadsafe(_resolve, done, True)


def _resolve(done: asyncio.Future[bool], in_time: bool) -> None:
    if not done.done():
        done.set_result(in_time)
