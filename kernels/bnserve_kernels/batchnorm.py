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
from bnserve_kernels.checks import Axes
from bnserve_kernels.device import Batch, DeviceName, load
from bnserve_kernels.errors import invalid
from bnserve_kernels.job import (
    FROZEN_GRADIENT,
    GRADIENT_SUMS,
    INPUT_GRADIENT,
    MOMENTS,
    NORMALIZE,
    Job,
)
from bnserve_kernels.results import Gradients, GradientSums, Moments, Normalized


def moments(
    x: TensorLike, *, axes: Axes = 1, mask: TensorLike | None = None, device: DeviceName = "cpu"
) -> Moments:
    """Compute the count, mean and biased variance of each channel."""
    result: Moments | None = load(device).fastpath.moments(x, axes, mask)
    if result is not None:
        return result
    return _moments(Batch(device, x, axes, mask))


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
    """Normalize x with the given statistics, or else with the batch's own.

    y = (x − mean)·inv_std·scale + bias
    """
    if (mean is None) != (variance is None):
        raise invalid(
            "mean and variance", "both or neither", "only variance" if mean is None else "only mean"
        )
    result: Normalized | None = load(device).fastpath.forward(
        x, axes, mean, variance, scale, bias, epsilon, epsilon_outside, mask, out
    )
    if result is not None:
        return result
    batch = Batch(device, x, axes, mask)
    kernels, layout = batch.device, batch.layout
    scale, bias = batch.optional("scale", scale), batch.optional("bias", bias)
    eps = checks.number("epsilon", epsilon), bool(epsilon_outside)
    y = kernels.output(layout, out, batch.x)
    if mean is not None:
        mean, variance = batch.vector("mean", mean), batch.vector("variance", variance)
    job = Job(
        MOMENTS | NORMALIZE if mean is None else NORMALIZE,
        batch.x, None, batch.mask, y, mean, variance, scale, bias, *eps,
    )  # fmt: skip
    results = kernels.run(layout, job)
    if mean is not None:
        results = [0, mean, variance, results[1]]
    count, mean, variance, inv_std = results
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
    """Compute one shard's dscale and dbias, to be added to those of the other shards."""
    batch = Batch(device, x, axes, mask, _required("dy", dy))
    mean, variance = batch.vector("mean", mean), batch.vector("variance", variance)
    eps = checks.number("epsilon", epsilon), bool(epsilon_outside)
    job = Job(
        GRADIENT_SUMS,
        batch.x, batch.dy, batch.mask, None, mean, variance, None, None, *eps,
    )  # fmt: skip
    return GradientSums(*batch.device.run(batch.layout, job))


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
    """Compute the gradients of a Forward that normalized x with `mean` and `variance`.

    With `training` those are the batch's own, and dx takes their dependence on x into account.
    Without it they are constants, and get gradients of their own.

    `sums` stand in for x's own where x is one shard of a batch, and come back as dscale and dbias.
    `recenter` measures dx's last term from the batch's own mean, whatever `mean` is (libnd4j).
    """
    if sums is None and not recenter:
        result: Gradients | None = load(device).fastpath.backward(
            x, dy, mean, variance, axes, scale, epsilon, epsilon_outside, training, mask, out
        )
        if result is not None:
            return result
    batch = Batch(device, x, axes, mask, _required("dy", dy))
    kernels, layout = batch.device, batch.layout
    mean, variance = batch.vector("mean", mean), batch.vector("variance", variance)
    scale = batch.optional("scale", scale)
    eps = checks.number("epsilon", epsilon), bool(epsilon_outside)
    dx = kernels.output(layout, out, batch.x, batch.dy)
    job = Job(
        GRADIENT_SUMS | (INPUT_GRADIENT if training else FROZEN_GRADIENT),
        batch.x, batch.dy, batch.mask, dx, mean, variance, scale, None, *eps,
    )  # fmt: skip
    if sums is None and not recenter:
        _, *vectors = kernels.run(layout, job)
        return Gradients(kernels.deliver(layout, dx, out), *vectors)

    if not training:
        raise invalid("training", "True with sums or recenter", training)
    if sums is None:
        count, dscale, dbias = kernels.run(layout, job._replace(operation=GRADIENT_SUMS, out=None))
    else:
        count = checks.count("sums.count", sums.count, layout.channel_shape)
        dscale, dbias = batch.vector("dscale", sums.dscale), batch.vector("dbias", sums.dbias)
    values, counts = (count, None) if isinstance(count, int) else (0, count)
    job = job._replace(
        operation=INPUT_GRADIENT,
        mean=_moments(batch).mean if recenter else mean,
        dscale=dscale,
        dbias=dbias,
        values=values,
        counts=counts,
    )
    kernels.run(layout, job)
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
    """Compute the gradient of x from those of its channels' means and mean squares.

    dx = (dmean + 2·x·dmean_square) / count
    """
    batch = Batch(device, x, axes, mask)
    kernels, layout = batch.device, batch.layout
    count = layout.outer * layout.inner if mask is None else _moments(batch).count
    weight = 1.0 / np.maximum(count, 1)
    scale = batch.vector(
        "scale", np.asarray(batch.vector("dmean_square", dmean_square)) * 2 * weight
    )
    bias = batch.vector("bias", np.asarray(batch.vector("dmean", dmean)) * weight)
    mean = batch.vector("mean", np.zeros(layout.channel_shape))
    variance = batch.vector("variance", np.ones(layout.channel_shape))
    dx = kernels.output(layout, out, batch.x)
    kernels.run(layout, Job(NORMALIZE, batch.x, None, batch.mask, dx, mean, variance, scale, bias))
    result: Array = kernels.deliver(layout, dx, out)
    return result


def _moments(batch: Batch) -> Moments:
    return Moments(*batch.device.run(batch.layout, Job(MOMENTS, batch.x, None, batch.mask)))


def _required(name: str, value: TensorLike | None) -> TensorLike:
    if value is None:
        raise invalid(name, "an array", None)
    return value
