"""Batch normalization on arrays, on any device.

Forward is two phases, moments → normalize, and so is Backward, gradient sums → input gradient.
A caller with work to do between two phases, such as merging shards, calls `moments` or
`gradient_sums` first and hands the result to `forward` or `backward`.

Everywhere, `axes` are the kept axes, and `mask` broadcasts against x and is True where an element
counts. Elsewhere y and dx are 0, and x and dy may hold anything.
"""

import numpy as np

from bnserve_kernels import checks
from bnserve_kernels.arrays import Array, TensorLike
from bnserve_kernels.batch import Batch
from bnserve_kernels.checks import Axes
from bnserve_kernels.device import DeviceName, shortcut
from bnserve_kernels.errors import invalid
from bnserve_kernels.results import Gradients, GradientSums, Moments, Normalized


def moments(
    x: TensorLike, *, axes: Axes = 1, mask: TensorLike | None = None, device: DeviceName = "cpu"
) -> Moments:
    """The count, mean and variance of each channel."""
    if mask is None:
        quick: Moments | None = shortcut(device).moments(x, axes)
        if quick is not None:
            return quick
    batch = Batch(device, x, axes, mask)
    return Moments(*batch.device.moments(batch))


def forward(
    x: TensorLike,
    *,
    axes: Axes = 1,
    mean: TensorLike | None = None,
    variance: TensorLike | None = None,
    scale: TensorLike | None = None,
    bias: TensorLike | None = None,
    epsilon: float = 1e-5,
    epsilon_outside: bool = False,
    mask: TensorLike | None = None,
    out: TensorLike | None = None,
    device: DeviceName = "cpu",
) -> Normalized:
    """y = (x − mean)·inv_std·scale + bias, from the given statistics or else the batch's own."""
    if (mean is None) != (variance is None):
        raise invalid("mean and variance", "both or neither", "only one")
    if mask is None and out is None:
        quick: Normalized | None = shortcut(device).forward(
            x, axes, mean, variance, scale, bias, epsilon, epsilon_outside
        )
        if quick is not None:
            return quick
    batch = Batch(device, x, axes, mask)
    kernels, layout = batch.device, batch.layout
    scale, bias = batch.optional("scale", scale), batch.optional("bias", bias)
    eps = checks.number("epsilon", epsilon), epsilon_outside
    y = kernels.output(layout, out, batch.x)
    if mean is None:
        count, mean, variance, inv_std = kernels.forward(batch, scale, bias, eps, y)
    else:
        count, mean, variance = 0, batch.vector("mean", mean), batch.vector("variance", variance)
        inv_std = kernels.normalize(batch, mean, variance, scale, bias, eps, y)
    return Normalized(kernels.deliver(layout, y, out), mean, variance, inv_std, count)


def gradient_sums(
    x: TensorLike,
    dy: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    *,
    axes: Axes = 1,
    epsilon: float = 1e-5,
    epsilon_outside: bool = False,
    mask: TensorLike | None = None,
    device: DeviceName = "cpu",
) -> GradientSums:
    """One shard's dscale and dbias."""
    batch = Batch(device, x, axes, mask, _required("dy", dy))
    mean, variance = batch.vector("mean", mean), batch.vector("variance", variance)
    eps = checks.number("epsilon", epsilon), epsilon_outside
    return GradientSums(*batch.device.gradient_sums(batch, mean, variance, eps))


def backward(
    x: TensorLike,
    dy: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    *,
    axes: Axes = 1,
    scale: TensorLike | None = None,
    epsilon: float = 1e-5,
    epsilon_outside: bool = False,
    training: bool = True,
    sums: GradientSums | None = None,
    recenter: bool = False,
    mask: TensorLike | None = None,
    out: TensorLike | None = None,
    device: DeviceName = "cpu",
) -> Gradients:
    """The gradients of a Forward that normalized x with `mean` and `variance`.

    With `training` those are the batch's own, and dx takes their dependence on x into account.
    Without it they are constants, and get gradients of their own.

    `sums` stand in for x's own where x is one shard of a batch, and come back as dscale and dbias.
    `recenter` measures dx's last term from the batch's own mean, whatever `mean` is (libnd4j).
    """
    if training and not recenter and mask is out is sums is None:
        quick: Gradients | None = shortcut(device).backward(
            x, dy, mean, variance, axes, scale, epsilon, epsilon_outside
        )
        if quick is not None:
            return quick
    batch = Batch(device, x, axes, mask, _required("dy", dy))
    kernels, layout = batch.device, batch.layout
    mean, variance = batch.vector("mean", mean), batch.vector("variance", variance)
    scale = batch.optional("scale", scale)
    eps = checks.number("epsilon", epsilon), epsilon_outside
    dx = kernels.output(layout, out, batch.x, batch.dy)
    if sums is None and not recenter:
        vectors = kernels.backward(batch, mean, variance, scale, eps, training, dx)
        return Gradients(kernels.deliver(layout, dx, out), *vectors)

    if not training:
        raise invalid("training", "True with sums or recenter", training)
    if sums is None:
        count, dscale, dbias = kernels.gradient_sums(batch, mean, variance, eps)
    else:
        count = checks.count("sums.count", sums.count, layout.channel_shape)
        dscale, dbias = batch.vector("dscale", sums.dscale), batch.vector("dbias", sums.dbias)
    center = kernels.moments(batch)[1] if recenter else mean
    kernels.input_gradient(batch, center, variance, scale, eps, (count, dscale, dbias), dx)
    return Gradients(kernels.deliver(layout, dx, out), dscale, dbias)


def moments_backward(
    x: TensorLike,
    dmean: TensorLike,
    dmean_square: TensorLike,
    *,
    axes: Axes = 1,
    mask: TensorLike | None = None,
    out: TensorLike | None = None,
    device: DeviceName = "cpu",
) -> Array:
    """dx = (dmean + 2·x·dmean_square) / count."""
    batch = Batch(device, x, axes, mask)
    kernels, layout = batch.device, batch.layout
    count = layout.outer * layout.inner if mask is None else kernels.moments(batch)[0]
    weight = 1.0 / np.maximum(count, 1)
    scale = batch.vector(
        "scale", np.asarray(batch.vector("dmean_square", dmean_square)) * 2 * weight
    )
    bias = batch.vector("bias", np.asarray(batch.vector("dmean", dmean)) * weight)
    mean = batch.vector("mean", np.zeros(layout.channel_shape))
    variance = batch.vector("variance", np.ones(layout.channel_shape))
    dx = kernels.output(layout, out, batch.x)
    kernels.normalize(batch, mean, variance, scale, bias, (0.0, False), dx)
    result: Array = kernels.deliver(layout, dx, out)
    return result


def _required(name: str, value: TensorLike | None) -> TensorLike:
    if value is None:
        raise invalid(name, "an array", None)
    return value
