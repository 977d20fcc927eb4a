"""The session cache."""

import functools
from typing import NamedTuple

from bnserve_protos.wire.values import Record
from bnserve_server.budget import Budget
from bnserve_server.observability.metrics import Metrics
from bnserve_server.store import rows
from bnserve_server.store.transaction import LIVE, Key

Name = tuple[str, str]
"""(model, layer)."""


class Entry(NamedTuple):
    session: Record
    read_at: float
    """When the transaction that last saw the session began, on the monotonic clock."""


class Cache:
    """Keeps committed sessions in memory, within the budget."""

    def __init__(self, budget: Budget, metrics: Metrics) -> None:
        self._budget, self._metrics = budget, metrics
        self._entries: dict[Name, Entry] = {}

    def use(self, name: Name) -> Entry | None:
        """Return a session's entry, which becomes the last to be evicted."""
        if entry := self._entries.get(name):
            self._budget.touch(name)
        return entry

    def session(self, model: str, layer: str) -> Record | None:
        """Return a cached session, however old. Any thread may call this."""
        entry = self._entries.get((model, layer))
        return entry.session if entry else None

    def publish(self, sessions: dict[Key, Record | None], read_at: float) -> None:
        """Take in the sessions that a transaction saw."""
        for (model, snapshot, layer), session in sessions.items():
            name = model, layer
            if snapshot != LIVE:
                continue
            if session is None:
                self._entries.pop(name, None)
                self._budget.drop(name)
            else:
                self._entries[name] = Entry(session, read_at)
                self._budget.hold(name, rows.size_of(session), functools.partial(self._evict, name))

    def _evict(self, name: Name) -> None:
        self._metrics.evictions["session",] += 1
        del self._entries[name]
