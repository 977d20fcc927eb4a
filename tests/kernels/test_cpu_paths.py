"""The CPU's special paths, for the largest calls and the usual ones, agree with its general one."""

import tracemalloc

import numpy as np
import pytest

import bnserve_kernels as kernels
from testing import reference
from tests.kernels.verify import normal, same_bits

LARGE = 33 << 20
"""Bytes of an x whose outputs are written past the cache."""


def large(sample, dtype, nbytes=LARGE):
    rows = nbytes // (np.prod(sample) * np.dtype(dtype).itemsize) + 1
    return np.resize(normal(10007, dtype, offset=1), (rows, *sample))


@pytest.mark.parametrize("dtype", reference.DTYPES[1:], ids=str)
@pytest.mark.parametrize("sample", [(3,), (1027,), (301, 7, 7), (40, 515), (6, 32769)], ids=str)
def test_a_large_output_has_the_bits_of_one_written_in_place(sample, dtype):
    x = large(sample, dtype)
    room = np.full(x.nbytes + 200, 0xAB, np.uint8)
    out = room[99:-101].view(dtype).reshape(x.shape)
    result = kernels.forward(x, out=out)
    assert (room[:99] == 0xAB).all() and (room[-101:] == 0xAB).all()
    given = {"mean": result.mean, "variance": result.variance}
    expected = reference.forward(x[-1:], **given)
    reference.assert_within(out[-1:], expected.y, expected.tolerance)
    assert same_bits(kernels.forward(x, **given).y, out)

    dy = out.copy()
    assert same_bits(
        kernels.backward(x, dy, **given).dx, kernels.backward(x, dy, out=dy, **given).dx
    )
    assert same_bits(kernels.forward(x, out=x).y, out)


def test_a_large_masked_output_is_zero_where_nothing_counts():
    x = large((17, 5), np.float32)
    mask = x > 0
    y = kernels.forward(x, mask=mask).y
    assert not y[~mask].any()
    assert same_bits(kernels.forward(x, mask=mask, out=x).y, y)


@pytest.mark.parametrize("sample", [(64,), (16, 28, 28)], ids=str)
def test_with_out_a_call_allocates_next_to_nothing(sample):
    x = large(sample, np.float32)
    out = np.empty_like(x)
    kernels.moments(x)
    tracemalloc.start()
    try:
        result = kernels.forward(x, out=out)
        kernels.backward(x, out, result.mean, result.variance, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 128 << 10


@pytest.mark.parametrize("vectors", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_the_usual_call_gives_what_the_general_one_gives(axis, dtype, vectors):
    x, dy = normal((5, 20, 7), dtype).T, normal((5, 20, 7), dtype, seed=1).T
    scale, bias, mean, variance = abs(normal((4, x.shape[axis]), vectors))
    options = {"scale": scale, "epsilon": 0.25, "epsilon_outside": True}
    for operation in (
        lambda axes: kernels.moments(x, axes=axes),
        lambda axes: kernels.forward(x, axes=axes, bias=bias, **options),
        lambda axes: kernels.forward(x, axes=axes, mean=mean, variance=variance, **options),
        lambda axes: kernels.backward(x, dy, mean, variance, axes=axes, **options),
    ):
        usual, general = operation(axis), operation([axis])
        for name in type(general).__slots__:
            ours, theirs = np.asarray(getattr(usual, name)), np.asarray(getattr(general, name))
            assert same_bits(ours, theirs) and ours.strides == theirs.strides, name
