"""The calls on one session: create, get, update and delete."""

import math

from bnserve_kernels import conventions
from bnserve_kernels.errors import Conflict
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE
from bnserve_server import limits
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import writing
from bnserve_server.services import Services
from bnserve_server.state.history import write_layers
from bnserve_server.state.sessions import current
from bnserve_server.store import rows
from bnserve_server.store.transaction import LIVE, Transaction


async def create_session(
    services: Services,
    call: CallContext,
    request: pb.CreateSessionRequest,
    response: pb.CreateSessionResponse,
) -> Later:
    model, layer = name = services.sessions.name(request.session)
    choices = values.take_choices(request.settings)
    lookup = services.sessions.find if "channels" in choices else services.sessions.get
    if session := await lookup(request.session):
        values.put_summary(call.writer, response.session, writing.agreeing(session, choices))
        return None
    call.caller.require_write()
    channels = conventions.create(choices).channels
    limits.channels(services.config, channels)
    await call.admit(writing.BYTES_A_CHANNEL * math.prod(channels))

    def create(transaction: Transaction) -> pb.CreateSessionResponse:
        session = transaction.session(model, layer)
        if session is None:
            session = writing.new_session(services, transaction, name, choices)
            write_layers(transaction, call.caller, "set", (model, LIVE), {}, {layer: session})
        answer = pb.CreateSessionResponse()
        values.put_summary(INLINE, answer.session, writing.agreeing(session, choices))
        return answer

    return writing.once(services, call, request, response, name, create)


async def get_session(
    services: Services,
    call: CallContext,
    request: pb.GetSessionRequest,
    response: pb.GetSessionResponse,
) -> None:
    session = await services.sessions.get(request.session)
    await call.admit_reply(rows.size_of(session))
    values.put_record(call.writer, response.session, session)


async def update_session(
    services: Services,
    call: CallContext,
    request: pb.UpdateSessionRequest,
    response: pb.UpdateSessionResponse,
) -> Later:
    model, layer = name = services.sessions.name(request.session)
    choices = values.take_choices(request.settings)
    await call.admit()
    await call.receive()
    fields = values.take_fields(call, request.state)
    actions = {
        "reset": request.reset,
        "set": fields,
        "configure": choices,
        "freeze": request.frozen,
    }
    action = next((action for action, is_asked in actions.items() if is_asked), "unfreeze")

    def update(transaction: Transaction) -> pb.UpdateSessionResponse:
        old = current(transaction, model, layer, request.session.id)
        if request.HasField("if_version") and request.if_version != old.state.version:
            message = f"if_version is {request.if_version}, but the version is {old.state.version}"
            raise Conflict(message, "VERSION_DIFFERS")
        frozen = request.frozen if request.HasField("frozen") else None
        new = writing.changed(transaction, old, choices, fields, reset=request.reset, frozen=frozen)
        write_layers(transaction, call.caller, action, (model, LIVE), {layer: old}, {layer: new})
        answer = pb.UpdateSessionResponse()
        values.put_summary(INLINE, answer.session, new)
        return answer

    return writing.once(services, call, request, response, name, update)


async def delete_session(
    services: Services,
    call: CallContext,
    request: pb.DeleteSessionRequest,
    response: pb.DeleteSessionResponse,
) -> Later:
    model, layer = name = services.sessions.name(request.session)

    def delete(transaction: Transaction) -> pb.DeleteSessionResponse:
        try:
            old = current(transaction, model, layer, request.session.id)
        except rows.Damaged:
            old = None
        write_layers(transaction, call.caller, "delete", (model, LIVE), {layer: old}, {})
        return pb.DeleteSessionResponse()

    return writing.once(services, call, request, response, name, delete)
