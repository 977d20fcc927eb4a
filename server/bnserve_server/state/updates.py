"""The updates of running statistics."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass

import numpy as np

from bnserve_kernels import running
from bnserve_kernels.conventions import Settings
from bnserve_kernels.errors import InvalidArgument, invalid
from bnserve_kernels.results import Moments
from bnserve_kernels.running import VECTORS, State
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record
from bnserve_server.context import CallContext
from bnserve_server.observability.metrics import Metrics
from bnserve_server.state import receipts, sessions
from bnserve_server.state.receipts import Receipts, Series
from bnserve_server.state.rounds import Rounds
from bnserve_server.store.transaction import LIVE, Transaction

Request = pb.ForwardRequest | pb.ObserveRequest | pb.MergeRequest


@dataclass(slots=True)
class Outcome:
    """What a committed update gives back to its call."""

    update: pb.Update
    batch: Moments
    """The moments over every rank."""
    state: State
    """The state that the update left. A replay restores only the vectors that were `needed`."""
    session: Record
    """The session as it is now, which for a replay may be a later version."""


Pending = Callable[[], Awaitable[Outcome]]
"""Waits for a queued update to be committed."""


class Updates:
    """Applies each batch's moments to its session, durably and exactly once."""

    def __init__(self, receipts: Receipts, rounds: Rounds, metrics: Metrics) -> None:
        self._receipts, self._rounds, self._metrics = receipts, rounds, metrics

    def submit(
        self,
        call: CallContext,
        request: pb.ForwardRequest | pb.ObserveRequest,
        session: Record,
        batch: Moments,
        *,
        batches: int = 1,
        needed: Collection[str] = (),
    ) -> Pending:
        """Queue one caller's batch. `needed` names the vectors that a replay normalizes with."""
        series = None
        if request.HasField("sequence"):
            if not request.request_id:
                raise InvalidArgument("request_id: give one with sequence, to name the series")
            series = Series.of(session, request.request_id, request.sequence)
        merges_first = isinstance(request, pb.ForwardRequest) and not request.training
        write = self._receipts.identify(
            call,
            (session.model, session.layer),
            request.request_id,
            lambda: receipts.digest_of(batch, f"{session.id} {batches} {merges_first}"),
            series,
            session.id,
        )

        def run(transaction: Transaction) -> Outcome:
            current = sessions.current(transaction, session.model, session.layer, session.id)
            if receipt := write.find_receipt(transaction):
                self.count_replay(transaction)
                may_be_partial = (series or not needed) and receipt.details is None
                stored = receipt.answer if may_be_partial else receipts.whole_answer(receipt)
                return _restored(stored, current, batch)
            update, current = self.apply(transaction, current, batch, batches)
            write.record(transaction, _answer(update), _vectors(current.state, needed))
            return Outcome(update, batch, current.state, current)

        committed = self._receipts.submit(write, run, (session.model,))
        return lambda: _accepted(call.committed(committed))

    def submit_synced(
        self, call: CallContext, request: Request, session: Record, shard: Moments, *, updates: bool
    ) -> Pending:
        """Queue one rank's shard. If the round `updates`, the merged batch is applied once."""
        sync, series = request.sync, None
        if updates and not isinstance(request, pb.MergeRequest) and request.HasField("sequence"):
            # The ranks agree on this name, and need not on their request ids.
            name = f"{sync.group}\0{sync.round - request.sequence}"
            series = Series.of(session, name, request.sequence)

        def conclude(transaction: Transaction, batch: Moments) -> tuple[Outcome, bytes, bytes]:
            current = sessions.current(transaction, session.model, session.layer, session.id)
            update = pb.Update(version=current.state.version)
            digest = receipts.digest_of(batch, "") if series else b""
            if updates and not (series and series.is_applied(transaction, digest)):
                update, current = self.apply(transaction, current, batch)
                if series:
                    series.advance(transaction, digest)
            merged = pb.ObserveResponse()
            values.put_moments(INLINE, merged.moments, batch)
            details = merged.SerializeToString() + _vectors(current.state, VECTORS)
            return Outcome(update, batch, current.state, current), _answer(update), details

        def restore(transaction: Transaction, stored: bytes) -> Outcome:
            current = sessions.current(transaction, session.model, session.layer, session.id)
            return _restored(stored, current, shard)

        purpose = "updating" if updates else "not updating"
        joined = self._rounds.join(call, session, sync, shard, purpose, conclude, restore)
        return lambda: _accepted(joined())

    def apply(
        self,
        transaction: Transaction,
        session: Record,
        batch: Moments,
        batches: int = 1,
        settings: Settings | None = None,
    ) -> tuple[pb.Update, Record]:
        """Average `batch` into `session`, by its own settings unless others are given."""
        settings = settings or session.settings
        if session.frozen:
            return self.skip(transaction, session, pb.SKIP_FROZEN), session
        state = running.update(session.state, settings, batch, batches)
        if not isinstance(state, State):
            return self.skip(transaction, session, values.SKIP_CODES[state]), session
        session = transaction.successor(session, state)
        transaction.put({(session.model, LIVE, session.layer): session})
        transaction.on_commit.append(functools.partial(self._count_update, session))
        degenerate = running.is_degenerate(settings, batch)
        update = pb.Update(version=session.state.version, updated=True, degenerate=degenerate)
        return update, session

    def skip(self, transaction: Transaction, session: Record, why: pb.Skip.ValueType) -> pb.Update:
        transaction.on_commit.append(functools.partial(self._count_skip, session, why))
        return pb.Update(version=session.state.version, skipped=why)

    def count_replay(self, transaction: Transaction) -> None:
        transaction.on_commit.append(self._count_replay)

    def _count_update(self, session: Record) -> None:
        labels = self._metrics.labels_of(session)
        self._metrics.updates[labels] += 1
        self._metrics.last_update[labels] = session.written_at

    def _count_skip(self, session: Record, why: pb.Skip.ValueType) -> None:
        self._metrics.skipped[*self._metrics.labels_of(session), values.SKIP_NAMES[why]] += 1

    def _count_replay(self) -> None:
        self._metrics.replays[()] += 1


def _answer(update: pb.Update) -> bytes:
    return pb.ObserveResponse(update=update).SerializeToString()


def _vectors(state: State, names: Collection[str]) -> bytes:
    """Serialize the named vectors. A scale or bias that is still at its start is one number."""
    if not names:
        return b""
    answer = pb.ObserveResponse()
    answer.session.state.primed = state.primed
    for name in names:
        vector = getattr(state, name)
        if vector.size > 256 and name in ("scale", "bias") and vector.min() == vector.max():
            vector = vector.reshape(-1)[0, ...]
        INLINE.put(getattr(answer.session.state, name), vector)
    return answer.SerializeToString()


def _restored(stored: bytes, session: Record, batch: Moments) -> Outcome:
    """Rebuild an outcome from its receipt. What that does not hold is as `session` is now."""
    answer, channels = pb.ObserveResponse.FromString(stored), session.settings.channels
    if not answer.HasField("update"):
        answer.update.version = session.state.version
    if answer.HasField("moments"):
        batch = values.take_moments(NO_ATTACHMENTS, answer.moments, channels)
    fields = values.take_fields(NO_ATTACHMENTS, answer.session.state)
    fields |= {name: np.full(channels, fields[name]) for name in fields.keys() & VECTORS}
    return Outcome(answer.update, batch, dataclasses.replace(session.state, **fields), session)


async def _accepted(committed: Awaitable[Outcome]) -> Outcome:
    """Await an outcome, and raise for a batch of one value. Here every rank gets that error."""
    outcome = await committed
    if outcome.update.skipped == pb.SKIP_ONE_VALUE:
        expected = "more than one value in each channel, for an unbiased running variance"
        raise invalid("x", expected, "one (averaging='pooled' takes single samples)")
    return outcome
