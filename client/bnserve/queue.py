"""The queue of writes that a client has yet to have acknowledged, such as buffered moments.

It has a thread and a connection of its own, and callers reach it only through a SimpleQueue. So it
can be used from a signal handler or a finalizer, and Ctrl-C never lands in the middle of its work.
A write keeps its number until it is answered, so it counts once however long the server is away.
"""

import atexit
import contextlib
import itertools
import logging
import math
import multiprocessing.util
import os
import secrets
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Protocol, cast

from bnserve.drivers import resume, threads
from bnserve.transport.call import DONE, Call, Plan, T
from bnserve.transport.connection import Connection
from bnserve_kernels.errors import (
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)

_logger = logging.getLogger("bnserve")

_SHORTEST_INTERVAL = 0.01
_RETRY_SECONDS = 0.25
_QUIET_SECONDS = 3.0
"""How long a close may take before the client says what it is waiting for."""
_STILL_STORING = "waiting up to %.0f s more to store %d batches at %s, which Ctrl-C would lose"


class Source(Protocol):
    """Something that gathers batches for one model, and lets the queue's thread send them."""

    model: str
    flush_every: float

    @property
    def unsent(self) -> int:
        """How many of its batches the server has not acknowledged."""

    @property
    def is_stopped(self) -> bool: ...

    def stop(self, error: Error) -> None:
        """Refuse every further batch with `error`. It may be called on any thread."""

    def flushing(self) -> Plan[None]:
        """Send what has been gathered. It runs on the queue's thread, and must take no lock."""


class Net(Source, Protocol):
    """A converted net, whose batches come before this process's later calls on its model."""

    def draining(self) -> Plan[None]:
        """Wait until the batches so far are stored."""

    def note_versions(self, versions: Mapping[str, int]) -> None:
        """Learn the newest versions that some client has seen, by session id."""


@dataclass(eq=False)
class _Job:
    model: str
    plan: Plan[Any]
    waiter: Call | None = None
    source: Source | None = None
    call: Call | None = None
    """The call that the plan has yielded, and waits for."""
    result: Any = None


def is_retryable(error: BaseException) -> bool:
    """Say whether a write that met `error` may yet succeed."""
    passing = Unavailable, DeadlineExceeded, ResourceExhausted, Unauthenticated
    return isinstance(error, passing) and error.reason != "RETRY_EXPIRED"


def is_fatal(error: Error) -> bool:
    """Say whether a source whose flush met `error` must stop."""
    return not is_retryable(error) and error.reason != "RETRY_EXPIRED"


class WriteQueue:
    """Runs plans one at a time, and those of one model in order. A failed write is sent again."""

    def __init__(self, connection: Connection) -> None:
        self._main = connection
        self._connection: Connection | None = None
        self._inbox = SimpleQueue[_Job | None]()
        self._sources: dict[Source, float] = {}
        """When each is next due."""
        self._unawaited: set[_Job] = set()
        self._jobs: list[_Job] = []
        self._writer, self._numbers = b"", itertools.count()
        self._starting, self._ended = threading.Lock(), threading.Event()
        self._refusal: Error | None = None
        self._failure: Error | None = None
        """The latest reason why something was not stored."""
        self._lost = 0

    def attach(self, source: Source) -> None:
        """Flush `source` at its interval and at the end, until it has stopped and is empty."""
        self._start()
        self._sources[source] = time.monotonic() + source.flush_every
        if self._refusal:
            source.stop(self._refusal)
        self._inbox.put(None)

    def attach_net(self, net: Net) -> None:
        self.attach(net)
        NETS[net] = self

    def submit(self, model: str, plan: Plan[Any]) -> None:
        """Run `plan` in the background. Its errors are logged, and `close` waits for it."""
        self._start()
        self._unawaited.add(job := _Job(model, plan))
        self._inbox.put(job)

    def release(self, source: Source, error: Error) -> None:
        """Stop `source` with `error`, and flush what it holds in the background."""
        source.stop(error)
        self._inbox.put(_Job(source.model, source.flushing(), source=source))

    def run(self, model: str, plan: Plan[T], seconds: float = math.inf) -> Plan[T]:
        """Run `plan` on the queue's thread and wait for it, for at most `seconds` or the timeout.

        If the wait fails, the plan goes on.
        """
        self._start()
        job, extra_seconds = _Job(model, plan), min(_RETRY_SECONDS, seconds - self._main.timeout)
        yield Call(_Wait(job, self._inbox, self._timed_out), extra_seconds)
        return job.result  # type: ignore[no-any-return]

    def nets(self, model: str | None) -> list[Net]:
        """Return this process's nets at the same address, for `model` or for any."""
        address = self._main.endpoint.address
        return [
            net
            for net, queue in NETS.copy().items()
            if model in (None, net.model) and queue._main.endpoint.address == address
        ]

    def flush_nets(self, model: str | None) -> Plan[None]:
        """Wait until `nets` have stored their batches.

        A net that the server refuses says so itself, and another client's trouble is its own.
        """
        for net in self.nets(model):
            try:
                yield from net.draining()
            except Error as error:
                if net in self._sources and is_retryable(error):
                    raise

    def begin_closing(self) -> None:
        """Stop every source. The thread ends once it has flushed them."""
        self._refusal = self._refusal or FailedPrecondition("the client is closed", "CLIENT_CLOSED")
        for source in list(self._sources):
            source.stop(self._refusal)
        self._inbox.put(None)

    def close(self, began: float | None = None) -> None:
        """Flush everything within the client's timeout, counted from `began`, or raise."""
        self.begin_closing()
        if not (connection := self._connection) or self not in _RUNNING:
            return
        deadline = (began or time.monotonic()) + self._main.timeout
        if self._unsent() and not self._ended.wait(
            min(deadline - time.monotonic(), _QUIET_SECONDS)
        ):
            if (left := deadline - time.monotonic()) > 0:
                _logger.warning(_STILL_STORING, left, self._unsent(), self._main.endpoint.address)
            self._ended.wait(left)
        lost, failure = self._unsent() + self._lost, self._failure or self._timed_out()
        _RUNNING.discard(self)
        connection.close()
        if lost:
            message = f"the client closed with {lost} batches that may not be stored: {failure}"
            raise type(failure)(message, failure.reason)

    def disown(self) -> None:
        """Refuse everything in a forked child, which has no thread. The parent flushes."""
        message = "this was inherited through fork: connect and open it again in each process"
        self._refusal, self._inbox = FailedPrecondition(message, "FORKED"), SimpleQueue()
        self.begin_closing()

    def _start(self) -> None:
        if self._refusal:
            raise self._refusal.copy()
        if self._connection:
            return
        with self._starting:
            if not self._connection:
                self._writer = secrets.token_bytes(16)  # Only now, as a fork must not share it.
                self._connection = connection = self._main.sibling()
                _RUNNING.add(self)
                threading.Thread(
                    target=self._serve, args=(connection,), name="bnserve-queue", daemon=True
                ).start()

    def _unsent(self) -> int:
        return len(self._unawaited) + sum(source.unsent for source in list(self._sources))

    def _timed_out(self) -> Error:
        address, waited = self._main.endpoint.address, f"{self._main.timeout:g} s"
        if self._connection and self._connection.is_open:
            return DeadlineExceeded(f"the server at {address} took over {waited}")
        return Unavailable(f"no bnserve server at {address} for {waited}")

    def _serve(self, connection: Connection) -> None:
        while self in _RUNNING and (not self._refusal or self._jobs or self._unsent()):
            self._gather()
            connection.timeout, blocked = self._main.timeout, dict[str, Error]()
            for job in self._jobs.copy():
                if error := blocked.get(job.model) or self._advance(connection, job):
                    blocked[job.model] = self._failure = error
                    _notify(job, error.copy())
            for model, error in blocked.items():
                _logger.warning("could not write to %r, and will try again: %s", model, error)
        for source in self._sources.copy():
            NETS.pop(cast(Net, source), None)
        self._ended.set()
        if not self._lost:
            _RUNNING.discard(self)
        connection.close()
        while not self._inbox.empty():
            if late := self._inbox.get():
                _notify(late, FailedPrecondition("the client is closed", "CLIENT_CLOSED"))

    def _gather(self) -> None:
        """Wait for work, and add to the jobs what has come in and what has fallen due."""
        retry_at = time.monotonic() + _RETRY_SECONDS if self._jobs or self._refusal else math.inf
        wake_at = min([retry_at, *self._sources.copy().values()])
        seconds = max(wake_at - time.monotonic(), 0) if wake_at < math.inf else None
        with contextlib.suppress(Empty):
            arrivals = [self._inbox.get(timeout=seconds)]
            arrivals += (self._inbox.get() for _ in range(self._inbox.qsize()))
            self._jobs += filter(None, arrivals)
        now, busy = time.monotonic(), {job.source for job in self._jobs}
        for source, due in self._sources.copy().items():
            if source.is_stopped and not source.unsent:
                del self._sources[source]
                NETS.pop(cast(Net, source), None)
            elif due <= now or source.is_stopped:
                least = _RETRY_SECONDS if source in busy else _SHORTEST_INTERVAL
                self._sources[source] = now + max(source.flush_every, least)
                if source not in busy:
                    self._jobs.append(_Job(source.model, source.flushing(), source=source))

    def _advance(self, connection: Connection, job: _Job) -> Error | None:
        """Run a job as far as it goes. Return the error of a write that must be sent again."""
        unsent = job.source.unsent if job.source else 1
        try:
            while True:
                call = job.call = job.call or next(job.plan)
                if call.is_write:
                    self._number(call)
                try:
                    threads.Sent(connection, call).wait()
                except Error as error:
                    call.outcome = error
                outcome = call.outcome
                if call.is_write and isinstance(outcome, Error) and is_retryable(outcome):
                    return outcome
                job.call = resume(job.plan, call)
        except StopIteration as end:
            job.result = end.value
            _notify(job, None)
        except Exception as error:
            if not _notify(job, error):
                self._report(job, error, unsent)
        self._jobs.remove(job)
        self._unawaited.discard(job)
        return None

    def _report(self, job: _Job, error: Exception, unsent: int) -> None:
        if self._refusal and unsent and isinstance(error, Error):
            self._lost, self._failure = self._lost + unsent, error.copy()
        if self in _RUNNING:
            _logger.warning("could not bring %r up to date: %s", job.model, error)

    def _number(self, call: Call) -> None:
        write = call.message.write
        if write.writer:
            write.resent = True
            return
        waiting = (job.call.message.write for job in self._jobs if job.call)
        write.writer, write.number = self._writer, next(self._numbers)
        write.settled = min(other.number for other in waiting if other.writer)
        write.first_sent = time.time()


class _Wait:
    """Lets a driver wait for a job as it does for a call."""

    def __init__(
        self, job: _Job, inbox: SimpleQueue[_Job | None], timed_out: Callable[[], Error]
    ) -> None:
        self._job, self._inbox, self._timed_out = job, inbox, timed_out

    def submit(self, call: Call, deadline: float = 0.0) -> None:
        self._job.waiter = call
        self._inbox.put(self._job)

    def abandon(self, call: Call) -> None:
        self._job.waiter = None

    def time_out(self, call: Call) -> Error:
        self.abandon(call)
        return self._timed_out()


def _notify(job: _Job, error: Exception | None) -> bool:
    """Tell a job's waiter how it went. Return whether there was one."""
    waiter, job.waiter = job.waiter, None
    if waiter:
        waiter.outcome = error or DONE
        waiter.notify()
    return waiter is not None


def _close_all() -> None:
    queues, began = list(_RUNNING), time.monotonic()
    for queue in queues:
        queue.begin_closing()
    for queue in queues:
        try:
            queue.close(began)
        except Error as error:
            _logger.error("%s", error)


def _disown_all() -> None:
    for queue in _RUNNING:
        queue.disown()
    _RUNNING.clear()
    NETS.clear()


def _at_exit(function: Callable[[], None]) -> None:
    """Run `function` at the exit of this process or a child, once its other threads have ended."""
    atexit.register(function)
    _in_child(function)
    # A forked child starts with no finalizers.
    multiprocessing.util.register_after_fork(function, _in_child)


def _in_child(function: Callable[[], None]) -> None:
    """Register a finalizer, as a child runs no `atexit` hook. It runs before threads are joined."""
    multiprocessing.util.Finalize(None, _start_last_thread, (function,), exitpriority=0)


def _start_last_thread(function: Callable[[], None]) -> None:
    if multiprocessing.parent_process():
        threading.Thread(target=_after_threads, args=(function,), name="bnserve-exit").start()


def _after_threads(function: Callable[[], None]) -> None:
    for thread in threading.enumerate():
        if not thread.daemon and thread.name != "bnserve-exit":
            thread.join()
    function()


_RUNNING: set[WriteQueue] = set()
NETS: dict[Net, WriteQueue] = {}
"""Each net of this process that may yet have batches, and its queue."""
_at_exit(_close_all)
os.register_at_fork(after_in_child=_disown_all)
