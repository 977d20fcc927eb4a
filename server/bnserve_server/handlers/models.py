"""The calls on whole models and snapshots, each of which is one transaction."""

import dataclasses
import math
from typing import TypeVar

from bnserve_kernels import checks, running
from bnserve_kernels.conventions import Choices
from bnserve_kernels.errors import Conflict, InvalidArgument, NotFound, invalid
from bnserve_kernels.running import Fields
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.tensors import INLINE
from bnserve_protos.wire.values import Record
from bnserve_server import limits
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import writing
from bnserve_server.services import Services
from bnserve_server.state.history import Place, Stored, write_layers
from bnserve_server.store import rows
from bnserve_server.store.transaction import LIVE, Transaction

Layers = dict[str, Record]
Written = TypeVar(
    "Written",
    pb.SetModelResponse,
    pb.CopyModelResponse,
    pb.UpdateModelResponse,
    pb.MergeModelsResponse,
    pb.UndoResponse,
)


def place_of(services: Services, ref: pb.ModelRef) -> Place:
    snapshot = ref.snapshot and limits.name(services.config, "snapshot", ref.snapshot)
    return limits.name(services.config, "model", ref.model), snapshot


async def get_model(
    services: Services,
    call: CallContext,
    request: pb.GetModelRequest,
    response: pb.GetModelResponse,
) -> None:
    place = place_of(services, request.model)
    if after := request.page_token:
        limits.name(services.config, "page_token", after)

    def read(transaction: Transaction) -> tuple[Stored, str]:
        if not request.partial:
            return sound_layers(transaction, place), ""
        last = transaction.page_end(*place, after, services.room)
        return _existing(transaction, place, after, last), last

    layers, response.next_page_token = await services.store.read(read)
    nbytes = sum([rows.size_of(session) async for session in call.paced(layers.values())])
    await call.admit(nbytes)
    await call.admit_reply(nbytes)
    async for layer, session in call.paced(layers.items()):
        if session:
            values.put_record(call.writer, response.sessions.add(), session)
        else:
            response.damaged.append(layer)


async def set_model(
    services: Services,
    call: CallContext,
    request: pb.SetModelRequest,
    response: pb.SetModelResponse,
) -> Later:
    model, _ = place = place_of(services, request.model)
    if (action := request.action or "set") not in ("set", "load", "recover"):
        raise invalid("action", "set, load or recover", repr(action[:60]))
    names, choices, channels = [], [], 0
    async for layer in call.paced(request.layers):
        names.append(limits.name(services.config, "layer", layer.name))
        choices.append(values.take_choices(layer.settings))
        limits.channels(services.config, shape := choices[-1].get("channels", ()))
        channels += abs(math.prod(shape))
    if not names or len(set(names)) < len(names):
        raise invalid("layers", "at least one, with distinct names", names)
    await call.admit(writing.BYTES_A_CHANNEL * channels)
    await call.receive()
    fields = [values.take_fields(call, layer.state) async for layer in call.paced(request.layers)]

    def assign(transaction: Transaction) -> pb.SetModelResponse:
        before, written = transaction.layers(*place), {}
        for layer, chosen, given in zip(request.layers, choices, fields, strict=True):
            old = None if request.replace else before.get(layer.name)
            try:
                written[layer.name] = _assigned(
                    services, transaction, model, layer, old, chosen, given
                )
            except InvalidArgument as error:
                raise InvalidArgument(f"{error}, in the layer {layer.name!r}") from None
        after = written if request.replace else before | written
        write_layers(transaction, call.caller, action, place, before, after)
        return with_summaries(pb.SetModelResponse(), written)

    return writing.once(services, call, request, response, (model, ""), assign)


async def copy_model(
    services: Services,
    call: CallContext,
    request: pb.CopyModelRequest,
    response: pb.CopyModelResponse,
) -> Later:
    source, target = place_of(services, request.source), place_of(services, request.target)
    action = "copy" if source[0] != target[0] else "snapshot" if target[1] else "restore"

    def copy(transaction: Transaction) -> pb.CopyModelResponse:
        originals, before = sound_layers(transaction, source), transaction.layers(*target)
        if before and not request.overwrite:
            raise Conflict(f"{describe(target)} already exists", "MODEL_EXISTS")
        after = {
            layer: copied(transaction, target, before.get(layer), original)
            for layer, original in originals.items()
        }
        write_layers(transaction, call.caller, action, target, before, after)
        return with_summaries(pb.CopyModelResponse(), after)

    return writing.once(services, call, request, response, (target[0], ""), copy, also=source[:1])


async def update_model(
    services: Services,
    call: CallContext,
    request: pb.UpdateModelRequest,
    response: pb.UpdateModelResponse,
) -> Later:
    """Reset, freeze or unfreeze every layer."""
    place = place_of(services, pb.ModelRef(model=request.model))
    frozen = request.frozen if request.HasField("frozen") else None
    action = "reset" if request.reset else "freeze" if frozen else "unfreeze"

    def update(transaction: Transaction) -> pb.UpdateModelResponse:
        before = sound_layers(transaction, place)
        after = {
            layer: writing.changed(transaction, old, {}, {}, reset=request.reset, frozen=frozen)
            for layer, old in before.items()
        }
        write_layers(transaction, call.caller, action, place, before, after)
        return with_summaries(pb.UpdateModelResponse(), after)

    return writing.once(services, call, request, response, (request.model, ""), update)


async def delete_model(
    services: Services,
    call: CallContext,
    request: pb.DeleteModelRequest,
    response: pb.DeleteModelResponse,
) -> Later:
    place = place_of(services, request.model)

    def delete(transaction: Transaction) -> pb.DeleteModelResponse:
        before = _existing(transaction, place)
        write_layers(transaction, call.caller, "delete", place, before, {})
        return pb.DeleteModelResponse(layers=len(before))

    return writing.once(services, call, request, response, (place[0], ""), delete)


def _assigned(
    services: Services,
    transaction: Transaction,
    model: str,
    layer: pb.Layer,
    old: Record | None,
    choices: Choices,
    fields: Fields,
) -> Record:
    """Return one layer of a SetModel as it is to be."""
    frozen = layer.frozen if layer.HasField("frozen") else None
    if old and layer.HasField("if_epoch") and layer.if_epoch != old.epoch:
        return old
    if old and layer.clear_count and old.settings.averaging != "pooled":
        fields = {"count": 0} | fields
    if old and layer.configure:
        return writing.changed(transaction, old, choices, fields, frozen=frozen)
    if old:
        return writing.changed(
            transaction, writing.agreeing(old, choices), {}, fields, frozen=frozen
        )
    if "channels" not in choices:
        raise InvalidArgument("channels: give them, as the session is new")
    new = writing.new_session(services, transaction, (model, layer.name), choices)
    new.state.version = int(checks.count("version", layer.state.version, ()))
    new.state = running.assign(new.state, new.settings, fields)
    new.frozen, new.epsilon_assumed = layer.frozen, layer.epsilon_assumed
    new.epoch = int(new.state.primed)
    return new


def _existing(transaction: Transaction, place: Place, after: str = "", last: str = "") -> Stored:
    if (layers := transaction.layers(*place, after, last)) or after:
        return layers
    raise NotFound(f"{describe(place)} does not exist", "NO_SNAPSHOT" if place[1] else "NO_MODEL")


def sound_layers(transaction: Transaction, place: Place) -> Layers:
    layers = {}
    for layer, session in _existing(transaction, place).items():
        if session is None:
            raise rows.damaged(place[0], layer)
        layers[layer] = session
    return layers


def copied(transaction: Transaction, place: Place, old: Record | None, original: Record) -> Record:
    """Return `original` as it is to stand at `place`. Handles to `old` still work if they can."""
    if old and place[1] == LIVE and old.settings.channels == original.settings.channels:
        new = transaction.successor(old, original.state)
        new.settings, new.epsilon_assumed = original.settings, original.epsilon_assumed
        new.epoch += 1
        return new
    return dataclasses.replace(original, model=place[0], id=writing.new_id())


def with_summaries(response: Written, layers: Layers) -> Written:
    for session in layers.values():
        values.put_summary(INLINE, response.sessions.add(), session)
    return response


def describe(place: Place) -> str:
    model, snapshot = place
    return f"the snapshot {snapshot!r} of model {model!r}" if snapshot else f"the model {model!r}"
