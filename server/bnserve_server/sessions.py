"""Finding sessions: in a cache of what is committed, or else in the store."""

import functools
import math
import time

from bnserve_kernels.errors import NotFound
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.budget import Budget
from bnserve_server.config import Config
from bnserve_server.metrics import Metrics
from bnserve_server.store import rows
from bnserve_server.store.committer import Committer
from bnserve_server.store.transaction import LIVE, Key, Transaction

Name = tuple[str, str]
"""(model, layer)."""

_FRESH_SECONDS = 1.0
"""How long a cached session is trusted where other servers write to the same store."""


class Sessions:
    def __init__(self, store: Committer, budget: Budget, config: Config, metrics: Metrics) -> None:
        self._store = store
        self._budget = budget
        self._config = config
        self._metrics = metrics
        self._freshness = _FRESH_SECONDS if store.database.shared else math.inf
        self._cache: dict[Name, tuple[Record, float]] = {}
        store.publish = self._publish
        if not store.database.shared:
            store.cached = lambda *name: self._cache.get(name, (None,))[0]

    def name(self, ref: pb.SessionRef) -> Name:
        model, layer = ref.model, ref.layer or "default"
        return limits.name(self._config, "model", model), limits.name(self._config, "layer", layer)

    async def find(self, ref: pb.SessionRef) -> Record | None:
        """The session of that name, whatever its id."""
        name = ref.model, ref.layer or "default"
        if cached := self._cache.get(name):
            session, fresh_until = cached
            if (
                ref.id in ("", session.id)
                and ref.min_version <= session.state.version
                and time.monotonic() < fresh_until
            ):
                self._budget.touch(name)
                return session
        name = self.name(ref)
        return await self._store.read(lambda transaction: transaction.session(*name))

    async def get(self, ref: pb.SessionRef) -> Record:
        return _identified(await self.find(ref), ref.model, ref.layer or "default", ref.id)

    def _publish(self, sessions: dict[Key, Record | None], read_at: float) -> None:
        for (model, snapshot, layer), session in sessions.items():
            name = model, layer
            if snapshot != LIVE:
                continue
            if session is None:
                self._cache.pop(name, None)
                self._budget.drop(name)
            else:
                self._cache[name] = session, read_at + self._freshness
                self._budget.hold(name, rows.size_of(session), functools.partial(self._evict, name))

    def _evict(self, name: Name) -> None:
        self._metrics.evictions["session",] += 1
        del self._cache[name]


def current(transaction: Transaction, model: str, layer: str, id: str) -> Record:
    """A session as a transaction sees it."""
    return _identified(transaction.session(model, layer), model, layer, id)


def _identified(session: Record | None, model: str, layer: str, id: str) -> Record:
    if session is not None and id in ("", session.id):
        return session
    problem = "was deleted" if id else "does not exist; give its channels to create it"
    raise NotFound(f"the session {model[:300]!r}/{layer[:300]!r} {problem}", "NO_SESSION")
