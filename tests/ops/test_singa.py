"""SINGA's BatchNorm layer."""

import numpy as np
import pytest

import bnserve
from bnserve.ops import singa
from tests.ops.autograd import assert_close, differentiate, normal


def formula(x, scale, bias):
    flat = x.flatten(1)
    y = scale * (flat - flat.mean(0)) / (flat.std(0, correction=0) + 1e-6) + bias
    return y.reshape(x.shape)


@pytest.mark.parametrize("spread", [1, 1e-3, 1e-6])
@pytest.mark.parametrize("sample", [(12,), (2, 3, 2)])
def test_backward_is_the_derivative_of_forward(any_client, model, sample, spread):
    x, dy = normal((5, *sample)) * spread, normal((5, *sample), 1)
    scale, bias, zeros = normal(12, 2), normal(12, 3), np.zeros(12)
    layer = singa.BatchNorm(any_client, model, "bn", sample)
    layer.session.set(scale=scale, bias=bias)

    y = layer.forward(x, True)
    gradients = layer.backward(dy)

    expected, (dx, dscale, dbias) = differentiate(formula, [x, scale, bias], dy)
    assert_close((y, gradients.dx), (expected, dx))
    assert_close(gradients.param_grads, [dscale, dbias, zeros, zeros])


def test_a_constant_feature_has_a_finite_gradient(client, model):
    layer = singa.BatchNorm(client, model, "bn", (1,))
    assert layer.forward([[5], [5]], True).tolist() == [[0], [0]]
    assert_close(layer.backward([[1], [3]]).dx, np.array([[-1e6], [1e6]]))


@pytest.mark.parametrize(("options", "factor"), [({}, 0.9), ({"factor": 0.25}, 0.25)])
def test_inference_uses_statistics_in_which_factor_weighs_the_batch(client, model, options, factor):
    x = normal((5, 2, 3, 2))
    layer = singa.BatchNorm(client, model, "bn", x.shape[1:], **options)
    with pytest.raises(bnserve.FailedPrecondition, match="no running statistics"):
        layer.forward(x, False)

    layer.forward(x, True)

    mean, variance = factor * x.mean(0), 1 - factor + factor * x.var(0)
    state = layer.session.state()
    assert_close((state.mean, state.variance), (mean.ravel(), variance.ravel()))
    assert_close(layer.forward(x, False), (x - mean) / (np.sqrt(variance) + 1e-6))


def test_backward_pops_the_latest_training_forward(client, model):
    layer = singa.BatchNorm(client, model, "bn", (3,))
    batches = [normal((4, 3)), normal((6, 3), 1)]
    for x in batches:
        layer.forward(x, training=True)
        layer.forward(x, training=False)
    with pytest.raises(bnserve.InvalidArgument, match=r"^dy: expected .*\(6, 3\), got .*\(4, 3\)"):
        layer.backward(batches[0])

    for x in reversed(batches):
        dy = normal(x.shape, 2)
        assert_close(layer.backward(dy).dx, differentiate(formula, [x, 1, 0], dy)[1][0])
    with pytest.raises(bnserve.FailedPrecondition, match="needs a training forward"):
        layer.backward(batches[0])


@pytest.mark.parametrize(("sample", "given"), [((12,), (2, 3, 2)), ((2, 3, 2), (12,))])
def test_outputs_have_the_sample_shape_of_the_layer(client, model, sample, given):
    x = normal((5, *given), dtype=np.float32)
    layer = singa.BatchNorm(client, model, "bn", sample)

    y = layer.forward(x, True)
    dx, param_grads = layer.backward(x)

    assert y.shape == dx.shape == (5, *sample)
    assert {array.dtype.type for array in (y, dx, *param_grads)} == {np.float32}
    expected = (x - x.mean(0)) / (x.std(0) + 1e-6)
    np.testing.assert_allclose(y, expected.reshape(y.shape), atol=1e-6)


def test_a_layer_opens_the_session_that_the_convention_makes(client, model):
    session = client.session(model, "bn", channels=12, convention="singa")
    assert singa.BatchNorm(client, model, "bn", (2, 3, 2)).session.id == session.id
    with pytest.raises(bnserve.Conflict, match=r"decay is 0\.1, not 0\.5"):
        singa.BatchNorm(client, model, "bn", (2, 3, 2), factor=0.5)


@pytest.mark.parametrize(
    ("sample", "factor", "x", "message"),
    [
        ((3, 4), 0.9, None, r"sample_shape: expected \(C,\) or \(C, H, W\).*, got \(3, 4\)"),
        ((0,), 0.9, None, r"sample_shape: expected .* sizes ≥ 1, got \(0,\)"),
        ((3,), 2, None, "factor: expected a number from 0 to 1, got 2"),
        ((12,), 0.9, np.ones((5, 3, 4)), r"x: expected rank 2 or 4.*, got shape \(5, 3, 4\)"),
        ((12,), 0.9, np.ones((5, 11)), r"x: expected .* \(12,\), got shape \(5, 11\)"),
        ((3, 2, 2), 0.9, np.ones((5, 2, 2, 3)), r"x: expected .* \(3, 2, 2\), got shape \(5, 2"),
        ((3,), 0.9, np.ones((5, 3), int), "x: expected dtype .*, got int64"),
    ],
)
def test_a_bad_argument_is_named(client, model, sample, factor, x, message):
    with pytest.raises(bnserve.InvalidArgument, match=f"^{message}"):
        singa.BatchNorm(client, model, "bn", sample, factor=factor).forward(x, True)
