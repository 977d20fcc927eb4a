"""DiffModels: how far two models' statistics lie apart, layer by layer."""

import dataclasses
import math

import numpy as np

from bnserve_kernels import conventions
from bnserve_kernels.arrays import Vector
from bnserve_kernels.conventions import Settings
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record
from bnserve_server.context import CallContext
from bnserve_server.handlers import models
from bnserve_server.services import Services
from bnserve_server.store.transaction import Transaction

_WORST_CHANNELS = 5
_BYTES_A_LAYER = 512


async def diff_models(
    services: Services,
    call: CallContext,
    request: pb.DiffModelsRequest,
    response: pb.DiffModelsResponse,
) -> None:
    places = [models.place_of(services, ref) for ref in (request.model, request.other)]

    def compare(transaction: Transaction) -> list[pb.LayerDiff]:
        ours, theirs = (models.sound_layers(transaction, place) for place in places)
        return [_diff(name, ours.get(name), theirs.get(name)) for name in sorted(ours | theirs)]

    layers = await services.store.read(compare)
    await call.admit()
    await call.admit_reply(_BYTES_A_LAYER * len(layers))
    response.layers.extend(layers)


def _diff(layer: str, ours: Record | None, theirs: Record | None) -> pb.LayerDiff:
    if not (ours and theirs):
        change = "removed" if ours else "added"
        return pb.LayerDiff(layer=layer, distance=math.inf, differences=[change])
    diff = pb.LayerDiff(layer=layer, distance=math.inf, differences=_differences(ours, theirs))
    if ours.settings.channels == theirs.settings.channels:
        distances = _distances(ours, theirs)
        diff.distance = np.hypot.reduce(distances) / math.sqrt(distances.size)
        worst = np.argsort(-distances, kind="stable")[:_WORST_CHANNELS]
        worst = worst[distances[worst] > 0]
        diff.worst_channels.extend(worst.tolist())
        diff.worst_distances.extend(distances[worst].tolist())
    return diff


@np.errstate(all="ignore")
def _distances(ours: Record, theirs: Record) -> Vector:
    """Return how far each channel's mean and deviation have moved, in our deviations.

    Both deviations include our epsilon, so that a channel which stays constant has moved by 0.
    """
    epsilon = ours.settings.epsilon
    if ours.settings.epsilon_outside:
        epsilon *= epsilon
    unit, deviation = (np.sqrt(session.state.variance + epsilon) for session in (ours, theirs))
    moved = np.hypot(theirs.state.mean - ours.state.mean, deviation - unit)
    return np.where(moved > 0, moved / unit, 0).ravel()


def _differences(ours: Record, theirs: Record) -> list[str]:
    """Name what differs besides the mean, the variance and the version."""
    names = [
        name
        for name in ("scale", "bias", "count", "batches", "primed")
        if not np.array_equal(getattr(ours.state, name), getattr(theirs.state, name))
    ]
    for field in dataclasses.fields(Settings):
        setting = {field.name: getattr(theirs.settings, field.name)}
        if conventions.differences(ours.settings, setting):
            names.append(field.name)
    return names + ["frozen"] * (ours.frozen != theirs.frozen)
