"""A layer's Forward and Backward as one node of torch's autograd graph."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from bnserve.torch import internals, operators
from bnserve.torch.operators import Vectors
from bnserve_kernels.arrays import Array

Statistics = Array | Tensor
"""The mean and biased variance that normalized a batch, as the first two rows of a dense matrix."""
Gradients = tuple[Tensor, Tensor | None, Tensor | None]
"""Those of x, weight and bias."""


class Backend(Protocol):
    """Where a layer's arithmetic is done: our kernels on a CPU or a GPU, the server, or ranks."""

    is_synced: bool

    def forward(
        self, x: Tensor, vectors: Vectors, epsilon: float
    ) -> tuple[Tensor, Statistics, int] | None:
        """Return y, its statistics and each channel's count, or None if it cannot serve."""

    def backward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Any,
        epsilon: float,
        training: bool,
        dy: Tensor,
    ) -> Gradients | None:
        """Return the gradients, or None if it cannot read dy."""


Finished = tuple[Tensor, Backend, Statistics, float, bool, Callable[[], None] | None]
"""y, its back end, statistics and ε, whether it is training, and what to call on a gradient."""


class Normalize(torch.autograd.Function):
    """Puts a Forward that has already run into the graph, so that inference can skip this class."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, finished: Finished
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.call = finished[1:]
        return finished[0]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        backend, statistics, epsilon, training, note_training = ctx.call
        x, weight, bias = inputs = ctx.saved_tensors
        if note_training and weight is not None and weight.requires_grad:
            note_training()
        is_plain = backend.is_synced or not internals.is_intercepted()
        if is_plain and not torch.is_grad_enabled():
            gradients = backend.backward(x, weight, bias, statistics, epsilon, training, dy)
            if gradients:
                return *gradients, None
        if backend.is_synced:
            raise RuntimeError(
                "a synced bnserve layer has no double or batched backward: convert the net "
                "without sync=True, or differentiate a copy.deepcopy of it"
            )
        given = None if training else torch.as_tensor(statistics)
        return *operators.gradients(inputs, given, epsilon, dy), None


record = internals.direct_apply(Normalize)


def has_memory(tensor: Tensor) -> bool:
    """Say whether a tensor's elements can be read, unlike those of one that vmap has batched."""
    try:
        is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
        return is_plain and (tensor.data_ptr() != 0 or not tensor.numel())
    except RuntimeError:
        return False
