"""The calls that work on moments alone: Moments, MomentsBackward, Observe and Merge."""

import bnserve_kernels as kernels
from bnserve_kernels import checks
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Moments
from bnserve_kernels.running import VECTORS
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import inputs
from bnserve_server.services import Services
from bnserve_server.store import rows


async def moments(
    services: Services, call: CallContext, request: pb.MomentsRequest, response: pb.MomentsResponse
) -> None:
    values.put_moments(call.writer, response.moments, await _measure(services, call, request, None))


async def moments_backward(
    services: Services,
    call: CallContext,
    request: pb.MomentsBackwardRequest,
    response: pb.MomentsBackwardResponse,
) -> None:
    x = inputs.Input(services, call, request)
    await call.admit(x.scratch, x.spec.result, None if x.is_rearranged else request.x)
    await call.receive()
    gradients = x.required("dmean"), x.required("dmean_square")
    dx = await x.run(kernels.moments_backward, *gradients, out=x.output())
    call.writer.put(response.dx, dx)


async def observe(
    services: Services, call: CallContext, request: pb.ObserveRequest, response: pb.ObserveResponse
) -> Later:
    session = await services.sessions.get(request.session)
    batches = checks.count("batches", request.batches, ()) or 1
    synced = request.HasField("sync")
    if batches != 1 and (synced or session.settings.averaging != "pooled"):
        raise invalid("batches", "1, unless averaging is pooled and there is no sync", batches)
    if request.HasField("moments"):
        await call.admit()
        await call.receive()
        batch = values.take_moments(call, request.moments, session.settings.channels)
    else:
        batch = await _measure(services, call, request, session)
        call.release()
    if request.return_session:
        await call.admit_reply(2 * rows.size_of(session))
    if synced:
        pending = services.updates.submit_synced(call, request, session, batch, updates=True)
    else:
        needed = VECTORS if request.return_session else ()
        pending = services.updates.submit(
            call, request, session, batch, batches=int(batches), needed=needed
        )

    async def finish() -> None:
        outcome = await pending()
        response.update.CopyFrom(outcome.update)
        if synced:
            values.put_moments(call.writer, response.moments, outcome.batch)
        if request.return_session:
            values.put_record(call.writer, response.session, outcome.session)
            if outcome.update.version != outcome.session.state.version:
                values.put_fields(call.writer, response.state, values.fields_of(outcome.state))

    return finish


async def merge(
    services: Services, call: CallContext, request: pb.MergeRequest, response: pb.MergeResponse
) -> Later:
    session = await services.sessions.get(request.session)
    channels = session.settings.channels
    await call.admit()
    await call.receive()
    if request.HasField("sums"):
        sums = values.take_sums(call, request.sums, channels)
        total = services.rounds.all_reduce(call, session, request.sync, sums)

        async def finish_sums() -> None:
            values.put_sums(call.writer, response.sums, await total())

        return finish_sums

    shard = values.take_moments(call, request.moments, channels)
    pending = services.updates.submit_synced(call, request, session, shard, updates=False)

    async def finish_moments() -> None:
        values.put_moments(call.writer, response.moments, (await pending()).batch)

    return finish_moments


async def _measure(
    services: Services,
    call: CallContext,
    request: pb.MomentsRequest | pb.ObserveRequest,
    session: Record | None,
) -> Moments:
    x = inputs.Input(services, call, request, session)
    await call.admit(x.scratch)
    await call.receive()
    return await x.reduce(kernels.moments)
