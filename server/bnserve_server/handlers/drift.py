"""The GetDrift handler."""

from bnserve_kernels.errors import NotFound
from bnserve_protos import v1 as pb
from bnserve_server import limits
from bnserve_server.context import CallContext
from bnserve_server.services import Services
from bnserve_server.store.transaction import LIVE

_BYTES_PER_CHANNEL = 32


async def get_drift(
    services: Services,
    call: CallContext,
    request: pb.GetDriftRequest,
    response: pb.GetDriftResponse,
) -> None:
    model = limits.name(services.config, "model", request.model)
    samples = services.drift.samples_of(model)
    if not samples and not await services.store.read(
        lambda transaction: transaction.summaries((model, LIVE), call.caller.scope, ("", ""), 1)
    ):
        raise NotFound(f"the model {model!r} does not exist", "NO_MODEL")
    async for layer, sample in call.paced(samples):
        worst = sample.worst_channels(request.channels)
        await call.admit_reply(_BYTES_PER_CHANNEL * len(worst))
        response.layers.add(layer=layer, score=sample.score, batches=sample.batches, channels=worst)
