"""Translating between a torch layer's tensors and settings and those of a session."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve_kernels.arrays import Vector
from bnserve_kernels.conventions import Choices, differences
from bnserve_kernels.running import Fields, State
from bnserve_protos.wire.values import Record

STATISTICS = {"running_mean": "mean", "running_var": "variance", "num_batches_tracked": "batches"}
AFFINE = {"weight": "scale", "bias": "bias"}
FIELDS = STATISTICS | AFFINE


def tensors_of(layer: _BatchNorm, names: Iterable[str]) -> dict[str, Tensor]:
    """Return those of the named buffers and parameters that the layer has."""
    return {name: tensor for name in names if (tensor := getattr(layer, name)) is not None}


def to_host(vector: Tensor) -> Vector:
    """Copy a tensor to NumPy. A view would pin its storage, which FSDP must be able to free."""
    return vector.detach().to("cpu", copy=True).double().numpy()


def whole_parameters(layer: _BatchNorm) -> dict[str, Tensor]:
    """Return the weight and bias that this process can read without the help of other ranks."""
    held = tensors_of(layer, AFFINE).items()
    return {name: p for name, p in held if not (p.is_meta or _is_sharded(p))}


def read(layer: _BatchNorm, names: Iterable[str], known: State | None = None) -> Fields:
    """Return the named tensors as a session's fields. Every rank must ask for sharded ones."""
    found: Fields = {
        FIELDS[name]: to_host(_whole(tensor)) for name, tensor in tensors_of(layer, names).items()
    }
    if "batches" in found and np.isfinite(found["batches"]).all():
        found["batches"] = int(found["batches"].item())
    if "variance" in found and layer.running_var is not None:
        # A session holds no infinity, but any value beyond the buffer's range rounds to one.
        large = np.full_like(found["variance"], 2 * torch.finfo(layer.running_var.dtype).max)
        if known is not None and known.variance.shape == large.shape:
            large = np.maximum(large, known.variance)
        found["variance"] = np.where(np.isposinf(found["variance"]), large, found["variance"])
    return found


def write_parameters(layer: _BatchNorm, state: State) -> None:
    for name, parameter in tensors_of(layer, AFFINE).items():
        value = _as_held(state, name, parameter)
        if _is_sharded(parameter):
            place = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
            value = _dtensors().distribute_tensor(value, *place, src_data_rank=None)
        parameter.detach().copy_(value)


def differing(layer: _BatchNorm, names: Iterable[str], state: State) -> list[str]:
    """Return the named tensors that are not what `state` rounds to in their dtype."""
    held = tensors_of(layer, names).items()
    return [name for name, t in held if not torch.equal(_whole(t), _as_held(state, name, t))]


def lacking(layer: _BatchNorm, state: State) -> list[str]:
    """Return the parameters that the layer goes without, though `state` needs them."""
    identity = {"weight": state.scale == 1, "bias": state.bias == 0}
    return [name for name in AFFINE if getattr(layer, name) is None and not identity[name].all()]


def settings_of(layer: _BatchNorm) -> Choices:
    if layer.momentum is None:
        return {"epsilon": float(layer.eps), "averaging": "cumulative"}
    return {"epsilon": float(layer.eps), "averaging": "exponential", "decay": 1 - layer.momentum}


def write_settings(layer: _BatchNorm, record: Record) -> None:
    """Give the layer its session's ε and momentum, but neither a guess nor pooling."""
    settings = record.settings
    if not record.epsilon_assumed:
        layer.eps = settings.epsilon
    if settings.averaging == "cumulative":
        layer.momentum = None
    elif settings.averaging == "exponential" and (
        layer.momentum is None or differences(settings, {"decay": 1 - layer.momentum})
    ):
        layer.momentum = round(1 - settings.decay, 15)


def _as_held(state: State, name: str, like: Tensor) -> Tensor:
    return torch.from_numpy(np.array(getattr(state, FIELDS[name]))).to(like.dtype).to(like.device)


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if _is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def _is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(_dtensors(), "DTensor", ()))


def _dtensors() -> Any:
    """Return torch's module of sharded tensors if anyone uses it. It is slow to import."""
    return sys.modules.get("torch.distributed.tensor")
