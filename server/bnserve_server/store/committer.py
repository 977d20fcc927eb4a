"""Group commit: all that arrives during one transaction goes into the next, in order."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from bnserve_kernels.errors import Error, Unavailable
from bnserve_protos.wire.values import Record
from bnserve_server.config import Config
from bnserve_server.logs import log
from bnserve_server.metrics import Metrics
from bnserve_server.store.database import Database, Interrupted
from bnserve_server.store.transaction import Key, Transaction

T = TypeVar("T")


class _Job(NamedTuple):
    run: Callable[[Transaction], Any]
    models: Collection[str]
    receipt: bytes | None
    future: asyncio.Future[Any]


class Committer:
    """Runs jobs on the database's one thread. Nothing is published or answered before COMMIT."""

    def __init__(self, database: Database, config: Config, metrics: Metrics) -> None:
        self.database = database
        self.publish: Callable[[dict[Key, Record | None], float], None] = lambda *_: None
        """Told of every session that a transaction saw, and of when that began."""
        self._config = config
        self._metrics = metrics
        self._thread = ThreadPoolExecutor(1, "bnserve-store")
        self._reads: list[_Job] = []
        self._writes: list[_Job] = []
        self._working: asyncio.Task[None] | None = None

    def read(self, run: Callable[[Transaction], T]) -> asyncio.Future[T]:
        return self._submit(self._reads, run, (), None)

    def write(
        self, run: Callable[[Transaction], T], models: Collection[str], receipt: bytes | None = None
    ) -> asyncio.Future[T]:
        """Queue a write to `models`. It may run twice, so it must look for its `receipt` first."""
        return self._submit(self._writes, run, models, receipt)

    async def close(self) -> None:
        if self._working:
            await self._working
        self._thread.shutdown()

    def _submit(
        self,
        queue: list[_Job],
        run: Callable[[Transaction], T],
        models: Collection[str],
        receipt: bytes | None,
    ) -> asyncio.Future[T]:
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        queue.append(_Job(run, models, receipt, future))
        if self._working is None:
            self._working = asyncio.create_task(self._work())
        return future

    async def _work(self) -> None:
        # Reads go apart from writes, so that a full disk does not fail them.
        while self._reads or self._writes:
            if self._reads:
                jobs, self._reads = self._reads, []
                await self._settle(jobs, writing=False)
            if self._writes:
                jobs, self._writes = self._writes, []
                await self._settle(jobs, writing=True)
        self._working = None

    async def _settle(self, jobs: list[_Job], writing: bool) -> None:
        loop, began = asyncio.get_running_loop(), time.monotonic()
        try:
            transaction, outcomes = await loop.run_in_executor(
                self._thread, self._persist, jobs, writing
            )
        except Exception as error:
            self._metrics.store_errors[()] += 1
            expected = isinstance(error, Unavailable)
            log(logging.ERROR, "transaction failed", None if expected else error, cause=error)
            outcomes = [_detached(error) for _ in jobs]
        else:
            self.publish(transaction.sessions, began)
            for callback in transaction.on_commit:
                callback()
        for job, outcome in zip(jobs, outcomes, strict=True):
            if job.future.cancelled():
                continue
            if isinstance(outcome, Exception):
                job.future.set_exception(outcome)
                job.future.exception()  # A call cancelled before it awaits this is no error.
            else:
                job.future.set_result(outcome)

    def _persist(self, jobs: list[_Job], writing: bool) -> tuple[Transaction, list[Any]]:
        """Trying again here, and not in the client, keeps writes in their order."""
        deadline, pause = time.monotonic() + self._config.stall_seconds, 0.005
        while True:
            try:
                return self._transact(jobs, writing)
            except BaseException as error:
                self.database.rollback()
                if not isinstance(error, Interrupted) or time.monotonic() + pause > deadline:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 0.5)

    def _transact(self, jobs: list[_Job], writing: bool) -> tuple[Transaction, list[Any]]:
        if writing:
            self.database.begin({model for job in jobs for model in job.models})
        transaction = Transaction(self.database, self._config)
        transaction.read_receipts([job.receipt for job in jobs if job.receipt])
        outcomes = [_attempt(job, transaction) for job in jobs]
        if writing:
            transaction.flush()
            self.database.execute("COMMIT")
        return transaction, outcomes


def _attempt(job: _Job, transaction: Transaction) -> Any:
    """A job's result, or its own error. An error of the database's fails the whole group."""
    try:
        return job.run(transaction)
    except Error as error:
        if error.reason in ("STORE_FAILED", Interrupted.reason):
            raise
        return _detached(error)


def _detached(error: Exception) -> Error:
    """A copy with no traceback, which would hold on to the whole group's tensors."""
    if isinstance(error, Error):
        return type(error)(str(error), error.reason)
    return Error("the store met an internal error")
