"""Batch normalization written the slow, obvious way, sharing nothing with the kernels.

It works in long double where the platform has one, so that its own rounding stays out of
comparisons with float64 results.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

DTYPES = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
ROUNDINGS = 8
"""What "a few roundings" means in every test."""


def wide(values):
    return np.asarray(values).astype(np.float64).astype(np.longdouble)


class Channels:
    """Sums a tensor over its reduced axes, and spreads per-channel vectors back over it."""

    def __init__(self, shape, axes, mask):
        self.kept = sorted(int(axis) % len(shape) for axis in np.atleast_1d(axes))
        self.shape = tuple(shape[axis] for axis in self.kept)
        self.spread_shape = [size if axis in self.kept else 1 for axis, size in enumerate(shape)]
        self.mask = np.broadcast_to(True if mask is None else mask, shape)
        self.count = self.sum(np.ones(shape, np.int64))

    def sum(self, values):
        rows = np.moveaxis(np.where(self.mask, values, 0), self.kept, range(len(self.kept)))
        length = int(np.prod(rows.shape[len(self.kept) :]))
        # NumPy sums a contiguous last axis pairwise.
        return np.ascontiguousarray(rows).reshape(*self.shape, length).sum(-1)

    def average(self, values):
        return self.sum(values) / np.maximum(self.count, 1)

    def spread(self, vector, default=None):
        return np.full(self.spread_shape, default) if vector is None else self._spread(vector)

    def _spread(self, vector):
        return np.asarray(vector).astype(np.longdouble).reshape(self.spread_shape)


def inv_std(variance, epsilon, outside):
    return 1 / (np.sqrt(variance) + epsilon) if outside else 1 / np.sqrt(variance + epsilon)


@np.errstate(all="ignore")
def moments(x, axes=1, mask=None):
    x = wide(x)
    channels = Channels(x.shape, axes, mask)
    mean = channels.average(x)
    variance = channels.average((x - channels.spread(mean)) ** 2)
    return SimpleNamespace(count=channels.count, mean=mean, variance=variance)


@np.errstate(all="ignore")
def forward(
    x, *, axes=1, mean=None, variance=None, scale=None, bias=None, epsilon=1e-5,
    epsilon_outside=False, mask=None,
):  # fmt: skip
    """Return Forward's outputs, and `tolerance`: the promised bound on each element of y."""
    dtype, x = output_dtype(x), wide(x)
    channels = Channels(x.shape, axes, mask)
    if mean is None:
        own = moments(x, axes, mask)
        mean, variance = own.mean, own.variance
    r = inv_std(channels.spread(variance), epsilon, epsilon_outside)
    gain, offset = r * channels.spread(scale, 1.0), channels.spread(bias, 0.0)
    term = (x - channels.spread(mean)) * gain
    # The mean of float64 data is known only to a rounding of the values that went into it.
    blur = (abs(channels.spread(mean)) + np.sqrt(channels.spread(variance))) * abs(gain)
    tolerance = roundings(np.maximum(abs(term), abs(offset)), dtype) + roundings(blur, np.float64)
    return SimpleNamespace(
        y=np.where(channels.mask, term + offset, 0),
        tolerance=np.where(channels.mask, tolerance, 0),
        mean=mean,
        variance=variance,
        inv_std=r.reshape(channels.shape),
    )


@np.errstate(all="ignore")
def backward(
    x, dy, mean, variance, *, axes=1, scale=None, epsilon=1e-5, epsilon_outside=False,
    training=True, mask=None,
):  # fmt: skip
    """Return the gradients by the chain rule, and `tolerance`: the promised bound on dx."""
    dtype, x, dy = output_dtype(x), wide(x), wide(dy)
    channels = Channels(x.shape, axes, mask)
    spread, n = channels.spread, channels.spread(np.maximum(channels.count, 1))
    d, variance, scale = x - spread(mean), spread(variance), spread(scale, 1.0)
    r = inv_std(variance, epsilon, epsilon_outside)
    if epsilon_outside:
        dr_dvariance = np.where(variance == 0, 0, -0.5 * r**2 / np.sqrt(variance))
    else:
        dr_dvariance = -0.5 * r**3
    dmean = -spread(channels.sum(dy)) * scale * r
    dvariance = spread(channels.sum(dy * d)) * scale * dr_dvariance
    terms = [dy * scale * r] + ([dmean / n, dvariance * 2 * d / n] if training else [])
    # A sum is known only to a float64 rounding of its terms' magnitudes.
    blur = spread(channels.average(abs(dy))) * r
    blur = abs(scale) * (blur + spread(channels.average(abs(dy * d))) * abs(2 * dr_dvariance * d))
    tolerance = roundings(np.max(np.abs(np.broadcast_arrays(*terms)), axis=0), dtype)
    return SimpleNamespace(
        dx=np.where(channels.mask, sum(terms), 0),
        tolerance=np.where(channels.mask, tolerance + roundings(blur, np.float64) * training, 0),
        dscale=channels.sum(dy * d * r),
        dbias=channels.sum(dy),
        dmean=dmean.reshape(channels.shape),
        dvariance=dvariance.reshape(channels.shape),
    )


def output_dtype(x):
    dtype = np.asarray(x).dtype
    return np.dtype(np.float32) if dtype.kind in "iub" else np.dtype(dtype.name)


def roundings(magnitude, dtype):
    info = ml_dtypes.finfo(dtype)
    return ROUNDINGS * np.maximum(magnitude * float(info.eps) / 2, float(info.smallest_subnormal))


def assert_within(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    error = abs(wide(actual) - expected)
    wrong = ~(error <= tolerance)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} off, by up to {error[wrong].max()}"
