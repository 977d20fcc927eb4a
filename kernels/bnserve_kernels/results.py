"""What the operations return, in process and from a server alike."""

from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from bnserve_kernels import formulas
from bnserve_kernels.arrays import Array, Shape, Vector
from bnserve_kernels.errors import invalid

Count: TypeAlias = int | NDArray[np.int64]
"""Values in each channel: one int, or an array where a mask left the channels unequal."""


def simplest(count: Count) -> Count:
    """Return a count as one int wherever the channels agree."""
    if isinstance(count, int):
        return count
    first = int(count.item(0)) if count.size else 0
    return first if (count == first).all() else count


@dataclass(slots=True, eq=False)
class Moments:
    """The count, mean and biased variance of each channel. `a + b` gives those of both together."""

    count: Count
    mean: Vector
    variance: Vector

    @property
    def mean_square(self) -> Vector:
        return self.variance + self.mean * self.mean

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        shape, others = np.shape(self.mean), np.shape(other.mean)
        if shape != others:
            raise invalid("moments", f"shape {shape}", f"shape {others}")
        count = self.count + other.count
        share = np.minimum(self.count, other.count) / np.maximum(count, 1.0)
        # Stepping from the larger group keeps the digits of its mean.
        pair = np.array([(self.mean, self.variance), (other.mean, other.variance)], np.float64)
        larger, smaller = np.where(other.count > self.count, pair[::-1], pair)
        with np.errstate(all="ignore"):
            merged = formulas.merge(larger[0], larger[1], smaller[0], smaller[1], share)
        # An empty group counts for nothing, even if its mean is given as NaN.
        both = np.where(share > 0, merged, larger)
        return Moments(simplest(count), both[0, ...], both[1, ...])

    def __radd__(self, start: int) -> "Moments":
        """Accept the 0 that `sum` starts from."""
        return self if start == 0 else NotImplemented


@dataclass(slots=True, eq=False)
class Normalized:
    """A Forward's output, and the statistics that normalized it."""

    y: Array
    mean: Vector
    variance: Vector
    inv_std: Vector
    count: Count = 0
    """The values behind `mean` and `variance` if they are the batch's own, and otherwise 0."""
    version: int = 0
    """The session's version after the call; 0 without a session."""
    updated: bool = False
    """Whether the batch changed a session's running statistics."""


@dataclass(slots=True, eq=False)
class GradientSums:
    """The per-channel sums that dx needs from its whole batch. `a + b` adds two shards'."""

    count: Count
    dscale: Vector
    dbias: Vector

    def __add__(self, other: "GradientSums") -> "GradientSums":
        count = simplest(self.count + other.count)
        with np.errstate(all="ignore"):
            return GradientSums(count, self.dscale + other.dscale, self.dbias + other.dbias)


@dataclass(slots=True, eq=False)
class Gradients:
    """A Backward's output. `dmean` and `dvariance` exist where the statistics were given."""

    dx: Array
    dscale: Vector
    dbias: Vector
    dmean: Vector | None = None
    dvariance: Vector | None = None


Reduced = TypeVar("Reduced", Moments, GradientSums)


def reshaped(reduced: Reduced, shape: Shape) -> Reduced:
    """Bring per-channel results to the host and into `shape`, which a session may list flat."""
    count, first, second = (getattr(reduced, name) for name in reduced.__slots__)
    if isinstance(first, np.ndarray) and first.shape == shape:
        return reduced
    if not isinstance(count, int):
        count = simplest(np.asarray(count).reshape(shape))
    return type(reduced)(count, np.asarray(first).reshape(shape), np.asarray(second).reshape(shape))
