"""Running plans on an asyncio event loop."""

import asyncio
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate

from bnserve.drivers import Handle, resume
from bnserve.transport.call import Call, P, Plan, T
from bnserve.transport.channels import DirectChannel
from bnserve.transport.connection import Connection


def awaitable(
    plan: Callable[Concatenate[Handle, P], Plan[T]],
) -> Callable[Concatenate[Handle, P], Coroutine[Any, Any, T]]:
    """Turn a plan into an async method."""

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

    __slots__ = ("_done", "_seconds", "_target", "call")

    def __init__(self, connection: Connection, call: Call, waiting: bool = False) -> None:
        """Submit `call`. If the caller is `waiting`, the event loop may read the reply itself."""
        self._target, self.call = call.target or connection, call
        self._seconds = connection.timeout + call.extra_seconds
        self._done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        call.notify = functools.partial(_wake, self._done, threading.get_ident())
        if waiting and call.target is None:
            if channel := connection.submit_polled(call):
                _Poller.watch(self._done.get_loop(), channel, connection, call)
        else:
            self._target.submit(call)

    async def wait(self) -> bool:
        """Wait for the call's outcome, and say whether it came in time."""
        done = self._done
        if not done.done():
            timer = done.get_loop().call_later(self._seconds, _resolve, done, False)
            try:
                await done
            finally:
                timer.cancel()
        if not done.result():
            self.call.outcome = self._target.time_out(self.call)
        return done.result()

    def abandon(self) -> None:
        self._target.abandon(self.call)


class _Poller:
    """Has an event loop read a direct channel's replies, which spares two changes of thread.

    It stays registered from call to call, until the channel has data that no call here polls for.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, channel: DirectChannel) -> None:
        self._loop, self._key = loop, (id(loop), id(channel))
        self._channel = channel
        self._polled: tuple[Connection, int] | None = None
        # A descriptor of its own, since another thread may close the channel's at any time.
        self._fd = os.dup(channel.fileno())
        weakref.finalize(self, os.close, self._fd)
        loop.add_reader(self._fd, self._on_readable)
        _pollers[self._key] = self

    @classmethod
    def watch(
        cls,
        loop: asyncio.AbstractEventLoop,
        channel: DirectChannel,
        connection: Connection,
        call: Call,
    ) -> None:
        with contextlib.suppress(OSError):  # The connection's thread takes over.
            poller = _pollers.get((id(loop), id(channel))) or cls(loop, channel)
            poller._polled = connection, call.id

    def _on_readable(self) -> None:
        if not (self._polled and self._polled[0].poll(self._channel, self._polled[1])):
            self._loop.remove_reader(self._fd)
            del _pollers[self._key]


_pollers = weakref.WeakValueDictionary[tuple[int, int], _Poller]()
"""By the ids of their loop and channel. A loop holds each for as long as it is registered."""


def _wake(done: asyncio.Future[bool], loop_thread: int) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        if threading.get_ident() == loop_thread:
            _resolve(done, True)
        else:
            done.get_loop().call_soon_threadsafe(_resolve, done, True)


def _resolve(done: asyncio.Future[bool], in_time: bool) -> None:
    if not done.done():
        done.set_result(in_time)
