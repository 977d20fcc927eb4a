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


class Backend(Protocol):
    """Where a layer's arithmetic is done: our kernels on a CPU or a GPU, the server, or ranks."""

    is_synced: bool

    def forward(
        self, x: Tensor, vectors: Vectors, epsilon: float
    ) -> tuple[Tensor, Statistics, int]:
        """Return y, its statistics, and the number of values in each channel of the batch."""

    def backward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Any,
        epsilon: float,
        training: bool,
        dy: Tensor,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the gradients of x, weight and bias."""


Finished = tuple[Tensor, Backend, Statistics, float, bool, Callable[[], None]]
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
        if weight is not None and weight.requires_grad:
            note_training()
        if not torch.is_grad_enabled() and _has_memory(dy):
            if backend.is_synced or not internals.is_intercepted():
                return *backend.backward(x, weight, bias, statistics, epsilon, training, dy), None
        elif backend.is_synced:
            raise RuntimeError(
                "a synced bnserve layer has no double or batched backward: convert the net "
                "without sync=True, or differentiate a copy.deepcopy of it"
            )
        given = None if training else torch.as_tensor(statistics)
        return *operators.gradients(inputs, given, epsilon, dy), None


def _has_memory(tensor: Tensor) -> bool:
    """Say whether our kernels can read a tensor, unlike one that vmap has batched."""
    try:
        return type(tensor) is Tensor and (tensor.data_ptr() != 0 or not tensor.numel())
    except RuntimeError:
        return False
