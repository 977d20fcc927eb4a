"""What a converted layer does differently from the plain one that it was."""

import functools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.torch.fields import FIELDS, STATISTICS
from bnserve.torch.function import Normalize
from bnserve.torch.mirror import Mirror
from bnserve_kernels.errors import invalid

_PLAIN = (_BatchNorm.forward, nn.SyncBatchNorm.forward)
_TIMM = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward")


class Served(_BatchNorm):
    _mirror: Mirror
    _plain: type[_BatchNorm]
    _after: tuple[str, ...]
    """The submodules that the plain class runs on the normalized tensor."""

    def forward(self, input: Tensor) -> Tensor:
        normalize = _normalize
        if torch.compiler.is_compiling():
            normalize = torch.compiler.disable(_normalize)  # type: ignore[no-untyped-call]
        y = normalize(self, input)
        for name in self._after:
            y = getattr(self, name, _unchanged)(y)
        return y

    def train(self, mode: bool = True) -> Self:
        if mode is False:
            self._mirror.push_if_connected()
        return super().train(mode)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        if self.track_running_stats:
            self._mirror.assert_values(STATISTICS, is_reset=True)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, served={self._mirror.runner!r}"  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        """A copy or a pickle is the plain layer, with no connection or token."""
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        del state["_mirror"]
        return object.__new__, (self._plain,), state

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._mirror.push_if_connected()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors: list[str] = rest[-1]
        # Before torch, which may add num_batches_tracked.
        given, earlier = [name for name in FIELDS if prefix + name in state_dict], len(errors)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if len(errors) == earlier:
            self._mirror.assert_values(given)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._mirror.convert(fn)
        return self


def require_convertible(name: str, layer: _BatchNorm) -> None:
    kind = type(layer)
    if isinstance(layer, Served):
        problem = "is converted already"
    elif "forward" in vars(layer) or not (kind.forward in _PLAIN or _is_timm(kind)):
        problem = "has a forward of its own, which would be lost"
    elif isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        problem = "is lazy: run a batch through it first"
    else:
        return
    expected = "torch's batch normalization layers, or timm's BatchNormAct2d"
    raise invalid("net", expected, f"{name!r}, a {kind.__name__} that {problem}")


def attach(layer: _BatchNorm, mirror: Mirror) -> None:
    """In place, so that hooks, optimizers and every other reference to the layer stay good."""
    layer.__class__ = _served(type(layer))  # type: ignore[arg-type]
    vars(layer)["_mirror"] = mirror


def detach(layer: Served) -> None:
    mirror = vars(layer).pop("_mirror")
    mirror.outbox.mirrors.remove(mirror)
    layer.__class__ = layer._plain  # type: ignore[assignment]


@functools.cache
def _served(plain: type[_BatchNorm]) -> type[Served]:
    # DistributedDataParallel refuses any SyncBatchNorm on the CPU.
    bases = (Served,) if plain is nn.SyncBatchNorm else (Served, plain)
    members = {
        "_plain": plain,
        "_after": ("drop", "act") if _is_timm(plain) else (),
        "_check_input_dim": plain._check_input_dim,
    }
    return type(f"Served{plain.__name__}", bases, members)


def _is_timm(kind: type[_BatchNorm]) -> bool:
    return kind.forward.__module__.startswith("timm.") and kind.forward.__qualname__ in _TIMM


def _normalize(layer: Served, x: Tensor) -> Tensor:
    layer._check_input_dim(x)  # type: ignore[no-untyped-call]
    if not x.is_floating_point():
        raise invalid("input", "a floating-point tensor", x.dtype)
    mirror, weight, bias = layer._mirror, layer.weight, layer.bias
    training = layer.training or layer.running_mean is None
    if training and x.numel() == x.shape[1] and not mirror.rounds_now():
        raise invalid("input", "more than 1 value per channel when training", tuple(x.shape))
    # Inside a backward pass, a forward is a checkpoint's recomputation of a batch already counted.
    update = mirror.is_updating and torch._C._current_graph_task_id() == -1
    has_backward = torch.is_grad_enabled() and any(
        tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)
    )
    arguments = x, weight, bias, mirror, training, update, has_backward
    return Normalize.apply(*arguments)  # type: ignore[no-untyped-call, no-any-return]


def _unchanged(y: Tensor) -> Tensor:
    return y
