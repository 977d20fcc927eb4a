"""Running plans on an asyncio event loop."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from bnserve.drivers import WINDOW, Handle, places, resume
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


async def run(connection: Connection, plan: Plan[T], sent: "_Sent | None" = None) -> T:
    """Run `plan` to its end, from its start or from the call that is already `sent`."""
    try:
        sent = sent or _Sent(connection, next(plan))
        while True:
            await sent.wait()
            sent = _Sent(connection, resume(plan, sent.call))
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except BaseException:
        if sent:
            connection.abandon(sent.call)
        plan.close()
        raise


async def pipeline(connection: Connection, plans: AsyncIterator[Plan[T]]) -> AsyncIterator[T]:
    """Results in order. `plans` is read by another task, so a slow source holds back no result."""
    started = asyncio.Queue[tuple[Plan[T], _Sent] | Exception | None]()
    freed = asyncio.Queue[int]()

    async def feed() -> None:
        ahead = 0
        try:
            async for plan in plans:
                started.put_nowait((plan, _Sent(connection, call := next(plan))))
                ahead += places(call)
                while ahead >= WINDOW:
                    ahead -= await freed.get()
        except Exception as error:
            started.put_nowait(error)
        else:
            started.put_nowait(None)

    feeder, left_early = asyncio.create_task(feed()), False
    try:
        while (entry := await started.get()) is not None:
            if isinstance(entry, Exception):
                raise entry
            result = await run(connection, *entry)
            freed.put_nowait(places(entry[1].call))
            yield result
    except GeneratorExit:
        left_early = True
        raise
    finally:
        feeder.cancel()
        with contextlib.suppress(asyncio.QueueEmpty):
            while isinstance(entry := started.get_nowait(), tuple):
                left_early = left_early and await entry[1].wait()
                connection.abandon(entry[1].call)


class _Sent:
    __slots__ = ("_connection", "_done", "call")

    def __init__(self, connection: Connection, call: Call) -> None:
        self._connection, self.call = connection, call
        self._done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        call.notify = functools.partial(_wake, self._done)
        connection.submit(call)

    async def wait(self) -> bool:
        """Give the call its outcome, and say whether that came in time."""
        done = self._done
        if not done.done():
            seconds = self._connection.timeout + self.call.patience
            timer = done.get_loop().call_later(seconds, _resolve, done, False)
            try:
                await done
            finally:
                timer.cancel()
        if not done.result():
            self.call.outcome = self._connection.time_out(self.call)
        return done.result()


def _wake(done: asyncio.Future[bool]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        done.get_loop().call_soon_threadsafe(_resolve, done, True)


def _resolve(done: asyncio.Future[bool], in_time: bool) -> None:
    if not done.done():
        done.set_result(in_time)
