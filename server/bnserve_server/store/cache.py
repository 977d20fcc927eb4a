"""The session cache."""

import functools
from collections import Counter
from collections.abc import Callable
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

    def __init__(
        self, budget: Budget, metrics: Metrics, on_absent: Callable[[str, str], None]
    ) -> None:
        """`on_absent` is told the model and layer of each session that is found to be gone."""
        self._budget, self._metrics, self._on_absent = budget, metrics, on_absent
        self._entries: dict[Name, Entry] = {}
        self._layers = Counter[str]()
        """How many entries each model has."""

    def has_model(self, model: str) -> bool:
        return model in self._layers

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
                self._remove(name)
                self._budget.drop(name)
                self._on_absent(model, layer)
            else:
                self._layers[model] += name not in self._entries
                self._entries[name] = Entry(session, read_at)
                self._budget.hold(name, rows.size_of(session), functools.partial(self._evict, name))

    def _evict(self, name: Name) -> None:
        self._metrics.evictions["session",] += 1
        self._remove(name)

    def _remove(self, name: Name) -> None:
        if self._entries.pop(name, None):
            model, _ = name
            self._layers[model] -= 1
            if not self._layers[model]:
                del self._layers[model]
