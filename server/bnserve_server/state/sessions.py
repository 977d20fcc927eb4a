"""Session lookups."""

import asyncio
import math
import time

from bnserve_kernels.errors import NotFound
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.config import Config
from bnserve_server.store.cache import Cache, Name
from bnserve_server.store.committer import Committer
from bnserve_server.store.transaction import Transaction

_FRESH_SECONDS = 1.0
"""How long a cached session is trusted where other servers write to the same store."""
_AWAY_SECONDS = 0.25
"""How long a read may go unanswered before a stale session is served, if that is allowed."""


class Sessions:
    """Finds sessions in the cache of what is committed, or else in the store."""

    def __init__(self, store: Committer, cache: Cache, config: Config) -> None:
        self._store, self._cache, self._config = store, cache, config
        self._freshness = (
            min(_FRESH_SECONDS, config.max_staleness) if store.database.shared else math.inf
        )

    def name(self, ref: pb.SessionRef) -> Name:
        model, layer = ref.model, ref.layer or "default"
        return limits.name(self._config, "model", model), limits.name(self._config, "layer", layer)

    def fresh(self, ref: pb.SessionRef) -> Record | None:
        """Return the session that `ref` names, if that takes no read of the store."""
        return self._cached(ref, self._freshness)

    async def find(self, ref: pb.SessionRef) -> Record | None:
        """Return the session of that name, whatever its id."""
        if session := self._cached(ref, self._freshness):
            return session
        name, delay = self.name(ref), self._store.read_delay
        if delay > _AWAY_SECONDS and (stale := self._cached(ref, self._config.max_staleness)):
            return stale
        if delay == math.inf:
            # A stream starts its calls in turn, so their waits would add up.
            raise self._store.unreachable()
        read = self._store.read(lambda transaction: transaction.session(*name))
        if self._cached(ref, self._config.max_staleness):
            await asyncio.wait([read], timeout=_AWAY_SECONDS - delay)
            if not read.done() and (stale := self._cached(ref, self._config.max_staleness)):
                return stale
        return await read

    async def get(self, ref: pb.SessionRef) -> Record:
        """Return the session that `ref` names, or raise `NotFound`."""
        return _identified(await self.find(ref), ref.model, ref.layer or "default", ref.id)

    def _cached(self, ref: pb.SessionRef, max_age: float) -> Record | None:
        if entry := self._cache.use((ref.model, ref.layer or "default")):
            session, read_at = entry
            if (
                ref.id in ("", session.id)
                and ref.min_version <= session.state.version
                and time.monotonic() - read_at < max_age
            ):
                return session
        return None


def current(transaction: Transaction, model: str, layer: str, id: str) -> Record:
    """Return a session as the transaction sees it, or raise `NotFound`."""
    return _identified(transaction.session(model, layer), model, layer, id)


def _identified(session: Record | None, model: str, layer: str, id: str) -> Record:
    if session is not None and id in ("", session.id):
        return session
    advice = "check its name with `bnserve ls MODEL`, or give its channels to create it"
    problem = "was deleted" if id else f"does not exist: {advice}"
    raise NotFound(f"the session {model[:300]!r}/{layer[:300]!r} {problem}", "NO_SESSION")
