"""TensorFlow's BatchNormWithGlobalNormalization."""

import numpy as np
import pytest

import bnserve
from bnserve.ops.tensorflow import batch_norm_with_global_normalization as forward
from bnserve.ops.tensorflow import batch_norm_with_global_normalization_grad as grad
from tests.ops.autograd import assert_close, differentiate, normal, positive

SHAPE = 2, 4, 5, 3
ATTRIBUTES = {"variance_epsilon": 1e-3, "scale_after_normalization": True}


def inputs(dtype=np.float64):
    """x, mean, variance, beta and gamma."""
    arrays = normal(SHAPE), normal(3, 1), positive(3), normal(3, 2), normal(3, 3)
    return [array.astype(dtype) for array in arrays]


@pytest.mark.parametrize("scaling", [True, False])
def test_all_five_gradients_match_autograd(any_client, scaling):
    def formula(x, mean, variance, beta, gamma):
        return (x - mean) * (variance + 1e-3).rsqrt() * (gamma if scaling else 1) + beta

    (x, mean, variance, _, gamma), dy = inputs(), normal(SHAPE, 4)
    attributes = ATTRIBUTES | {"scale_after_normalization": scaling}

    y = forward(any_client, *inputs(), **attributes)
    gradients = grad(any_client, x, mean, variance, gamma, dy, **attributes)

    assert_close((y, gradients), differentiate(formula, inputs(), dy))
    assert gradients._fields == ("dx", "dm", "dv", "db", "dg")
    assert gradients.dg.any() == scaling


def test_outputs_and_lists_take_the_dtype_of_x(client):
    x, mean, variance, beta, gamma = inputs(np.float32)
    y = forward(client, x, mean, variance, beta, [1, 2, 3], **ATTRIBUTES)
    gradients = grad(client, x, mean, variance, gamma, y, **ATTRIBUTES)
    assert {array.dtype.type for array in (y, *gradients)} == {np.float32}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", np.ones((2, 5, 3)), r"rank 4, got shape \(2, 5, 3\)"),
        ("x", np.ones(SHAPE, np.float16), "dtype float32 or float64, got float16"),
        ("mean", np.ones((1, 3)), r"shape \(3,\), got shape \(1, 3\)"),
        ("variance", np.ones(3, np.float32), "dtype float64, got float32"),
        ("variance", -np.ones(3), "values ≥ 0, got -1"),
        ("beta", np.ones(4), r"shape \(3,\), got shape \(4,\)"),
        ("gamma", 1.0, r"shape \(3,\), got shape \(\)"),
        ("dy", np.ones((8, 5, 3)), r"shape \(2, 4, 5, 3\), got shape \(8, 5, 3\)"),
        ("dy", np.ones(SHAPE, np.float32), "dtype float64, got float32"),
        ("variance_epsilon", -1, "a finite number ≥ 0, got -1"),
    ],
)
def test_a_bad_argument_is_named(client, name, value, message):
    given = dict(zip(("x", "mean", "variance", "beta", "gamma"), inputs(), strict=True))
    given |= {"dy": normal(SHAPE)} | ATTRIBUTES | {name: value}
    for operator, absent in ((forward, "dy"), (grad, "beta")):
        if name != absent:
            with pytest.raises(bnserve.InvalidArgument, match=f"^{name}: expected {message}"):
                operator(client, **{key: given[key] for key in given.keys() - {absent}})
