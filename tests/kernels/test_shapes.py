"""Shapes large and awkward enough to reach every way of cutting up a tensor."""

import numpy as np
import pytest

import bnserve_kernels as kernels
from testing import reference
from tests.kernels import verify
from tests.kernels.verify import normal, same_bits

SHAPES = [
    (341, 3), (20011, 3), (131072, 1), (3000, 17), (700, 65), (12, 4099), (150, 600),
    (3, 1500, 15), (2500, 5, 5), (2, 1100, 17), (9, 130, 7, 7), (300, 3, 7, 7), (70, 40, 8, 8),
    (2, 3, 100, 101), (1, 1, 90001),
]  # fmt: skip
CASES = [pytest.param(SHAPES[0], marks=pytest.mark.generic_cpu), *SHAPES[1:]]


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("shape", CASES, ids=str)
def test_a_step_matches_the_reference(shape, dtype, device):
    verify.step(normal(shape, dtype, offset=3), device)


@pytest.mark.parametrize("shape", CASES, ids=str)
def test_a_masked_step_matches_the_reference(shape, device):
    dtype = reference.DTYPES[SHAPES.index(shape) % 4]
    mask = normal(shape, seed=5) > -0.5
    verify.step(np.where(mask, normal(shape, offset=30), np.nan).astype(dtype), device, mask=mask)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(5000, 3), (90, 1030), (40, 33, 7, 7), (600, 7, 3)], ids=str)
def test_inference_in_chunks_of_rows_gives_the_same_bits(shape, dtype, device):
    x, channels = normal(shape, dtype), shape[1]
    scale = np.where(np.arange(channels) % 3, 1.7, 1e-41)
    given = {"mean": normal(channels), "variance": normal(channels) ** 2, "scale": scale}
    whole = kernels.forward(x, device=device, **given).y
    rows = x.reshape(len(x), channels, -1)
    chunks = [
        kernels.forward(part, device=device, **given).y for part in np.split(rows, [1, 4, 31])
    ]
    assert same_bits(np.concatenate(chunks).reshape(shape), whole)


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(50, 19), (3, 5, 49)], ids=str)
@pytest.mark.parametrize("offset", [1, 2, 8, 24])
def test_alignment_changes_no_bit_and_nothing_beside_out_is_written(shape, dtype, offset, device):
    x, room = normal(shape, dtype), np.full((2, 8192), 0xAB, np.uint8)
    moved, out = (row[offset:][: x.nbytes].view(dtype).reshape(shape) for row in room)
    moved[...] = x
    kernels.forward(moved, out=out, device=device)
    assert same_bits(out, kernels.forward(x, device=device).y)
    assert (room[1, :offset] == 0xAB).all() and (room[1, offset + x.nbytes :] == 0xAB).all()


@pytest.mark.parametrize("shape", [(50, 19), (6000, 19), (4, 50, 21, 21)], ids=str)
@pytest.mark.parametrize("shift", [0, 1, -1, 40], ids="out moved by {}".format)
@pytest.mark.parametrize("overwritten", ["x", "dy"])
def test_out_may_overlap_an_input(shape, shift, overwritten, device):
    tensors = {"x": normal(shape), "dy": normal(shape, seed=1)}
    result = kernels.forward(tensors["x"], device=device)
    given = {"mean": result.mean, "variance": result.variance, "device": device}

    def overlapping():
        room = np.empty(result.y.size + 100, np.float32)
        source, out = (room[at:][: result.y.size].reshape(shape) for at in (50, 50 + shift))
        source[...] = tensors[overwritten]
        return {overwritten: source, "out": out}

    dx = kernels.backward(**tensors | overlapping(), **given).dx
    assert same_bits(dx, kernels.backward(**tensors, **given).dx)
    if overwritten == "x":
        assert same_bits(kernels.forward(**overlapping(), device=device).y, result.y)


def test_the_output_keeps_the_memory_order_of_x(device):
    x = verify.channels_last(normal((2, 3, 4, 5)))
    for axes in (1, (0, 2), (1, 3)):
        assert kernels.forward(x, axes=axes, device=device).y.strides == x.strides


def test_shards_with_summed_gradient_sums_give_the_whole_batch_gradient(device):
    x, dy, mask = normal((40, 5, 6), offset=2), normal((40, 5, 6), seed=1), normal((40, 5, 1)) > -1
    own = kernels.moments(x, mask=mask, device=device)
    shards = [(x[rows], dy[rows], own.mean, own.variance, mask[rows]) for rows in np.s_[:0, :9, 9:]]
    a, b, c = (kernels.gradient_sums(*args, mask=m, device=device) for *args, m in shards)
    parts = [kernels.backward(*args, mask=m, sums=a + b + c, device=device) for *args, m in shards]
    expected = reference.backward(x, dy, own.mean, own.variance, mask=mask)
    dx = np.concatenate([part.dx for part in parts])
    reference.assert_within(dx, expected.dx, expected.tolerance)


@pytest.mark.simulator
def test_recenter_measures_the_last_term_from_the_batch_mean(device):
    x, dy = normal((30, 4), np.float64, offset=2), normal((30, 4), np.float64, seed=1)
    mean, variance = np.arange(4.0), np.arange(1.0, 5.0)
    d, r = x - mean, 1 / np.sqrt(variance + 1e-5)
    expected = r * (dy - dy.mean(0)) - r**3 * (dy * d).mean(0) * (d - d.mean(0))
    dx = kernels.backward(x, dy, mean, variance, recenter=True, device=device).dx
    np.testing.assert_allclose(dx, expected, atol=1e-13)
