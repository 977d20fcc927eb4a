"""Forward, Backward and Moments through a real server, on every transport."""

import ml_dtypes
import numpy as np
import pytest
import torch

import bnserve
import bnserve_kernels
from testing import reference
from testing.clients import TRANSPORTS
from testing.servers import DEVICE

# Inline, one chunk, and several chunks whose edges fall inside rows.
SHAPES = [(4, 3, 5), (16, 7, 12, 13), (37, 17, 33, 41)]


def normal(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * 2 + 3).astype(dtype)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


@pytest.mark.parametrize("shape", SHAPES[:2])
@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_training_step_matches_the_reference(any_client, model, shape, dtype):
    x, dy = normal(shape, dtype), normal(shape, dtype, 1)
    scale, bias = normal(shape[1], seed=2), normal(shape[1], seed=3)
    bn = any_client.session(model, channels=shape[1])
    bn.set(scale=scale, bias=bias)

    result = bn.forward(x, training=True)
    gradients = bn.backward(result, dy)

    expected = reference.forward(x, scale=scale, bias=bias)
    reference.assert_within(result.y, expected.y, expected.tolerance)
    assert (result.y.dtype, result.version, result.updated) == (dtype, 2, True)
    np.testing.assert_allclose(result.inv_std, expected.inv_std.astype(float), rtol=1e-12)
    expected = reference.backward(x, dy, result.mean, result.variance, scale=scale)
    reference.assert_within(gradients.dx, expected.dx, expected.tolerance)
    np.testing.assert_allclose(gradients.dscale, expected.dscale.astype(float), rtol=1e-9)
    np.testing.assert_allclose(gradients.dbias, expected.dbias.astype(float), rtol=1e-12)
    assert gradients.dmean is None


@pytest.mark.parametrize("arrange", [np.asarray, channels_last, np.asfortranarray])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_transport_gives_the_bits_of_the_kernels(any_client, model, shape, arrange):
    x, dy = arrange(normal(shape)), arrange(normal(shape, seed=1))
    bn = any_client.session(model, channels=shape[1])

    trained = bn.forward(x, training=True)
    gradients = bn.backward(trained, dy)
    inferred, state = bn.forward(x), bn.state()

    own = bnserve_kernels.forward(x, device=DEVICE)
    running = bnserve_kernels.forward(x, mean=state.mean, variance=state.variance, device=DEVICE)
    dx = bnserve_kernels.backward(x, dy, own.mean, own.variance, device=DEVICE).dx
    for actual, expected in ((trained.y, own.y), (inferred.y, running.y), (gradients.dx, dx)):
        np.testing.assert_array_equal(actual, expected)
        assert type(actual) is np.ndarray
        assert actual.flags.writeable
        assert actual.strides == x.strides


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.tolist(),
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, axis=2)[:, :, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.int64),
    ],
)
def test_any_form_of_input_is_taken(any_client, convert):
    x = np.random.default_rng(0).integers(0, 100, (64, 5, 300)).astype(np.float32)
    y = any_client.forward(convert(x)).y

    tolerance = 0.02 if y.dtype == ml_dtypes.bfloat16 else 1e-6
    np.testing.assert_allclose(
        y.astype(float), reference.forward(x).y.astype(float), atol=tolerance
    )


def test_integers_give_float32_and_keep_their_low_digits(any_client):
    y = any_client.forward(np.array([[2**40 - 1], [2**40 + 1]]), epsilon=0).y
    assert y.dtype == np.float32
    assert y.tolist() == [[-1], [1]]


@pytest.mark.parametrize("shape", SHAPES)
def test_backward_uses_its_own_forward_whatever_changes_since(any_client, model, shape):
    x, dy, scale = normal(shape), normal(shape, seed=1), normal(shape[1], seed=2)
    bn = any_client.session(model, channels=shape[1])
    bn.set(scale=scale)
    result = bn.forward(x, training=True)
    expected = reference.backward(x, dy, result.mean, result.variance, scale=scale)

    x[:] = 0
    result.mean[:] = result.variance[:] = 7
    bn.set(scale=-scale)
    bn.delete()

    for _ in range(2):
        reference.assert_within(bn.backward(result, dy).dx, expected.dx, expected.tolerance)


def test_backward_without_a_kept_input_needs_x(any_client):
    x, dy = normal(SHAPES[1]), normal(SHAPES[1], seed=1)
    expected = any_client.backward(any_client.forward(x), dy).dx
    for keep in (False, "server"):
        result = any_client.forward(x, keep=keep)
        with pytest.raises(bnserve.InvalidArgument, match=r"^x: .*keep"):
            any_client.backward(result, dy)
        np.testing.assert_array_equal(any_client.backward(result, dy, x=x).dx, expected)


def test_given_statistics_get_gradients_of_their_own(any_client):
    x, dy = normal((6, 3)), normal((6, 3), seed=1)
    mean, variance = np.array([1.0, 2, 3]), np.array([0.5, 1, 2])

    gradients = any_client.backward(any_client.forward(x, mean=mean, variance=variance), dy, x=x)

    expected = reference.backward(x, dy, mean, variance, training=False)
    reference.assert_within(gradients.dx, expected.dx, expected.tolerance)
    np.testing.assert_allclose(gradients.dmean, expected.dmean.astype(float))
    np.testing.assert_allclose(gradients.dvariance, expected.dvariance.astype(float))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("allocate", ["numpy", "client"])
def test_out_may_be_another_array_or_the_input(any_client, model, shape, training, allocate):
    empty = np.empty if allocate == "numpy" else any_client.empty
    x, out, dy = (empty(shape, np.float32) for _ in range(3))
    x[:], dy[:] = normal(shape), normal(shape, seed=1)
    bn = any_client.session(model, channels=shape[1])
    bn.set(mean=np.ones(shape[1]), variance=np.full(shape[1], 2.0))
    expected = bn.forward(x.copy(), training=training, keep=True)
    dx = bn.backward(expected, dy.copy()).dx

    assert bn.forward(x, training=training, out=out).y is out
    result = bn.forward(x, training=training, keep=True, out=x)
    assert bn.backward(result, dy, out=dy).dx is dy

    np.testing.assert_array_equal(out, expected.y)
    np.testing.assert_array_equal(x, expected.y)
    np.testing.assert_array_equal(dy, dx)


def test_moments_merge_and_have_a_gradient(any_client):
    x = normal(SHAPES[1], np.float64)
    merged = any_client.moments(x[:5]) + any_client.moments(x[5:])
    dmean, dsquare = normal(7, seed=1), normal(7, seed=2)

    assert merged.count == 16 * 12 * 13
    np.testing.assert_allclose(merged.mean, x.mean((0, 2, 3)))
    np.testing.assert_allclose(merged.variance, x.var((0, 2, 3)))
    np.testing.assert_allclose(merged.mean_square, (x * x).mean((0, 2, 3)))
    expected = (dmean[:, None, None] + 2 * x * dsquare[:, None, None]) / merged.count
    np.testing.assert_allclose(any_client.moments_backward(x, dmean, dsquare), expected)


def test_per_activation_vectors_travel_as_tensors(any_client, model):
    x = normal((3, 8, 60, 60))
    bn = any_client.session(model, channels=x.shape[1:], convention="singa")

    result = bn.forward(x, training=True)

    np.testing.assert_allclose(result.mean, x.mean(0, dtype=float))
    np.testing.assert_allclose(bn.state().mean, 0.9 * x.mean(0, dtype=float))
    bn.set(bias=np.ones(x.shape[1:]))
    np.testing.assert_allclose(bn.forward(x, training=True).y, result.y + 1, atol=1e-6)


def test_inference_follows_every_change_of_state(any_client, model):
    bn = any_client.session(model, channels=1, epsilon=0)
    x = np.array([[5.0]])
    for mean in (1.0, 1.0, 2.0):
        bn.set(mean=[mean], variance=[4.0])
        for _ in range(2):
            result = bn.forward(x)
            assert (result.y.item(), result.mean.item()) == ((5 - mean) / 2, mean)
            result.mean[:] = -1
    assert bn.forward(x, scale=[3.0], bias=[1.0]).y.item() == 5.5
    assert bn.backward(bn.forward(x), [[1.0]], x=x).dx.item() == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda bn, x: bn.forward(x[:, :2], training=True),
            r"x: expected .*\(3,\) channels.*got \(2,\)",
        ),
        (lambda bn, x: bn.forward(x[0, 0], training=True), r"axes: expected .* rank 1"),
        (lambda bn, x: bn.forward(x.astype(complex)), "x: expected dtype .* got complex128"),
        (lambda bn, x: bn.forward([[1], [1, 2]]), "x: expected an array"),
        (lambda bn, x: bn.forward(x, training=True, scale=[1, 2]), r"scale: .*\(3,\).*\(2,\)"),
        (lambda bn, x: bn.forward(x, training=True, axes=[1, 1]), "axes: expected distinct"),
        (lambda bn, x: bn.forward(x, training=True, axes=1.5), "axes: expected an integer"),
        (lambda bn, x: bn.forward(x, training=True, mask=x), "mask: expected dtype bool"),
        (lambda bn, x: bn.forward(x, training=True, mask=[True] * 2), "mask: .*broadcasts"),
        (lambda bn, x: bn.forward(x, training=True, out=x[1:]), "out: expected the shape of x"),
        (lambda bn, x: bn.forward(x, training=True, request_id="x" * 300), "request_id: .*256"),
        (lambda bn, x: bn.backward(bn.client.forward(x), x[1:]), "dy: expected the shape of x"),
        (lambda bn, x: bn.client.forward(x, epsilon=-1), "epsilon: .* got -1"),
        (lambda bn, x: bn.client.forward(x, mean=[0, 0, 0]), "mean and variance: expected both"),
        (lambda bn, x: bn.client.forward(x, mean=[0] * 3, variance=[1, -1, 1]), "variance: .* -1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(any_client, model, call, message):
    bn = any_client.session(model, channels=3)
    with pytest.raises(bnserve.InvalidArgument, match=message):
        call(bn, normal((40, 3, 500)))
    assert bn.state().version == 0


@pytest.mark.parametrize("transport", ["stream", "direct", "shared_memory"])
def test_300_mib_goes_through_under_default_settings(server, model, transport):
    x = np.empty((300, 4, 1 << 16), np.float32)
    x[:] = np.arange(300, dtype=np.float32)[:, None, None]
    with TRANSPORTS[transport](server.address) as client:
        y = client.session(model, channels=4).forward(x, training=True).y

    expected = (np.arange(300) - 149.5) / np.sqrt(np.arange(300).var() + 1e-5)
    for extreme in (y.min((1, 2)), y.max((1, 2))):
        np.testing.assert_allclose(extreme, expected, atol=1e-6)
