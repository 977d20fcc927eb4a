"""What a converted layer does differently from the plain one that it was."""

import functools
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.batchnorm import _BatchNorm

from bnserve.torch import forward, internals
from bnserve.torch.binding import LayerBinding
from bnserve.torch.fields import FIELDS, STATISTICS, tensors_of
from bnserve_kernels.errors import FailedPrecondition, invalid

_PLAIN = (_BatchNorm.forward, nn.SyncBatchNorm.forward)
_TIMM = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward")
_BOUND = weakref.WeakSet[LayerBinding]()


class Served(_BatchNorm):
    """The base that a converted layer's class puts in front of its plain class."""

    _binding: LayerBinding
    _plain: type[_BatchNorm]
    _after: tuple[str, ...]
    """The submodules that the plain class runs on the normalized tensor."""
    _outside_graph: Callable[[Tensor], Tensor]
    """The eager forward of a synced layer, which torch.compile leaves alone."""

    def forward(self, input: Tensor) -> Tensor:
        if is_dynamo_compiling() or type(input) is not Tensor or internals.is_intercepted():
            y = self._traced(input)
        else:
            y = forward.eager(self, self._binding, input)
        for name in self._after:
            y = getattr(self, name, _unchanged)(y)
        return y

    def _eager(self, x: Tensor) -> Tensor:
        return forward.eager(self, self._binding, x)

    def _traced(self, x: Tensor) -> Tensor:
        can_leave = is_dynamo_compiling() or not internals.is_intercepted(False)
        if self._binding.is_synced and can_leave and not torch.compiler.is_exporting():
            return self._outside_graph(x)
        return forward.traced(self, self._binding, x)

    def train(self, mode: bool = True) -> Self:
        if mode is False:
            self._synchronize()
        return super().train(mode)

    def reset_running_stats(self) -> None:
        super().reset_running_stats()
        if self.track_running_stats and self._has_own_buffers():
            self._binding.note_load(has_statistics=True)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        if name in STATISTICS and self._binding.layer is self:
            self._binding.buffers.adopt(self)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, session={self._binding.replica.record}"  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        """Copy or pickle as the plain layer, with no connection or token."""
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        del state["_binding"]
        return object.__new__, (_plain_class(type(self)),), state

    def __prepare_scriptable__(self) -> NoReturn:
        raise FailedPrecondition("a converted net cannot be scripted: script a copy.deepcopy of it")

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._synchronize()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        errors: list[str] = rest[-1]
        # Before torch, which may add num_batches_tracked.
        given, earlier = {name for name in FIELDS if prefix + name in state_dict}, len(errors)
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if given and len(errors) == earlier and self._has_own_buffers():
            self._binding.note_load(
                has_statistics=bool(tensors_of(self, given & STATISTICS.keys()))
            )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if not self._has_own_buffers():
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]
        with self._binding.converting(fn):
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def _synchronize(self) -> None:
        is_traced = torch.compiler.is_compiling() or internals.is_intercepted(default=False)
        if not is_traced and self._has_own_buffers():
            self._binding.net.synchronize(self._binding)

    def _has_own_buffers(self) -> bool:
        return self._binding.layer is self and self.running_mean is self._binding.buffers.mean


def require_convertible(name: str, layer: _BatchNorm) -> None:
    kind = type(layer)
    if isinstance(layer, Served):
        problem = "is converted already"
    elif "forward" in vars(layer) or not (kind.forward in _PLAIN or _is_timm(kind)):
        problem = "has a forward of its own, which would be lost"
    elif isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        problem = "is lazy: run a batch through it first"
    elif any(tensor.is_meta for tensor in tensors_of(layer, FIELDS).values()):
        problem = "is on the meta device: give the net its values first"
    else:
        return
    expected = "torch's batch normalization layers, or timm's BatchNormAct2d"
    raise invalid("net", expected, f"{name!r}, a {kind.__name__} that {problem}")


def attach(binding: LayerBinding) -> None:
    """Convert a layer in place, so that hooks, optimizers and other references stay good."""
    layer = binding.layer
    vars(layer)["_binding"] = binding
    layer.__class__ = _served_class(type(layer), binding.rounds is not None)  # type: ignore[arg-type]
    _BOUND.add(binding)
    _watch_for_sync_batchnorm()


def detach(layer: Served) -> None:
    """Make a converted layer plain again, in place."""
    layer.__class__ = _plain_class(type(layer))
    binding = vars(layer).pop("_binding")
    if binding.layer is layer:
        _BOUND.discard(binding)
        binding.net.remove(binding)


@functools.cache
def _served_class(plain: type[_BatchNorm], is_synced: bool) -> type[Served]:
    # DistributedDataParallel refuses any SyncBatchNorm on the CPU.
    bases = (Served,) if plain is nn.SyncBatchNorm else (Served, plain)
    members: dict[str, Any] = {
        "__module__": plain.__module__,  # By this, fx knows torch's layers for leaves.
        "_plain": plain,
        "_after": ("drop", "act") if _is_timm(plain) else (),
        "_check_input_dim": plain._check_input_dim,
    }
    if is_synced:
        reason = "a synced bnserve layer calls the server: compile without fullgraph=True"
        members["_outside_graph"] = torch.compiler.disable(Served._eager, reason=reason)  # type: ignore[no-untyped-call]
    served = type(f"Served{plain.__name__}", bases, members)
    ForkingPickler.register(served, _refuse_to_send)
    return served


def _plain_class(kind: type[Any]) -> type[Any]:
    """Return `kind` without Served, keeping what FSDP or a parametrization has put on top."""
    if not issubclass(kind, Served):
        return kind
    if "_plain" in vars(kind):
        return kind._plain
    return type(kind.__name__, tuple(map(_plain_class, kind.__bases__)), dict(vars(kind)))


def _refuse_to_send(_: Served) -> NoReturn:
    raise FailedPrecondition(
        "a converted net cannot be sent to another process, where it would lose its sessions: "
        "convert it there (with Lightning, in on_fit_start), or send a copy.deepcopy of it"
    )


@functools.cache
def _watch_for_sync_batchnorm() -> None:
    """Stop `convert_sync_batchnorm` as it hands a converted layer's buffers to a plain one."""

    def check(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        is_candidate = isinstance(module, nn.SyncBatchNorm) and not isinstance(module, Served)
        if is_candidate and buffer is not None and any(buffer is b.buffers.mean for b in _BOUND):
            raise FailedPrecondition(
                "convert_sync_batchnorm would untie a converted net from its sessions: "
                "call it before bnserve.torch.convert, or pass that sync=True instead"
            )

    nn.modules.module.register_module_buffer_registration_hook(check)


def _is_timm(kind: type[_BatchNorm]) -> bool:
    return kind.forward.__module__.startswith("timm.") and kind.forward.__qualname__ in _TIMM


def _unchanged(y: Tensor) -> Tensor:
    return y
