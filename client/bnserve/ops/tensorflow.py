"""TensorFlow's BatchNormWithGlobalNormalization."""

from typing import NamedTuple

import numpy as np

from bnserve import Client
from bnserve.ops.operands import floats, narrowed, shaped
from bnserve_kernels import checks
from bnserve_kernels.arrays import FLOAT32, FLOAT64, Array, TensorLike
from bnserve_kernels.errors import invalid


class BatchNormGrad(NamedTuple):
    dx: Array
    dm: Array
    dv: Array
    db: Array
    dg: Array


def batch_norm_with_global_normalization(
    client: Client,
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    beta: TensorLike,
    gamma: TensorLike,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Array:
    """Normalize a rank-4, channels-last x with the given statistics. Beta comes before gamma."""
    x, mean, variance, beta, gamma = _inputs(
        x, mean=mean, variance=variance, beta=beta, gamma=gamma
    )
    return client.forward(
        x,
        axes=3,
        mean=mean,
        variance=variance,
        scale=gamma if scale_after_normalization else None,
        bias=beta,
        epsilon=checks.number("variance_epsilon", variance_epsilon),
        keep=False,
    ).y


def batch_norm_with_global_normalization_grad(
    client: Client,
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    gamma: TensorLike,
    dy: TensorLike,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> BatchNormGrad:
    """Compute the gradients of x, mean, variance, beta and gamma, as independent inputs."""
    x, mean, variance, gamma = _inputs(x, mean=mean, variance=variance, gamma=gamma)
    gradients = client.gradients(
        x,
        shaped("dy", dy, x.shape, [x.dtype]),
        mean,
        variance,
        axes=3,
        scale=gamma if scale_after_normalization else None,
        epsilon=checks.number("variance_epsilon", variance_epsilon),
        training=False,
    )
    dgamma = gradients.dscale if scale_after_normalization else np.zeros(gamma.shape)
    vectors = gradients.dmean, gradients.dvariance, gradients.dbias, dgamma
    return BatchNormGrad(gradients.dx, *(narrowed(vector, x.dtype) for vector in vectors))


def _inputs(x: TensorLike, **vectors: TensorLike) -> list[Array]:
    x = floats("x", x, [FLOAT32, FLOAT64])
    if x.ndim != 4:
        raise invalid("x", "rank 4", f"shape {x.shape}")
    return [x, *(shaped(name, value, x.shape[3:], [x.dtype]) for name, value in vectors.items())]
