"""Batch normalization in torch's own operators, for wherever our kernels cannot go."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Vectors = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
"""A layer's weight and bias, and its mean and variance unless the batch's own are to be used."""

_trackers: dict[int, weakref.WeakMethod[Callable[[Tensor, int], object]]] = {}
_numbers = itertools.count()


def normalize(x: Tensor, vectors: Vectors, epsilon: float) -> tuple[Tensor, Tensor, int]:
    """Normalize x with its own moments. Returns y, the mean and biased variance, and the count."""
    dtype, channels = torch.promote_types(x.dtype, torch.float32), x.shape[1]
    mean, variance = x.new_zeros(channels, dtype=dtype), x.new_zeros(channels, dtype=dtype)
    weight, bias = _cast(vectors[0], dtype), _cast(vectors[1], dtype)
    # A momentum of 1 leaves the batch's own moments in the running ones, with no second pass.
    y = functional.batch_norm(x, mean, variance, weight, bias, True, 1.0, epsilon)
    count = x.numel() // channels
    return y, torch.stack((mean, variance - variance / count)), count


def gradients(
    inputs: tuple[Tensor, Tensor | None, Tensor | None],
    statistics: Tensor | None,
    epsilon: float,
    dy: Tensor,
) -> list[Tensor | None]:
    """Return the gradients of x, weight and bias, in a form that can be differentiated again.

    The first two rows of `statistics` are the mean and variance, unless they were the batch's own.
    """
    create_graph, x = torch.is_grad_enabled(), inputs[0]
    dtype = torch.promote_types(x.dtype, torch.float32)
    mean, variance = (None, None) if statistics is None else statistics[:2].to(x.device, dtype)
    with torch.enable_grad():
        # Aliases stop the search here, where a layer's parameters have also shaped its input.
        aliases: list[Any] = [
            None if tensor is None else tensor.view_as(tensor) for tensor in inputs
        ]
        x, weight, bias = aliases[0], _cast(aliases[1], dtype), _cast(aliases[2], dtype)
        y = functional.batch_norm(x, mean, variance, weight, bias, mean is None, 0.0, epsilon)
    wanted = [tensor for tensor in aliases if tensor is not None and tensor.requires_grad]
    found = iter(torch.autograd.grad(y, wanted, dy, create_graph=create_graph))
    return [next(found) if t is not None and t.requires_grad else None for t in aliases]


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    # torch's CPU kernel gets dx wrong if the weight is strided.
    return None if tensor is None else tensor.to(dtype).contiguous()


def register_tracker(method: Callable[[Tensor, int], object]) -> Tensor:
    """Return a handle by which `torch.ops.bnserve.track` calls `method`, while its object lives."""
    number = next(_numbers)
    _trackers[number] = weakref.WeakMethod(method, lambda _: _trackers.pop(number))
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def _track(handle: Tensor, moments: Tensor, count: int) -> None:
    if (reference := _trackers.get(int(handle))) and (method := reference()):
        method(moments.clone(), count)  # A compiled graph may reuse the memory at once.


# The operator claims to write to its handle, so that compilers keep it, once and in order.
torch.library.define(
    "bnserve::track",
    "(Tensor(a!) handle, Tensor moments, SymInt count) -> ()",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl("bnserve::track", "default", _track)
torch.library.register_fake("bnserve::track", lambda *_: None)
