"""libnd4j's batchnorm and batchnorm_bp."""

from typing import NamedTuple

import numpy as np

from bnserve import Client
from bnserve.ops.operands import floats, narrowed, shaped
from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, Shape, TensorLike
from bnserve_kernels.checks import Axes


class BatchNormBp(NamedTuple):
    dx: Array
    dmean: Array
    dvariance: Array
    dgamma: Array | None
    dbeta: Array | None


def batchnorm(
    client: Client,
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    gamma: TensorLike | None = None,
    beta: TensorLike | None = None,
    *,
    epsilon: float,
    axes: Axes | None = None,
) -> Array:
    """Normalize x with the given statistics. `axes` are the kept axes, and default to the last.

    One axis takes 1-D parameters. Several take parameters of x's rank, with 1 on the other axes.
    """
    inputs = _Inputs(x, axes)
    return client.forward(
        inputs.x,
        axes=inputs.axes,
        mean=inputs.required("mean", mean),
        variance=inputs.required("variance", variance),
        scale=inputs.optional("gamma", gamma),
        bias=inputs.optional("beta", beta),
        epsilon=epsilon,
        keep=False,
    ).y


def batchnorm_bp(
    client: Client,
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    gamma: TensorLike | None,
    beta: TensorLike | None,
    dy: TensorLike,
    *,
    epsilon: float,
    axes: Axes | None = None,
) -> BatchNormBp:
    """Compute the gradients of `batchnorm`. Mean and variance came from x, so theirs are 0."""
    inputs = _Inputs(x, axes)
    inputs.optional("beta", beta)
    gradients = client.gradients(
        inputs.x,
        dy,
        inputs.required("mean", mean),
        inputs.required("variance", variance),
        axes=inputs.axes,
        scale=inputs.optional("gamma", gamma),
        epsilon=epsilon,
        recenter=True,
    )
    shape, dtype = inputs.parameter_shape, inputs.x.dtype
    return BatchNormBp(
        gradients.dx,
        np.zeros(shape, dtype),
        np.zeros(shape, dtype),
        None if gamma is None else narrowed(gradients.dscale, dtype).reshape(shape),
        None if beta is None else narrowed(gradients.dbias, dtype).reshape(shape),
    )


class _Inputs:
    """x and its kept axes, which decide the shape and dtype of every parameter."""

    def __init__(self, x: TensorLike, axes: Axes | None) -> None:
        self.x = floats("x", x)
        shape, given = self.x.shape, () if axes is None else checks.integers("axes", axes)
        self.axes = kept = checks.kept_axes(given or -1, shape)
        full = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
        self.parameter_shape: Shape = full if len(kept) > 1 else (shape[kept[0]],)

    def required(self, name: str, value: TensorLike) -> Array:
        return shaped(name, value, self.parameter_shape, [self.x.dtype]).ravel()

    def optional(self, name: str, value: TensorLike | None) -> Array | None:
        return None if value is None else self.required(name, value)
