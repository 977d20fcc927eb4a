"""Inputs that have broken other implementations, through a session on every transport."""

import dataclasses
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import bnserve
from testing import reference
from testing.reference import assert_within

pytestmark = pytest.mark.filterwarnings("error::bnserve.UpdateWarning")


@pytest.fixture
def session(any_client, model):
    return lambda channels=1, **settings: any_client.session(model, channels=channels, **settings)


def column(*values, dtype=np.float32):
    return np.array(values, dtype).reshape(-1, 1)


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def snapshot(bn):
    return dataclasses.asdict(bn.state())


def test_a_large_offset_does_not_cancel_the_variance(session):
    result = session().forward(column(*[9999, 10001] * 4), training=True)
    assert result.variance.item() == 1
    np.testing.assert_allclose(result.y, column(*[-0.999995, 0.999995] * 4), rtol=2e-7)


def test_many_values_with_an_offset_keep_their_digits(session):
    x = normal((100000, 8)) + np.float32(1e4)
    wide = x.astype(float)
    expected = (wide - wide.mean(0)) / np.sqrt(wide.var(0) + 1e-5)
    assert abs(session(8).forward(x, training=True).y - expected).max() < 1e-5


def test_a_constant_batch_gives_exactly_the_bias(session):
    bn, bias = session(4), normal(4)
    bn.set(bias=bias)
    result = bn.forward(np.full((262144, 4), 1001, np.float32), training=True)
    assert (result.mean.tolist(), result.variance.tolist()) == ([1001] * 4, [0] * 4)
    assert (result.y == bias).all()


@pytest.mark.parametrize(
    "size",
    [np.float32(1e30), np.float32(1e35), np.finfo(np.float32).max, np.float16(300)],
    ids=repr,
)
def test_squares_beyond_the_dtype_do_not_overflow(session, size):
    bn = session()
    result = bn.forward(column(size, -size, size, -size, dtype=size.dtype), training=True)
    assert result.variance.item() == pytest.approx(float(size) ** 2, rel=1e-15)
    np.testing.assert_allclose(result.y, column(1, -1, 1, -1), rtol=2e-7)
    assert bn.state().variance.item() == pytest.approx(0.9 + 0.1 * float(size) ** 2)


def test_the_mean_is_not_rounded_to_bfloat16(session):
    x = np.array([[[1.3047, 0.8789]]], ml_dtypes.bfloat16)
    assert session().forward(x, training=True).y.astype(float).tolist() == [[[1, -1]]]


@pytest.mark.parametrize("averaging", ["exponential", "cumulative", "pooled"])
@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
def test_a_batch_that_is_not_finite_changes_nothing(session, poison, averaging):
    bn, x = session(2, averaging=averaging), normal((4, 2))
    bn.observe(x)
    before = snapshot(bn)
    x[1, 0] = poison

    with pytest.warns(bnserve.UpdateWarning, match="finite") as caught:
        result, merged = bn.forward(x, training=True), bn.forward(x, update=True)
        observed = bn.observe(x)

    assert [Path(warning.filename).parent for warning in caught] == [Path(__file__).parent] * 3
    assert [(r.updated, r.version) for r in (result, merged, observed)] == [(False, 1)] * 3
    np.testing.assert_equal(snapshot(bn), before)
    np.testing.assert_array_equal(merged.y, bn.forward(x).y)
    expected = reference.forward(x[:, 1:])
    assert_within(result.y[:, 1:], expected.y, expected.tolerance)
    assert np.isnan(result.y[:, 0]).all()


@pytest.mark.parametrize("shape", [(0, 5, 9), (3, 5, 0)])
def test_an_empty_batch_gives_empty_outputs_and_changes_nothing(session, shape):
    bn, x = session(5, convention="torch"), np.empty(shape, np.float32)
    before = snapshot(bn)

    result = bn.forward(x, training=True)
    gradients = bn.backward(result, x)

    assert result.y.shape == gradients.dx.shape == bn.forward(x, update=True).y.shape == shape
    assert gradients.dscale.tolist() == gradients.dbias.tolist() == [0] * 5
    assert (result.updated, bn.observe(x).updated) == (False, False)
    np.testing.assert_equal(snapshot(bn), before)


@pytest.mark.parametrize("averaging", ["exponential", "cumulative"])
def test_one_value_in_each_channel_gives_the_bias_and_a_warning(session, averaging):
    bn = session(3, averaging=averaging)
    with pytest.warns(bnserve.UpdateWarning, match="pooled"):
        result = bn.forward(normal((1, 3, 1, 1)), training=True, bias=[1, 2, 3])
    assert (result.y.ravel().tolist(), result.updated) == ([1, 2, 3], True)


def test_one_value_in_each_channel_is_refused_under_torch(session):
    bn = session(3, convention="torch")
    with pytest.raises(bnserve.InvalidArgument, match=r"^x: expected more than one value"):
        bn.forward(normal((1, 3, 1, 1)), training=True)
    assert bn.state().version == 0


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (8, 3, 40, 50)])
def test_the_memory_of_dy_does_not_change_the_gradients(session, shape):
    bn, dy = session(3), normal(shape, 1)
    result = bn.forward(normal(shape), training=True)
    for arranged in (
        np.ascontiguousarray(dy.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2),
        np.broadcast_to(dy[:1, :, :1], shape),
        np.broadcast_to(np.float32(2), shape),
        np.flip(dy),
        np.frombuffer(dy.tobytes(), dy.dtype).reshape(shape),
        dy.astype(">f4"),
    ):
        expected = bn.backward(result, np.array(arranged, np.float32, order="C"))
        np.testing.assert_equal(*map(dataclasses.asdict, (bn.backward(result, arranged), expected)))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 100, 100, 65), -1),
        ((131072, 1), 1),
        *(((5, channels, 3), 1) for channels in (1, 3, 7, 17, 4099)),
        *(((9, channels), 1) for channels in (3, 7, 17, 4099)),
    ],
    ids=str,
)
def test_awkward_shapes_match_the_reference(session, shape, axes):
    bn, x, dy = session(shape[axes], axes=axes), normal(shape), normal(shape, 1)

    result = bn.forward(x, training=True)
    dx = bn.backward(result, dy).dx

    expected = reference.forward(x, axes=axes)
    assert_within(result.y, expected.y, expected.tolerance)
    expected = reference.backward(x, dy, expected.mean, expected.variance, axes=axes)
    assert_within(dx, expected.dx, expected.tolerance)


def test_counts_pass_32_bits(session):
    bn = session(convention="running")
    for mean in (0.0, 2.0):
        bn.observe(bnserve.Moments(2**31, np.array([mean]), np.ones(1)))
    state = bn.state()
    assert (state.count, state.mean.item(), state.variance.item()) == (2**32, 1, 2)


def test_a_count_that_would_overflow_is_not_applied(session):
    bn = session(convention="running")
    bn.set(mean=[0], variance=[1], count=2**62 - 2)
    with pytest.warns(bnserve.UpdateWarning, match="count"):
        assert not bn.observe(column(1, 2)).updated
    assert bn.state().count == 2**62 - 2


def test_decay_weighs_the_old_mean(session):
    bn = session()
    bn.forward(column(9, 11), training=True)
    assert bn.state().mean.item() == pytest.approx(1.0)


@pytest.mark.parametrize(("convention", "variance"), [("onnx", 1.025), ("torch", 1.066667)])
def test_only_torch_keeps_an_unbiased_variance(session, convention, variance):
    bn = session(convention=convention)
    assert bn.forward(column(1, 2, 3, 4), training=True).variance.item() == 1.25
    assert bn.state().variance.item() == pytest.approx(variance)


def test_dead_channels_with_denormal_parameters_are_right(session):
    bn, x = session(3), normal((50, 3, 7, 7))
    given = {
        "mean": np.float32([6e-45, -6e-45, 0]),
        "variance": np.float32([6e-45] * 3),
        "scale": np.float32([1e-40, -6e-45, 1]),
        "bias": np.float32([0, 1e-41, 0]),
    }
    bn.set(**given)
    expected = reference.forward(x, **given)
    assert_within(bn.forward(x).y, expected.y, expected.tolerance)


def test_the_gradient_of_inference_treats_the_statistics_as_constants(session):
    bn, x = session(3), normal((2, 3))
    bn.set(mean=np.zeros(3), variance=np.ones(3))
    dx = bn.backward(bn.forward(x, keep=True), np.ones_like(x)).dx
    np.testing.assert_allclose(dx, 0.999995, rtol=2e-7)


@pytest.mark.parametrize("hidden", [0, np.nan, np.inf])
def test_nothing_under_the_mask_reaches_statistics_or_gradients(any_client, session, hidden):
    x, dy = column(1, 2, 3, 4, 5, *[hidden] * 5), column(3, -1, 4, 1, -5, *[hidden] * 5)
    bn, mask = session(averaging="pooled"), np.arange(10)[:, None] < 5

    result = bn.forward(x, training=True, mask=mask)
    gradients = bn.backward(result, dy)
    bn.observe(x, mask=mask)

    for found, count in ((result, 5), (any_client.moments(x, mask=mask), 5), (bn.state(), 10)):
        assert (found.count, found.mean.item(), found.variance.item()) == (count, 3, 2)
    expected = reference.backward(x[:5], dy[:5], [3], [2])
    assert_within(gradients.dx[:5], expected.dx, expected.tolerance)
    assert (gradients.dscale.item(), gradients.dbias.item()) == pytest.approx(
        (-14 / np.sqrt(2.00001), 2)
    )
    of_moments = any_client.moments_backward(x, [5], [2.5], mask=mask)
    np.testing.assert_allclose(of_moments[:5], column(2, 3, 4, 5, 6), rtol=2e-7)
    for output in (result.y, gradients.dx, bn.forward(x, mask=mask, bias=[1]).y, of_moments):
        assert output[5:].tolist() == [[0]] * 5


def test_a_wholly_masked_batch_is_an_empty_one(session):
    bn, x = session(2), np.full((4, 2), np.nan, np.float32)
    result = bn.forward(x, training=True, mask=False)
    gradients = bn.backward(result, x)
    assert (result.updated, bn.state().version) == (False, 0)
    assert not any(a.any() for a in (result.y, gradients.dx, gradients.dscale, gradients.dbias))


@pytest.mark.parametrize(
    ("shards", "expected"),
    [([[0, 2], [10] * 6], (8, 7.75, 15.4375)), ([[], [1], [3]], (2, 2, 1))],
)
def test_unequal_and_empty_shards_merge_exactly(any_client, session, shards, expected):
    bn, (first, *rest) = session(averaging="pooled"), [column(*shard) for shard in shards]
    for shard in (first, *rest):
        bn.observe(shard)
    for found in (bn.state(), sum(map(any_client.moments, rest), any_client.moments(first))):
        assert (found.count, found.mean.item(), found.variance.item()) == expected


def test_finite_batches_whose_pooled_variance_is_not_are_not_merged(session):
    bn = session(averaging="pooled")
    assert bn.observe(np.full((2, 1), 1e160)).updated
    with pytest.warns(bnserve.UpdateWarning, match="finite"):
        assert not bn.forward(np.full((2, 1), -1e160), training=True).updated
    state = bn.state()
    assert (state.count, state.mean.item(), state.variance.item()) == (2, 1e160, 0)


@pytest.mark.parametrize("spoil", [lambda x: x.fill(0), np.random.default_rng(0).shuffle])
@pytest.mark.parametrize("shape", [(6, 3), (20000, 3)])
@pytest.mark.parametrize("shared", [False, True])
def test_backward_sees_the_x_and_mask_that_forward_saw(any_client, session, shared, shape, spoil):
    bn, x = session(3), (any_client.empty if shared else np.empty)(shape, np.float32)
    x[:], dy, mask = normal(shape), normal(shape, 1), normal(shape, 2) > -1
    result = bn.forward(x, training=True, mask=mask)
    expected = reference.backward(x, dy, result.mean, result.variance, mask=mask)

    spoil(x)
    spoil(mask)

    assert_within(bn.backward(result, dy).dx, expected.dx, expected.tolerance)
