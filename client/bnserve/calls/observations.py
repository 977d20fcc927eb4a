"""ObserveMany: moments that were gathered in this process, for any of a model's layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bnserve.transport.call import Call, Plan
from bnserve_kernels.conventions import Averaging
from bnserve_kernels.results import Moments
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record


@dataclass(slots=True, eq=False)
class Observation:
    """The moments of some batches, which count only if the session is still in the same epoch."""

    session: Record
    """As it was known when they were gathered."""
    moments: Moments
    batches: int = 1
    averaging: Averaging | None = None
    decay: float | None = None
    """These two stand in for the session's settings."""
    known_version: int | None = None
    """The session is not sent back if this observation is its only write since that version."""


def observe_many(
    model: str, observations: Sequence[Observation]
) -> Plan[tuple[Sequence[pb.Update], dict[str, Record]]]:
    """Apply `observations` in one commit. Return what each did, and the sessions by layer."""
    call = Call()
    request, call.is_write = call.message.observe_many, True
    request.model = model
    for observation in observations:
        session, moments = observation.session, observation.moments
        message = request.observations.add(
            layer=session.layer,
            id=session.id,
            epoch=session.epoch,
            channels=moments.mean.size,
            batches=observation.batches,
            averaging=values.AVERAGING_CODES.get(observation.averaging),
            decay=observation.decay,
            known_version=observation.known_version,
        )
        count = moments.count
        values.put_count(call, message.count, count if isinstance(count, int) else count.ravel())
    vectors = [v for each in observations for v in (each.moments.mean, each.moments.variance)]
    call.put(request.moments, np.concatenate(vectors, axis=None))
    answer = yield call
    response = answer.reply.observe_many
    sessions = {session.layer: values.take_record(answer, session) for session in response.sessions}
    return response.updates, sessions
