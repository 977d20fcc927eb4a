"""Pipelining the plans of a stream. A feeder reads ahead, so a slow source holds back no result.

A batch that the feeder has taken from the source is always sent, so a caller who stops early can
go on with the same source and lose nothing.
"""

import asyncio
import contextlib
import logging
import queue
import sys
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator

from bnserve.drivers import tasks, threads
from bnserve.results import Result
from bnserve.transport.call import Call, Plan
from bnserve.transport.connection import Connection
from bnserve_kernels.errors import Error

_logger = logging.getLogger("bnserve")

_WINDOW = 256
"""How far a stream reads ahead: this many small batches, or 32 MiB, and always two batches."""
_SLOT_BYTES = 128 << 10
_SOURCE_SECONDS = 2.0
"""How long a stopped stream waits for a batch that it has asked its source for."""
_DROPPED = "a stream was dropped with batches that may not have counted: %s"


def _slots(call: Call) -> int:
    """Return the slots of the window that a call takes."""
    return min(1 + (call.nbytes + call.receipt_bytes) // _SLOT_BYTES, _WINDOW - 1)


class Stream:
    """The results of `Session.stream`, in order. Leaving a `for` loop over it pauses it."""

    def __init__(self, connection: Connection, plans: Iterator[Plan[Result]]) -> None:
        self._connection, self._feeder = connection, _Feeder(connection, plans)
        self._finished: deque[Result | Exception] = deque()
        """The outcomes of the batches that were under way at a pause."""

    @property
    def taken(self) -> int:
        """How many batches have been taken from the source and sent."""
        return self._feeder.taken

    def __iter__(self) -> Iterator[Result]:
        try:
            while (result := next(self, None)) is not None:
                yield result
                del result
        except GeneratorExit:
            self._pause()
            raise

    def __next__(self) -> Result:
        if self._finished:
            if isinstance(outcome := self._finished.popleft(), Exception):
                self._finished.clear()
                raise outcome
            return outcome
        if self._feeder.is_stopped:
            raise StopIteration
        self._feeder.resume()
        return self._take()

    def close(self) -> None:
        """Stop reading the source, and wait for the batches under way. Raises if one failed."""
        self._pause()
        self._feeder.stop()
        failure = next((error for error in self._finished if isinstance(error, Error)), None)
        self._finished.clear()
        if failure:
            raise failure

    def __del__(self) -> None:
        try:
            self.close()
        except Error as error:
            _logger.warning(_DROPPED, error)

    def _take(self) -> Result:
        try:
            if isinstance(entry := self._feeder.started.get(), BaseException):
                raise entry
            result = threads.run(self._connection, *entry)
        except BaseException:
            self._feeder.stop()
            raise
        self._feeder.free(_slots(entry[1].call))
        return result

    def _pause(self) -> None:
        # At exit the client is closed, and the feeder may be frozen with its lock in hand.
        if sys.is_finalizing() or self._feeder.is_stopped:
            return
        self._feeder.pause()
        try:
            while not self._feeder.started.empty():
                self._finished.append(self._take())
        except Exception as error:
            self._finished.append(error)


class _Feeder:
    """Starts plans on a thread of its own, which holds no reference to the stream."""

    def __init__(self, connection: Connection, plans: Iterator[Plan[Result]]) -> None:
        self.started = queue.SimpleQueue[tuple[Plan[Result], threads.Sent] | BaseException]()
        self.taken = self._ahead = 0
        self.is_stopped = self._is_wanted = self._is_reading = False
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = threading.Thread(
            target=self._feed, args=(connection, plans), name="bnserve-stream", daemon=True
        )

    def resume(self) -> None:
        if not self._is_wanted:
            self._is_wanted, thread, self._thread = True, self._thread, None
            if thread:
                thread.start()
            self.free(0)

    def free(self, slots: int) -> None:
        with self._changed:
            self._ahead -= slots
            self._changed.notify()

    def pause(self) -> None:
        with self._changed:
            was_wanted, self._is_wanted = self._is_wanted, False
            self._changed.wait_for(lambda: not self._is_reading, was_wanted * _SOURCE_SECONDS)

    def stop(self) -> None:
        if self.is_stopped or sys.is_finalizing():
            return
        with self._changed:
            self.is_stopped = True
            self._changed.notify()
        while not self.started.empty():
            if isinstance(entry := self.started.get(), tuple):
                entry[1].abandon()

    def _feed(self, connection: Connection, plans: Iterator[Plan[Result]]) -> None:
        slots = 0
        try:
            while self._await_room(slots):
                plan = next(plans)
                sent = threads.Sent(connection, next(plan), waiting=False)
                self.taken, slots = self.taken + 1, _slots(sent.call)
                with self._changed:
                    if not (is_late := self.is_stopped):
                        self.started.put((plan, sent))
                if is_late:
                    threads.run(connection, plan, sent)
                del plan, sent
        except BaseException as error:  # StopIteration too, which ends the stream.
            self.started.put(error)
        with self._changed:
            self._is_reading = False
            self._changed.notify()

    def _await_room(self, slots: int) -> bool:
        with self._changed:
            self._ahead += slots
            while not (self.is_stopped or (self._is_wanted and self._ahead < _WINDOW)):
                self._is_reading = False
                self._changed.notify()
                self._changed.wait()
            self._is_reading = not self.is_stopped
            return self._is_reading


class AsyncStream:
    """The results of the async `Session.stream`, in order."""

    def __init__(self, connection: Connection, plans: AsyncIterator[Plan[Result]]) -> None:
        self._feeder = _AsyncFeeder(connection, plans)
        self._results = self._feeder.results()

    @property
    def taken(self) -> int:
        """How many batches have been taken from the source and sent."""
        return self._feeder.taken

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Result:
        return await anext(self._results)

    async def aclose(self) -> None:
        """Stop reading the source, and wait for the batches under way. Raises if one failed."""
        self._feeder.is_awaited = True
        await self._results.aclose()

    def __del__(self) -> None:
        """Stop reading the source. The event loop closes `_results` a moment later."""
        self._feeder.is_stopped = True


class _AsyncFeeder:
    """Starts plans in a task of its own, which holds no reference to the stream."""

    def __init__(self, connection: Connection, plans: AsyncIterator[Plan[Result]]) -> None:
        self.taken = 0
        self.is_stopped = self.is_awaited = False
        self._connection, self._plans = connection, plans
        self._started = asyncio.Queue[tuple[Plan[Result], tasks.Sent] | Exception | None]()
        self._freed = asyncio.Queue[int]()

    async def results(self) -> AsyncGenerator[Result, None]:
        feeder = asyncio.create_task(self._feed())
        try:
            while (result := await self._take()) is not None:
                yield result
                del result
        except GeneratorExit:
            await self._finish(feeder)
            raise
        except BaseException:
            feeder.cancel()
            raise
        finally:
            with contextlib.suppress(asyncio.QueueEmpty):
                while isinstance(entry := self._started.get_nowait(), tuple):
                    entry[1].abandon()

    async def _take(self) -> Result | None:
        if not isinstance(entry := await self._started.get(), tuple):
            if entry:
                raise entry
            return None
        result = await tasks.run(self._connection, *entry)
        self._freed.put_nowait(_slots(entry[1].call))
        return result

    async def _finish(self, feeder: asyncio.Task[None]) -> None:
        self.is_stopped = True
        self._freed.put_nowait(2 * _WINDOW)
        await asyncio.wait([feeder], timeout=_SOURCE_SECONDS)
        try:
            while not self._started.empty():
                await self._take()
        except Error as error:
            if self.is_awaited:
                raise
            _logger.warning(_DROPPED, error)

    async def _feed(self) -> None:
        ahead = 0
        try:
            while not self.is_stopped and (plan := await anext(self._plans, None)):
                self._started.put_nowait((plan, tasks.Sent(self._connection, call := next(plan))))
                self.taken, ahead = self.taken + 1, ahead + _slots(call)
                while ahead >= _WINDOW:
                    ahead -= await self._freed.get()
        except Exception as error:
            self._started.put_nowait(error)
        else:
            self._started.put_nowait(None)
