"""Applying a batch's moments to a session: once, durably, alone or with other ranks."""

import dataclasses
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from bnserve_kernels import running
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Moments
from bnserve_kernels.running import State
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE, NO_ATTACHMENTS
from bnserve_protos.wire.values import Record
from bnserve_server import receipts, sessions
from bnserve_server.config import Config
from bnserve_server.exchange import Exchange
from bnserve_server.metrics import Metrics
from bnserve_server.rendezvous import Rendezvous
from bnserve_server.store.committer import Committer
from bnserve_server.store.transaction import LIVE, Transaction


@dataclass(slots=True)
class Outcome:
    update: pb.Update
    batch: Moments
    """Over every rank."""
    state: State
    """As the update left it. A replay has that mean and variance only if they were asked for."""
    session: Record
    """As it is now, which for a replay may be later."""


Pending = Callable[[], Awaitable[Outcome]]


class Updates:
    """Each method queues its write at once, which fixes its order, and returns a way to wait."""

    def __init__(
        self, store: Committer, rendezvous: Rendezvous, config: Config, metrics: Metrics
    ) -> None:
        self._store = store
        self._rendezvous = rendezvous
        self._config = config
        self._metrics = metrics

    def alone(
        self,
        call: Exchange,
        session: Record,
        batch: Moments,
        request_id: str,
        *,
        batches: int = 1,
        with_running: bool = False,
    ) -> Pending:
        """`with_running` stores the running statistics too, for a replay to normalize with."""
        key = receipts.key(self._config, session.model, session.layer, request_id)
        digest = receipts.digest_of(batch, f"{session.id} {batches} {with_running}")

        def write(transaction: Transaction) -> Outcome:
            if (answer := receipts.recall(transaction, key, digest)) is not None:
                transaction.on_commit.append(self._count_replay)
                return _recalled(transaction, answer, session, batch)
            outcome = self._apply(transaction, session, batch, batches)
            transaction.add_receipt(key, digest, _answer(outcome, with_running, with_batch=False))
            return outcome

        committed = self._store.write(write, (session.model,), key)

        async def wait() -> Outcome:
            return _accepted(await call.committed(committed))

        return wait

    def together(
        self, call: Exchange, session: Record, shard: Moments, sync: pb.Sync, *, update: bool
    ) -> Pending:
        def conclude(transaction: Transaction, batch: Moments) -> tuple[Outcome, bytes]:
            outcome = self._apply(transaction, session, batch, batches=int(update))
            return outcome, _answer(outcome, with_running=True, with_batch=True)

        recall = functools.partial(_recalled, session=session, batch=shard)
        purpose = "updating" if update else "not updating"
        met = self._rendezvous.meet(call, session, sync, shard, purpose, conclude, recall)

        async def wait() -> Outcome:
            return _accepted(await met())

        return wait

    def _apply(
        self, transaction: Transaction, known: Record, batch: Moments, batches: int
    ) -> Outcome:
        """With no `batches`, only look."""
        session = sessions.current(transaction, known.model, known.layer, known.id)
        update = pb.Update()
        if batches:
            settings = session.settings
            state = (
                "frozen"
                if session.frozen
                else running.update(session.state, settings, batch, batches)
            )
            if isinstance(state, State):
                session = transaction.successor(session, state=state)
                transaction.put({(session.model, LIVE, session.layer): session})
                update.updated, update.degenerate = True, running.is_degenerate(settings, batch)
            else:
                update.skipped = values.SKIP_CODES[state]
            transaction.on_commit.append(functools.partial(self._count, session, update))
        update.version = session.state.version
        return Outcome(update, batch, session.state, session)

    def _count(self, session: Record, update: pb.Update) -> None:
        labels = self._metrics.labels_of(session)
        if update.updated:
            self._metrics.updates[labels] += 1
            self._metrics.last_update[labels] = session.written_at
        else:
            self._metrics.skipped[*labels, values.SKIP_NAMES[update.skipped]] += 1

    def _count_replay(self) -> None:
        self._metrics.replays[()] += 1


def _answer(outcome: Outcome, with_running: bool, with_batch: bool) -> bytes:
    answer = pb.ObserveResponse(update=outcome.update)
    if with_batch:
        values.put_moments(INLINE, answer.moments, outcome.batch)
    if with_running:
        fields = {name: getattr(outcome.state, name) for name in ("mean", "variance", "primed")}
        values.put_fields(INLINE, answer.session.state, fields)
    return answer.SerializeToString()


def _recalled(transaction: Transaction, stored: bytes, session: Record, batch: Moments) -> Outcome:
    answer = pb.ObserveResponse.FromString(stored)
    session = sessions.current(transaction, session.model, session.layer, session.id)
    if answer.HasField("moments"):
        batch = values.take_moments(NO_ATTACHMENTS, answer.moments, session.settings.channels)
    scale, bias = transaction.affine_at(session, answer.update.version)
    fields = values.take_fields(NO_ATTACHMENTS, answer.session.state)
    state = dataclasses.replace(session.state, scale=scale, bias=bias, **fields)
    return Outcome(answer.update, batch, state, session)


def _accepted(outcome: Outcome) -> Outcome:
    """Raised only now, so that every rank of a round gets the error and not just the last."""
    if outcome.update.skipped == pb.SKIP_ONE_VALUE:
        expected = "more than one value in each channel, for an unbiased running variance"
        raise invalid("x", expected, "one (averaging='pooled' takes single samples)")
    return outcome
