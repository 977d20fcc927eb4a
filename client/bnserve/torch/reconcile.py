"""Making a net's layers and their sessions agree, as the net is converted."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.blocking import Client
from bnserve.calls import models
from bnserve.checkpoints import Layer
from bnserve.drivers.threads import run
from bnserve.handles import text
from bnserve.torch import fields
from bnserve.torch.fields import FIELDS
from bnserve_kernels import conventions
from bnserve_kernels.conventions import Choices
from bnserve_kernels.errors import Conflict, NotFound
from bnserve_protos import v1 as pb
from bnserve_protos.wire.values import Record

Winner = Literal["server", "module"] | None


def reconcile(
    client: Client,
    model: str,
    layers: Mapping[str, _BatchNorm],
    winner: Winner,
    may_create: bool,
    read_only: bool,
) -> list[Record]:
    """Seed or overwrite sessions in one transaction, or else give the layers their parameters.

    Every layer is compared before anything changes. Returns each layer's session.
    """
    ref = pb.ModelRef(model=text("model", model))
    run(client.connection, client.queue.flush_nets(model))
    records = _read(client, ref)
    absent = [
        name
        for name, layer in layers.items()
        if name not in records or (read_only and _is_untrained(records[name], layer))
    ]
    if absent and not may_create:
        advice = "train or load them first" if read_only else "pass create=True to seed them"
        names = ", ".join(map(repr, absent))
        message = f"the model {model!r} has no statistics for the layers {names}: check its name"
        raise NotFound(f"{message}, or {advice}", "NO_SESSION")

    writes = []
    for name, layer in layers.items():
        record = records.get(name)
        differs = record is not None and _differs(record, layer, winner)
        if record is None or (differs and winner == "module"):
            writes.append(_seed(name, layer, record, configure=True))
        elif not read_only and (
            _is_new(record) or (winner != "server" and _is_untrained(record, layer))
        ):
            writes.append(_seed(name, layer, record, configure=False))
    if writes:
        run(client.connection, models.set_layers(client, ref, writes, False, None))
        records = _read(client, ref)
        if deleted := layers.keys() - records.keys():
            raise NotFound(f"the layers {sorted(deleted)} were deleted meanwhile", "NO_SESSION")
        # Another worker may have been first, with other values.
        for name in (write.name for write in writes):
            _differs(records[name], layers[name], winner)

    if winner == "server":
        for name, layer in layers.items():
            fields.write_parameters(layer, records[name].state)
            fields.write_settings(layer, records[name])
    return [records[name] for name in layers]


def _read(client: Client, ref: pb.ModelRef) -> dict[str, Record]:
    try:
        found = run(client.connection, models.records(client, ref))
    except NotFound:
        return {}
    return {record.layer: record for record in found}


def _differs(record: Record, layer: _BatchNorm, winner: Winner) -> bool:
    """Say whether a session and its layer differ. It is a Conflict if `winner` cannot settle it."""
    settings, state, label = record.settings, record.state, f"the session {record}"
    if settings.channels != (layer.num_features,) or settings.epsilon_outside:
        kind = f"a {settings.convention} one with channels {settings.channels}"
        advice = "delete the model, or convert under another name"
        raise Conflict(
            f"{label} is {kind}, which cannot serve {layer}: {advice}", "SETTINGS_DIFFER"
        )
    if (lacking := fields.lacking(layer, state)) and winner != "module":
        message = f"{label} has a {' and a '.join(lacking)}, and the layer has none"
        raise Conflict(f"{message}: state='module' drops it", "STATE_DIFFERS")
    choices = _choices(layer)
    if record.epsilon_assumed and winner != "module":
        del choices["epsilon"]
    differences = conventions.differences(settings, choices)
    if not _is_new(record):
        names = lacking + fields.differing(layer, FIELDS, state)
        differences += [f"{name} is not the layer's" for name in names]
    if differences and winner is None:
        raise Conflict(
            f"{label} exists, and its {', its '.join(differences)}: pass state='module' to resume "
            "from the net's own values, state='server' to join with the session's, or "
            "state='server', read_only=True to evaluate with them",
            "STATE_DIFFERS",
        )
    return bool(differences)


def _is_new(record: Record) -> bool:
    return record.state.version == 0 and not record.state.primed


def _is_untrained(record: Record, layer: _BatchNorm) -> bool:
    return not record.state.primed and layer.running_mean is not None


def _choices(layer: _BatchNorm) -> Choices:
    return conventions.chosen(axes=1, unbiased=True, **fields.settings_of(layer))


def _seed(name: str, layer: _BatchNorm, record: Record | None, configure: bool) -> Layer:
    """Describe the write that gives a session its layer's values, unless another is first."""
    channels, choices = layer.num_features, _choices(layer) if configure else {}
    given = {"scale": np.ones(channels), "bias": np.zeros(channels), "count": 0, "batches": 0}
    given |= fields.read(layer, FIELDS, record.state if record else None)
    if record is None:
        choices |= {"convention": "torch", "channels": (channels,)}
        given["version"] = 1
    return Layer(name, choices, given, if_epoch=record.epoch if record else 0, configure=configure)
