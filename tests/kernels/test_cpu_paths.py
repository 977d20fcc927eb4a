"""The CPU's special paths, for the largest calls and the usual ones, agree with its general one."""

import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import bnserve_kernels as kernels
from bnserve_kernels.device import load
from testing import reference
from tests.kernels import verify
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


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("sample", [(64,), (1000,), (24, 28, 28)], ids=str)
def test_a_large_aligned_output_has_the_bits_of_one_written_in_place(sample, dtype):
    x = large(sample, dtype, LARGE // 2)
    y = kernels.forward(x).y
    assert y.ctypes.data % 64 == 0 and y.flags.writeable
    assert same_bits(kernels.forward(x, out=x).y, y)


@pytest.mark.parametrize("vectors", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [*reference.DTYPES, np.dtype(np.uint8)], ids=str)
@pytest.mark.parametrize("axes", [0, 1, -1, (2,), ()], ids=str)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "mask and out"])
def test_the_usual_call_gives_what_the_general_one_gives(extras, axes, dtype, vectors):
    x = pickle.loads(pickle.dumps(abs(normal((19, 21, 17), spread=30)).astype(dtype))).T
    dy = normal(x.T.shape, reference.output_dtype(x), seed=1).T
    channels = reference.Channels(x.shape, axes, None).shape
    scale, bias, mean, variance = (abs(normal(channels, vectors, seed=n))[...] for n in range(4))
    mask, out = (dy > -1, np.empty_like(dy)) if extras else (None, None)
    fast, given = load("cpu").fastpath, (mean, variance)
    where = {"axes": list(np.atleast_1d(axes).astype(int)), "mask": mask}
    options = {**where, "scale": scale, "epsilon": 0.25, "epsilon_outside": True}

    def check(usual, general):
        for name in type(general).__slots__:
            ours, theirs = np.asarray(getattr(usual, name)), np.asarray(getattr(general, name))
            assert same_bits(ours, theirs) and ours.strides == theirs.strides, name

    check(fast.moments(x, axes, mask), kernels.moments(x, **where))
    for mean, variance in ((None, None), given):
        check(
            fast.forward(x, axes, mean, variance, scale, bias, 0.25, True, mask, out),
            kernels.forward(x, mean=mean, variance=variance, bias=bias, **options),
        )
    for training in (True, False):
        check(
            fast.backward(x, dy, *given, axes, scale, 0.25, True, training, mask, out),
            kernels.backward(x, dy, *given, training=training, **options),
        )


def test_the_usual_call_keeps_no_reference_and_no_memory():
    x, scale, variance = normal((3000, 40)), np.ones(40, np.float32), np.ones(40)
    mask, out = x > 0, np.empty_like(x)

    def calls():
        result = kernels.forward(x, scale=scale, mask=mask)
        kernels.backward(x, x, result.mean, variance, training=False, out=out)
        for bad in ({"mean": scale, "variance": -variance}, {"axes": 2}):
            with pytest.raises(kernels.InvalidArgument):
                kernels.forward(x, **bad)

    calls()
    gc.collect()
    watched = x, scale, variance, mask, out, x.dtype, kernels.Normalized
    references = [sys.getrefcount(value) for value in watched]
    tracemalloc.start()
    try:
        for _ in range(300):
            calls()
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 8 << 10
    finally:
        tracemalloc.stop()
    assert [sys.getrefcount(value) for value in watched] == references


def test_an_out_that_starts_where_a_uint8_x_does_is_not_written_early():
    out = np.zeros((50, 32), np.float32)
    x = out.view(np.uint8).reshape(-1)[: out.size].reshape(out.shape)
    x[...] = abs(normal(out.shape, spread=30))
    expected = kernels.forward(x).y
    assert same_bits(kernels.forward(x, out=out).y, expected)


@pytest.mark.parametrize("shape", [(300, 5), (400_000, 3), (40, 3, 9000)], ids=str)
@pytest.mark.parametrize("spreads", [7.9, 8.1, 1000], ids="a mean of {} spreads".format)
def test_two_valued_float32_data_is_exact_with_and_without_a_shift(spreads, shape):
    x = np.where(normal(shape) > 0, spreads + 1.1, spreads - 0.9).astype(np.float32) / 3
    verify.moments(kernels.moments(x), x)


def test_a_channel_that_is_all_masked_has_no_gradient_whatever_its_mean():
    x, mask = normal((40, 2)), np.array([True, False])
    gradients = kernels.backward(x, x, [0, np.nan], [1, 1], mask=mask)
    assert gradients.dscale[1] == gradients.dbias[1] == 0 and not gradients.dx[:, 1].any()
