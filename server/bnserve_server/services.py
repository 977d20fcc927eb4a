"""The wiring of a server's parts."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from bnserve_kernels import machine
from bnserve_kernels.errors import Error
from bnserve_server.budget import Budget, default_total
from bnserve_server.config import Config
from bnserve_server.executor import KernelExecutor
from bnserve_server.kept_inputs import KeptInputs
from bnserve_server.observability.calls import CallReporter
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

_HOUSEKEEPING_SECONDS = 1.0


class Services:
    """Everything that handlers work with: the store, the state, the executor and the budget."""

    def __init__(self, config: Config, database: Database, reader: Database | None = None) -> None:
        self.config = config
        self.budget = budget = Budget(config.memory_budget or default_total(machine.memory_limit()))
        self.metrics = metrics = Metrics(
            config,
            self._memory_used,
            lambda: self.drift.scores(),
            lambda: self.drift.worst_layers(),
        )
        metrics.budget[()] = budget.total
        self.room = budget.total * 7 // 8
        """The most bytes of state that one call can count on reserving, once others finish."""
        self.kept = KeptInputs(budget, metrics, config.retention_seconds)
        self.executor = KernelExecutor(self.kept, config)
        self._cache = cache = Cache(budget, metrics, self._forget)
        self.calls = CallReporter(config, metrics, cache.has_model)
        self.store = Committer(database, cache, config, metrics, reader)
        self.sessions = Sessions(self.store, cache, config)
        self.receipts = Receipts(self.store, config)
        self.rounds = Rounds(self.store, self.receipts, config, metrics)
        self.updates = Updates(self.receipts, self.rounds, metrics)
        self.drift: Drift = Drift(metrics)

    async def _count_store(self) -> None:
        """Bring the store's gauges up to date."""
        totals = await self.store.read(Transaction.totals)
        self.metrics.sessions[()], self.metrics.snapshots[()], self.metrics.stored[()] = totals

    async def housekeep(self) -> None:
        """Trim buffers and sweep the store until cancelled. This also notices an outage."""
        await asyncio.gather(*map(_repeat, (self._trim, self._count_store, self._sweep)))

    def _forget(self, model: str, layer: str) -> None:
        self.drift.forget(model, layer)
        self.metrics.forget(model, layer, is_last=not self._cache.has_model(model))

    def _memory_used(self) -> dict[tuple[str, ...], float]:
        return {("calls",): self.budget.reserved, ("held",): self.budget.held}

    async def _trim(self) -> None:
        self.budget.buffers.trim()

    async def _sweep(self) -> None:
        while await self.store.write(Transaction.sweep, ()):
            pass

    async def close(self) -> None:
        await self.store.close()
        self.executor.close()
        await asyncio.to_thread(self.calls.close)


async def _repeat(task: Callable[[], Awaitable[None]]) -> None:
    while True:
        with contextlib.suppress(Error):  # The committer has logged it.
            await task()
        await asyncio.sleep(_HOUSEKEEPING_SECONDS)
