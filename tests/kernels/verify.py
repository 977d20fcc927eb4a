"""Run an operation on a device, and hold every output to the reference."""

import numpy as np

import bnserve_kernels as kernels
from testing import reference
from testing.reference import assert_within, wide

SUM_ERROR = 1e-12
"""The error allowed in a float64 statistic, relative to the magnitudes that went into it."""


def normal(shape, dtype=np.float32, offset=0.0, spread=1.0, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(offset, spread, shape)).astype(dtype)


def channels_last(x):
    """The same values and shape, with axis 1 fastest in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def same_bits(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def moments(result, x, axes=1, mask=None):
    expected = reference.moments(x, axes, mask)
    assert np.all(result.count == expected.count)
    size = abs(expected.mean) + np.sqrt(expected.variance)
    assert_within(result.mean, expected.mean, SUM_ERROR * size)
    # Below this the reference's own mean is too coarse to measure a variance from.
    floor = (2**-60 * expected.mean) ** 2
    assert_within(result.variance, expected.variance, SUM_ERROR * expected.variance + floor)


def forward(x, device, **options):
    result = kernels.forward(x, device=device, **options)
    expected = reference.forward(x, **options)
    assert result.y.dtype == reference.output_dtype(x)
    assert_within(result.y, expected.y, expected.tolerance)
    assert_within(result.inv_std, expected.inv_std, SUM_ERROR * expected.inv_std)
    if "mean" not in options:
        moments(result, x, options.get("axes", 1), options.get("mask"))
    return result


def backward(x, dy, mean, variance, device, **options):
    result = kernels.backward(x, dy, mean, variance, device=device, **options)
    expected = reference.backward(x, dy, mean, variance, **options)
    assert result.dx.dtype == reference.output_dtype(x)
    assert_within(result.dx, expected.dx, expected.tolerance)
    # With every term made positive, the same sums give the size of what was added up.
    centered = wide(x) - reference.Channels(x.shape, options.get("axes", 1), None).spread(mean)
    sizes = reference.backward(abs(centered), abs(wide(dy)), 0 * mean, variance, **options)
    given = () if options.get("training", True) else ("dmean", "dvariance")
    for name in ("dscale", "dbias", *given):
        tolerance = SUM_ERROR * abs(getattr(sizes, name))
        assert_within(getattr(result, name), getattr(expected, name), tolerance)
    if not given:
        assert result.dmean is None and result.dvariance is None
    return result


def step(x, device, *, axes=1, mask=None, **options):
    """Training forward and backward, then both again with those statistics given."""
    shape = reference.Channels(x.shape, axes, None).shape
    scale, bias = normal(shape, np.float64, seed=1), normal(shape, np.float64, seed=2)
    options = {"axes": axes, "mask": mask, "scale": scale, **options}
    result = forward(x, device, bias=bias, **options)
    again = kernels.forward(
        x, mean=result.mean, variance=result.variance, bias=bias, device=device, **options
    )
    assert same_bits(again.y, result.y)
    dy = normal(x.shape, result.y.dtype, seed=3)
    for training in (True, False):
        backward(x, dy, result.mean, result.variance, device, training=training, **options)
    return result
