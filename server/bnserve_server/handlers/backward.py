"""Backward: gradient sums → input gradient, with the other ranks' sums added between if asked."""

from typing import Any

import bnserve_kernels as kernels
from bnserve_kernels import checks
from bnserve_kernels.errors import InvalidArgument
from bnserve_kernels.results import GradientSums
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import inputs
from bnserve_server.services import Services


def writes(request: pb.BackwardRequest) -> bool:
    return request.HasField("sync")


async def backward(
    services: Services,
    call: CallContext,
    request: pb.BackwardRequest,
    response: pb.BackwardResponse,
) -> Later:
    synced = request.HasField("sync")
    if synced and (not request.training or request.recenter or request.HasField("sums")):
        raise InvalidArgument("sync: it needs training, and cannot be used with sums or recenter")
    session = await services.sessions.get(request.session) if synced else None
    dy = inputs.spec(services, "dy", request.dy)
    x = inputs.Input(services, call, request, session)
    checks.same_shape("dy", dy.shape, x.spec.shape)
    formula: dict[str, Any] = {
        "epsilon": inputs.epsilon(request),
        "epsilon_outside": request.epsilon_outside,
    }

    alike = dy.matches(x.spec) and not x.is_rearranged
    # Otherwise the kernels work on copies of x, dy and dx, in float64 at worst.
    conversions = 0 if alike else 3 * 8 * dy.size
    await call.admit(x.scratch + conversions, x.spec.result, request.dy if alike else None)
    await call.receive()
    mean, variance, scale = x.required("mean"), x.required("variance"), x.vector("scale")

    async def answer(total: GradientSums | None, own: GradientSums | None = None) -> None:
        gradients = await x.run(
            kernels.backward,
            call.take("dy", request.dy, dy),
            mean,
            variance,
            scale=scale,
            training=request.training,
            sums=total,
            recenter=request.recenter,
            out=x.output(),
            **formula,
        )
        put = call.writer.put
        put(response.dx, gradients.dx)
        put(response.dscale, x.shaped((own or gradients).dscale))
        put(response.dbias, x.shaped((own or gradients).dbias))
        if gradients.dmean is not None and gradients.dvariance is not None:
            put(response.dmean, gradients.dmean)
            put(response.dvariance, gradients.dvariance)

    if session is None:
        given, channels = request.HasField("sums"), x.layout.channel_shape
        await answer(values.take_sums(call, request.sums, channels) if given else None)
        return None

    own = await x.reduce(
        kernels.gradient_sums, call.take("dy", request.dy, dy), mean, variance, **formula
    )
    x.release()
    total = services.rounds.all_reduce(call, session, request.sync, own)

    async def finish() -> None:
        await answer(await total(), own)

    return finish
