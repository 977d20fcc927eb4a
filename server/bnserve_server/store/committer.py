"""Group commit: all that arrives during one transaction goes into the next, in order."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from bnserve_kernels.errors import Error, Unavailable
from bnserve_server.config import Config
from bnserve_server.observability import records
from bnserve_server.observability.logs import log
from bnserve_server.observability.metrics import Metrics
from bnserve_server.store.cache import Cache
from bnserve_server.store.database import Database, Interrupted
from bnserve_server.store.thread import DatabaseThread
from bnserve_server.store.transaction import Key, Transaction, uncached

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.5


class _Job(NamedTuple):
    run: Callable[[Transaction], Any]
    locks: Collection[str]
    receipt_key: bytes | None
    queued_at: float
    future: asyncio.Future[Any]


@dataclass
class _Queue:
    """The waiting reads, or the waiting writes. Apart, a full disk or a lock fails no read."""

    database: Database
    thread: DatabaseThread
    is_writing: bool
    jobs: dict[asyncio.Future[Any], _Job] = field(default_factory=dict)
    """The unanswered jobs, oldest first. Some may be in a transaction."""
    worker: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None
    outage: str = ""
    """Why the database is out of reach, while it is."""
    has_expired: bool = False
    """Whether a job has run out of time since the database last answered."""
    last_failure: str = ""


class Committer:
    """Runs jobs in groups on a database's own thread, and answers none before COMMIT.

    A job that has no answer `stall_seconds` after it was queued fails as `Unavailable`. `reader` is
    a second connection to a shared database.
    """

    def __init__(
        self,
        database: Database,
        cache: Cache,
        config: Config,
        metrics: Metrics,
        reader: Database | None = None,
    ) -> None:
        self.database = database
        self._cache, self._config, self._metrics = cache, config, metrics
        self._overtaken: set[Key] = set()
        """Sessions that writes have published since the present read began."""
        self._is_closing = False
        thread = DatabaseThread("bnserve-store")
        self._writes = _Queue(database, thread, is_writing=True)
        thread = DatabaseThread("bnserve-store-reads") if reader else thread
        self._reads = _Queue(reader or database, thread, is_writing=False)
        for queue in (self._reads, self._writes):
            # A job then has the other half of its time to find a new primary.
            queue.database.limit_statements(config.stall_seconds / 2)
        metrics.store_up[()] = 1

    @property
    def read_delay(self) -> float:
        """How long the oldest read has waited. Infinite from one's timeout to the next answer."""
        if self._reads.has_expired:
            return math.inf
        oldest = next(iter(self._reads.jobs.values()), None)
        return time.monotonic() - oldest.queued_at if oldest else 0.0

    def read(self, run: Callable[[Transaction], T]) -> asyncio.Future[T]:
        """Queue a read, and time it as a phase of the current call."""
        phase, future = records.phase(records.READ), self._submit(self._reads, run, (), None)
        future.add_done_callback(lambda _: phase.end())
        return future

    def write(
        self,
        run: Callable[[Transaction], T],
        locks: Collection[str],
        receipt_key: bytes | None = None,
    ) -> asyncio.Future[T]:
        """Queue a write under `locks`. It may run twice, so it must look for its receipt first."""
        return self._submit(self._writes, run, locks, receipt_key)

    def unreachable(self) -> Unavailable:
        """Return the error for a call that the database has kept waiting too long."""
        cause = self._reads.outage or self._writes.outage
        return Interrupted(
            f"the store cannot be reached within {self._config.stall_seconds:g} s "
            f"(--stall-seconds): {cause}"
        )

    async def close(self) -> None:
        self._is_closing = True
        queues = self._reads, self._writes
        await asyncio.gather(*(queue.worker for queue in queues if queue.worker))
        for queue in queues:
            if queue.timer:
                queue.timer.cancel()
            queue.thread.close()

    def _submit(
        self,
        queue: _Queue,
        run: Callable[[Transaction], T],
        locks: Collection[str],
        receipt_key: bytes | None,
    ) -> asyncio.Future[T]:
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        queue.jobs[future] = _Job(run, locks, receipt_key, time.monotonic(), future)
        queue.worker = queue.worker or asyncio.create_task(self._work(queue))
        queue.timer = queue.timer or loop.call_later(
            self._config.stall_seconds, self._expire, queue
        )
        return future

    def _expire(self, queue: _Queue) -> None:
        """Fail the jobs whose time is up, and set the queue's one timer for the next."""
        queue.timer, due = None, time.monotonic() - self._config.stall_seconds
        if late := list(itertools.takewhile(lambda job: job.queued_at <= due, queue.jobs.values())):
            self._note_outage(queue, queue.outage or "it does not answer")
            queue.has_expired = True
            self._fail(queue, late, self.unreachable())
        if oldest := next(iter(queue.jobs.values()), None):
            left = oldest.queued_at - due
            queue.timer = asyncio.get_running_loop().call_later(left, self._expire, queue)

    async def _work(self, queue: _Queue) -> None:
        """Run transactions until no job is left. Retrying here keeps writes in their order."""
        pause, most = _FIRST_PAUSE, None
        while group := list(itertools.islice(queue.jobs.values(), most)):
            most = None
            try:
                await self._run(queue, group)
                pause = _FIRST_PAUSE
            except Interrupted as error:
                self._note_outage(queue, str(error))
                if self._is_closing:
                    self._fail(queue, list(queue.jobs.values()), self.unreachable())
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            except Unavailable as error:
                self._note_outage(queue, "")
                self._fail(queue, group, error)
            except Exception as error:
                # One job may have left the transaction half changed. Halving the group finds it.
                if len(group) == 1:
                    self._fail(queue, group, error)
                else:
                    most = len(group) // 2
        queue.worker = None

    async def _run(self, queue: _Queue, group: list[_Job]) -> None:
        """Run a group in one transaction, update the cache, and answer its jobs."""
        began = time.monotonic()
        if not queue.is_writing:
            self._overtaken.clear()
        transaction, outcomes = await queue.thread.run(lambda: self._transact(queue, group))
        self._note_outage(queue, "")
        queue.last_failure = ""
        self._metrics.lost_commits[()] = self.database.lost_commits
        seen = transaction.sessions
        if not queue.is_writing:
            seen = {key: session for key, session in seen.items() if key not in self._overtaken}
        elif self._reads.worker:
            self._overtaken.update(seen)
        self._cache.publish(seen, began)
        for callback in transaction.on_commit:
            try:
                callback()
            except Exception as error:  # The writes are stored, and must be answered as such.
                log(logging.ERROR, "a step after a commit failed", error)
        for job, outcome in zip(group, outcomes, strict=True):
            _answer(queue, job, outcome)

    def _transact(self, queue: _Queue, group: list[_Job]) -> tuple[Transaction, list[Any]]:
        """Run a group of jobs, on the queue's thread."""
        database = queue.database
        # A write starts after the last was published, so a sole server's cache is exact for it.
        cached = self._cache.session if queue.is_writing and not database.shared else uncached
        try:
            if queue.is_writing:
                database.begin({lock for job in group for lock in job.locks})
            transaction = Transaction(database, self._config, cached)
            transaction.receipts.prefetch([job.receipt_key for job in group if job.receipt_key])
            outcomes = [_attempt(job, transaction) for job in group]
            if queue.is_writing:
                transaction.flush()
                database.commit()
        except BaseException:
            database.rollback()
            raise
        return transaction, outcomes

    def _fail(self, queue: _Queue, jobs: list[_Job], error: Exception) -> None:
        self._metrics.store_errors[()] += 1
        if not isinstance(error, Unavailable):
            log(logging.ERROR, "transaction failed", error, cause=error)
            error = Error("the store met an internal error")
        elif str(error) != queue.last_failure:
            queue.last_failure = str(error)
            log(logging.ERROR, "transaction failed", cause=error)
        for job in jobs:
            _answer(queue, job, error.copy())

    def _note_outage(self, queue: _Queue, cause: str) -> None:
        """Record why the queue cannot reach its database or, with no `cause`, that it can."""
        queue.outage = cause
        queue.has_expired &= bool(cause)
        is_up = not (self._reads.outage or self._writes.outage)
        if is_up != self._metrics.store_up[()]:
            self._metrics.store_up[()] = int(is_up)
            if is_up:
                log(logging.INFO, "store up", store=self.database.location)
            else:
                log(logging.WARNING, "store down", store=self.database.location, cause=cause)


def _answer(queue: _Queue, job: _Job, outcome: Any) -> None:
    queue.jobs.pop(job.future, None)
    if job.future.done():
        return
    if isinstance(outcome, Exception):
        job.future.set_exception(outcome)
        job.future.exception()  # A call cancelled before it awaits this is no error.
    else:
        job.future.set_result(outcome)


def _attempt(job: _Job, transaction: Transaction) -> Any:
    """Return a job's result, or its own error. An error of the database's fails the whole group."""
    try:
        return job.run(transaction)
    except Error as error:
        if error.reason in ("STORE_FAILED", Interrupted.reason):
            raise
        return error.copy()
