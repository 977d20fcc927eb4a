"""libnd4j's batchnorm and batchnorm_bp."""

import numpy as np
import pytest

import bnserve
from bnserve.ops import nd4j
from testing import reference
from tests.ops.autograd import assert_close, differentiate, normal, positive

SHAPE = 2, 3, 4, 5
# axes, the reduced axes, and the shape of the parameters
AXES = [
    (None, (0, 1, 2), (5,)),
    ([], (0, 1, 2), (5,)),
    (0, (1, 2, 3), (2,)),
    ([1], (0, 2, 3), (3,)),
    ([0, 2], (1, 3), (2, 1, 4, 1)),
    ([-1, 1], (0, 2), (1, 3, 1, 5)),
    ([1, 2, 3], (0,), (1, 3, 4, 5)),
]


@pytest.mark.parametrize(("axes", "reduced", "shape"), AXES)
def test_the_statistics_of_the_batch_give_the_gradients_of_autograd(client, axes, reduced, shape):
    def formula(x, gamma, beta):
        mean, variance = x.mean(reduced, True), x.var(reduced, correction=0, keepdim=True)
        gamma, beta = gamma.reshape(mean.shape), beta.reshape(mean.shape)
        return (x - mean) * (variance + 1e-3).rsqrt() * gamma + beta

    x, dy, gamma, beta = normal(SHAPE), normal(SHAPE, 1), normal(shape, 2), normal(shape, 3)
    inputs = x, x.mean(reduced).reshape(shape), x.var(reduced).reshape(shape), gamma, beta

    y = nd4j.batchnorm(client, *inputs, epsilon=1e-3, axes=axes)
    gradients = nd4j.batchnorm_bp(client, *inputs, dy, epsilon=1e-3, axes=axes)

    expected, (dx, dgamma, dbeta) = differentiate(formula, [x, gamma, beta], dy)
    assert_close((y, *gradients), (expected, dx, np.zeros(shape), np.zeros(shape), dgamma, dbeta))
    assert gradients._fields == ("dx", "dmean", "dvariance", "dgamma", "dbeta")


@pytest.mark.parametrize("has_beta", [True, False])
@pytest.mark.parametrize("has_gamma", [True, False])
def test_other_statistics_give_the_formula_of_libnd4j(any_client, has_gamma, has_beta):
    shape, over = (2, 1, 4, 1), {"axis": (1, 3), "keepdims": True}
    x, g, mean, variance = normal(SHAPE), normal(SHAPE, 1), normal(shape, 2), positive(shape)
    gamma, beta = normal(shape, 3) if has_gamma else 1, normal(shape, 4) if has_beta else 0
    inputs = x, mean, variance, gamma if has_gamma else None, beta if has_beta else None

    y = nd4j.batchnorm(any_client, *inputs, epsilon=0.1, axes=[0, 2])
    dx, _, _, dgamma, dbeta = nd4j.batchnorm_bp(any_client, *inputs, g, epsilon=0.1, axes=[0, 2])

    d, r = x - mean, (variance + 0.1) ** -0.5
    through_variance = r**3 * (g * d).mean(**over) * (d - d.mean(**over))
    assert_close(y, gamma * d * r + beta)
    assert_close(dx, gamma * (r * (g - g.mean(**over)) - through_variance))
    assert dgamma == (pytest.approx((g * d).sum(**over) * r) if has_gamma else None)
    assert dbeta == (pytest.approx(g.sum(**over)) if has_beta else None)


def test_every_axis_may_be_kept(client):
    x, mean, variance = normal((3, 4)), normal((3, 4), 1), positive((3, 4))
    y = nd4j.batchnorm(client, x, mean, variance, epsilon=0, axes=[0, 1])
    assert_close(y, (x - mean) / np.sqrt(variance))


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
def test_outputs_have_the_dtype_of_x_whatever_that_of_dy(client, dtype):
    inputs = normal(SHAPE, dtype=dtype), *(positive(5, seed, dtype) for seed in range(4))
    y = nd4j.batchnorm(client, *inputs, epsilon=1e-5)
    gradients = nd4j.batchnorm_bp(client, *inputs, normal(SHAPE, 1, np.float32), epsilon=1e-5)
    assert {array.dtype for array in (y, *gradients)} == {dtype}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones(SHAPE, np.int32)}, "x: expected dtype .*, got int32"),
        ({"axes": [4]}, r"axes: expected axes of x, which has rank 4 .*, got \(4,\)"),
        ({"axes": [0, 1, 2, 3, 0]}, r"axes: expected distinct axes, got \(0, 1, 2, 3, 0\)"),
        ({"axes": [1, 3]}, r"\w+: expected shape \(1, 3, 1, 5\), got shape \(5,\)"),
        ({"mean": np.ones((1, 1, 1, 5))}, r"mean: expected shape \(5,\), got shape \(1, 1, 1, 5\)"),
        ({"variance": None}, "variance: expected .*, got None"),
        ({"variance": -np.ones(5)}, "variance: expected values ≥ 0, got -1"),
        ({"gamma": np.ones(4)}, r"gamma: expected shape \(5,\), got shape \(4,\)"),
        ({"beta": np.ones(5, np.float32)}, "beta: expected dtype float64, got float32"),
        ({"epsilon": -1}, "epsilon: expected a finite number ≥ 0, got -1"),
    ],
)
def test_a_bad_argument_is_named(client, change, message):
    given = dict.fromkeys(("mean", "variance", "gamma", "beta"), np.ones(5))
    given |= {"x": np.ones(SHAPE), "epsilon": 1e-5} | change
    with pytest.raises(bnserve.InvalidArgument, match=f"^{message}"):
        nd4j.batchnorm(client, **given)
    with pytest.raises(bnserve.InvalidArgument, match=f"^{message}"):
        nd4j.batchnorm_bp(client, **given, dy=np.ones(SHAPE))


def test_dy_must_have_the_shape_of_x(client):
    with pytest.raises(bnserve.InvalidArgument, match=r"^dy: expected .*\(1, 2\), got .*\(2,\)"):
        nd4j.batchnorm_bp(client, [[1, 2]], [0, 0], [1, 1], None, None, [1, 1], epsilon=0)
