"""The SQL of sessions and ranks, written once for both databases."""

import bisect
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bnserve_kernels.errors import ResourceExhausted
from bnserve_kernels.running import State
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.callers import EVERY_MODEL, Caller, Scope
from bnserve_server.config import Config
from bnserve_server.store import rows
from bnserve_server.store.database import Database, Row
from bnserve_server.store.history_table import HistoryTable
from bnserve_server.store.receipt_table import ReceiptTable

LIVE = ""
"""The snapshot name of a model as it is now."""

Key = tuple[str, str, str]
"""(model, snapshot, layer)."""

Cached = Callable[[str, str], Record | None]
"""Returns the session of a model and layer, if it is certain without asking the database."""

_ROWS_PER_SWEEP = 2000


class Arrival(NamedTuple):
    rank: int
    deadline: float
    terms: str
    digest: bytes


def uncached(model: str, layer: str) -> None:
    return None


class Transaction:
    """The store as one group of calls sees it. `flush` writes their changes together.

    A call that raises must have changed nothing, so each does all its checks before its one `put`.
    """

    def __init__(self, database: Database, config: Config, cached: Cached = uncached) -> None:
        self._execute, self._config, self._cached = database.execute, config, cached
        self.now = time.time()
        self.expires = self.now + config.retention_seconds
        """When a row that is stored now has been kept for `retention_seconds`."""
        self.sessions: dict[Key, Record | None] = {}
        """Every session read or written, as it now stands."""
        self.on_commit: list[Callable[[], None]] = []
        """Callbacks to run on the event loop once the transaction is durable."""
        self._changed: set[Key] = set()
        self._damaged: dict[Key, int] = {}
        """The size of each damaged row that was read, for `put` to count if it replaces one."""
        self.receipts = ReceiptTable(database, self.now)
        self.history = HistoryTable(database, config)

    def session(self, model: str, layer: str) -> Record | None:
        key = model, LIVE, layer
        if key not in self.sessions and (session := self._cached(model, layer)):
            self.sessions[key] = session
        elif key not in self.sessions:
            found = self._execute(
                "SELECT summary, checksum, vectors FROM bnserve_sessions "
                "WHERE model = ? AND snapshot = ? AND layer = ?",
                key,
            )
            if not found:
                self.sessions[key] = None
            elif not self._take(key, *found[0]):
                raise rows.damaged(model, layer)
        return self.sessions[key]

    def layers(
        self, model: str, snapshot: str, after: str = "", last: str = ""
    ) -> dict[str, Record | None]:
        """Return a model's layers, or those from `after` to `last`. A damaged one is None."""
        self.flush()
        limit, parameters = ("AND layer <= ?", [last]) if last else ("", [])
        found = self._execute(
            "SELECT layer, summary, checksum, vectors FROM bnserve_sessions "
            f"WHERE model = ? AND snapshot = ? AND layer > ? {limit} ORDER BY layer",
            [model, snapshot, after, *parameters],
        )
        return {layer: self._take((model, snapshot, layer), *columns) for layer, *columns in found}

    def page_end(self, model: str, snapshot: str, after: str, nbytes: int) -> str:
        """Name the last layer past `after` that fits in `nbytes`, or none if all of them do."""
        found = self._execute(
            "SELECT layer, length(vectors) FROM bnserve_sessions "
            "WHERE model = ? AND snapshot = ? AND layer > ? ORDER BY layer",
            [model, snapshot, after],
        )
        totals = list(itertools.accumulate(rows.size_of_row(length) for _, length in found))
        fitting = max(bisect.bisect(totals, nbytes), 1)
        return found[fitting - 1][0] if fitting < len(found) else ""

    def put(
        self, changes: Mapping[Key, Record | None], snapshots: int = 0, caller: Caller | None = None
    ) -> None:
        """Write or delete sessions that have been read, and count `snapshots` more of those.

        A write that can add sessions gives its `caller`, whose `max_bytes` then holds.
        """
        sessions = nbytes = 0
        for key, new in changes.items():
            old = self.sessions.get(key)
            if old is None or new is None or old.id != new.id:
                freed = rows.size_of(old) or self._damaged.get(key, 0)
                sessions += (key[1] == LIVE) * ((new is not None) - bool(freed))
                nbytes += rows.size_of(new) - freed
        if sessions or snapshots or nbytes:
            self._grow((sessions, snapshots, nbytes), caller)
        for key, new in changes.items():
            old = self.sessions.get(key)
            if key[1] == LIVE and old and not (new and new.id == old.id):
                self.receipts.forget_series(old.id)
            self.sessions[key] = new
            self._changed.add(key)
            self._damaged.pop(key, None)

    def successor(self, old: Record, state: State) -> Record:
        """Return the next version of a session, which has `state`."""
        counts = state.count, state.batches, old.state.version + 1, state.primed
        state = State(state.mean, state.variance, state.scale, state.bias, *counts)
        rest = old.frozen, self.now, old.epoch, old.epsilon_assumed
        return Record(old.model, old.layer, old.id, old.settings, state, *rest)

    def summaries(
        self, model: tuple[str, str] | None, scope: Scope, after: Sequence[str], count: int
    ) -> list[Row]:
        """List (model, layer, summary) for one model or snapshot, or for all that is in scope."""
        columns = "SELECT model, layer, summary FROM bnserve_sessions WHERE"
        if model is None:
            within, names = _within(scope)
            rest = f"{within} AND snapshot = '' AND (model, snapshot, layer) > (?, '', ?)"
            order = "ORDER BY model, snapshot, layer LIMIT ?"
            return self._execute(f"{columns} {rest} {order}", [*names, *after, count])
        rest = "model = ? AND snapshot = ? AND layer > ? ORDER BY layer LIMIT ?"
        return self._execute(f"{columns} {rest}", [*model, after[1], count])

    def models(self, scope: Scope, after: Sequence[str], count: int) -> list[Row]:
        """List (model, snapshot, layers) for the models in `scope`."""
        within, names = _within(scope)
        return self._execute(
            f"SELECT model, snapshot, COUNT(*) FROM bnserve_sessions WHERE {within} AND "
            "(model, snapshot) > (?, ?) GROUP BY model, snapshot ORDER BY model, snapshot LIMIT ?",
            [*names, *after, count],
        )

    def totals(self) -> Row:
        """Return the store's totals: (sessions, snapshots, bytes)."""
        return self._execute("SELECT sessions, snapshots, bytes FROM bnserve_store")[0]

    def arrivals(self, round: bytes) -> list[Arrival]:
        found = self._execute(
            "SELECT rank, deadline, terms, digest FROM bnserve_ranks WHERE round = ?", [round]
        )
        return [Arrival(*row) for row in found]

    def arrive(self, round: bytes, arrival: Arrival, shard: bytes) -> None:
        self._execute(
            "INSERT INTO bnserve_ranks (round, expires, rank, deadline, terms, digest, shard) "
            "VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (round, rank) DO UPDATE SET "
            "expires = excluded.expires, deadline = excluded.deadline, terms = excluded.terms, "
            "digest = excluded.digest, shard = excluded.shard",
            [round, max(self.expires, arrival.deadline), *arrival, shard],
        )

    def withdraw(self, round: bytes, rank: int) -> None:
        """Withdraw a rank. Its row stays, so that timeouts name only ranks that never came."""
        sql = "UPDATE bnserve_ranks SET deadline = 0 WHERE round = ? AND rank = ?"
        self._execute(sql, [round, rank])

    def shards(self, round: bytes) -> dict[int, bytes]:
        return dict(self._execute("SELECT rank, shard FROM bnserve_ranks WHERE round = ?", [round]))

    def end_round(self, round: bytes) -> None:
        self._execute("DELETE FROM bnserve_ranks WHERE round = ?", [round])

    def sweep(self) -> bool:
        """Delete some of what has expired, and say whether more is left."""
        more = False
        for table in ("bnserve_receipts", "bnserve_ranks"):
            oldest = f"SELECT expires FROM {table} WHERE expires < ? ORDER BY expires LIMIT ?"
            span = f"SELECT COUNT(*), MAX(expires) FROM ({oldest}) AS oldest"
            [(count, last)] = self._execute(span, [self.now, _ROWS_PER_SWEEP])
            if count and table == "bnserve_receipts":
                self.receipts.forget_numbered(last)
            if count:
                self._execute(f"DELETE FROM {table} WHERE expires <= ?", [last])
            more |= count == _ROWS_PER_SWEEP
        return more

    def flush(self) -> None:
        for key in self._changed:
            if record := self.sessions[key]:
                self._execute(
                    "INSERT INTO bnserve_sessions VALUES (?, ?, ?, ?, ?, ?) "
                    "ON CONFLICT (model, snapshot, layer) DO UPDATE SET "
                    "summary = excluded.summary, checksum = excluded.checksum, "
                    "vectors = excluded.vectors",
                    [*key, *rows.encode(record)],
                )
            else:
                sql = "DELETE FROM bnserve_sessions WHERE model = ? AND snapshot = ? AND layer = ?"
                self._execute(sql, key)
        self._changed.clear()
        self.receipts.flush()

    def _take(self, key: Key, summary: bytes, checksum: int, vectors: bytes) -> Record | None:
        """Decode a row and note that it was read. Return None if it is damaged."""
        if session := rows.decode(summary, checksum, vectors):
            self.sessions[key] = session
        else:
            self._damaged[key] = rows.size_of_row(len(vectors))
        return session

    def _grow(self, growth: tuple[int, int, int], caller: Caller | None) -> None:
        """Add to the totals, or raise at a limit. Their row's lock makes replicas check in turn."""
        add = (
            "UPDATE bnserve_store SET "
            "sessions = sessions + ?, snapshots = snapshots + ?, bytes = bytes + ?"
        )
        self._execute(add, growth)
        try:
            units = "sessions", "snapshots", "stored_bytes"
            for unit, more, total in zip(units, growth, self.totals(), strict=True):
                if more > 0 and total > getattr(self._config, f"max_{unit}"):
                    what = f"a total of {total} {unit.replace('_', ' ')}"
                    raise limits.exceeded(self._config, f"max_{unit}", what)
            if caller:
                self._require_room(caller, growth[2])
        except ResourceExhausted:
            self._execute(add, [-more for more in growth])
            raise

    def _require_room(self, caller: Caller, more: int) -> None:
        """Raise if `more` bytes would take the models in the caller's scope over its limit."""
        if caller.max_bytes is None or more <= 0:
            return
        self.flush()
        within, names = _within(caller.scope)
        sql = f"SELECT SUM(length(vectors)), COUNT(*) FROM bnserve_sessions WHERE {within}"
        [(vector_bytes, layers)] = self._execute(sql, names)
        stored = rows.size_of_row(vector_bytes or 0, layers)
        if stored + more > caller.max_bytes:
            raise ResourceExhausted(
                f"a total of {stored + more} stored bytes is over the limit of {caller.max_bytes} "
                f"(max-bytes=) for the models of the token {caller.name!r}",
                "MAX_SCOPE_BYTES",
            )


def _within(scope: Scope) -> tuple[str, list[str]]:
    """Return the SQL condition that `model` is in `scope`, and its parameters."""
    if scope is EVERY_MODEL:
        return "TRUE", []
    names = sorted(scope.names)
    terms = [f"model IN ({', '.join('?' * len(names))})"] if names else []
    for prefix in scope.prefixes:
        terms.append("model >= ? AND model < ?")
        names += prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1)
    return f"({' OR '.join(terms)})", names
