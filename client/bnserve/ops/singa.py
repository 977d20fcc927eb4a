"""Apache SINGA's BatchNorm layer: one set of statistics for each activation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bnserve import Client, FailedPrecondition, Result
from bnserve.ops.operands import floats, narrowed, parameter_dtype
from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, TensorLike
from bnserve_kernels.errors import invalid


class BatchNormGradient(NamedTuple):
    dx: Array
    param_grads: list[Array]
    """Flat: dscale, dbias, and zeros for the running mean and variance."""


class BatchNorm:
    """A layer for samples of shape (C,) or (C, H, W). `factor` is the weight of each new batch.

    Its scale, bias and running statistics live in `session`, as flat vectors.
    """

    def __init__(
        self,
        client: Client,
        model: str,
        layer: str,
        sample_shape: Sequence[int],
        *,
        factor: float = 0.9,
    ) -> None:
        self.sample_shape = shape = checks.integers("sample_shape", sample_shape)
        if len(shape) not in (1, 3) or min(shape) < 1:
            raise invalid("sample_shape", "(C,) or (C, H, W), with sizes ≥ 1", shape)
        decay = 1 - checks.number("factor", factor, at_most=1)
        self.session = client.session(
            model, layer, channels=math.prod(shape), convention="singa", decay=decay
        )
        self._pending: list[Result] = []

    def forward(self, x: TensorLike, training: bool) -> Array:
        """Return y, of shape (N, *sample_shape). A training call is held for `backward`."""
        result = self.session.forward(self._samples("x", x), training=training)
        if training:
            self._pending.append(result)
        return result.y

    def backward(self, dy: TensorLike) -> BatchNormGradient:
        """Compute the gradients of the latest training `forward` that has had none."""
        if not self._pending:
            raise FailedPrecondition("backward needs a training forward that has not had one yet")
        gradients = self.session.backward(self._pending[-1], self._samples("dy", dy))
        self._pending.pop()
        dtype = parameter_dtype(gradients.dx)
        learnt = [narrowed(v.ravel(), dtype) for v in (gradients.dscale, gradients.dbias)]
        return BatchNormGradient(gradients.dx, [*learnt, *map(np.zeros_like, learnt)])

    def _samples(self, name: str, value: TensorLike) -> Array:
        """Reshape a batch to `sample_shape`: from flat to images or back, and no other way."""
        array, shape = floats(name, value), self.sample_shape
        given = array.shape[1:]
        reshapes = {len(given), len(shape)} == {1, 3} and math.prod(given) == math.prod(shape)
        if given != shape and not reshapes:
            expected = f"rank 2 or 4, with samples of shape {shape}"
            raise invalid(name, expected, f"shape {array.shape}")
        return array.reshape(len(array), *shape)
