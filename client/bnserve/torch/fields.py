"""What a torch layer holds, in a session's words."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve_kernels.arrays import as_array
from bnserve_kernels.conventions import Overrides, Settings, differences
from bnserve_kernels.running import Fields, State

STATISTICS = {"running_mean": "mean", "running_var": "variance", "num_batches_tracked": "batches"}
AFFINE = {"weight": "scale", "bias": "bias"}
FIELDS = STATISTICS | AFFINE


def tensors_of(layer: _BatchNorm, names: Iterable[str]) -> dict[str, Tensor]:
    """Those of the named buffers and parameters that the layer has."""
    return {name: tensor for name in names if (tensor := getattr(layer, name)) is not None}


def read(layer: _BatchNorm, names: Iterable[str]) -> Fields:
    return {
        FIELDS[name]: as_array(name, tensor.cpu()).copy() if tensor.ndim else int(tensor)
        for name, tensor in tensors_of(layer, names).items()
    }


def write(layer: _BatchNorm, names: Iterable[str], state: State) -> dict[str, Tensor]:
    """Set the named tensors in place, and return copies of them."""
    written = {}
    for name, tensor in tensors_of(layer, names).items():
        written[name] = value = _as_held(state, name, tensor)
        tensor.detach().copy_(value)
    return written


def differing(layer: _BatchNorm, names: Iterable[str], state: State) -> list[str]:
    """The named tensors that are not what `state` rounds to in their dtype."""
    held = tensors_of(layer, names).items()
    return [name for name, tensor in held if not torch.equal(tensor, _as_held(state, name, tensor))]


def lacking(layer: _BatchNorm, state: State) -> list[str]:
    """The parameters that the layer goes without, though `state` needs them."""
    identity = {"weight": state.scale == 1, "bias": state.bias == 0}
    return [name for name in AFFINE if getattr(layer, name) is None and not identity[name].all()]


def overrides_of(layer: _BatchNorm) -> Overrides:
    if layer.momentum is None:
        return {"epsilon": layer.eps, "averaging": "cumulative"}
    return {"epsilon": layer.eps, "averaging": "exponential", "decay": 1 - layer.momentum}


def write_settings(layer: _BatchNorm, settings: Settings) -> None:
    layer.eps = settings.epsilon
    if settings.averaging != "exponential":
        layer.momentum = None
    elif layer.momentum is None or differences(settings, {"decay": 1 - layer.momentum}):
        layer.momentum = round(1 - settings.decay, 15)


def _as_held(state: State, name: str, like: Tensor) -> Tensor:
    return torch.from_numpy(np.array(getattr(state, FIELDS[name]))).to(like.device, like.dtype)
