"""The parts of a server that operations work with, put together."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from bnserve_kernels import machine
from bnserve_kernels.errors import Error
from bnserve_server.budget import Budget, default_total
from bnserve_server.config import Config
from bnserve_server.executor import KernelExecutor
from bnserve_server.kept_inputs import KeptInputs
from bnserve_server.observability.drift import Drift
from bnserve_server.observability.metrics import Metrics
from bnserve_server.state.receipts import Receipts
from bnserve_server.state.rounds import Rounds
from bnserve_server.state.sessions import Sessions
from bnserve_server.state.updates import Updates
from bnserve_server.store.cache import Cache
from bnserve_server.store.committer import Committer
from bnserve_server.store.database import Database
from bnserve_server.store.transaction import Transaction

_TIDY_SECONDS = 1.0


class Services:
    def __init__(self, config: Config, database: Database, reader: Database | None = None) -> None:
        self.config = config
        self.metrics = metrics = Metrics(config)
        self.budget = budget = Budget(config.memory_budget or default_total(machine.memory_limit()))
        self.room = budget.total * 7 // 8
        """How many bytes of state one call can always get, once others have finished."""
        self.kept = KeptInputs(budget, metrics, config.retention_seconds)
        self.executor = KernelExecutor(self.kept, config, metrics)
        cache = Cache(budget, metrics)
        self.store = Committer(database, cache, config, metrics, reader)
        self.sessions = Sessions(self.store, cache, config)
        self.receipts = Receipts(self.store, config)
        self.rounds = Rounds(self.store, self.receipts, config, metrics)
        self.updates = Updates(self.receipts, self.rounds, metrics)
        self.drift = Drift(metrics)

        metrics.budget[()] = budget.total
        metrics.memory.sources["calls",] = lambda: budget.reserved
        metrics.memory.sources["held",] = lambda: budget.held
        metrics.kept.sources[()] = self.kept.__len__

    async def count_store(self) -> None:
        """Bring the store's gauges up to date."""
        totals = await self.store.read(Transaction.totals)
        self.metrics.sessions[()], self.metrics.snapshots[()], self.metrics.stored[()] = totals

    async def housekeep(self) -> None:
        """Do the housekeeping until cancelled. It also shows whether an idle store is up."""
        await asyncio.gather(*map(_repeat, (self._trim, self.count_store, self._sweep)))

    async def _trim(self) -> None:
        self.budget.buffers.trim()

    async def _sweep(self) -> None:
        while await self.store.write(Transaction.sweep, ()):
            pass

    async def close(self) -> None:
        await self.store.close()
        self.executor.close()


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        with contextlib.suppress(Error):  # The committer has logged it.
            await chore()
        await asyncio.sleep(_TIDY_SECONDS)
