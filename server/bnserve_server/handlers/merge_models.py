"""MergeModels: replacing a model's statistics by the pooled statistics of other models."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from bnserve_kernels import running
from bnserve_kernels.errors import Conflict, FailedPrecondition, invalid
from bnserve_kernels.running import Fields, State
from bnserve_protos import v1 as pb
from bnserve_protos.wire import values
from bnserve_protos.wire.values import Record
from bnserve_server.context import CallContext, Later
from bnserve_server.handlers import models, writing
from bnserve_server.handlers.models import Layers
from bnserve_server.services import Services
from bnserve_server.state.history import Place, write_layers
from bnserve_server.store.transaction import Transaction

_MAX_SOURCES = 1024
"""Each takes a lock, and PostgreSQL has room for a few thousand."""


async def merge_models(
    services: Services,
    call: CallContext,
    request: pb.MergeModelsRequest,
    response: pb.MergeModelsResponse,
) -> Later:
    target = models.place_of(services, pb.ModelRef(model=request.model))
    if not 0 < len(request.sources) <= _MAX_SOURCES:
        raise invalid("sources", f"1 to {_MAX_SOURCES} models", len(request.sources))
    places = [models.place_of(services, source) for source in request.sources]
    if len(set(places)) < len(places):
        raise invalid("sources", "distinct models, or samples would count twice", "a repeat")

    def merge(transaction: Transaction) -> pb.MergeModelsResponse:
        sources = {place: models.sound_layers(transaction, place) for place in places}
        _require_same_layers(sources)
        _require_counts(sources)
        before, written = transaction.layers(*target), {}
        for layer, first in sources[places[0]].items():
            sessions = [source[layer] for source in sources.values()]
            if old := before.get(layer):
                fields = _pooled(sessions, old)
                written[layer] = writing.changed(transaction, old, {}, fields)
            else:
                fields = _pooled(sessions, first) | _average_affine(sessions)
                written[layer] = _created(services, transaction, request.model, first, fields)
        write_layers(transaction, call.caller, "merge", target, before, before | written)
        return models.with_summaries(pb.MergeModelsResponse(), written)

    also = [model for model, _ in places]
    return writing.once(services, call, request, response, (request.model, ""), merge, also)


def _require_same_layers(sources: dict[Place, Layers]) -> None:
    every_layer = set[str]().union(*sources.values())
    for place, layers in sources.items():
        if absent := sorted(every_layer - layers.keys()):
            message = f"{models.describe(place)} lacks {len(absent)} of the other sources' layers"
            raise Conflict(f"{message}, such as {absent[0]!r}", "LAYERS_DIFFER")


def _require_counts(sources: dict[Place, Layers]) -> None:
    """Refuse statistics that have no count. A site or a layer that has seen nothing weighs 0."""
    counted = [place for place, layers in sources.items() if any(map(_is_counted, layers.values()))]
    for place, layers in sources.items():
        for layer, session in layers.items():
            state = session.state
            # A converted net stores the start values even of a layer that it never runs.
            is_unused = place in counted and not state.mean.any() and (state.variance == 1).all()
            if not (_is_counted(session) or is_unused or (counted and not state.primed)):
                raise running.no_count(f"the layer {layer!r} of {models.describe(place)}")


def _is_counted(session: Record) -> bool:
    return session.state.primed and bool(np.any(session.state.count))


def _pooled(sessions: Sequence[Record], like: Record) -> Fields:
    """Return the statistics of all the sessions' samples, with the kind of variance of `like`."""
    settings = dataclasses.replace(like.settings, averaging="pooled")
    total = running.initial(settings.channels)
    for session in sessions:
        writing.agreeing(session, {"channels": settings.channels})
        if _is_counted(session):
            moments = running.moments_of(session.state, session.settings.unbiased)
            new = running.update(total, settings, moments, session.state.batches)
            if not isinstance(new, State):
                raise FailedPrecondition(f"the merged layer {like.layer!r} would overflow")
            total = new
    fields = {name: getattr(total, name) for name in ("mean", "variance", "count", "batches")}
    return fields | {"primed": any(session.state.primed for session in sessions)}


def _average_affine(sessions: Sequence[Record]) -> Fields:
    """Average scale and bias by count. Where the sessions agree, the result is exactly theirs."""
    counts = [np.sum(session.state.count, dtype=np.float64) for session in sessions]
    shares, fields = np.divide(counts, max(sum(counts), 1)), {}
    for name in ("scale", "bias"):
        vectors = np.array([getattr(session.state, name) for session in sessions])
        with np.errstate(all="ignore"):
            fields[name] = vectors[0] + np.tensordot(shares, vectors - vectors[0], 1)
    return fields


def _created(
    services: Services, transaction: Transaction, model: str, like: Record, fields: Fields
) -> Record:
    choices = values.choices_of(like.settings)
    new = writing.new_session(services, transaction, (model, like.layer), choices)
    new = dataclasses.replace(new, epsilon_assumed=like.epsilon_assumed)
    return writing.changed(transaction, new, {}, fields)
