"""Converting a net's batch normalization layers, and the calls on a converted net."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.blocking import Client
from bnserve.checkpoints import layer_name
from bnserve.torch.binding import LayerBinding
from bnserve.torch.layer import Served, attach, detach, require_convertible
from bnserve.torch.net import NetBinding, Options
from bnserve.torch.reconcile import Winner, reconcile
from bnserve_kernels import checks
from bnserve_kernels.errors import InvalidArgument, invalid

Net = TypeVar("Net", bound=nn.Module)


def convert(
    net: Net,
    client: Client,
    model: str,
    *,
    local: bool = False,
    sync: bool = False,
    state: Winner = None,
    create: bool = False,
    read_only: bool = False,
    flush_every: float = 0.0,
) -> Net:
    """Tie each batch normalization layer of `net`, in place, to the session of its name in `model`.

    Absent sessions are seeded from the layers. One that differs from its layer is a Conflict,
    unless `state` says which of them wins. With state="server", an absent one is NotFound unless
    `create`. A `read_only` net never writes.

    With `local` the kernels run in this process, and with `sync` the ranks of torch.distributed
    normalize as one batch. Each pass is stored before it returns, unless `flush_every` gives the
    seconds for which batches may wait in this process.
    """
    if not isinstance(client, Client):
        raise invalid("client", "a blocking client, from bnserve.connect", type(client).__name__)
    if state not in ("server", "module", None):
        raise invalid("state", "'server', 'module' or None", repr(state))
    if read_only and (create or state == "module"):
        raise InvalidArgument("read_only: leave out create and state='module', which write")
    if flush_every != math.inf:
        flush_every = checks.number("flush_every", flush_every, 1e6)
    layers = _named_layers(net)
    for name, layer in layers.items():
        require_convertible(name, layer)
    may_create = not read_only and (create or state != "server")
    records = reconcile(client, model, layers, state, may_create, read_only)
    options = Options(bool(local), bool(sync), bool(read_only), flush_every)
    for binding in NetBinding(client, layers, records, options).bindings:
        attach(binding)
    return net


def push(net: nn.Module) -> None:
    """Store the net's batches, edits, scale, bias and settings, and update its buffers."""
    for whole, bindings in _bindings(net).items():
        whole.push(bindings)


def pull(net: nn.Module) -> None:
    """Copy the sessions' statistics, scale and bias into the net, over any edits of its own."""
    for whole, bindings in _bindings(net).items():
        whole.pull(bindings)


def recalibrate(net: nn.Module, batches: Iterable[Any]) -> None:
    """Replace the net's statistics by the exact moments of `batches`, in one transaction.

    A batch is the net's input, or a list or tuple that starts with it, as a DataLoader gives.
    """
    bindings = _bindings(net)
    modes = {each.layer: each.layer.training for part in bindings.values() for each in part}
    with contextlib.ExitStack() as stack, torch.no_grad():
        for whole in bindings:
            stack.enter_context(whole.recalibrating())
        for layer, mode in modes.items():
            stack.callback(setattr, layer, "training", mode)
            layer.training = True
        is_empty = True
        for batch in batches:
            net(batch[0] if isinstance(batch, list | tuple) else batch)
            is_empty = False
        if is_empty:
            raise InvalidArgument("batches: it is empty, or an iterator that is used up")


def revert(net: Net) -> Net:
    """Make the converted layers plain ones again, in place, after doing what `eval()` would."""
    layers = _converted(net)
    for layer in layers:
        layer._synchronize()
    for layer in layers:
        detach(layer)
    return net


def _modules(net: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    if not isinstance(net, nn.Module):
        raise invalid("net", "a torch.nn.Module", type(net).__name__)
    return list(net.named_modules())


def _named_layers(net: nn.Module) -> dict[str, _BatchNorm]:
    """Return the layers by their sessions' names. A shared layer goes by its first."""
    layers, paths = {}, dict[str, str]()
    for path, module in _modules(net):
        if isinstance(module, _BatchNorm):
            name = layer_name(path)
            if paths.setdefault(name, path) != path:
                got = f"{paths[name]!r} and {path!r}, which are both {name!r}"
                raise invalid("net", "layer names that stay distinct once unwrapped", got)
            layers[name] = module
    if not layers:
        raise invalid("net", "at least one batch normalization layer", "none")
    return layers


def _converted(net: nn.Module) -> list[Served]:
    if not (layers := [module for _, module in _modules(net) if isinstance(module, Served)]):
        raise InvalidArgument("net: it has no converted layer. Call bnserve.torch.convert first")
    return layers


def _bindings(net: nn.Module) -> dict[NetBinding, list[LayerBinding]]:
    """Return the converted layers' bindings, by the `convert` that made them."""
    found: dict[NetBinding, list[LayerBinding]] = {}
    for layer in _converted(net):
        found.setdefault(layer._binding.net, []).append(layer._binding)
    return found
