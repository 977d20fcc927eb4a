"""The per-channel algebra between the two passes: the only place where conventions differ.

A reduce pass gives Σu and Σu·(x − shift) for each channel, where u is x − shift or dy.
An affine pass writes a·dy + b·(x − mean) + c.

Each function takes and returns float64 scalars and calls no other, so that the CPU and CUDA
back ends can both compile it as it stands.
"""

import math
from typing import TypeVar

from bnserve_kernels.arrays import Vector

Number = TypeVar("Number", float, Vector)


def moments_from_sums(
    count: float, shift: float, total: float, squares: float
) -> tuple[float, float]:
    """Return (mean, variance) from Σ(x − shift) and Σ(x − shift)², or zeros for no values."""
    if count == 0:
        return 0.0, 0.0
    offset = total / count
    variance = squares / count - offset * offset
    return shift + offset, 0.0 if variance < 0 else variance


def inv_std(variance: float, epsilon: float, epsilon_outside: bool) -> float:
    if epsilon_outside:
        return 1.0 / (math.sqrt(variance) + epsilon)
    return 1.0 / math.sqrt(variance + epsilon)


def inv_root(variance: float, inv_std: float, epsilon_outside: bool) -> float:
    """Return 1 over the square root in `inv_std`: ∂inv_std/∂variance = −½·inv_std²·inv_root.

    With ε outside, the root has no derivative at 0; every x − mean is 0 there, and so is the term.
    """
    if not epsilon_outside:
        return inv_std
    return 0.0 if variance == 0 else 1.0 / math.sqrt(variance)


def input_gradient(
    count: float, gain: float, inv_root: float, dscale: float, dbias: float
) -> tuple[float, float]:
    """Return dx's (b, c) where the statistics are the batch's own. `gain`, scale·inv_std, is a."""
    if count == 0:
        return 0.0, 0.0
    return -gain * (dscale / count) * inv_root, -gain * (dbias / count)


def statistics_gradient(
    gain: float, inv_root: float, dscale: float, dbias: float
) -> tuple[float, float]:
    """Return (dmean, dvariance) for statistics that were given."""
    return -gain * dbias, -0.5 * gain * dscale * inv_root


def merge(
    mean: Number, variance: Number, other_mean: Number, other_variance: Number, share: Number
) -> tuple[Number, Number]:
    """Merge two groups' moments by Chan's formula. The other holds `share` of the values."""
    gap = other_mean - mean
    step, rest = gap * share, 1.0 - share
    return mean + step, variance * rest + other_variance * share + step * (gap * rest)
