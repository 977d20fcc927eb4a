"""Where the ranks of a sync group meet: in the store, so across restarts and replicas too.

Each rank leaves its shard's moments or sums. The last merges them in rank order and stores the
result as the round's receipt, in the same transaction as any update.
"""

import asyncio
import functools
import operator
import time
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import Shape
from bnserve_kernels.errors import Conflict, DeadlineExceeded, Error, invalid
from bnserve_kernels.results import Count, GradientSums, Moments
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.config import Config
from bnserve_server.context import CallContext
from bnserve_server.observability.metrics import Metrics
from bnserve_server.state import receipts
from bnserve_server.state.receipts import Receipts, WriteId
from bnserve_server.store.committer import Committer
from bnserve_server.store.receipt_table import ROUND, Receipt, size_of
from bnserve_server.store.transaction import Arrival, Transaction

Shard = TypeVar("Shard", Moments, GradientSums)
T = TypeVar("T")

_DEFAULT_TIMEOUT = 60.0
_FIRST_POLL, _SLOWEST_POLL = 0.001, 0.05


class Rounds:
    """Merges the shards of a sync group's ranks, and gives each rank the result."""

    def __init__(
        self, store: Committer, receipts: Receipts, config: Config, metrics: Metrics
    ) -> None:
        self._store, self._receipts, self._config, self._metrics = store, receipts, config, metrics
        self._waiting = weakref.WeakValueDictionary[bytes, asyncio.Future[Any]]()

    def join(
        self,
        call: CallContext,
        session: Record,
        sync: pb.Sync,
        shard: Shard,
        purpose: str,
        conclude: Callable[[Transaction, Shard], tuple[T, bytes, bytes]],
        restore: Callable[[Transaction, bytes], T],
    ) -> Callable[[], Awaitable[T]]:
        """Queue this rank's arrival, and return a way to wait for the round's result.

        `conclude` makes the result from the merged shards, with its receipt's answer and details,
        and `restore` reads those back.
        """
        self._check(sync, shard.count)
        refusal = self._receipts.refusal()
        key = ROUND + f"{session.id}\0{sync.group}\0{sync.round}\0{type(shard).__name__}".encode()
        finished = self._waiting.setdefault(key, asyncio.get_running_loop().create_future())
        terms = f"size {sync.size}, {purpose}"
        deadline = time.time() + (sync.timeout or _DEFAULT_TIMEOUT)
        arrival = Arrival(sync.rank, deadline, terms, receipts.digest_of(shard, terms))
        name = session.model, session.layer
        write = self._receipts.identify(call, name, "", bytes, terms=f"{session.id} {purpose}")
        rank = _Rank(
            key, write, session, sync, arrival, shard, conclude, restore, finished, refusal
        )
        arrived = self._receipts.submit(write, rank.arrive, (session.model,))
        return functools.partial(self._wait, call, rank, arrived)

    def all_reduce(
        self, call: CallContext, session: Record, sync: pb.Sync, shard: GradientSums
    ) -> Callable[[], Awaitable[GradientSums]]:
        """Queue this rank's gradient sums, and return a way to wait for the sum over all ranks."""
        channels = session.settings.channels
        return self.join(
            call,
            session,
            sync,
            shard,
            "gradients",
            conclude=lambda _, total: (total, b"", _encode(total)),
            restore=lambda _, answer: _decode(answer, shard, channels),
        )

    async def _wait(
        self, call: CallContext, rank: "_Rank[Any, T]", arrived: asyncio.Future[T | None]
    ) -> T:
        result = await call.committed(arrived)
        if result is not None:
            return result
        began, is_over_limit = time.monotonic(), len(self._waiting) > self._config.max_sync_groups
        with call.waiting_for_ranks():
            result = None if is_over_limit else await self._await_result(rank)
            if result is None:
                result = await self._store.write(rank.leave, (rank.session.model,), rank.key)
            self._metrics.sync_wait.observe((), time.monotonic() - began)
            if result is None and is_over_limit:
                what = "the number of waiting rounds"
                raise limits.exceeded(self._config, "max_sync_groups", what)
            if result is None:
                self._metrics.sync_timeouts[()] += 1
                message = f"{rank} timed out waiting for {rank.missing}, and updated nothing"
                raise DeadlineExceeded(message, "SYNC_TIMEOUT")
            return result

    async def _await_result(self, rank: "_Rank[Any, T]") -> T | None:
        """Wait for the round until the rank's deadline. Poll, if another replica may finish it."""
        polling, pause = self._store.database.shared, _FIRST_POLL
        while (left := rank.arrival.deadline - time.time()) > 0:
            await asyncio.wait([rank.finished], timeout=min(pause, left) if polling else left)
            if rank.finished.done():
                return rank.finished.result()
            if polling and (result := await self._store.read(rank.read_result)) is not None:
                return result
            pause = min(1.25 * pause, _SLOWEST_POLL)
        return None

    def _check(self, sync: pb.Sync, count: Count) -> None:
        limits.name(self._config, "sync.group", sync.group)
        checks.number("sync.timeout", sync.timeout, at_most=1e6)
        if sync.size > self._config.max_sync_size:
            raise limits.exceeded(self._config, "max_sync_size", f"a sync size of {sync.size}")
        if sync.size < 1:
            raise invalid("sync.size", "at least 1", sync.size)
        if not 0 <= sync.rank < sync.size:
            raise invalid("sync.rank", f"0 to {sync.size - 1}", sync.rank)
        if np.any(count > (most := checks.MAX_COUNT // sync.size)):
            raise invalid("count", f"at most {most} on each of {sync.size} ranks", count)


@dataclass
class _Rank(Generic[Shard, T]):
    """One rank's steps in the store. Each returns the round's result, if there is one yet."""

    key: bytes
    write: WriteId
    session: Record
    sync: pb.Sync
    arrival: Arrival
    shard: Shard
    conclude: Callable[[Transaction, Shard], tuple[T, bytes, bytes]]
    restore: Callable[[Transaction, bytes], T]
    finished: asyncio.Future[T]
    refusal: Error | None
    missing: str = ""
    stored_bytes: int = 0

    def __str__(self) -> str:
        return f"rank {self.sync.rank} of sync group {self.sync.group!r}, round {self.sync.round},"

    def read_result(self, transaction: Transaction) -> T | None:
        receipt = transaction.receipts.get(self.key)
        if receipt is None:
            return None
        start = self.arrival.rank * receipts.DIGEST_BYTES
        stored = receipt.digest[start : start + receipts.DIGEST_BYTES]
        if not self.arrival.digest.startswith(stored) or (receipt.digest and not stored):
            raise Conflict(f"{self} differs from what that round finished with", "SYNC_MISMATCH")
        return self.restore(transaction, receipts.whole_answer(receipt))

    def arrive(self, transaction: Transaction) -> T | None:
        is_retry = self.write.find_receipt(transaction) is not None
        if (result := self.read_result(transaction)) is None:
            if self.refusal and not is_retry:
                raise self.refusal
            result = self._join(transaction, is_retry)
        if not is_retry:
            self.write.record(transaction, b"", other_bytes=self.stored_bytes)
        return result

    def _join(self, transaction: Transaction, is_retry: bool) -> T | None:
        mine, arrivals = self.arrival, transaction.arrivals(self.key)
        if is_retry and all(other.rank != mine.rank for other in arrivals):
            raise receipts.retry_expired()  # The round may have finished, and been forgotten.
        present = {other.rank: other for other in arrivals if other.deadline > transaction.now}
        for other in present.values():
            if other.terms != mine.terms:
                message = f"{self} says {mine.terms}, but rank {other.rank} says {other.terms}"
                raise Conflict(message, "SYNC_MISMATCH")
        if present.setdefault(mine.rank, mine).digest != mine.digest:
            raise Conflict(f"{self} has already come with other data", "SYNC_MISMATCH")
        if len(present) < self.sync.size:
            transaction.arrive(self.key, mine, _encode(self.shard))
            return None
        return self._finish(transaction, [present[rank] for rank in sorted(present)])

    def leave(self, transaction: Transaction) -> T | None:
        if (result := self.read_result(transaction)) is not None:
            return result
        others = {other.rank: other.deadline for other in transaction.arrivals(self.key)}
        others.pop(self.arrival.rank, None)
        ranks = [rank for rank in range(self.sync.size) if rank != self.arrival.rank]
        absent = [rank for rank in ranks if rank not in others]
        absent = absent or [rank for rank in ranks if others[rank] <= transaction.now]
        self.missing = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
        transaction.withdraw(self.key, self.arrival.rank)
        return None

    def _finish(self, transaction: Transaction, everyone: list[Arrival]) -> T:
        stored, channels = transaction.shards(self.key), self.session.settings.channels
        shards = [
            self.shard if rank == self.arrival.rank else _decode(stored[rank], self.shard, channels)
            for rank in range(len(everyone))
        ]
        result, answer, details = self.conclude(transaction, functools.reduce(operator.add, shards))
        transaction.end_round(self.key)  # Only now: a write that raises must have changed nothing.
        receipt = Receipt(b"".join(rank.digest for rank in everyone), answer, details)
        transaction.receipts.put(self.key, receipt, transaction.expires)
        self.stored_bytes = size_of(self.key, receipt)
        transaction.on_commit.append(functools.partial(self._announce, result))
        return result

    def _announce(self, result: T) -> None:
        if not self.finished.done():
            self.finished.set_result(result)


def _encode(shard: Moments | GradientSums) -> bytes:
    message = pb.MergeResponse()
    if isinstance(shard, Moments):
        values.put_moments(INLINE, message.moments, shard)
    else:
        values.put_sums(INLINE, message.sums, shard)
    return message.SerializeToString()


def _decode(data: bytes, like: Shard, channels: Shape) -> Shard:
    message = pb.MergeResponse.FromString(data)
    if isinstance(like, Moments):
        return values.take_moments(NO_ATTACHMENTS, message.moments, channels)
    return values.take_sums(NO_ATTACHMENTS, message.sums, channels)
