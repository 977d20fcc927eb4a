"""Group commit: all that arrives during one transaction goes into the next, in order."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from bnserve_kernels.errors import Error, Unavailable
from bnserve_protos.wire.values import Record
from bnserve_server.config import Config
from bnserve_server.logs import log
from bnserve_server.metrics import Metrics
from bnserve_server.store.database import Database, Interrupted
from bnserve_server.store.transaction import Cached, Key, Transaction, uncached

T = TypeVar("T")


class _Job(NamedTuple):
    run: Callable[[Transaction], Any]
    models: Collection[str]
    receipt: bytes | None
    future: asyncio.Future[Any]


@dataclass
class _Lane:
    """Reads go apart from writes, so that a full disk or a locked model does not fail them."""

    database: Database
    thread: ThreadPoolExecutor
    is_writing: bool
    jobs: list[_Job] = field(default_factory=list)
    worker: asyncio.Task[None] | None = None


class Committer:
    """Runs jobs on a database's own thread. Nothing is published or answered before COMMIT."""

    def __init__(
        self, database: Database, config: Config, metrics: Metrics, reader: Database | None = None
    ) -> None:
        """`reader` is a second connection to a shared database."""
        self.database = database
        self.publish: Callable[[dict[Key, Record | None], float], None] = lambda *_: None
        """Told of every session that a transaction saw, and of when that began."""
        self.cached: Cached = uncached
        """Asked by writes alone, each of which starts after the last has been published."""
        self._overtaken: set[Key] = set()
        """Sessions that writes have published since the present read began."""
        self._config = config
        self._metrics = metrics
        thread = ThreadPoolExecutor(1, "bnserve-store")
        self._writes = _Lane(database, thread, is_writing=True)
        thread = ThreadPoolExecutor(1, "bnserve-store-reads") if reader else thread
        self._reads = _Lane(reader or database, thread, is_writing=False)

    def read(self, run: Callable[[Transaction], T]) -> asyncio.Future[T]:
        return self._submit(self._reads, run, (), None)

    def write(
        self, run: Callable[[Transaction], T], models: Collection[str], receipt: bytes | None = None
    ) -> asyncio.Future[T]:
        """Queue a write to `models`. It may run twice, so it must look for its `receipt` first."""
        return self._submit(self._writes, run, models, receipt)

    async def close(self) -> None:
        lanes = self._reads, self._writes
        await asyncio.gather(*(lane.worker for lane in lanes if lane.worker))
        for lane in lanes:
            lane.thread.shutdown()

    def _submit(
        self,
        lane: _Lane,
        run: Callable[[Transaction], T],
        models: Collection[str],
        receipt: bytes | None,
    ) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        lane.jobs.append(_Job(run, models, receipt, future))
        lane.worker = lane.worker or asyncio.create_task(self._work(lane))
        return future

    async def _work(self, lane: _Lane) -> None:
        while lane.jobs:
            jobs, lane.jobs = lane.jobs, []
            for job, outcome in zip(jobs, await self._outcomes(lane, jobs), strict=True):
                _resolve(job.future, outcome)
        lane.worker = None

    async def _outcomes(self, lane: _Lane, jobs: list[_Job]) -> list[Any]:
        loop, began = asyncio.get_running_loop(), time.monotonic()
        if not lane.is_writing:
            self._overtaken.clear()
        try:
            transaction, outcomes = await loop.run_in_executor(
                lane.thread, self._persist, lane, jobs
            )
        except Exception as error:
            self._metrics.store_errors[()] += 1
            expected = isinstance(error, Unavailable)
            log(logging.ERROR, "transaction failed", None if expected else error, cause=error)
            failure = (
                error if isinstance(error, Error) else Error("the store met an internal error")
            )
            return [failure.copy() for _ in jobs]
        seen = transaction.sessions
        if not lane.is_writing:
            seen = {key: session for key, session in seen.items() if key not in self._overtaken}
        elif self._reads.worker:
            self._overtaken.update(seen)
        self.publish(seen, began)
        for callback in transaction.on_commit:
            callback()
        return outcomes

    def _persist(self, lane: _Lane, jobs: list[_Job]) -> tuple[Transaction, list[Any]]:
        """Trying again here, and not in the client, keeps writes in their order."""
        deadline, pause = time.monotonic() + self._config.stall_seconds, 0.005
        while True:
            try:
                return self._transact(lane, jobs)
            except BaseException as error:
                lane.database.rollback()
                if not isinstance(error, Interrupted) or time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 0.5)

    def _transact(self, lane: _Lane, jobs: list[_Job]) -> tuple[Transaction, list[Any]]:
        if lane.is_writing:
            lane.database.begin({model for job in jobs for model in job.models})
        cached = self.cached if lane.is_writing else uncached
        transaction = Transaction(lane.database, self._config, cached)
        transaction.read_receipts([job.receipt for job in jobs if job.receipt])
        outcomes = [_attempt(job, transaction) for job in jobs]
        if lane.is_writing:
            transaction.flush()
            lane.database.execute("COMMIT")
        return transaction, outcomes


def _resolve(future: asyncio.Future[Any], outcome: Any) -> None:
    if future.cancelled():
        return
    if isinstance(outcome, Exception):
        future.set_exception(outcome)
        future.exception()  # A call cancelled before it awaits this is no error.
    else:
        future.set_result(outcome)


def _attempt(job: _Job, transaction: Transaction) -> Any:
    """A job's result, or its own error. An error of the database's fails the whole group."""
    try:
        return job.run(transaction)
    except Error as error:
        if error.reason in ("STORE_FAILED", Interrupted.reason):
            raise
        return error.copy()
