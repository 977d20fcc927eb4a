"""ObserveMany: the moments that a client has gathered for a model's layers, in one commit."""

import dataclasses

from bnserve_kernels import checks
from bnserve_kernels.arrays import Vector
from bnserve_kernels.conventions import Choices
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Moments, reshaped
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import writing
from bnserve_server.services import Services
from bnserve_server.store.transaction import Transaction


@dataclasses.dataclass(slots=True)
class _Observation:
    layer: str
    id: str
    epoch: int
    known_version: int | None
    batch: Moments
    batches: int
    overrides: Choices

    def find(self, transaction: Transaction, model: str) -> Record | None:
        session = transaction.session(model, self.layer)
        return session if session and session.id == self.id else None


async def observe_many(
    services: Services,
    call: CallContext,
    request: pb.ObserveManyRequest,
    response: pb.ObserveManyResponse,
) -> Later:
    model = limits.name(services.config, "model", request.model)
    for message in request.observations:
        limits.name(services.config, "layer", message.layer)
        limits.channels(services.config, (int(checks.count("channels", message.channels, ())),))
    channels = sum(message.channels for message in request.observations)
    await call.admit(writing.BYTES_A_CHANNEL * channels)
    await call.receive()
    # A copy, which cannot turn negative in shared memory once it is checked.
    moments = call.vector("moments", request.moments, (2 * channels,)).copy()
    observations = _parse(call, request, moments)
    write = services.receipts.identify(
        call, (model, ""), request.request_id, lambda: writing.digest_of(call, request)
    )

    def run(transaction: Transaction) -> tuple[bytes, dict[str, Record]]:
        if receipt := write.find_receipt(transaction):
            services.updates.count_replay(transaction)
            answer = pb.ObserveManyResponse.FromString(receipt.answer)
        else:
            answer = pb.ObserveManyResponse(
                updates=_apply(services, transaction, model, observations)
            )
            write.record(transaction, answer.SerializeToString())
        unknown = {
            session.layer: session
            for observation, update in zip(observations, answer.updates, strict=True)
            if (session := observation.find(transaction, model))
            and not (update.updated and observation.known_version == session.state.version - 1)
        }
        return answer.SerializeToString(), unknown

    committed = services.receipts.submit(write, run, (model,))

    async def finish() -> None:
        answer, unknown = await call.committed(committed)
        response.MergeFromString(answer)
        for session in unknown.values():
            values.put_record(call.writer, response.sessions.add(), session)

    return finish


def _parse(
    call: CallContext, request: pb.ObserveManyRequest, moments: Vector
) -> list[_Observation]:
    observations, start = [], 0
    for message in request.observations:
        size, overrides = message.channels, {}
        mean, variance = moments[start : start + size], moments[start + size : start + 2 * size]
        start += 2 * size
        checks.not_negative("variance", variance)
        if message.averaging or message.HasField("decay"):
            settings = pb.Settings(averaging=message.averaging)
            if message.HasField("decay"):
                settings.decay = message.decay
            overrides = values.take_choices(settings)
        observations.append(
            _Observation(
                message.layer,
                message.id,
                message.epoch,
                message.known_version if message.HasField("known_version") else None,
                Moments(values.take_count(call, message.count, (size,)), mean, variance),
                int(checks.count("batches", message.batches, ())) or 1,
                overrides,
            )
        )
    return observations


def _apply(
    services: Services, transaction: Transaction, model: str, observations: list[_Observation]
) -> list[pb.Update]:
    for observation in observations:
        _check(observation, observation.find(transaction, model))
    updates = []
    for observation in observations:
        session = observation.find(transaction, model)
        if session is None:
            update = pb.Update(skipped=pb.SKIP_STALE)
        elif session.epoch != observation.epoch:
            update = services.updates.skip(transaction, session, pb.SKIP_STALE)
        else:
            settings = session.settings
            if observation.overrides:
                settings = dataclasses.replace(settings, **observation.overrides)
            batch = reshaped(observation.batch, settings.channels)
            update, _ = services.updates.apply(
                transaction, session, batch, observation.batches, settings
            )
        updates.append(update)
    return updates


def _check(observation: _Observation, session: Record | None) -> None:
    if session is None or session.epoch != observation.epoch:
        return
    if (size := session.state.mean.size) != observation.batch.mean.size:
        expected = f"{size} for the layer {session.layer!r}"
        raise invalid("channels", expected, observation.batch.mean.size)
    is_pooled = session.settings.averaging == "pooled"
    if observation.batches != 1 and not (is_pooled or observation.overrides):
        raise invalid("batches", "1, unless averaging is pooled or given", observation.batches)
