"""Converting a net's batch normalization layers, and back."""

from typing import Literal, TypeVar

import numpy as np
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.blocking import Client, Session
from bnserve.torch import fields
from bnserve.torch.fields import AFFINE, FIELDS
from bnserve.torch.layer import Served, attach, detach, require_convertible
from bnserve.torch.mirror import Mirror
from bnserve.torch.outbox import Outbox
from bnserve.torch.rounds import Rounds
from bnserve_kernels import conventions
from bnserve_kernels.conventions import Overrides
from bnserve_kernels.errors import Conflict, invalid
from bnserve_kernels.running import Fields, State

Net = TypeVar("Net", bound=nn.Module)
Winner = Literal["server", "module"] | None


def convert(
    net: Net,
    client: Client,
    model: str,
    *,
    local: bool = False,
    sync: bool = False,
    state: Winner = None,
) -> Net:
    """Tie each batch normalization layer of `net`, in place, to the session of its name in `model`.

    Absent sessions are seeded from the layers. One that differs from its layer is a Conflict,
    unless `state` says which of them wins. With `local` the kernels run in this process, and with
    `sync` the ranks of torch.distributed normalize as one batch.
    """
    if not isinstance(client, Client):
        raise invalid("client", "a blocking client, from bnserve.connect", type(client).__name__)
    if state not in ("server", "module", None):
        raise invalid("state", "'server', 'module' or None", repr(state))
    layers = _layers(net)
    for name, layer in layers.items():
        require_convertible(name, layer)
    # Every layer is compared before any is written.
    existing = {summary.layer for summary in client.model(model).layers()}
    found = {name: client.session(model, name) for name in layers if name in existing}
    for name, session in found.items():
        _differences(session, session.state(), layers[name], state)

    outbox, group_names = Outbox(client.connection), dict[object, str]()
    for name, layer in layers.items():
        session = found.get(name) or client.session(
            model, name, channels=layer.num_features, convention="torch", **_overrides(layer)
        )
        _reconcile(session, layer, state)
        is_synced = sync or isinstance(layer, nn.SyncBatchNorm)
        rounds = Rounds(getattr(layer, "process_group", None), group_names) if is_synced else None
        outbox.mirrors.append(Mirror(layer, session, outbox, rounds, local))
    for mirror in outbox.mirrors:
        attach(mirror.layer, mirror)
    return net


def push(net: nn.Module) -> None:
    """Publish every converted layer's scale and bias, and bring its buffers up to date."""
    for layer in _converted(net):
        layer._mirror.push(always=True)


def revert(net: Net) -> Net:
    """Make the converted layers plain ones again, in place, once they and their sessions agree."""
    layers = _converted(net)
    for layer in layers:
        layer._mirror.push_if_connected()
    for layer in layers:
        detach(layer)
    return net


def _layers(net: nn.Module) -> dict[str, _BatchNorm]:
    """By their names in a state_dict of the bare net. A shared layer goes by its first."""
    if not isinstance(net, nn.Module):
        raise invalid("net", "a torch.nn.Module", type(net).__name__)
    while isinstance(net, nn.parallel.DistributedDataParallel | nn.DataParallel):
        net = net.module
    layers = {
        name.replace("_orig_mod.", "") or "default": module  # torch.compile adds that prefix.
        for name, module in net.named_modules()
        if isinstance(module, _BatchNorm)
    }
    if not layers:
        raise invalid("net", "at least one batch normalization layer", "none")
    return layers


def _converted(net: nn.Module) -> list[Served]:
    layers = [layer for layer in _layers(net).values() if isinstance(layer, Served)]
    if not layers:
        raise invalid("net", "at least one converted layer", "none")
    return layers


def _reconcile(session: Session, layer: _BatchNorm, winner: Winner) -> None:
    state = session.state()
    differences = _differences(session, state, layer, winner)
    if differences and winner == "module":
        session.configure(**_overrides(layer))
        session.set(**_seed(layer))
    elif _is_new(state) or not (state.primed or winner == "server" or layer.running_mean is None):
        try:
            session.set(**_seed(layer), if_version=state.version)
        except Conflict:  # Another worker was first, and may have trained since.
            _reconcile(session, layer, winner)
    elif differences:
        fields.write(layer, AFFINE, state)


def _differences(session: Session, state: State, layer: _BatchNorm, winner: Winner) -> list[str]:
    """What sets a session and its layer apart. It is a Conflict unless `winner` can settle it."""
    settings, label = session.settings, f"the session {session.model!r}/{session.layer!r}"
    if settings.channels != (layer.num_features,) or settings.epsilon_outside:
        kind = f"a {settings.convention} one with channels {settings.channels}"
        raise Conflict(f"{label} is {kind}, which cannot serve {layer}", "SETTINGS_DIFFER")
    if (lacking := fields.lacking(layer, state)) and winner != "module":
        message = f"{label} has a {' and a '.join(lacking)}, and the layer has none"
        raise Conflict(f"{message}: state='module' drops it", "STATE_DIFFERS")
    differences = conventions.differences(settings, dict(_overrides(layer)))
    if not _is_new(state):
        names = lacking + fields.differing(layer, FIELDS, state)
        differences += [f"{name} is not the layer's" for name in names]
    if differences and winner is None:
        raise Conflict(
            f"{label} exists, and its {', its '.join(differences)}: pass "
            "state='server' to take the session's values, or state='module' to overwrite them",
            "STATE_DIFFERS",
        )
    return differences


def _is_new(state: State) -> bool:
    return state.version == 0 and not state.primed


def _overrides(layer: _BatchNorm) -> Overrides:
    return {"axes": (1,), "unbiased": True, **fields.overrides_of(layer)}


def _seed(layer: _BatchNorm) -> Fields:
    identity = {"scale": np.ones(layer.num_features), "bias": np.zeros(layer.num_features)}
    return identity | {"count": 0} | fields.read(layer, FIELDS)
